"""Nonconformity scores for split conformal prediction.

To add one, subclass `base.Scorer` in a module here, and select it in `estimators.factory`.
"""
