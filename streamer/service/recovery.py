"""Restores a shard's state and input positions from Kafka."""

import logging
from collections.abc import Callable

from streamer import failpoints
from streamer.config.kafka import parse_timestamp_ms
from streamer.errors import StreamerError
from streamer.journal.input_plan import InputPlan
from streamer.journal.partitions import to_positions
from streamer.journal.reader import JournalReader
from streamer.journal.replayer import JournalReplayer
from streamer.journal.schema import NoteKind, Origin, Step
from streamer.journal.transaction_recovery import HangingTransactionResolver
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.inputs import get_current_time_ms
from streamer.kafka.transactions import TransactionalProducer

log = logging.getLogger(__name__)


class AcceptanceRequiredError(StreamerError):
    """A guarantee is broken, and only an operator may resume the shard."""

    def __init__(self, shard: int, kind: NoteKind, problem: str) -> None:
        super().__init__(
            f"shard {shard} has stopped: {problem}. To resume anyway, and record that in the "
            f"journal, run with the same configuration: streamer accept {kind} --shard {shard}"
        )


class Recovery:
    """Loads the newest usable checkpoint. `replay_journal` applies the later entries."""

    def __init__(self, cluster: ClusterAdmin, shard: int) -> None:
        self.journal = JournalReader(cluster)
        start = self.journal.find_restore_point(shard)
        for cause in start.skipped_checkpoints:
            log.warning("skipped a checkpoint", extra={"shard": shard, "cause": cause})
        self.checkpoint = start.checkpoint
        self.skipped_checkpoint = bool(start.skipped_checkpoints)
        self.replayer = JournalReplayer(start)
        self._cluster = cluster
        self._shard = shard
        self._last_step: Step | None = None

    def replay_journal(
        self, end_offset: int, between_steps: Callable[[], None] = lambda: None
    ) -> None:
        for entry in self.journal.read_entries(self.replayer.progress, end_offset):
            failpoints.trigger("replaying")
            self.replayer.apply_entry(entry)
            self._last_step = entry.step
            between_steps()

    def resolve_and_replay(
        self, producer: TransactionalProducer, between_steps: Callable[[], None] = lambda: None
    ) -> None:
        """Resolve the hanging transaction of the writers that `producer` fenced, and replay."""
        resolver = HangingTransactionResolver(self._cluster, producer, self._shard)
        resolver.resolve_journal()
        self.replay_journal(self.journal.get_end_offset(self._shard), between_steps)
        resolver.resolve_outputs(self._last_step)


def resolve_start_position(cluster: ClusterAdmin, plan: InputPlan) -> Origin:
    """Convert `kafka.predict_from` to offsets or a timestamp that a restart preserves."""
    settings = cluster.settings
    now_ms, partition_count = get_current_time_ms(), plan.topics[0].partition_count
    if settings.predict_from == "earliest":
        return Origin(now_ms, partition_count)
    if settings.predict_from == "latest":
        objects = [each for each in plan.start_offsets if each.topic == settings.objects_topic]
        offsets = cluster.get_last_stable_offsets(objects)
        return Origin(now_ms, partition_count, learn_only_before=to_positions(offsets))
    start_ms = parse_timestamp_ms(settings.predict_from, now_ms)
    return Origin(now_ms, partition_count, learn_only_before_ms=start_ms)
