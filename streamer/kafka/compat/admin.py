"""The requests that KafkaAdminClient has no method for."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kafka import KafkaAdminClient, TopicPartition, errors
from kafka.protocol.consumer import FetchRequest
from kafka.protocol.metadata import MetadataRequest
from kafka.protocol.producer.transaction import WriteTxnMarkersRequest
from kafka.record import MemoryRecords

from streamer.kafka.errors import KafkaUnavailableError


class AdminClient(KafkaAdminClient):  # type: ignore[misc]
    def request_metadata_update(self) -> None:
        self._manager.cluster.request_update()

    def list_brokers(self) -> list[Any]:
        """The client's `describe_cluster` raises KeyError on Kafka 3.6."""
        return list(self._manager.run(self._get_cluster_metadata, [])["brokers"])

    def require_topics_on_every_broker(self, names: list[str]) -> None:
        """Brokers learn of a new topic at different times, and any of them may be asked next."""
        topics = [MetadataRequest.MetadataRequestTopic(name=name) for name in names]

        async def send_request(node_id: int) -> Any:
            request = MetadataRequest(topics=topics, allow_auto_topic_creation=False)
            return await self._manager.send(request, node_id=node_id)

        for broker in list(self._manager.cluster.brokers()):
            with suppress(errors.KafkaConnectionError, errors.NodeNotReadyError):
                for topic in self._manager.run(send_request, broker.node_id).topics:
                    if topic.error_code:
                        raise errors.for_code(topic.error_code)(topic.name)

    def write_commit_marker(
        self, partition: TopicPartition, producer_id: int, epoch: int, coordinator_epoch: int
    ) -> None:
        topic, index = partition
        marker = (producer_id, epoch, True, [(topic, [index])], coordinator_epoch)
        request = WriteTxnMarkersRequest(markers=[marker], max_version=1)
        self._send_to_leader(partition, request, lambda response: response.markers[0].topics)

    def fetch_batches(
        self, partition: TopicPartition, offset: int, producer_id: int
    ) -> tuple[list[Any], int]:
        """Return the producer's batches in one fetch, markers included, and the next offset."""
        if not (batches := self._fetch(partition, offset, 2**20)):
            return [], offset
        next_offset = batches[-1].next_offset
        return [batch for batch in batches if batch.producer_id == producer_id], next_offset

    def fetch_batch(self, partition: TopicPartition, offset: int) -> Any:
        """Return the first batch that ends after `offset`."""
        if not (batches := self._fetch(partition, offset, 1)):
            raise errors.RequestTimedOutError("throttled by a quota")
        return batches[0]

    def _fetch(self, partition: TopicPartition, offset: int, max_bytes: int) -> list[Any]:
        """The first batch is returned whole, even if it exceeds `max_bytes`."""
        (topic, index), entry = partition, FetchRequest.FetchTopic
        part = entry.FetchPartition(
            partition=index, fetch_offset=offset, partition_max_bytes=max_bytes
        )
        # Version 12 is the last that identifies topics by name.
        request = FetchRequest(topics=[entry(topic=topic, partitions=[part])], max_version=12)
        result = self._send_to_leader(partition, request, lambda response: response.responses)
        if result is None:  # Throttled by a quota: the client delays its next request.
            return []
        batches = list(MemoryRecords(result.records))
        if not batches or not all(batch.validate_crc() for batch in batches):
            raise KafkaUnavailableError(f"Kafka failed to fetch offset {offset} of {topic}-{index}")
        return batches

    def _send_to_leader(
        self, partition: TopicPartition, request: Any, get_topics: Callable[[Any], Any]
    ) -> Any:
        async def send_request() -> Any:
            (leader,) = await self._async_get_leader_for_partitions([partition])
            return await self._manager.send(request, node_id=leader)

        if not (topics := get_topics(self._manager.run(send_request))):
            return None
        (result,) = topics[0].partitions
        if result.error_code:
            raise errors.for_code(result.error_code)
        return result
