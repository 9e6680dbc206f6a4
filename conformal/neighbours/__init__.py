"""Nearest-neighbour search: the exact scan, and the indexes of a frozen reference set."""
