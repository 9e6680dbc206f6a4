"""Outlier p-values: how far an object is from the examples, whatever the model."""
