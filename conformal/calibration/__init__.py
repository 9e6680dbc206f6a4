"""Calibration scores by type, the split into training and calibration examples, and eviction."""
