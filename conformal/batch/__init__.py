"""Regions for a batch of objects taken together (Vovk 2013)."""
