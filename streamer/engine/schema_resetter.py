"""Lets the features' count and names change while the model has no example.

The schema follows the latest record until then. Predictions that are pending at a change keep the
names of their own features, and are validated again when their labels arrive.
"""

from collections.abc import Callable
from itertools import chain

from conformal.encoding.cells import MISSING_BYTES
from conformal.estimators.factory import get_feature_count
from conformal.model import Model
from streamer.engine.batcher import Batcher
from streamer.engine.events import ExampleArrived, ObjectArrived
from streamer.engine.operation_buffer import OperationBuffer
from streamer.engine.state.object_store import ObjectStateStore
from streamer.engine.state.prediction_buffer import PredictionBuffer
from streamer.engine.state.schema import ObjectState


class SchemaResetter:
    def __init__(
        self,
        model: Model,
        store: ObjectStateStore,
        operations: OperationBuffer,
        batcher: Batcher,
        pending: PredictionBuffer,
        before_reset: Callable[[], None],
    ) -> None:
        """`before_reset` must close the open batches, whose members have the old form."""
        self.is_reset = False  # until the next accepted record sets the base columns
        self._model, self._store, self._operations = model, store, operations
        self._batcher, self._pending, self._before_reset = batcher, pending, before_reset

    def reset_if_different(self, event: ObjectArrived | ExampleArrived) -> None:
        """Call it only while no example is stored."""
        schema, names = self._model.schema, event.names
        if schema.count is None or get_feature_count(self._model.settings) is not None:
            return
        if names is None or schema.names is None:
            differs = names != schema.names or len(event.features) != 4 * schema.count
        elif self._batcher.open:  # Overlapping names aren't worth closing a batch for.
            differs = set(names).isdisjoint(schema.names)
        else:
            differs = names != schema.names and set(names) != set(schema.names)
        if differs and self.can_reset():
            self.detach_objects()
            self._model.reset_features()

    def can_reset(self) -> bool:
        """An open batch with a label would give the model an example as it closes."""
        members = (member for batch in self._batcher.open.values() for member in batch.members)
        return not self._store.examples and not any(each.state.early_label for each in members)

    def detach_objects(self) -> None:
        """Make every object independent of the schema, which the caller then resets."""
        self._before_reset()
        self._operations.flush()
        names, pending = self._model.schema.names or (), self._pending
        for state in chain(reversed(pending.newest.values()), reversed(pending.sample.values())):
            if state.feature_names is not None:
                break  # An earlier reset has reached the older ones.
            self._store.set_features(state, state.features or b"", names)
        self.is_reset = True


def rebuild_object(state: ObjectState, attribute_names: tuple[str, ...]) -> ObjectArrived:
    """Return an event with a detached object's features. Its attributes are placeholders."""
    features, names = state.features or b"", state.feature_names or None
    features += MISSING_BYTES * (len(names or ()) - len(features) // 4)
    return ObjectArrived(state.id, 0, "", features, names, dict.fromkeys(attribute_names, ""))
