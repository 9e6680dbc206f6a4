"""Admin requests for topics, offsets and groups. No response is cached."""

import copy
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from kafka import OffsetSpec, TopicPartition, errors
from kafka.admin import ConfigResource

from streamer.backoff import ExponentialBackoff
from streamer.config.kafka import KafkaSettings
from streamer.kafka.clients import create_admin_client
from streamer.kafka.compat.batches import read_batch
from streamer.kafka.errors import translate_errors
from streamer.kafka.records import Record

__all__ = ["ClusterAdmin", "Offsets", "OpenTransaction", "Topic", "TopicPartition", "is_recreated"]

T = TypeVar("T")
Offsets = dict[TopicPartition, int]


@dataclass(frozen=True)
class Topic:
    name: str
    id: str  # changes when the topic is recreated; empty if the broker has no topic ids
    partition_count: int
    replica_count: int = field(default=1, compare=False)  # the minimum over the partitions

    def get_partitions(self, shard: int = 0, shard_count: int = 1) -> list[TopicPartition]:
        indices = range(shard, self.partition_count, shard_count)
        return [TopicPartition(self.name, index) for index in indices]


class OpenTransaction(NamedTuple):
    first_offset: int  # in one partition
    producer_id: int
    epoch: int
    coordinator_epoch: int


