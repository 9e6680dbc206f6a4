"""Takes over the examples of a pinned nearest-neighbour model, when it moves to `auto`."""

from typing import NamedTuple

import numpy as np

from conformal.archive import select_prefix
from conformal.arrays import Ints, State, Vectors
from conformal.calibration.sorted_scores import UNRANKED
from conformal.encoding.cells import resize_rows
from conformal.encoding.schema import FeatureSchema
from conformal.estimators.base import ConformalEstimator
from conformal.settings import ModelSettings
from conformal.storage.column_table import ID_KEY
from conformal.training.metric import apply_metric
from conformal.training.selection.schema import Candidate


class AdoptedExamples(NamedTuple):
    state: State  # of a `RawExampleStore`
    input_metric: State  # already applied to the stored rows, which can't be restored


def can_adopt(settings: ModelSettings, schema: FeatureSchema) -> bool:
    """Tangent distance stores only blurred images, and a metric loses the codes of categories."""
    if settings.measure != "nearest-neighbour" or settings.distance == "tangent":
        return False
    is_lossless = settings.distance == "euclidean" or get_candidate(settings) is not None
    return is_lossless or not len(schema.base_encoder.category_columns)


def get_candidate(settings: ModelSettings) -> Candidate | None:
    """Return the candidate that equals the pinned model, if one does."""
    if settings.mode == "transductive" and settings.distance in ("euclidean", "cosine"):
        return Candidate("nearest-neighbour", settings.distance, settings.neighbours)
    return None


def read_adopted_examples(
    estimator: ConformalEstimator, settings: ModelSettings, schema: FeatureSchema
) -> AdoptedExamples:
    state, metric = estimator.get_state(), {}
    if settings.distance == "learned":
        state, metric = select_prefix("inner", state), select_prefix("metric", state)
    elif (settings.distance, settings.mode) == ("cosine", "inductive"):
        metric = {"unit": np.array(True)}
    ids: Ints = state[ID_KEY]
    is_seen = (state["types"] == UNRANKED) | ~np.isin(ids, state.get(f"calibration/{ID_KEY}", ids))
    columns = {ID_KEY: ids, "types": estimator.types, "labels": state["labels"], "is_seen": is_seen}
    if get_candidate(settings) is None or schema.names is not None:
        columns["rows"] = schema.base_encoder.inverse_transform(state["vectors"])
    return AdoptedExamples(columns, metric)


def apply_input_metric(metric: State, schema: FeatureSchema, rows: Vectors) -> Vectors:
    """Transform the base columns as the adopted examples' were."""
    if not metric:
        return rows
    rows = resize_rows(rows, schema.count or 0).copy()
    rows[:, : schema.base_count] = apply_metric(metric, schema.base_encoder.transform(rows))
    return rows
