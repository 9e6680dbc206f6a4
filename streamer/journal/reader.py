"""The only reader of the journal, for recovery, audits and exports. It joins no group.

Find a RestorePoint, then pass `read_entries(point.progress)` to `JournalReplayer(point)`.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from streamer.engine.events import Event
from streamer.errors import StreamerError
from streamer.journal.partitions import get_checkpoint_partitions, get_journal_partition
from streamer.journal.schema import Manifest, Progress, Step, compute_digest, decode
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.chunks import CorruptDataError, StoredValue, ValueKind, reassemble_chunks
from streamer.kafka.errors import OffsetOutOfRangeError
from streamer.kafka.reader import read_partition


class JournalNotFoundError(StreamerError):
    """The application has never run on this cluster."""


class JournalExpiredError(StreamerError):
    """Required journal records or checkpoints have been deleted."""


@dataclass(frozen=True)
class JournalEntry:
    step: Step
    events: list[Event]  # the input of `Engine.step`, with the step's fits first
    offset: int  # of the step's last record
    progress: Progress  # after the step


@dataclass(frozen=True)
class Checkpoint:
    manifest: Manifest
    offset: int  # of the manifest

    @property
    def progress(self) -> Progress:
        return self.manifest.progress


@dataclass
class RestorePoint:
    """Where a replay starts: a checkpoint, or else the shard's first step."""

    progress: Progress
    checkpoint: Checkpoint | None = None
    archive: bytes | None = None  # the checkpoint's packed Engine state
    skipped_checkpoints: list[str] = field(default_factory=list)  # the error of each


def format_timestamp(time_ms: int) -> str:
    return datetime.fromtimestamp(time_ms / 1000, UTC).isoformat(timespec="milliseconds")


