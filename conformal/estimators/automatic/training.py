"""One fit of the automatic model, as a pure function of arrays."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from conformal.archive import add_prefix, decode_from_array, encode_as_array, select_prefix
from conformal.arrays import Floats, Ints, State, Vectors
from conformal.calibration.sorted_scores import SortedScores
from conformal.encoding.encoder import FeatureEncoder
from conformal.encoding.schema import FeatureSchema, Names
from conformal.estimators.automatic.members import Examples, build_member, precompute_scores
from conformal.estimators.base import EstimatorContext
from conformal.limits import DEFAULT_LIMITS
from conformal.neighbours.scanner import Scanner
from conformal.settings import ModelSettings
from conformal.training.scheduler import FitScheduler
from conformal.training.selection.schema import CLASSIFIER, Candidate, Reason, Selection

if TYPE_CHECKING:
    from conformal.training.classifier.stacking import FittedClassifier

MIN_LABEL_SIZE = 2  # a label with fewer training examples is left out of the fit
MAX_COMPARED_LABELS = 100  # with more, `auto` fits no classifier, and compares a sample of them
IMPORTANCE_COUNT = 10


class FitOptions(NamedTuple):
    settings: ModelSettings
    feature_names: Names | None
    incumbent: Candidate | None  # None if it must be replaced
    is_screening: bool  # the training examples are a small sample, too few for a fitted model
    can_rebuild: bool  # all examples are supplied, so another transductive model may be built
    fit_index: int


class Decision(NamedTuple):
    candidate: Candidate
    selection: Selection
    replaces_member: bool


def get_lowest_level(settings: ModelSettings) -> float:
    return min([settings.significance, *settings.significance_by_type.values()])


def has_comparable_labels(labels: Ints) -> bool:
    return bool(np.count_nonzero(np.bincount(labels) >= MIN_LABEL_SIZE) >= 2)


def train_automatic_model(arguments: State) -> State:
    """Choose and fit on `training/`. Then score `examples/`, which influence nothing else."""
    options = decode_from_array(arguments["options"], FitOptions)
    schema = FeatureSchema(arguments["examples/rows"].shape[1], options.feature_names)
    schema.load_state(select_prefix("schema", arguments))
    result = select_prefix("previous", arguments)
    if not result:
        result = _choose_model(options, schema, **select_prefix("training", arguments))
    candidate, _, replaces_member = decode_from_array(result["decision"], Decision)
    if replaces_member:
        limits, width = replace(DEFAULT_LIMITS, thread_count=1), schema.base_encoder.width
        context = EstimatorContext(
            options.settings,
            width,
            SortedScores(),
            Scanner(limits),
            FitScheduler(),
            "",
            limits,
            schema,
        )
        member = build_member(context, candidate, select_prefix("fit", result))
        examples = Examples(**select_prefix("examples", arguments))
        result |= add_prefix("precomputed", precompute_scores(member, examples))
    return result


def _choose_model(
    options: FitOptions, schema: FeatureSchema, rows: Vectors, labels: Ints, calibration_sizes: Ints
) -> State:
    # These imports are slow: they load scikit-learn.
    from conformal.training.classifier.stacking import fit_classifier
    from conformal.training.selection import comparison

    settings, incumbent = options.settings, options.incumbent
    rng = np.random.default_rng([settings.seed, options.fit_index])
    if not has_comparable_labels(labels):
        candidate = incumbent or Candidate()
        selection = Selection(candidate.name, "too_few_labels", options.fit_index, len(labels))
        return {"decision": encode_as_array(Decision(candidate, selection, incumbent is None))}
    classes = np.flatnonzero(np.bincount(labels) >= MIN_LABEL_SIZE)
    is_pinned = settings.measure == "classifier"
    needs_classifier = is_pinned or incumbent in (None, CLASSIFIER)
    has_classifier = needs_classifier or len(classes) <= MAX_COMPARED_LABELS
    if not has_classifier:
        classes = np.sort(rng.choice(classes, MAX_COMPARED_LABELS, replace=False))
    kept = np.isin(labels, classes)
    rows, labels = rows[kept], np.searchsorted(classes, labels[kept])

    candidates = comparison.list_neighbour_candidates() if options.can_rebuild else []
    if incumbent not in (None, CLASSIFIER, *candidates):
        candidates += [incumbent or Candidate()]
    with threadpool_limits(1):
        encoder, vectors = FeatureEncoder.fit_transform(rows, labels, options.feature_names)
        classifier = fit_classifier(vectors, labels, rng) if has_classifier else None
        weights = np.sqrt(classifier.importances) if classifier else np.ones(encoder.width)
        data = comparison.ComparisonData(
            schema.base_encoder.transform(rows),
            vectors,
            weights,
            labels,
            calibration_sizes[:, kept],
            "label" in settings.taxonomy,
            get_lowest_level(settings),
        )
        estimates = comparison.estimate_candidates(
            data, [] if is_pinned else candidates, classifier, rng
        )
    reason: Reason = "pinned"
    candidate, reason = (
        (CLASSIFIER, reason) if is_pinned else comparison.choose_candidate(estimates, incumbent)
    )
    if options.is_screening and candidate.is_fitted:
        candidate, reason = incumbent or Candidate(), "promising"
    false_labels = {each.name: round(float(values[0]), 4) for each, values in estimates.items()}
    importances = _summarise_importances(classifier, encoder, options.feature_names)
    selection = Selection(
        candidate.name, reason, options.fit_index, len(labels), false_labels, importances
    )
    is_refitted = candidate == CLASSIFIER or (candidate.is_fitted and options.can_rebuild)
    decision = Decision(candidate, selection, is_refitted or candidate != incumbent)
    fit: State = {}
    if is_refitted:  # Under the classifier, only `explain` uses the metric.
        fit |= add_prefix("encoder", encoder.get_state())
        fit |= add_prefix("metric", {"centre": np.zeros(1), "weights": weights})
    if classifier and candidate == CLASSIFIER:
        fit |= add_prefix("ensemble", classifier.ensemble.get_state()) | {"labels": classes}
    return {"decision": encode_as_array(decision)} | add_prefix("fit", fit)


def _summarise_importances(
    classifier: "FittedClassifier | None", encoder: FeatureEncoder, names: Names | None
) -> dict[str, float]:
    """Return the leading features' shares, by name, or by index for a list."""
    if classifier is None:
        return {}
    shares: Floats = np.bincount(encoder.source_columns, classifier.importances).astype(float)
    return {
        names[column] if names else str(column): round(float(shares[column]), 3)
        for column in np.argsort(-shares, kind="stable")[:IMPORTANCE_COUNT].tolist()
        if shares[column] >= 0.005
    }
