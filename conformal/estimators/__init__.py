"""Conformal estimators: they store the examples, and rank an object's scores among theirs."""
