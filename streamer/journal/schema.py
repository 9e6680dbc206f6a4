"""The stored schemas, in MessagePack. Add fields with defaults, and never change a stored name."""

import hashlib
from collections.abc import Iterator
from typing import Literal, Self, TypeVar

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from streamer.engine.events import Position
from streamer.engine.outputs import StepResult
from streamer.journal.partitions import to_offsets
from streamer.kafka.admin import Offsets, TopicPartition
from streamer.kafka.chunks import NewerFormatError

T = TypeVar("T")

NoteKind = Literal["expired-input", "divergence", "takeover", "import"]

encode = msgspec.msgpack.Encoder().encode
_encode_sorted = msgspec.msgpack.Encoder(order="deterministic").encode


def decode(data: bytes, schema: type[T]) -> T:
    """`data` has passed its checksum, so a mismatch means that a later release wrote it."""
    try:
        return msgspec.msgpack.decode(data, type=schema)
    except msgspec.DecodeError as error:
        raise NewerFormatError(f"this release can't decode the data ({error}): upgrade") from None


def compute_digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class Origin(Struct, frozen=True):
    """The values that a shard's first step fixes."""

    time_ms: int
    input_partitions: int  # of the objects topic
    learn_only_before_ms: int = field(default=0, name="quiet_before_ms")  # predict_from as a time
    learn_only_before: list[Position] = field(default=[], name="quiet_before")  # or as "latest"


class Note(Struct, frozen=True):
    """A loss that an operator accepted, a change of semantics, or an imported state."""

    kind: NoteKind
    message: str


class OffsetRange(Struct, array_like=True):
    partition: int
    offset: int
    count: int


class OutputDigests(Struct, array_like=True, frozen=True):
    identities: bytes  # of the predicted objects and the rejected records
    values: bytes  # of all outputs, except rejection messages

    @classmethod
    def from_result(cls, result: StepResult) -> Self:
        predicted = [[each.id for each in prediction.objects] for prediction in result.predictions]
        rejected = [rejection.event.source for rejection in result.rejections]
        reasons = [rejection.reason for rejection in result.rejections]
        values = _encode_sorted([result.predictions, rejected, reasons, result.outcomes])
        return cls(compute_digest(encode([predicted, rejected])), compute_digest(values))


class Step(Struct, omit_defaults=True, kw_only=True):
    """The last value of a step's transaction. The step's events are the value before it."""

    shard: int
    sequence: int  # from 0
    previous: bytes  # the digest of the previous step, as stored
    written_ms: int  # wall-clock time
    release: str
    semantics: int
    events: bytes  # their digest, as stored
    outputs: OutputDigests
    predictions_topic: str
    predictions: list[OffsetRange] = []  # of the prediction records, in send order
    dead_letter_topic: str = ""  # if the step wrote to it
    outcomes_topic: str = ""  # likewise
    decoding: str = ""  # from `compute_decoding_hash`
    positions: list[Position] = []  # the next offset of each input partition that advanced
    topic_ids: dict[str, str] = {}  # of inputs that are new to the shard
    origin: Origin | None = None
    notes: list[Note] = []
    other_outputs: list[Position] = []  # the first dead letter or outcome in each partition

    def get_first_offsets(self) -> Offsets:
        """Return the step's first offset in each output partition."""
        return to_offsets(self.other_outputs) | {
            TopicPartition(self.predictions_topic, each.partition): each.offset
            for each in reversed(self.predictions)
        }

    def iter_prediction_positions(self) -> Iterator[Position]:
        """Yield one position for each record of `build_prediction_records`."""
        for each in self.predictions:
            for offset in range(each.offset, each.offset + each.count):
                yield Position(self.predictions_topic, each.partition, offset)

    @property
    def rebases(self) -> bool:
        """Whether later steps start from another state than earlier steps produced when served."""
        return any(note.kind != "expired-input" for note in self.notes)


class Progress(Struct, frozen=True):
    """A shard's state between two steps, apart from its Engine."""

    shard: int
    sequence: int = 0  # of the next step
    previous_digest: bytes = field(default=b"", name="link")  # the next step's `previous`
    offset: int = 0  # in the journal, just past the last step
    size_bytes: int = 0  # of all events so far
    written_ms: int = 0
    release: str = ""
    semantics: int = 0
    rebased_at: int = 0  # the sequence after the last step that `rebases`
    positions: list[Position] = []
    topic_ids: dict[str, str] = {}
    origin: Origin | None = None

    def advance_past_step(self, step: Step, stored: bytes, offset: int, size_bytes: int) -> Self:
        """`step` was written as `stored`, ending at `offset`, with `size_bytes` of events."""
        origin = step.origin or self.origin
        positions = self.positions
        if recreated := step.topic_ids.keys() & self.topic_ids.keys():
            # Offsets of a deleted topic are invalid in the recreated one.
            assert origin is not None
            positions = [each for each in positions if each.topic not in recreated]
            valid = [each for each in origin.learn_only_before if each.topic not in recreated]
            origin = replace(origin, learn_only_before=valid)
        latest = {(each.topic, each.partition): each for each in (*positions, *step.positions)}
        return type(self)(
            self.shard,
            self.sequence + 1,
            compute_digest(stored),
            offset + 1,
            self.size_bytes + size_bytes,
            step.written_ms,
            step.release,
            step.semantics,
            self.sequence + 1 if step.rebases else self.rebased_at,
            list(latest.values()),
            self.topic_ids | step.topic_ids,
            origin,
        )


class Manifest(Struct, frozen=True):
    """Validates a checkpoint: it is committed with the state's last chunk."""

    progress: Progress
    retained: bool = field(name="lasting")  # for `audit.keep_days`; others only shorten recovery
    written_ms: int
    size_bytes: int
    first_offset: int
    end_offset: int


class InputBookmark(Struct):
    """The end of what was read from an input partition, and the last record before it."""

    is_examples: bool  # or else objects
    partition: int
    offset: int
    topic_id: str
    timestamp_ms: int = 0
    record_hash: int | None = None  # of its key and value


class CheckpointSource(Struct):
    """What a checkpoint file holds besides the Engine's state."""

    application: str
    shard: int
    shard_count: int
    bookmarks: list[InputBookmark]
