"""Kernels of the inductive estimator and the learned metric.

Files here must not call each other: a cache is invalidated only by its file or the parent package.
"""
