"""The shards that this worker owns: the consumer group assigns it the journal's partitions.

The consumer has its own thread, so a long step loses no shard, and no join is lost between two
short polls. A rebalance revokes nothing until it completes, so retained shards keep serving.
Fencing, not timing, prevents two owners from both committing.
"""

import logging
import threading
from collections.abc import Collection

from kafka import ConsumerRebalanceListener, KafkaConsumer
from kafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor

from streamer.config.kafka import KafkaSettings
from streamer.kafka import clients
from streamer.kafka.admin import ClusterAdmin, TopicPartition
from streamer.kafka.errors import KafkaUnavailableError, translate_errors
from streamer.kafka.transactions import run_in_background

log = logging.getLogger(__name__)

_POLL_MS = 250


class GroupMembership(ConsumerRebalanceListener):  # type: ignore[misc]
    """`shards` is None until the group is joined. `future` holds the thread's error."""

    def __init__(self, settings: KafkaSettings) -> None:
        self.shards: frozenset[int] | None = None
        self._settings = settings
        self._member = ""
        self._stop_event = threading.Event()
        self.future = run_in_background("membership", self._poll_with_retries)

    def leave_group(self) -> None:
        self._stop_event.set()

    def owns_shard(self, shard: int, cluster: ClusterAdmin) -> bool:
        """Query the coordinator: after a suspension, `shards` is stale."""
        return shard in cluster.get_assigned_partitions(self._settings.workers_group, self._member)

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        pass

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        # This runs on the client's I/O thread, so it must not block.
        self._consumer.pause(*assigned)
        self._member = self._consumer.group_metadata().member_id
        self.shards = frozenset(partition.partition for partition in assigned)

    def _poll_with_retries(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._join_and_poll()
            except KafkaUnavailableError as error:
                log.warning("joining the group again", extra={"cause": str(error)})
                self._stop_event.wait(1)

    def _join_and_poll(self) -> None:
        session_ms = round(self._settings.session_timeout_seconds * 1000)
        self._consumer: KafkaConsumer = clients.create_consumer(
            self._settings,
            group_id=self._settings.workers_group,
            partition_assignment_strategy=[StickyPartitionAssignor],
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=min(session_ms // 6, 1_000),
            max_poll_interval_ms=max(session_ms, 30_000),
            auto_offset_reset="latest",  # The partitions stay paused: nothing is ever read.
        )
        with translate_errors("join the group"):
            try:
                self._consumer.subscribe([self._settings.journal_topic], listener=self)
                # A leader that doesn't know the topic yet would assign nothing.
                self._consumer.partitions_for_topic(self._settings.journal_topic)
                while not self._stop_event.is_set():
                    self._consumer.poll(_POLL_MS)
            finally:
                self._consumer.close(autocommit=False, timeout_ms=1_000)
