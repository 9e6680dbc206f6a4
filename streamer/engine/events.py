"""The Engine's input events.

The journal stores these structs as they are, so their tags and the order of their fields are part
of a stored format: add new fields at the end, with defaults.
"""

from typing import TypeAlias

from msgspec import Struct

from streamer.engine.settings import EngineSettings


class Position(Struct, frozen=True, gc=False):
    """A record's position in Kafka."""

    topic: str
    partition: int
    offset: int


class RawRecord(Struct, array_like=True, frozen=True, gc=False):
    """A record as it was sent, for its dead letter."""

    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]


class Envelope(Struct, array_like=True, frozen=True, gc=False):
    """What passes unchanged from an object's record to its prediction's."""

    key: bytes | None
    headers: list[tuple[str, bytes]]
    passthrough: bytes | None  # a JSON object


class InputEvent(Struct, array_like=True, gc=False):
    """One input record. `source` is its position in Kafka, or text such as "a.csv, line 7"."""

    id: str
    time_ms: int
    source: Position | str


class ObjectArrived(InputEvent, tag="object"):
    features: bytes  # a little-endian raw row, as in conformal.encoding.cells
    names: tuple[str, ...] | None = None  # of the features, in their order, if they have names
    attributes: dict[str, str] | None = None
    batch: str | None = None
    batch_size: int | None = None
    learn_only: bool = False  # not predicted, but learned once its label arrives
    categories: dict[str, str] | None = None  # by name: the text behind each category's code
    envelope: Envelope | None = None


class ExampleArrived(InputEvent, tag="example"):
    label: str
    features: bytes
    names: tuple[str, ...] | None = None
    attributes: dict[str, str] | None = None
    categories: dict[str, str] | None = None
    label_revision: int = 0  # 0 if the record has none
    calibrate: bool = True  # if False, the example only trains


class LabelArrived(InputEvent, tag="label"):
    label: str
    raw_record: RawRecord | None = None  # a label may be rejected long after its step
    size_bytes: int = 0  # of `raw_record`, which an export omits
    label_revision: int = 0  # 0 if the record has none
    calibrate: bool = True  # if False, the example only trains


class RetractionArrived(InputEvent, tag="retraction"):
    pass


class UnreadableArrived(InputEvent, tag="unreadable"):
    """A record that couldn't be decoded. The Engine rejects it, and ignores its time."""

    reason: str
    message: str


class SkippedArrived(InputEvent, tag="skipped"):
    """A valid record of a change stream that brings no object, label or retraction."""


class Tick(Struct, array_like=True, gc=False, tag="tick"):
    """The wall clock, while no input lags. Unlike a record's time, it is always trusted."""

    time_ms: int


class Reconfigured(Struct, array_like=True, tag="settings"):
    settings: EngineSettings


class FitSupplied(Struct, array_like=True, tag="fit"):
    """Under semantics 1: a fit from the original run, supplied so that it is not repeated."""

    name: str
    archive: bytes


class StateImported(Struct, array_like=True, tag="import"):
    """A shard's first event if it starts from a saved state. The Engine is built from `archive`."""

    archive: bytes


class ModelActivated(Struct, array_like=True, tag="activated"):
    """The packed result of a training request. It takes effect at this event's position."""

    request_id: str
    archive: bytes


class TrainingFailed(Struct, array_like=True, tag="training_failed"):
    request_id: str
    message: str


class EndOfInput(Struct, array_like=True, tag="end"):
    """Closes every open batch, and rejects every unmatched label."""


RecordEvent: TypeAlias = (
    ObjectArrived
    | ExampleArrived
    | LabelArrived
    | RetractionArrived
    | UnreadableArrived
    | SkippedArrived
)
Event: TypeAlias = (
    RecordEvent
    | Tick
    | Reconfigured
    | FitSupplied
    | ModelActivated
    | TrainingFailed
    | StateImported
    | EndOfInput
)
