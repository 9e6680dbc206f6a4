"""Creates and validates an application's topics."""

import logging

from streamer.config.kafka import KafkaSettings
from streamer.config.load import Config
from streamer.errors import NEW_APPLICATION_HINT, StateMismatchError
from streamer.kafka.admin import ClusterAdmin, Topic
from streamer.kafka.errors import KafkaRefusedError, KafkaUnavailableError
from streamer.kafka.topic_creation import create_topics

log = logging.getLogger(__name__)

_SIZE_CONFIG = {"max.message.bytes": 1_048_588}

# The service deletes old records itself, and small segments free their space sooner.
_INTERNAL_CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": -1,
    "retention.bytes": -1,
    "segment.ms": 86_400_000,
    "segment.bytes": 256 * 2**20,
    **_SIZE_CONFIG,
}


def create_input_topics(cluster: ClusterAdmin) -> None:
    """A missing input gets the other's partition count, or else one partition per shard."""
    settings = cluster.settings
    found = cluster.describe_topics(settings.input_topics)
    count = max([settings.shards, *(topic.partition_count for topic in found.values())])
    missing = [name for name in settings.input_topics if name not in found]
    create_topics(cluster, {name: (count, {}) for name in missing})


def prepare_topics(cluster: ClusterAdmin, config: Config) -> None:
    """Create missing topics, and refuse configurations that would lose data."""
    settings = config.kafka
    check_shard_count(cluster)
    create_input_topics(cluster)
    describe_input_topics(cluster)
    internal_counts = _get_partitions_per_shard(settings)
    output = {"cleanup.policy": "delete", **_SIZE_CONFIG}
    required: dict[str, tuple[int, dict[str, object]]] = {
        settings.predictions_topic: (1, output | {"retention.ms": config.audit.retention_ms}),
        settings.dead_letter_topic: (1, output),
        **({settings.outcomes_topic: (1, output)} if settings.outcomes_topic else {}),
        **{name: (count, _INTERNAL_CONFIG) for name, count in internal_counts.items()},
    }
    found = cluster.describe_topics(required)
    missing = {
        name: (per_shard * settings.shards, topic_config)
        for name, (per_shard, topic_config) in required.items()
        if name not in found
    }
    create_topics(cluster, missing)
    check_shard_count(cluster)
    for name in found.keys() & settings.internal_topics:
        _check_retention(name, cluster.get_topic_config(name))


def check_shard_count(cluster: ClusterAdmin) -> None:
    """Each shard has its own partitions of the internal topics, so kafka.shards is fixed."""
    settings = cluster.settings
    counts = _get_partitions_per_shard(settings)
    for name, topic in cluster.describe_topics(counts).items():
        if topic.partition_count != (expected := counts[name] * settings.shards):
            raise StateMismatchError(
                f"kafka.shards is {settings.shards}, which needs {expected} partitions in {name}, "
                f"but it has {topic.partition_count}: restore the setting, or "
                f"{NEW_APPLICATION_HINT}"
            )


def describe_input_topics(cluster: ClusterAdmin) -> tuple[Topic, Topic]:
    """Return the objects and examples topics, if they can be divided among the shards."""
    settings = cluster.settings
    found = cluster.describe_topics(settings.input_topics)
    if missing := [name for name in settings.input_topics if name not in found]:
        raise KafkaUnavailableError(f"the topic {missing[0]} doesn't exist")
    objects, examples = found[settings.objects_topic], found[settings.examples_topic]
    if settings.shards > 1 and not (
        settings.shards <= objects.partition_count == examples.partition_count
    ):
        raise StateMismatchError(
            f"kafka.shards = {settings.shards} needs the same number of partitions in both inputs, "
            f"at least {settings.shards}, so that a label reaches its object's shard; "
            f"{objects.name} has {objects.partition_count} and {examples.name} has "
            f"{examples.partition_count}"
        )
    return objects, examples


def _get_partitions_per_shard(settings: KafkaSettings) -> dict[str, int]:
    return {settings.checkpoints_topic: 2, settings.manifests_topic: 2, settings.journal_topic: 1}


def _check_retention(name: str, config: dict[str, str]) -> None:
    if "compact" in config.get("cleanup.policy", ""):
        raise KafkaRefusedError(f"{name} is compacted and loses state: set cleanup.policy=delete")
    if any(config.get(key, "-1") != "-1" for key in ("retention.ms", "retention.bytes")):
        log.warning(
            "the broker may delete state that is still needed: set the topic's retention.ms and "
            "retention.bytes to -1",
            extra={"topic": name},
        )
