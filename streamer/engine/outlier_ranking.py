"""Gives each predicted object its outlier p-value, and lists what the input drift alarm needs."""

from collections.abc import Iterable, Sequence

import numpy as np

from conformal.arrays import Ints, Vectors
from conformal.batch.regions import BatchRegion
from conformal.model import Model
from conformal.outliers.detector import OutlierOperations, OutlierRanks
from conformal.outliers.inputs import align_rows
from streamer.engine.operations import PredictionRequest
from streamer.engine.outputs import ObjectObservations
from streamer.engine.state.schema import ObjectState


def rank_outliers(
    model: Model,
    objects: Vectors,
    states: Sequence[ObjectState],
    rows: Ints,
    learned: Ints,
    predicted: Ints,
    requests: list[PredictionRequest],
) -> OutlierRanks | None:
    """`states` is by row. `learned` and `predicted` are indices into the operations' `rows`."""
    if model.semantics < 2:
        return None
    is_predicted, is_learned = np.zeros((2, len(rows)), bool)
    is_predicted[predicted], is_learned[learned] = True, True
    # A learn-only object is never predicted, so it is sampled like a whole example.
    has_prediction = np.array([state.batch_key is not None for state in states])
    has_prediction[rows[predicted]] = True
    repeated = has_prediction[rows]
    repeated[predicted] = [member.seen for each in requests for member in each.batch.members]
    trial_indices = np.array([state.trial_index for state in states])
    operations = OutlierOperations(rows, is_predicted, is_learned, repeated)
    objects = align_rows(model.schema, objects)
    return model.outliers.run_operations(objects, trial_indices, operations, model.settings.window)


def initialise_outliers(model: Model, examples: Iterable[ObjectState]) -> None:
    """Sample the stored `examples` of a model that ran under semantics 1."""
    ordered = sorted(examples, key=lambda state: state.example_id)
    model.sample_stored_examples(np.array([state.trial_index for state in ordered], np.int64))


def build_observations(
    requests: list[PredictionRequest], region: BatchRegion, ranks: OutlierRanks, level: float
) -> ObjectObservations:
    """Omit objects that are already examples: their p-values aren't uniform."""
    rows = np.flatnonzero([not member.seen for each in requests for member in each.batch.members])
    return ObjectObservations(
        ranks.smoothed_p_values[rows],
        ranks.calibration_sizes[rows],
        region.p_values[rows],
        region.ranks.sizes[rows],
        level,
        rows,
        requests,
    )
