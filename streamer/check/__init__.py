"""Read-only checks of a configuration against its cluster."""
