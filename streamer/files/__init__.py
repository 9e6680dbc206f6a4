"""Events from files: JSON Lines, tables and exported journals."""
