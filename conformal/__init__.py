"""Mondrian conformal prediction: arrays in, p-values and regions out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformal.adaptive_levels import AdaptiveLevels
    from conformal.batch.regions import BatchRegion
    from conformal.classifier import ConformalClassifier
    from conformal.decision_rule import DecisionRule
    from conformal.predictor import Predictor

__all__ = ["AdaptiveLevels", "BatchRegion", "ConformalClassifier", "DecisionRule", "Predictor"]

_MODULES = {
    "AdaptiveLevels": "adaptive_levels",
    "BatchRegion": "batch.regions",
    "ConformalClassifier": "classifier",
    "DecisionRule": "decision_rule",
    "Predictor": "predictor",
}


def __getattr__(name: str) -> Any:
    # Numba, FAISS and scikit-learn are slow to import, and reading the settings needs none of them.
    if name in _MODULES:
        return getattr(importlib.import_module(f"conformal.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'conformal' has no attribute {name!r}")
