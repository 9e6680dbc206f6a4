"""A shard's partitions of the internal topics, and conversions of stored offsets."""

from collections.abc import Iterable

from streamer.config.kafka import KafkaSettings
from streamer.engine.events import Position
from streamer.kafka.admin import Offsets, TopicPartition


def get_journal_partition(settings: KafkaSettings, shard: int) -> TopicPartition:
    return TopicPartition(settings.journal_topic, shard)


def get_checkpoint_partitions(
    settings: KafkaSettings, shard: int, retained: bool
) -> list[TopicPartition]:
    """Return [states, manifests]. Kafka deletes only prefixes, so each tier has its own."""
    topics = settings.checkpoints_topic, settings.manifests_topic
    return [TopicPartition(topic, 2 * shard + (0 if retained else 1)) for topic in topics]


def to_offsets(positions: Iterable[Position]) -> Offsets:
    return {TopicPartition(each.topic, each.partition): each.offset for each in positions}


def to_positions(offsets: Offsets) -> list[Position]:
    return [Position(topic, index, offset) for (topic, index), offset in offsets.items()]
