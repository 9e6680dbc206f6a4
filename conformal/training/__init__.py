"""Fitting functions for metrics, centroids and indexes.

A fit may differ between processors, so it is stored and never repeated. Applying one gives
the same bits everywhere.
"""
