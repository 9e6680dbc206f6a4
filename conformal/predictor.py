"""The library's public API."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_origin

import msgspec
import numpy as np

from conformal import archive
from conformal.arrays import Bools, Floats, Ints, State, Vectors
from conformal.batch.regions import BatchRegion, predict_batch
from conformal.inputs import Attributes, read_attributes, read_labels, read_objects, read_texts
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from conformal.outliers.inputs import align_rows
from conformal.settings import (
    Method,
    ModelSettings,
    check_method,
    require,
    require_integer,
    resolve_measure,
)
from conformal.training.selection.schema import Selection
from conformal.validation import InputValidator


class _Rows(NamedTuple):
    model: Model
    objects: Vectors
    groups: Ints
    labels: Ints
    trial_indices: Ints


class Predictor:
    """A Mondrian conformal predictor (Vovk, Lindsay, Nouretdinov and Gammerman 2003).

    It takes the keys of `ModelSettings`. A call that raises ValueError leaves it as it was.
    Use it from one thread at a time; it starts its own worker threads.

    >>> model = Predictor(labels=["low", "high"], smoothed=False)
    >>> model.learn([[0], [1], [2], [10], [11], [12]], ["low"] * 3 + ["high"] * 3)
    >>> model.p_values([[0.5]])
    array([[0.75, 0.25]])
    """

    def __init__(self, **settings: Any) -> None:
        self._set_model(Model(_read_settings(settings)), 0)

    @property
    def settings(self) -> ModelSettings:
        return self._model.settings

    @property
    def labels(self) -> list[str]:
        """As declared, or else in the order in which they were first learned."""
        return list(self._model.taxonomy.labels)

    @property
    def provisional_labels(self) -> dict[str, int]:
        """The labels that have no guarantee yet, with their numbers of examples."""
        return self._model.get_provisional_labels()

    @property
    def examples_seen(self) -> int:
        return self._model.learned_count

    @property
    def next_trial(self) -> int:
        """The `first_trial` that the next query uses by default."""
        return max(self._next_query_trial, self._model.trial_count)

    @property
    def selections(self) -> list[Selection]:
        """What `auto` or `classifier` chose, and why: one entry, or one per residue of a delay."""
        return list(self._model.get_selections().values())

    @property
    def type_sizes(self) -> dict[str, int]:
        """How many examples each type ranks an object among."""
        sizes = self._model.get_type_sizes().tolist()
        return dict(zip(self._model.taxonomy.type_names, sizes, strict=True))

    def learn(self, X: Any, y: Any, attributes: Attributes | None = None) -> None:
        self._learn_rows(X, y, attributes, ranked=False)

    def run_online(self, X: Any, y: Any, attributes: Attributes | None = None) -> Floats:
        """The p-values of each row given all before it, which is then learned."""
        return self._learn_rows(X, y, attributes, ranked=True)

    def p_values(
        self, X: Any, attributes: Attributes | None = None, first_trial: int | None = None
    ) -> Floats:
        """A row for each object and a column for each of `labels`. Nothing is learned.

        A trial's index determines its τ. By default the rows take the indices from `next_trial`,
        so each call draws fresh ones. Pass an earlier value as `first_trial` to reproduce a call.
        """
        rows = self._read_rows(X, None, attributes, first_trial)
        self._advance_queries(len(rows.objects), first_trial)
        return _run_rows(rows, ranked=True)

    def outlier_p_values(
        self, X: Any, attributes: Attributes | None = None, first_trial: int | None = None
    ) -> Floats:
        """For each row: small if it resembles no example, and uniform if it is exchangeable."""
        rows = self._read_rows(X, None, attributes, first_trial)
        self._advance_queries(len(rows.objects), first_trial)
        objects = align_rows(rows.model.schema, rows.objects) if len(rows.objects) else rows.objects
        ranks = rows.model.outliers.rank_objects(objects, rows.trial_indices)
        return ranks.get_p_values(self.settings.smoothed)

    def predict_set(
        self,
        X: Any,
        significance: float | None = None,
        attributes: Attributes | None = None,
        first_trial: int | None = None,
    ) -> Bools:
        """Whether each of `labels` is in each row's own region. `significance` is for this call."""
        rows = self._read_rows(X, None, attributes, first_trial)
        rows = rows._replace(model=_override_significance(rows.model, significance))
        self._advance_queries(len(rows.objects), first_trial)
        sets = np.empty((len(rows.objects), len(rows.model.taxonomy.labels)), bool)
        for chunk, region in _compute_regions(rows):
            sets[chunk] = region.members
        return sets

    def predict(self, X: Any, attributes: Attributes | None = None) -> list[str]:
        """The label with the lowest nonconformity score for each row. It has no guarantee."""
        rows, labels = self._read_rows(X, None, attributes), self.labels
        require(bool(labels), "the model has no labels: declare them, or learn examples")
        return [
            labels[index]
            for _, region in _compute_regions(rows)
            for index in np.where(region.candidates, region.ranks.scores, np.inf).argmin(axis=1)
        ]

    def predict_batch(
        self,
        X: Any,
        method: Method = "bonferroni",
        attributes: Attributes | None = None,
        significance: float | None = None,
        first_trial: int | None = None,
    ) -> BatchRegion:
        """One region for all the rows together (Vovk 2013). `significance` holds for this call."""
        model, objects, groups, _, trial_indices = self._read_rows(X, None, attributes, first_trial)
        require(len(objects) > 0, "X has no rows")
        model = _override_significance(model, significance)
        check_method(method, model.settings, len(objects))
        self._advance_queries(len(objects), first_trial)
        return predict_batch(model, objects, groups, trial_indices, method, len(objects))

    def save(self, path: str | PathLike[str]) -> None:
        # Write and rename, so that a failure doesn't destroy an existing file.
        partial_path = Path(f"{Path(path)}.partial")
        partial_path.write_bytes(archive.pack_state(self.__getstate__()))
        partial_path.replace(path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Predictor":
        """Open what `save` wrote, or the model in a checkpoint of the service."""
        state = archive.unpack_state(Path(path).read_bytes())
        require(bool(archive.select_prefix("model", state)), f"path: {path} holds no model")
        predictor = cls.__new__(cls)
        predictor.__setstate__(state)
        return predictor

    def __getstate__(self) -> State:
        # The kernels' tables hold addresses, which a copy must not share.
        state = archive.add_prefix("model", self._model.get_state())
        return state | {"next_query_trial": np.array(self._next_query_trial)}

    def __setstate__(self, state: State) -> None:
        # A pickle of release 0.1.1 has no prefix.
        model = Model.from_state(archive.select_prefix("model", state) or state)
        model.sample_stored_examples()  # Format 1 has no outlier state.
        self._set_model(model, int(state.get("next_query_trial", 0)))

    def _set_model(self, model: Model, next_query_trial: int) -> None:
        self._model, self._validator = model, InputValidator(model, "X")
        self._next_query_trial = next_query_trial

    def _advance_queries(self, row_count: int, first_trial: int | None) -> None:
        if first_trial is None:
            self._next_query_trial = self.next_trial + row_count

    def _learn_rows(self, X: Any, y: Any, attributes: Attributes | None, ranked: bool) -> Floats:
        require(y is not None, "y must be a list of labels, not None")
        rows = self._read_rows(X, y, attributes)
        if len(rows.objects):
            rows.model.sample_examples(rows.objects, rows.trial_indices)
        return _run_rows(rows, ranked)

    def _read_rows(
        self, X: Any, y: Any, attributes: Attributes | None, first_trial: int | None = None
    ) -> _Rows:
        """Validate all arguments before any change. Unlabelled rows never change the model."""
        model, validator = self._model, self._validator
        objects, names = read_objects(validator, X)
        row_count, first = len(objects), first_trial
        if first is None:
            first = self.next_trial if y is None else model.trial_count
        require_integer("first_trial", first, 0, 2**62)
        labels = [] if y is None else read_labels(validator, y, row_count)
        values = read_attributes(validator, attributes, row_count)
        trial_indices = np.arange(first, first + row_count)
        has_new_group = None in map(model.find_group, values, range(first, first + row_count))
        if not labels and (has_new_group or not model.learned_count):
            model = model.copy_for_query()
        groups = model.register_objects(values, labels, trial_indices)
        model.register_features(objects, names if labels else None)
        indices = [model.taxonomy.label_indices[label] for label in labels]
        label_indices = np.array(indices or [NO_INDEX] * row_count, int)
        return _Rows(model, objects, groups, label_indices, trial_indices)


def _run_rows(rows: _Rows, ranked: bool) -> Floats:
    model, label_count = rows.model, len(rows.model.taxonomy.labels)
    p_values = np.empty((len(rows.objects) if ranked else 0, label_count))
    for chunk in _split_rows(rows):
        objects, groups, labels = rows.objects[chunk], rows.groups[chunk], rows.labels[chunk]
        ranks, _ = model.run(objects, groups, np.arange(len(objects)), labels, ranked)
        if ranked:
            p_values[chunk] = ranks.compute_p_values(model.draw_tau(rows.trial_indices[chunk]))
    return p_values


def _compute_regions(rows: _Rows) -> Iterator[tuple[slice, BatchRegion]]:
    for chunk in _split_rows(rows):
        arguments = rows.objects[chunk], rows.groups[chunk], rows.trial_indices[chunk]
        yield chunk, predict_batch(rows.model, *arguments, "independent", 1)


def _split_rows(rows: _Rows) -> Iterator[slice]:
    """The ranks behind a p-value take several times its memory, so they are computed in chunks."""
    size = max(512, 2**19 // max(len(rows.model.taxonomy.labels), 1))
    return (slice(start, start + size) for start in range(0, len(rows.objects), size))


def _override_significance(model: Model, significance: float | None) -> Model:
    if significance is not None:
        model = model.copy_for_query()
        settings = replace(
            model.settings, significance=float(significance), significance_by_type={}
        )
        model.apply_settings(settings)
    return model


def _read_settings(arguments: dict[str, Any]) -> ModelSettings:
    """Check the values against the stored schema, so that all accepted settings can be saved."""
    field_types = {key.name: key.type for key in fields(ModelSettings)}
    settings: dict[str, Any] = {}
    for key, value in zip(arguments, map(_convert_to_builtin, arguments.values()), strict=True):
        if key not in field_types:
            raise TypeError(f"{key} is not a setting; the settings are {', '.join(field_types)}")
        if key == "significance_by_type" and isinstance(value, Mapping):
            value = dict(
                zip(read_texts(key, value), map(_convert_to_builtin, value.values()), strict=True)
            )
        elif key in ("labels", "taxonomy", "features") and not isinstance(value, int | None):
            value = read_texts(key, value)
        try:
            # ModelSettings rejects an invalid choice, and lists the valid ones.
            expected_type = str if get_origin(field_types[key]) is Literal else field_types[key]
            settings[key] = msgspec.convert(value, expected_type)
        except msgspec.ValidationError as error:
            raise ValueError(f"{key}: {error}") from None
    settings["measure"] = resolve_measure(settings.get("measure"), settings)
    return ModelSettings(**settings)


def _convert_to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
