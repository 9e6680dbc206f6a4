"""Commits a step. The numbers are those of "The commit" in docs/guarantees.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from streamer import __version__, failpoints
from streamer.config.kafka import KafkaSettings
from streamer.engine import SEMANTICS
from streamer.engine.events import Event
from streamer.engine.outputs import StepResult
from streamer.formats.output_records import build_outcome_records, build_prediction_records
from streamer.journal.partitions import get_journal_partition, to_offsets, to_positions
from streamer.journal.schema import (
    Note,
    OffsetRange,
    Origin,
    OutputDigests,
    Progress,
    Step,
    compute_digest,
    encode,
)
from streamer.kafka.admin import ClusterAdmin, Offsets, is_recreated
from streamer.kafka.chunks import ValueKind, commit_leading_chunks, send_chunks, split_into_chunks
from streamer.kafka.dead_letters import DeadLetter
from streamer.kafka.inputs import get_current_time_ms
from streamer.kafka.transactions import RecordMetadata, Transaction, TransactionalProducer


@dataclass
class PendingCommit:
    events: Sequence[Event]
    result: StepResult
    positions: Offsets = field(default_factory=dict)  # of the inputs, after the step
    dead_letters: Sequence[DeadLetter] = ()
    topic_ids: Mapping[str, str] = field(default_factory=dict)
    origin: Origin | None = None
    notes: Sequence[Note] = ()
    decoding: str = ""


def fence_shard(cluster: ClusterAdmin, shard: int) -> TransactionalProducer:
    """Become the shard's only writer. Read the journal after this, never before."""
    return TransactionalProducer(cluster, f"{cluster.settings.application}-shard-{shard}")


class JournalWriter:
    def __init__(
        self, settings: KafkaSettings, producer: TransactionalProducer, progress: Progress
    ) -> None:
        self.progress = progress
        self._settings = settings
        self._producer = producer
        self._partition = get_journal_partition(settings, progress.shard)
        self._has_sent_offsets = False

    def commit(self, pending: PendingCommit) -> None:
        """If this raises, the outcome is unknown until recovery reads the journal."""
        # 2. Encode everything before the transaction's timeout starts.
        events = encode(pending.events)
        step = self._build_step(pending, events)
        result, application = pending.result, self._settings.application
        predictions = list(chain.from_iterable(build_prediction_records(result, application)))
        outcome_records = build_outcome_records(result, application) if step.outcomes_topic else []
        # The first commit sends all offsets, since the group may have lost some: see markers.py.
        offsets = to_offsets(step.positions) if self._has_sent_offsets else pending.positions
        # 3. Commit the chunks that exceed one transaction, as those of a large fit do.
        _, chunks = commit_leading_chunks(self._producer, self._partition, ValueKind.EVENTS, events)

        def send_records(transaction: Transaction) -> Progress:
            # 4. Send the events, the outputs and the input offsets.
            send_chunks(transaction, self._partition, chunks)
            transaction.send_keyed(step.predictions_topic, predictions)
            transaction.send_keyed(step.outcomes_topic, outcome_records)
            for dead_letter in pending.dead_letters:
                transaction.send(step.dead_letter_topic, *dead_letter)
            if offsets:
                transaction.send_offsets(offsets)
            # 5. Wait for every acknowledgement, then send the step with the outputs' offsets.
            step.predictions = _to_ranges(transaction.flush()[len(chunks) :][: len(predictions)])
            step.other_outputs = [
                each
                for each in to_positions(transaction.first_offsets)
                if each.topic in (step.dead_letter_topic, step.outcomes_topic)
            ]
            stored = encode(failpoints.transform("journaling", step))
            send_chunks(transaction, self._partition, split_into_chunks(ValueKind.STEP, stored))
            last_offset = transaction.flush()[-1].offset
            return self.progress.advance_past_step(step, stored, last_offset, len(events))

        # 6. Commit, and 7. wait for the markers.
        self.progress = self._producer.commit(send_records)
        self._has_sent_offsets |= bool(offsets)

    def _build_step(self, pending: PendingCommit, events: bytes) -> Step:
        progress = self.progress
        topic_ids = {
            name: topic_id
            for name, topic_id in pending.topic_ids.items()
            if name not in progress.topic_ids or is_recreated(progress.topic_ids[name], topic_id)
        }
        committed = to_offsets(progress.positions)
        advanced = {
            partition: offset
            for partition, offset in pending.positions.items()
            if offset != committed.get(partition) or partition.topic in topic_ids
        }
        notes = list(pending.notes)
        if progress.sequence and progress.semantics != SEMANTICS:
            message = f"release {__version__} takes over from {progress.release}"
            notes.append(Note("takeover", message))
        return Step(
            shard=progress.shard,
            sequence=progress.sequence,
            previous=progress.previous_digest,
            written_ms=max(get_current_time_ms(), progress.written_ms),
            release=__version__,
            semantics=SEMANTICS,
            events=compute_digest(events),
            outputs=OutputDigests.from_result(pending.result),
            predictions_topic=self._settings.predictions_topic,
            dead_letter_topic=self._settings.dead_letter_topic if pending.dead_letters else "",
            outcomes_topic=(pending.result.outcomes and self._settings.outcomes_topic) or "",
            decoding=pending.decoding,
            positions=to_positions(advanced),
            topic_ids=topic_ids,
            origin=pending.origin,
            notes=notes,
        )


def _to_ranges(records: list[RecordMetadata]) -> list[OffsetRange]:
    ranges: list[OffsetRange] = []
    next_position = None
    for record in records:
        if (record.partition, record.offset) == next_position:
            ranges[-1].count += 1
        else:
            ranges.append(OffsetRange(record.partition, record.offset, 1))
        next_position = record.partition, record.offset + 1
    return ranges
