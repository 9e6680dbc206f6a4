"""Validates a record against the model and the settings. It changes no state."""

from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from conformal.encoding.cells import MISSING_BYTES
from conformal.estimators.factory import get_feature_names
from conformal.model import Model
from conformal.settings import EXACT_METHODS, MAX_EXACT_BATCH
from conformal.text import SPECIAL_LABELS
from conformal.validation import InputValidator, Names
from streamer.engine.errors import RecordRejectedError
from streamer.engine.events import ExampleArrived, LabelArrived, ObjectArrived
from streamer.engine.settings import EngineSettings

Labelled = TypeVar("Labelled", LabelArrived, ExampleArrived)


class RecordValidator(InputValidator):
    def __init__(self, model: Model, settings: EngineSettings) -> None:
        super().__init__(model, "the record")
        self._declared_names = get_feature_names(model.settings)
        self._batch_settings = settings.batch
        self._matches_names_exactly = self.requires_numbers or settings.semantics < 2
        self._special_labels = SPECIAL_LABELS if settings.semantics >= 2 else frozenset()

    def validate_object(
        self, event: ObjectArrived | ExampleArrived
    ) -> tuple[bytes, tuple[str, ...]]:
        """Return the features in the model's order, and the taxonomy's attribute values."""
        features, names, model = event.features, event.names or self._declared_names, self._model
        count = len(features) // 4
        schema = model.schema
        if names != schema.names and (event.names or count == schema.count):
            features = self._match_names(features, names)
        if count != schema.count and not (event.names and schema.names):
            self.check_feature_count(count)
        if features.endswith(MISSING_BYTES) or len(features) > 4 * (schema.count or count):
            features = self._trim_missing(features)
        if self.object_rules:
            self.check_objects(np.frombuffer(features, "<f4")[None], "the feature vector")
        if not self.attribute_names:
            return features, ()
        return features, self.select_attributes(event.attributes or {})

    def get_aligned_names(self, event: ObjectArrived | ExampleArrived) -> Names | None:
        """Return the names of the features that `validate_object` returned, and maybe more."""
        if event.names is None:
            return None
        return self.align_features(np.frombuffer(event.features, "<f4")[None], event.names)[1]

    def validate_label(self, event: Labelled) -> Labelled:
        """Return the event, with its label as the model spells it."""
        if event.label in self._special_labels:
            return replace(event, label=self.resolve_label(event.label))
        self.check_label(event.label)
        return event

    def validate_batch_size(self, size: int, open_size: int | None) -> None:
        """`open_size` is the size that an earlier member declared for the same batch."""
        if open_size not in (None, size):
            message = f"batch_size is {size}, but the batch was opened with {open_size}"
            raise RecordRejectedError("batch_size_conflict", message)
        if size > MAX_EXACT_BATCH and (method := self._batch_settings.method) in EXACT_METHODS:
            message = f"batch_size is {size}, but {method!r} takes at most {MAX_EXACT_BATCH}"
            raise RecordRejectedError("too_large", message)

    def _trim_missing(self, features: bytes) -> bytes:
        """Drop trailing missing values, so that a record's hash survives the schema's growth."""
        schema = self._model.schema
        known_count = schema.count or len(features) // 4
        if features.startswith(MISSING_BYTES * known_count):
            expected = ", ".join(f"{name[:40]!r}" for name in (schema.names or ())[:5])
            message = f"the record has no value for any known feature, such as {expected}"
            raise RecordRejectedError(
                "wrong_dimension", message if expected else "all the record's features are missing"
            )
        while len(features) > 4 * (schema.base_count or known_count):
            if not features.endswith(MISSING_BYTES):
                break
            features = features[:-4]
        return features

    def _match_names(self, features: bytes, names: Names | None) -> bytes:
        """A list matches named features only through `model.features`: a guess could be wrong."""
        model = self._model
        if names is None:
            mismatch = "its features are a list, and the model's have names"
        elif model.feature_names is None and (
            (model.trial_count and model.schema.count) or model.settings.image_shape
        ):
            mismatch = "its features have names, and the model's are a list"
        elif self._matches_names_exactly:
            return self.reorder_features(np.frombuffer(features, "<f4"), names).tobytes()
        else:
            return self.align_features(np.frombuffer(features, "<f4")[None], names)[0].tobytes()
        message = f"{mismatch}: set model.features to the list of names, in order"
        raise RecordRejectedError("wrong_dimension", message)