class JournalReader:
    def __init__(self, cluster: ClusterAdmin) -> None:
        self._cluster = cluster
        self._settings = settings = cluster.settings
        found = cluster.describe_topics(settings.internal_topics)
        if missing := [name for name in settings.internal_topics if name not in found]:
            raise JournalNotFoundError(
                f"the topic {missing[0]} doesn't exist: check kafka.application, which is "
                f"{settings.application}"
            )
        self.shard_count = found[settings.journal_topic].partition_count

    def get_last_stable_offset(self, shard: int) -> int:
        partition = get_journal_partition(self._settings, shard)
        return self._cluster.get_last_stable_offsets([partition])[partition]

    def get_end_offset(self, shard: int) -> int:
        """This includes uncommitted records."""
        partition = get_journal_partition(self._settings, shard)
        return self._cluster.get_end_offsets([partition])[partition]

    def list_checkpoints(self, shard: int) -> list[Checkpoint]:
        """Return those with a readable manifest, oldest first."""
        tiers = [get_checkpoint_partitions(self._settings, shard, each) for each in (True, False)]
        ends = self._cluster.get_last_stable_offsets(manifests for _, manifests in tiers)
        found = []
        for partition, end in ends.items():
            while True:
                first = self._cluster.get_start_offsets([partition])[partition]
                with suppress(OffsetOutOfRangeError):  # The shard's owner has just deleted some.
                    records = list(read_partition(self._settings, partition, first, end))
                    break
            for record in records:
                with suppress(CorruptDataError):
                    for value in reassemble_chunks([record]):
                        found.append(Checkpoint(decode(value.data, Manifest), value.last_offset))
        return sorted(found, key=lambda each: (each.progress.sequence, each.manifest.written_ms))

    def load_checkpoint(self, checkpoint: Checkpoint) -> bytes:
        """Return the packed state. Raise CorruptDataError, or OffsetOutOfRangeError if deleted."""
        manifest, shard = checkpoint.manifest, checkpoint.progress.shard
        partition, _ = get_checkpoint_partitions(self._settings, shard, manifest.retained)
        start, end = manifest.first_offset, manifest.end_offset
        if self._cluster.get_last_stable_offsets([partition])[partition] >= end:
            for value in reassemble_chunks(read_partition(self._settings, partition, start, end)):
                if (value.kind, len(value.data)) == (ValueKind.STATE, manifest.size_bytes):
                    return value.data
        raise CorruptDataError(f"offsets {start} to {end - 1} of {partition.topic} lack chunks")

    def find_restore_point(
        self, shard: int, before_ms: int | None = None, before_offset: int | None = None
    ) -> RestorePoint:
        """Return the latest point before every step at or after `before_ms` or `before_offset`."""
        checkpoints = self.list_checkpoints(shard)
        candidates = [
            each
            for each in checkpoints
            if (before_ms is None or each.progress.written_ms < before_ms)
            and (before_offset is None or each.progress.offset <= before_offset)
        ]
        return self._load_first_usable(shard, [*reversed(candidates), None], checkpoints)

    def find_earliest_restore_point(self, shard: int) -> RestorePoint:
        checkpoints = self.list_checkpoints(shard)
        return self._load_first_usable(shard, [None, *checkpoints], checkpoints)

    def read_entries(self, progress: Progress, end: int | None = None) -> Iterator[JournalEntry]:
        """Yield the steps after `progress`, up to `end` or the last stable offset.

        Raise CorruptDataError at the first step that fails a checksum or breaks the hash chain.
        """
        shard = progress.shard
        partition = get_journal_partition(self._settings, shard)
        end = self.get_last_stable_offset(shard) if end is None else end
        first = max(progress.offset, self._cluster.get_start_offsets([partition])[partition])
        try:
            if not _can_replay(first, progress):
                raise OffsetOutOfRangeError(f"{partition.topic} now begins at offset {first}")
            records = read_partition(self._settings, partition, first, end)
            yield from parse_entries(progress, reassemble_chunks(records))
        except OffsetOutOfRangeError as error:
            raise JournalExpiredError(f"shard {shard}'s journal was truncated: {error}") from None

    def _load_first_usable(
        self, shard: int, candidates: list[Checkpoint | None], checkpoints: list[Checkpoint]
    ) -> RestorePoint:
        """None among `candidates` stands for the shard's first step."""
        partition = get_journal_partition(self._settings, shard)
        first = self._cluster.get_start_offsets([partition])[partition]
        end = self.get_end_offset(shard)
        if checkpoints and checkpoints[-1].progress.offset > end:
            raise CorruptDataError(
                f"{partition.topic}-{shard} ends at offset {end}, before its newest checkpoint: "
                "the topic was deleted or truncated"
            )
        skipped: list[str] = []
        for candidate in candidates:
            progress = candidate.progress if candidate else Progress(shard)
            if _can_replay(first, progress):
                try:
                    archive = self.load_checkpoint(candidate) if candidate else None
                    return RestorePoint(progress, candidate, archive, skipped)
                except (CorruptDataError, OffsetOutOfRangeError) as error:
                    skipped.append(f"the checkpoint at step {progress.sequence}: {error}")
        later = [c for c in checkpoints if c not in candidates and _can_replay(first, c.progress)]
        loss = f"{partition.topic}-{shard} has lost the records before offset {first}"
        hint = "no checkpoint makes up for it"
        if later:
            hint = f"it can be replayed from {format_timestamp(later[0].progress.written_ms + 1)}"
        raise JournalExpiredError("; ".join([loss, *skipped, hint]))


def parse_entries(progress: Progress, values: Iterable[StoredValue]) -> Iterator[JournalEntry]:
    """Pair each step with its events, and verify the hash chain."""
    events: StoredValue | None = None
    for value in values:
        if value.kind == ValueKind.EVENTS:
            events = value
            continue
        prefix = f"shard {progress.shard}'s journal is broken at offset {value.last_offset}"
        if value.kind != ValueKind.STEP:
            raise CorruptDataError(f"{prefix}: expected a step, found value kind {value.kind}")
        step, expected = decode(value.data, Step), progress.sequence
        if (step.shard, step.sequence) != (progress.shard, expected):
            raise CorruptDataError(f"{prefix}: expected step {expected}, found {step.sequence}")
        if step.previous != progress.previous_digest:
            raise CorruptDataError(f"{prefix}: step {expected} breaks the hash chain")
        if events is None or compute_digest(events.data) != step.events:
            raise CorruptDataError(f"{prefix}: the events don't match step {expected}'s digest")
        progress = progress.advance_past_step(step, value.data, value.last_offset, len(events.data))
        yield JournalEntry(step, decode(events.data, list[Event]), value.last_offset, progress)
        events = None


def _can_replay(start_offset: int, progress: Progress) -> bool:
    # The offset after a step holds its transaction's marker, which isn't needed.
    return start_offset <= progress.offset + (progress.sequence > 0)