class ClusterAdmin:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self.client = create_admin_client(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()

    def with_timeout(self, seconds: float) -> Self:
        """Return a view that shares the client, and retries for at most `seconds`."""
        view = copy.copy(self)
        view.settings = self.settings.model_copy(update={"connect_timeout_seconds": seconds})
        return view

    def describe_topics(self, names: Iterable[str]) -> dict[str, Topic]:
        """Topics that don't exist are omitted."""

        def request_topics(names: list[str]) -> dict[str, Topic]:
            return {
                each["name"]: _parse_topic(each)
                for each in self.client.describe_topics(names)
                if _check_result(each, ignored=errors.UnknownTopicOrPartitionError)
            }

        return self.call_with_retries("describe the topics", request_topics, list(names))

    def list_topic_names(self) -> set[str]:
        """Return the topics that the principal may describe."""
        return set(self.call_with_retries("list the topics", self.client.list_topics))

    def get_broker_count(self) -> int:
        """Return the number of running brokers."""
        return len(self.call_with_retries("list the brokers", self.client.list_brokers))

    def create_topic(
        self, name: str, partition_count: int, replica_count: int, config: Mapping[str, object]
    ) -> None:
        """Do nothing if the topic exists. Call `wait_for_topics` before using it."""
        request = {
            "num_partitions": partition_count,
            "replication_factor": replica_count,
            "configs": {key: str(value) for key, value in config.items()},
        }

        def send_request() -> None:
            (result,) = self.client.create_topics({name: request}, raise_errors=False)["topics"]
            _check_result(result, ignored=errors.TopicAlreadyExistsError)

        self.call_with_retries(f"create {name}", send_request)

    def wait_for_topics(self, names: list[str]) -> None:
        for call in (self.client.wait_for_topics, self.client.require_topics_on_every_broker):
            self.call_with_retries(f"create {', '.join(names)}", call, names)

    def read_records_backwards(self, partition: TopicPartition) -> Iterator[Record]:
        """Yield the newest record first, uncommitted and aborted ones included."""
        start = self.get_start_offsets([partition])[partition]
        offset, operation = self.get_end_offsets([partition])[partition] - 1, f"read {partition[0]}"
        while offset >= start:
            batch = self.call_with_retries(operation, self.client.fetch_batch, partition, offset)
            # After compaction, the batch can begin after the requested offset.
            if batch.base_offset <= offset and not batch.is_control_batch:
                yield from reversed(read_batch(partition.topic, partition.partition, batch))
            offset = min(offset, batch.base_offset) - 1

    def get_topic_config(self, name: str) -> dict[str, str]:
        """The result is empty without the permission to describe configs."""
        resources, call = [ConfigResource("topic", name)], self.client.describe_configs
        response = self.call_with_retries(f"describe {name}", call, resources, config_filter="all")
        return {key: entry["value"] for key, entry in response["topic"][name].items()}

    def get_start_offsets(self, partitions: Iterable[TopicPartition]) -> Offsets:
        return self._list_offsets(partitions, OffsetSpec.EARLIEST)

    def get_end_offsets(self, partitions: Iterable[TopicPartition]) -> Offsets:
        """These include open transactions."""
        return self._list_offsets(partitions, OffsetSpec.LATEST)

    def get_last_stable_offsets(self, partitions: Iterable[TopicPartition]) -> Offsets:
        """These stop at the first open transaction."""
        return self._list_offsets(partitions, OffsetSpec.LATEST, "read_committed")

    def get_offsets_for_time(self, partitions: Iterable[TopicPartition], time_ms: int) -> Offsets:
        """Return the first offset at or after `time_ms`, at most the last stable offset."""
        ends = self.get_last_stable_offsets(partitions)
        found = self._list_offsets(ends, max(time_ms, 0))
        return {each: found[each] if 0 <= found[each] < end else end for each, end in ends.items()}

    def list_open_transactions(
        self, partitions: Collection[TopicPartition]
    ) -> list[tuple[TopicPartition, OpenTransaction]]:
        """Unlike listing offsets, this needs the Read permission."""
        call = self.client.describe_producers
        states = self.call_with_retries("describe producers", call, partitions)
        return [
            (key, OpenTransaction(first, p.producer_id, p.producer_epoch, p.coordinator_epoch))
            for key, state in states.items()
            for p in state.active_producers
            if (first := p.current_transaction_start_offset) >= 0
        ]

    def delete_records_before(self, partition: TopicPartition, offset: int) -> None:
        operation = f"delete old records of {partition.topic}"
        self.call_with_retries(operation, self.client.delete_records, {partition: offset})

    def get_assigned_partitions(self, group: str, member_id: str) -> set[int]:
        """Return the coordinator's assignment, which is empty during a rebalance."""
        groups = self.call_with_retries("describe the group", self.client.describe_groups, [group])
        return {
            partition
            for member in groups[group]["members"]
            if member["member_id"] == member_id and groups[group]["group_state"] == "Stable"
            for topic in member["member_assignment"]["assigned_partitions"]
            for partition in topic["partitions"]
        }

    def call_with_retries(
        self, operation: str, function: Callable[..., T], *args: Any, **kwargs: Any
    ) -> T:
        """Retry through a leader change or stale metadata, for `connect_timeout_seconds`."""
        deadline = time.monotonic() + self.settings.connect_timeout_seconds
        backoff = ExponentialBackoff(initial_seconds=0.025, max_seconds=0.1)
        with translate_errors(operation):
            while True:
                try:
                    return function(*args, **kwargs)
                except (errors.RetriableError, errors.UnknownBrokerIdError):
                    if time.monotonic() > deadline:
                        raise
                    self.client.request_metadata_update()  # or it misses a restarted broker
                    time.sleep(backoff.get_next_delay())

    def _list_offsets(
        self, partitions: Iterable[TopicPartition], spec: int, isolation: str = "read_uncommitted"
    ) -> Offsets:
        request, call = dict.fromkeys(partitions, spec), self.client.list_partition_offsets
        results = self.call_with_retries("list offsets", call, request, isolation)
        return {partition: result.offset for partition, result in results.items()}


def _parse_topic(result: Mapping[str, Any]) -> Topic:
    partitions, topic_id = result["partitions"], str(result.get("topic_id") or "")
    replica_count = min((len(each["replica_nodes"]) for each in partitions), default=1)
    has_id = bool(topic_id.strip("0-"))
    return Topic(result["name"], topic_id if has_id else "", len(partitions), replica_count)


def is_recreated(old_id: str, new_id: str) -> bool:
    """An id that appears or disappears, as in a broker's upgrade, is no evidence."""
    return bool(old_id and new_id and old_id != new_id)


def _check_result(result: Mapping[str, Any], ignored: type[Exception]) -> bool:
    """Return whether a topic's `result` succeeded. Raise any error but `ignored`."""
    error = errors.for_code(result["error_code"])
    if error not in (errors.NoError, ignored):
        raise error(result.get("error_message") or result["name"])
    return error is errors.NoError
