"""Builds the estimator of each candidate from a fit's arrays."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from conformal.archive import add_prefix, select_prefix
from conformal.arrays import Bools, Ints, State, Vectors
from conformal.calibration.calibration_set import NEIGHBOUR_IDS_KEY
from conformal.calibration.sorted_scores import UNRANKED
from conformal.encoding.cells import resize_rows
from conformal.encoding.encoder import FeatureEncoder
from conformal.estimators.base import (
    NO_COUNTS,
    ConformalEstimator,
    EstimatorContext,
    OperationBatch,
)
from conformal.estimators.split import SplitConformalEstimator, score_own_labels
from conformal.estimators.transductive import TransductiveEstimator
from conformal.kernels.tables import NO_INDEX
from conformal.scorers.classifier import ClassifierScorer
from conformal.storage.column_table import ID_KEY
from conformal.training.metric import apply_metric
from conformal.training.selection.schema import CLASSIFIER, Candidate


class Examples(NamedTuple):
    ids: Ints
    rows: Vectors  # raw
    labels: Ints
    types: Ints  # UNRANKED for those that a fit has seen


class Member(NamedTuple):
    """The estimator that serves, and the conversion of raw rows to its objects."""

    estimator: ConformalEstimator
    transform: Callable[[Vectors], Vectors]


def build_member(context: EstimatorContext, candidate: Candidate, fit: State) -> Member:
    """Return a member without examples."""
    if candidate == CLASSIFIER:
        scorer = ClassifierScorer(fit)
        estimator = SplitConformalEstimator(scorer, context.sorted_scores, scorer.width)
        return Member(estimator, partial(resize_rows, width=scorer.width))
    settings = replace(context.settings, measure="nearest-neighbour")
    settings = replace(settings, neighbours=candidate.neighbours)
    transform: Callable[[Vectors], Vectors] = context.schema.base_encoder.transform
    if candidate.distance == "learned":
        transform = build_metric_transform(fit)
        context = context._replace(feature_count=len(fit["metric/weights"]))
    elif candidate.distance == "cosine":
        settings = replace(settings, distance="cosine")
        transform = partial(_encode_nonzero, transform)
    transductive = TransductiveEstimator(context._replace(settings=settings))
    return Member(transductive, transform)


def build_metric_transform(fit: State) -> Callable[[Vectors], Vectors]:
    encoder = FeatureEncoder.from_state(select_prefix("encoder", fit))
    metric = select_prefix("metric", fit)
    return lambda rows: apply_metric(metric, encoder.transform(rows))


def precompute_scores(member: Member, examples: Examples) -> State:
    """Do the slow part of `load_examples`, on a member that is then discarded."""
    estimator = member.estimator
    if isinstance(estimator, SplitConformalEstimator):
        ids, rows, labels, _ = _select_examples(examples, examples.types != UNRANKED)
        label_count = int(labels.max(initial=0)) + 1
        scores, _ = score_own_labels(estimator.scorer, rows.__getitem__, labels, label_count)
        return {ID_KEY: ids, "scores": scores}
    _learn_examples(member, examples._replace(types=np.full(len(examples.ids), UNRANKED)))
    state = estimator.get_state()
    return {key: state[key] for key in (ID_KEY, "distances", "neighbours")}


def load_examples(member: Member, examples: Examples, precomputed: State) -> None:
    """Give an empty member `examples`, which may have changed since `precomputed`."""
    (estimator, transform), ids = member, precomputed[ID_KEY]
    is_split = isinstance(estimator, SplitConformalEstimator)
    if is_split:
        examples = _select_examples(examples, examples.types != UNRANKED)
    is_stored, is_known = np.isin(ids, examples.ids), np.isin(examples.ids, ids)
    known = _select_examples(examples, is_known)
    columns: State = {
        "vectors": transform(known.rows),
        "labels": known.labels,
        "types": known.types,
    }
    if is_split:
        columns |= {ID_KEY: known.ids, NEIGHBOUR_IDS_KEY: np.array(NO_INDEX)}
        scores = {"scores": precomputed["scores"][is_stored]}
        estimator.load_state(columns | add_prefix("calibration", columns | scores))
    else:
        # Removed examples get placeholders, whose removal repairs the others' neighbours.
        state = dict(precomputed)
        for key, column in columns.items():
            shape, filler = (len(ids), *column.shape[1:]), {"types": UNRANKED, "vectors": 1}
            state[key] = np.full(shape, filler.get(key, 0), column.dtype)
            state[key][is_stored] = column
        estimator.load_state(state)
        if not is_stored.all():
            estimator.remove_examples(ids[~is_stored])
    max_label = int(examples.labels.max(initial=0))
    _learn_examples(member, _select_examples(examples, ~is_known), max_label)


def _learn_examples(member: Member, examples: Examples, max_label: int = 0) -> None:
    label_count = int(examples.labels.max(initial=max_label)) + 1
    chunk_size = max(512, 2**20 // label_count)
    for start in range(0, len(examples.ids), chunk_size):
        ids, rows, labels, types = _select_examples(examples, slice(start, start + chunk_size))
        type_table = np.repeat(types[:, None], label_count, axis=1)
        batch = OperationBatch(member.transform(rows), type_table, np.arange(len(ids)), labels, ids)
        member.estimator.run(batch, NO_COUNTS)


def _select_examples(examples: Examples, selection: Bools | slice) -> Examples:
    return Examples._make(column[selection] for column in examples)


def _encode_nonzero(encode: Callable[[Vectors], Vectors], rows: Vectors) -> Vectors:
    """Cosine distance is undefined for zeros, which therefore get a direction."""
    vectors = encode(rows)
    is_nonzero = vectors.any(axis=1, keepdims=True)
    return vectors if is_nonzero.all() else np.where(is_nonzero, vectors, np.float32(1))
