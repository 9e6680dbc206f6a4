"""Converts regions to the predictions that users read. It changes no state."""

from itertools import compress, islice

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.batch.best_label import select_best_labels
from conformal.batch.regions import BatchRegion, classify_outcome
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from conformal.p_values import PREDICTION_MONITOR_STREAM
from conformal.provisional import compute_min_example_count
from conformal.settings import EXACT_METHODS
from conformal.training.selection.schema import Selection
from streamer.engine.label_records import select_label_records
from streamer.engine.operations import PredictionRequest
from streamer.engine.outputs import Labelling, ObjectPrediction, Prediction
from streamer.engine.state.schema import LABEL_RECORD, PredictionSnapshot


def build_predictions(
    model: Model,
    requests: list[PredictionRequest],
    region: BatchRegion,
    groups: Ints,
    trial_indices: Ints,
    config_hash: str,
) -> tuple[list[Prediction], list[PredictionSnapshot]]:
    """Return a prediction for each request, and a snapshot for each member: a row of `region`."""
    exact, labels, p_values = requests[0].method in EXACT_METHODS, region.labels, region.p_values
    records = np.empty(p_values.shape, LABEL_RECORD)
    records["p_value"], records["level"] = p_values, region.levels
    records["size"] = region.ranks.sizes
    monitor_tau = model.draw_tau(trial_indices, PREDICTION_MONITOR_STREAM)
    records["smoothed"] = region.ranks.compute_p_values(monitor_tau)
    packed, record_size = records.tobytes(), LABEL_RECORD.itemsize

    best_labels, confidences = _select_best_labels(model, region)
    highest = p_values.max(axis=1, initial=0)
    object_levels = region.levels / len(p_values) if exact else region.levels
    too_few = ((region.levels > 0) & (1 / (region.ranks.sizes + 1) > object_levels)).any(axis=1)
    rows = zip(
        region.sets,
        p_values.tolist(),
        best_labels.tolist(),
        confidences.tolist(),
        highest.tolist(),
        (too_few | (highest == 0)).tolist(),
        _list_adjusted_levels(model, region, groups),
        strict=True,
    )
    weight = 1 / len(p_values) if exact else 1.0
    snapshots: list[PredictionSnapshot] = []
    predictions, start, has_statuses = [], 0, region.ranks.statuses.any()
    for request in requests:
        active, examples_seen, objects = request.active_labels, request.examples_seen, []
        for member, row in zip(request.batch.members, rows, strict=False):
            label_set, row_p_values, best, confidence, credibility, warming_up, adjusted = row
            if has_statuses:
                active = region.candidates[len(snapshots), : len(request.active_labels)].tobytes()
            objects.append(
                ObjectPrediction(
                    member.state.id,
                    label_set,
                    dict(compress(zip(labels, row_p_values, strict=True), active)),
                    None if best == NO_INDEX else labels[best],
                    confidence,
                    credibility,
                    warming_up,
                    member.attributes,
                    member.source,
                    member.seen,
                    adjusted,
                )
            )
            label_records = packed[start : start + record_size * len(active)]
            snapshots.append(
                PredictionSnapshot(label_set, label_records, examples_seen, exact, weight)
            )
            if has_statuses:
                _mark_provisional(objects[-1], snapshots[-1], region, len(snapshots) - 1)
            start += record_size * len(labels)
        predictions.append(_build_prediction(request, objects, region, config_hash))
    return predictions, snapshots


def name_models(predictions: list[Prediction], selections: list[Selection]) -> None:
    """`selections` has an entry for each member."""
    index = 0
    for prediction in predictions:
        prediction.model, prediction.fit = selections[index].model, selections[index].fit
        index += len(prediction.objects)


def _list_adjusted_levels(
    model: Model, region: BatchRegion, groups: Ints
) -> list[dict[str, float] | None]:
    """Return each object's lowered levels, before any division by the batch's size."""
    if region.level_scales is None:
        return [None] * len(groups)
    taxonomy, scales = model.taxonomy, region.level_scales
    rows, labels = np.nonzero(scales < 1)
    levels = taxonomy.levels[taxonomy.type_table[groups[rows], labels]] * scales[rows, labels]
    items = zip(map(region.labels.__getitem__, labels.tolist()), levels.tolist(), strict=True)
    counts = np.bincount(rows, minlength=len(groups)).tolist()
    return [dict(islice(items, count)) if count else None for count in counts]


def _select_best_labels(model: Model, region: BatchRegion) -> tuple[Ints, Floats]:
    """Semantics 1 takes the highest p-value, and 1 minus the second highest."""
    if model.semantics >= 2:
        return select_best_labels(region, compute_min_example_count(model.settings.significance))
    padded = np.pad(region.p_values, ((0, 0), (0, 2)))
    second_highest, highest = np.sort(padded, axis=1)[:, -2:].T
    return np.where(highest > 0, padded.argmax(axis=1), NO_INDEX), 1 - second_highest


def _mark_provisional(
    member: ObjectPrediction, snapshot: PredictionSnapshot, region: BatchRegion, row: int
) -> None:
    """Name the provisional labels, and keep records only for the labels that have a guarantee."""
    member.provisional = region.provisional[row]
    label_count = len(snapshot.label_records) // LABEL_RECORD.itemsize
    if region.ranks.statuses[row, :label_count].any():
        selection = select_label_records(snapshot.label_records, region.guaranteed[row])
        snapshot.label_records, snapshot.label_indices = selection


def _build_prediction(
    request: PredictionRequest, objects: list[ObjectPrediction], region: BatchRegion, config: str
) -> Prediction:
    batch, labellings = request.batch, None
    if region.labellings is not None:
        labellings = [Labelling(list(labels), p) for labels, p in region.labellings.items()]
    return Prediction(
        objects[0].id if batch.name is None else batch.name,
        len(objects) == batch.size,
        request.method,
        classify_outcome([len(each.region) for each in objects]),
        request.examples_seen,
        config,
        objects,
        labellings,
        region.over_budget,
        batch.piece,
    )
