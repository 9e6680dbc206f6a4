"""Helpers that drive a `Model` directly, with injected limits, and check its p-values."""

import numpy as np

from conformal import Predictor, archive
from conformal.encoding.schema import FeatureSchema
from conformal.estimators.base import EstimatorContext
from conformal.kernels.tables import NO_INDEX
from conformal.limits import DEFAULT_LIMITS
from conformal.model import Model
from conformal.neighbours.scanner import Scanner
from conformal.settings import ModelSettings
from tests.support.samples import LABELS, is_within_noise


def make_predictor(**settings):
    """Return the papers' machine, unless `settings` name another measure."""
    return Predictor(**{"measure": "nearest-neighbour"} | settings)


def make_model(limits=DEFAULT_LIMITS, label_count=3, taxonomy=("label",), **settings):
    """Return a model whose labels are the integers below `label_count`."""
    labels = tuple(map(str, range(label_count)))
    settings.setdefault("measure", "nearest-neighbour")
    return Model(ModelSettings(labels=labels, taxonomy=tuple(taxonomy), **settings), limits=limits)


def make_context(model, feature_count, residue=0, limits=DEFAULT_LIMITS):
    """Return the context of an estimator that a test puts in `model.estimators[residue]`."""
    scores, scanner = model.score_lists, Scanner(limits)
    schema = FeatureSchema(feature_count)
    return EstimatorContext(
        model.settings, feature_count, scores, scanner, model.fits, str(residue), limits, schema
    )


def to_label_indices(names):
    return np.array([LABELS.index(name) for name in names])


def run_online(model, points, labels=None, attributes=()):
    """Return each point's p-values, and then learn it if `labels` is given."""
    objects, rows = np.ascontiguousarray(points, np.float32), np.arange(len(points))
    trial_indices = model.trial_count + rows
    names = [] if labels is None else [str(label) for label in labels]
    groups = model.register_objects(attributes, names, trial_indices)
    model.register_features(objects, None)
    labels = np.full(len(rows), NO_INDEX) if labels is None else np.array(labels, np.int64)
    ranks, _ = model.run(objects, groups, rows, labels)
    return ranks.compute_p_values(model.draw_tau(trial_indices))


def compute_p_values(model, points):
    return run_online(model, points)


def get_estimator_state(model):
    return model.estimators[0].get_state()


def reload_model(model, limits):
    return Model.from_state(archive.unpack_state(archive.pack_state(model.get_state())), limits)


def assert_calibrated(p_values, labels, types, level=0.05):
    is_error, unique_types = p_values[np.arange(len(labels)), labels] <= level, np.unique(types)
    for type_ in unique_types:
        counts = is_error[types == type_].sum(), (types == type_).sum()
        assert is_within_noise(*counts, level, len(unique_types)), (type_, counts)


def compute_mean_false_labels(p_values, labels, level=0.05):
    """Return the mean number of false labels in a region."""
    included = p_values > level
    return (included.sum() - included[np.arange(len(labels)), labels].sum()) / len(labels)
