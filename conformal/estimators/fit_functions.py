"""The training functions of the nearest-neighbour estimators: arrays in, arrays out.

Their arguments hold `options`, and the examples' ids, `labels` and `vectors`. Besides the fit, they
return the examples' scores or neighbours under it. Given their own earlier result under `partial`,
they keep its fit, and only bring the rest up to date.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from conformal.archive import add_prefix, decode_from_array, encode_as_array, select_prefix
from conformal.arrays import Ints, State, Vectors
from conformal.calibration.calibration_set import NEIGHBOUR_IDS_KEY, select_valid_scores
from conformal.calibration.sorted_scores import SortedScores
from conformal.encoding.schema import FeatureSchema
from conformal.estimators.base import NO_COUNTS, EstimatorContext, OperationBatch
from conformal.estimators.split import score_own_labels
from conformal.estimators.transductive import TransductiveEstimator
from conformal.kernels.inductive.probing import IndexMembers
from conformal.limits import Limits
from conformal.neighbours.index_builder import IndexBuilder
from conformal.neighbours.scanner import Scanner
from conformal.neighbours.spaces import get_space
from conformal.scorers.neighbours import NearestNeighbourScorer
from conformal.settings import ModelSettings
from conformal.storage.column_table import ID_KEY
from conformal.storage.vector_store import get_addresses
from conformal.training.artifact_cache import FittedArtifactCache
from conformal.training.metric import apply_metric
from conformal.training.scheduler import FitScheduler

MIN_LABEL_SIZE = 8  # a metric is fitted only if two labels have this many training examples


class _Options(NamedTuple):
    settings: ModelSettings
    limits: Limits
    feature_count: int
    name: str


def encode_options(context: EstimatorContext) -> State:
    """A deferred fit gets one thread, which leaves the other cores to predictions."""
    limits = replace(context.limits, thread_count=1) if context.fits.is_deferred else context.limits
    options = _Options(context.settings, limits, context.feature_count, context.name)
    return {"options": encode_as_array(options)}


def train_renewal(arguments: State, artifacts: FittedArtifactCache | None = None) -> State:
    """Return the `index` of the examples in `member_mask`, and the others' `calibration` scores."""
    settings, limits, feature_count, name = decode_from_array(arguments["options"], _Options)
    space, artifacts = get_space(settings, feature_count), artifacts or FittedArtifactCache()
    builder = IndexBuilder(settings, space, Scanner(limits), artifacts, name, limits)
    ids, labels, mask = arguments[ID_KEY], arguments["labels"], arguments["member_mask"]
    vectors = np.ascontiguousarray(arguments["vectors"])
    members = IndexMembers(ids[mask], labels[mask], get_addresses(vectors)[mask])
    if earlier := select_prefix("partial", arguments):
        index = select_prefix("index", earlier)
    else:
        previous = select_prefix("previous", arguments)
        index = builder.train_index(members, previous, int(arguments["renewal"]))

    known = select_valid_scores(select_prefix("calibration", earlier), ids[~mask], ids)
    rows = np.flatnonzero(~mask & ~np.isin(ids, known[ID_KEY]))
    scorer = NearestNeighbourScorer(builder.load_index(members, index), settings)
    label_count = int(labels.max(initial=0)) + 1
    columns = score_own_labels(scorer, lambda part: vectors[rows[part]], labels[rows], label_count)
    scores = dict(zip((ID_KEY, "scores", NEIGHBOUR_IDS_KEY), (ids[rows], *columns), strict=True))
    if earlier:
        scores = {key: np.concatenate([known[key], array]) for key, array in scores.items()}
    return add_prefix("index", index) | add_prefix("calibration", scores)


def can_fit_metric(labels: Ints) -> bool:
    return bool(np.count_nonzero(np.bincount(labels) >= MIN_LABEL_SIZE) >= 2)


def choose_metric(*arguments: Any) -> State:
    from conformal.training import metric_selection  # slow: it imports scikit-learn

    return metric_selection.choose_metric(*arguments)


def train_metric(
    arguments: State,
    artifacts: FittedArtifactCache | None = None,
    choose: Callable[..., State] = choose_metric,
) -> State:
    """Return a `metric` fitted on the examples in `metric_mask`, and what depends on it.

    That is a renewal in inductive mode, and otherwise the `graph` of nearest neighbours.
    """
    settings, limits, feature_count, name = decode_from_array(arguments["options"], _Options)
    objects, labels, mask = arguments["vectors"], arguments["labels"], arguments["metric_mask"]
    earlier, artifacts = select_prefix("partial", arguments), artifacts or FittedArtifactCache()
    metric = select_prefix("metric", earlier)
    is_fitted = bool(earlier["is_fitted"]) if earlier else can_fit_metric(labels[mask])
    if is_fitted and not earlier:
        by_label = "label" in settings.taxonomy
        options = settings.neighbours, by_label, settings.seed, limits.tree_count
        fit = partial(choose, objects[mask], labels[mask], *options)
        metric = artifacts.get_or_fit(f"{name}/metric", fit)

    result = add_prefix("metric", metric) | {"is_fitted": np.array(is_fitted)}
    vectors = apply_metric(metric, objects)
    if settings.mode == "inductive":
        return result | train_renewal(arguments | {"vectors": vectors}, artifacts)
    if not metric and not arguments["has_metric"]:
        return result  # The distance is still Euclidean.
    scratch = SortedScores(), Scanner(limits), FitScheduler()
    schema = FeatureSchema(feature_count)
    context = EstimatorContext(settings, feature_count, *scratch, name, limits, schema)
    graph = select_prefix("graph", earlier)
    graph = update_neighbour_graph(context, graph, arguments[ID_KEY], vectors, labels)
    return result | add_prefix("graph", graph)


def update_neighbour_graph(
    context: EstimatorContext, graph: State, ids: Ints, vectors: Vectors, labels: Ints
) -> State:
    """Return each example's nearest neighbours. `graph` is empty, or an earlier result."""
    graph_labels = graph.get("labels", labels[:0])
    label_count = int(max(labels.max(initial=0), graph_labels.max(initial=0))) + 1
    scores = SortedScores()
    scores.ensure_type_count(label_count)
    estimator, start = TransductiveEstimator(context._replace(sorted_scores=scores)), 0
    if len(graph_labels):
        # Ids only grow, so the graph's remaining examples are the first of `ids`.
        is_stored = np.isin(graph[ID_KEY], ids)
        start = int(np.count_nonzero(is_stored))
        graph_vectors = np.zeros((len(is_stored), vectors.shape[1]), np.float32)
        graph_vectors[is_stored] = vectors[:start]
        estimator.load_state(graph | {"vectors": graph_vectors, "types": graph_labels})
        if not is_stored.all():
            estimator.remove_examples(graph[ID_KEY][~is_stored])
    if len(rows := np.arange(len(ids) - start)):
        types = np.tile(np.arange(label_count), (len(rows), 1))
        batch = OperationBatch(vectors[start:], types, rows, labels[start:], ids[start:])
        estimator.run(batch, NO_COUNTS)
    state = estimator.get_state()
    return {key: state[key] for key in (ID_KEY, "labels", "distances", "neighbours")}
