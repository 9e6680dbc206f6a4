"""Ends a shard's last transaction the same way in every partition where its marker was lost.

No transaction begins before the previous one has all its markers, so only one can hang. The rules
("A lost marker" in docs/guarantees.md) can be reapplied after a crash at any point. They never
abort a step that Kafka reported as committed: its owner may be alive, and checkpoint it.
"""

import logging
from collections.abc import Collection

from streamer.journal.partitions import get_journal_partition
from streamer.journal.reader import JournalExpiredError
from streamer.journal.schema import Step, decode
from streamer.kafka.admin import ClusterAdmin, TopicPartition
from streamer.kafka.chunks import ValueKind, reassemble_chunks, skip_continuation_chunks
from streamer.kafka.errors import KafkaUnavailableError
from streamer.kafka.markers import HangingTransactions, format_partitions
from streamer.kafka.transactions import TransactionalProducer

log = logging.getLogger(__name__)


class HangingTransactionResolver:
    """Use it after fencing. After an abort it raises KafkaUnavailableError: fence again."""

    def __init__(self, cluster: ClusterAdmin, producer: TransactionalProducer, shard: int) -> None:
        self._cluster = cluster
        self._producer = producer
        self._markers = producer.markers
        self._journal = get_journal_partition(cluster.settings, shard)

    def resolve_journal(self) -> None:
        in_journal = self._markers.find_hanging_transactions([self._journal])
        if not in_journal:
            return
        start = in_journal[self._journal].first_offset
        records = self._markers.read_transaction_records(self._journal, start)
        values = reassemble_chunks(skip_continuation_chunks(records))
        steps = (decode(value.data, Step) for value in values if value.kind == ValueKind.STEP)
        step = next(steps, None)
        hanging = self._find_in_outputs(step) | in_journal  # The journal is resolved last.
        # The step's record is sent after all other records, and before the commit request.
        is_committed = step is not None and not self._was_aborted(step, hanging)
        self._write_markers(hanging, committed=hanging.keys() if is_committed else ())

    def resolve_outputs(self, last: Step | None) -> None:
        """`last` is the newest step, or None if a checkpoint proves it fully marked."""
        hanging = self._find_in_outputs(last)
        offsets = last.get_first_offsets() if last else {}
        committed = [each for each in hanging if offsets.get(each) == hanging[each].first_offset]
        self._write_markers(hanging, committed)

    def _find_in_outputs(self, step: Step | None) -> HangingTransactions:
        """Include the step's own topics: the settings may have changed since."""
        written = [topic for topic, _ in step.get_first_offsets()] if step else []
        topics = self._cluster.describe_topics({*self._cluster.settings.output_topics, *written})
        partitions = [each for topic in topics.values() for each in topic.get_partitions()]
        return self._markers.find_hanging_transactions(partitions)

    def _was_aborted(self, step: Step, hanging: HangingTransactions) -> bool:
        offsets = step.get_first_offsets()
        marked = [partition for partition in offsets if partition not in hanging]
        existing = self._cluster.describe_topics({partition.topic for partition in marked})
        for partition in marked:
            if partition.topic in existing:
                is_committed = self._markers.is_committed(partition, offsets[partition])
                if is_committed is not None:
                    return not is_committed
        if marked:
            raise JournalExpiredError(
                f"step {step.sequence} hangs in shard {step.shard}'s journal, and the marker that "
                f"records whether it was published is gone from {format_partitions(marked)}: see "
                '"A lost marker" in docs/guarantees.md'
            )
        return False

    def _write_markers(
        self, hanging: HangingTransactions, committed: Collection[TopicPartition]
    ) -> None:
        for partition in committed:
            self._markers.write_commit_marker(partition, hanging[partition])
            fields = {"shard": self._journal.partition, "partition": format_partitions([partition])}
            log.warning("wrote a commit marker that Kafka lost", extra=fields)
        if aborted := hanging.keys() - set(committed):
            self._producer.abort_hanging_transactions(aborted)
            names = format_partitions(aborted)
            raise KafkaUnavailableError(f"aborted a hanging transaction in {names}: start again")
