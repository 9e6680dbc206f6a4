"""Each module is one command, and imports its heavy parts only when it runs."""
