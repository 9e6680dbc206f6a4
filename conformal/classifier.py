"""The scikit-learn interface."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, _safe_indexing, check_random_state, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    assert_all_finite,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from conformal.arrays import Bools, Floats, Ints
from conformal.calibration.splits import select_training_mask
from conformal.inputs import get_column_names
from conformal.predictor import Predictor
from conformal.settings import require, require_level

_MAX_DENSE_CELLS = 2**24  # of a sparse matrix, at a time


class ConformalClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier whose prediction sets miss each class at the rate `significance`.

    Parameters
    ----------
    estimator : classifier or pipeline, optional
        It is fitted on a part of the rows, and the others calibrate its probabilities. A
        `FrozenEstimator` isn't fitted again, so all rows calibrate. By default the model is
        `Predictor`'s own.
    significance : float
        The error rate of `predict_set`.
    calibration_size : float
        The share of each class that calibrates `estimator`.
    settings : dict, optional
        Further arguments of `Predictor`, such as `{"taxonomy": []}` or `{"measure": "aps"}`.
    random_state : int, RandomState or None
        Seeds the order of the rows and the smoothing of p-values.

    Examples
    --------
    >>> model = ConformalClassifier().fit([[i] for i in range(200)], [3] * 100 + [7] * 100)
    >>> model.predict([[10], [190]]), model.predict_set([[10]]).shape
    (array([3, 7]), (1, 2))
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        significance: float = 0.05,
        calibration_size: float = 0.25,
        settings: dict[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.significance = significance
        self.calibration_size = calibration_size
        self.settings = settings
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Start anew from these rows. They may be in any order."""
        return self._learn_rows(X, y, None, reset=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add rows. The first call fixes `classes` and fits `estimator`. Later rows calibrate."""
        return self._learn_rows(X, y, classes, reset=not hasattr(self, "predictor_"))

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the label that conforms best. It doesn't depend on `significance` or on τ."""
        indices = self._apply_to_rows(Predictor.predict, X).astype(int)
        labels: NDArray[Any] = self.classes_[indices]
        return labels

    def predict_p(self, X: Any) -> Floats:
        """Return a p-value for each row and each of `classes_`."""
        return self._apply_to_rows(Predictor.p_values, X)

    def predict_set(self, X: Any, significance: float | None = None) -> Bools:
        """Return whether each of `classes_` is in each row's region."""
        return self._apply_to_rows(lambda model, rows: model.predict_set(rows, significance), X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        if self.estimator is not None:
            tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def _learn_rows(self, X: Any, y: Any, classes: Any, reset: bool) -> Self:
        require(y is not None, "fitting requires y to be passed, but the target y is None")
        X, y = self._validate_rows(X, reset), column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        check_consistent_length(X, y)
        if reset:
            self._start_model(np.unique(y if classes is None else classes))
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes is {classes!r}, but the first call fixed {self.classes_!r}")
        for label in np.setdiff1d(y, self.classes_)[:1]:
            raise ValueError(f"y has {label!r}, which isn't among classes {self.classes_!r}")
        # Fits and the window take the oldest examples, so a sorted table must not keep its order.
        order = check_random_state(self.random_state).permutation(len(y))
        labels = np.searchsorted(self.classes_, y)
        if reset and self.estimator is not None:
            order = self._fit_estimator(X, y, order, labels[order])
        start, labels = 0, labels[order]
        for rows in self._convert_rows(_safe_indexing(X, order)) if len(order) else ():
            self.predictor_.learn(rows, labels[start : start + len(rows)])
            start += len(rows)
        return self

    def _start_model(self, classes: NDArray[Any]) -> None:
        if isinstance(self.estimator, FrozenEstimator):
            classes = np.union1d(classes, self.estimator.classes_)
        seed = int(check_random_state(self.random_state).randint(2**31))
        settings: dict[str, Any] = {"significance": self.significance, "seed": seed}
        settings |= {} if self.estimator is None else {"measure": "lac"}
        settings |= self.settings or {}
        require("labels" not in settings, "settings can't have 'labels': they come from y")
        self.classes_, self.estimator_ = classes, self.estimator
        self.predictor_ = Predictor(labels=range(len(classes)), **_index_levels(settings, classes))

    def _fit_estimator(self, X: Any, y: NDArray[Any], order: Ints, labels: Ints) -> Ints:
        """Return the part of `order` that is left for calibration. `labels` is in that order."""
        if isinstance(self.estimator, FrozenEstimator):
            return order
        require_level("calibration_size", self.calibration_size)
        class_sizes = np.bincount(labels)
        sizes = np.minimum(np.ceil(class_sizes * self.calibration_size), class_sizes - 1)
        mask = select_training_mask(labels, sizes.astype(np.int64))
        self.estimator_ = clone(self.estimator).fit(_safe_indexing(X, order[mask]), y[order[mask]])
        return order[~mask]

    def _validate_rows(self, X: Any, reset: bool) -> Any:
        """Tables keep their types, and their columns are put in the order of the first."""
        if get_column_names(X) is None and self.estimator is None:
            return validate_data(self, X, reset=reset, accept_sparse="csr", dtype="numeric")
        if not reset and hasattr(self, "feature_names_in_"):
            X = _reorder_columns(X, self.feature_names_in_.tolist())
        if self.estimator is None:
            validate_data(self, X, reset=reset, skip_check_array=True)
        elif reset:  # The estimator checks its own input.
            validate_data(self, X, skip_check_array=True)
        return indexable(X)[0]

    def _apply_to_rows(self, function: Callable[[Predictor, Any], Any], X: Any) -> NDArray[Any]:
        check_is_fitted(self)
        parts = self._convert_rows(self._validate_rows(X, reset=False))
        return np.concatenate([function(self.predictor_, rows) for rows in parts])

    def _convert_rows(self, X: Any) -> Iterator[Any]:
        """Yield consecutive parts of `X`, as the predictor takes them."""
        if self.estimator_ is not None:
            yield self._compute_probabilities(X)
        elif hasattr(X, "toarray"):
            size = max(_MAX_DENSE_CELLS // X.shape[1], 1)
            yield from (X[start : start + size].toarray() for start in range(0, X.shape[0], size))
        else:
            yield X

    def _compute_probabilities(self, X: Any) -> Floats:
        """A class that the estimator wasn't fitted on has probability 0."""
        if hasattr(self.estimator_, "predict_proba"):
            known = self.estimator_.predict_proba(X)
        else:
            margins = self.estimator_.decision_function(X)
            margins = np.column_stack([-margins, margins]) if margins.ndim == 1 else margins
            known = special.softmax(margins, axis=1)
        probabilities = np.zeros((len(known), len(self.classes_)))
        probabilities[:, np.searchsorted(self.classes_, self.estimator_.classes_)] = known
        return probabilities


def _reorder_columns(X: Any, names: list[str]) -> Any:
    columns = get_column_names(X)
    if columns is None or sorted(columns) != sorted(names):
        return X
    return _safe_indexing(X, [columns.index(name) for name in names], axis=1)


def _index_levels(settings: dict[str, Any], classes: NDArray[Any]) -> dict[str, Any]:
    """The predictor knows the classes by index, so the keys of per-class levels must too."""
    indices = {label: index for index, label in enumerate(classes.tolist())} | {"*": "*"}
    levels = settings.get("significance_by_type", {})
    for key in levels:
        require(key in indices, f"significance_by_type has {key!r}, which isn't a class")
    return settings | {"significance_by_type": {indices[key]: levels[key] for key in levels}}
