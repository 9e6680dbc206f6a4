"""Decides which settings can change while a model keeps its examples."""

from collections.abc import Iterable
from dataclasses import fields

from conformal.encoding.schema import FeatureSchema
from conformal.estimators.automatic.adoption import can_adopt
from conformal.estimators.factory import get_feature_count, get_feature_names
from conformal.settings import AUTOMATIC_MEASURES, NEIGHBOUR_KEYS, ModelSettings


def find_incompatible_keys(
    old: ModelSettings, new: ModelSettings, schema: FeatureSchema, stored_labels: Iterable[str]
) -> list[str]:
    """Return the keys whose values in `new` don't fit the stored examples."""
    names = get_feature_names(new)
    compatible = {
        "significance",
        "significance_by_type",
        "smoothed",
        "adaptive",
        "error_budget",
    }
    # Fits and calibration splits depend on the keys below.
    is_automatic = old.measure in AUTOMATIC_MEASURES
    if new.measure in AUTOMATIC_MEASURES and (is_automatic or can_adopt(old, schema)):
        compatible.update(("measure", *NEIGHBOUR_KEYS))
    if is_automatic or (old.mode, old.measure) == ("transductive", "nearest-neighbour"):
        if new.labels is None or set(new.labels).issuperset(stored_labels):
            compatible.add("labels")
        counts = {schema.count, get_feature_count(new)} - {None}
        renamed = names and schema.names and set(names) != set(schema.names)
        if len(counts) < 2 and not renamed:
            compatible.add("features")
        if old.distance != "learned":
            compatible.add("window")
    keys = (key.name for key in fields(new) if key.name not in compatible)
    changed = [key for key in keys if getattr(new, key) != getattr(old, key)]
    return sorted(changed, key=lambda key: key == "measure")  # Another key may imply it.
