"""Compares the automatic model's candidates by the regions that they would give."""
