"""Checks that the topics exist, and that their configuration retains the required records."""

from collections.abc import Iterator

from streamer.check.finding import Finding, Level
from streamer.config.load import Config
from streamer.formats.display import format_count
from streamer.journal.output_ownership import check_output_ownership
from streamer.kafka.admin import ClusterAdmin, Topic
from streamer.kafka.clients import MAX_RECORD_BYTES
from streamer.kafka.topic_creation import (
    check_broker_count,
    choose_min_in_sync_replicas,
    choose_replication_factor,
)
from streamer.kafka.topics import describe_input_topics

_DAY_MS = 86_400_000


def check_inputs(admin: ClusterAdmin) -> Iterator[Finding]:
    names = admin.settings.input_topics
    topics = admin.describe_topics(names)
    for name in names:
        if name in topics:
            yield Finding("ok", name, format_count(topics[name].partition_count, "partition"))
        else:
            yield Finding("warning", name, "doesn't exist: `streamer run` would create it empty")
    if len(topics) == len(names):
        describe_input_topics(admin)  # Raises if the partitions don't fit kafka.shards.


def check_outputs(admin: ClusterAdmin, config: Config) -> Iterator[Finding]:
    names = [*config.kafka.output_topics, *config.kafka.internal_topics]
    topics = admin.describe_topics(names)
    replica_count = choose_replication_factor(admin)
    if missing := [name for name in names if name not in topics]:
        check_broker_count(admin, replica_count)
        message = f"will create {', '.join(missing)}, with {format_count(replica_count, 'replica')}"
        yield Finding("ok", "outputs", f"`streamer run` {message}")
    for name in filter(topics.__contains__, names):
        topic, topic_config = topics[name], admin.get_topic_config(name)
        partitions = format_count(topic.partition_count, "partition")
        yield from [
            *_check_config(name, topic_config, config),
            *_check_replication(topic, topic_config, replica_count),
        ] or [Finding("ok", name, f"{partitions}, {format_count(topic.replica_count, 'replica')}")]
    check_output_ownership(admin)


def _check_replication(
    topic: Topic, config: dict[str, str], expected_count: int
) -> Iterator[Finding]:
    name, replicas = topic.name, format_count(topic.replica_count, "replica")
    expected_in_sync = choose_min_in_sync_replicas(topic.replica_count)
    in_sync = int(config.get("min.insync.replicas", expected_in_sync))
    if topic.replica_count < expected_count:
        message = f"has {replicas}: raise that to {expected_count} with kafka-reassign-partitions"
        yield Finding("warning", name, message)
    elif in_sync != expected_in_sync and not 2 <= in_sync < topic.replica_count:
        risk = "lose records" if in_sync < expected_in_sync else "stop the service"
        message = (
            f"with {replicas} and min.insync.replicas={in_sync}, one broker's failure can {risk}: "
            f"set min.insync.replicas={expected_in_sync}"
        )
        yield Finding("warning", name, message)


def _check_config(name: str, topic: dict[str, str], config: Config) -> Iterator[Finding]:
    if not topic:
        yield Finding("warning", name, "its settings can't be read, so its retention is unknown")
        return
    settings, required_ms = config.kafka, config.audit.retention_ms
    internal, audited = name in settings.internal_topics, name == settings.predictions_topic
    if "compact" in topic["cleanup.policy"]:
        # Internal records and some dead letters have no key, which a compacted topic rejects.
        if internal or name == settings.dead_letter_topic:
            yield Finding("problem", name, "is compacted: set cleanup.policy=delete")
        elif audited:
            yield Finding("warning", name, "is compacted, which can remove what an audit needs")
    if (limit := int(topic["max.message.bytes"])) <= MAX_RECORD_BYTES:
        level: Level = "problem" if internal else "warning"
        yield Finding(level, name, f"max.message.bytes is {limit}: raise it to 1048576")
    retention_ms = int(topic["retention.ms"])
    if (internal or audited) and 0 <= retention_ms < required_ms:
        message = (
            f"its retention of {retention_ms / _DAY_MS:.3g} days is shorter than audit.keep_days, "
            f"{config.audit.keep_days:g}: set retention.ms={-1 if internal else required_ms}"
        )
        yield Finding("warning", name, message)
    elif internal and retention_ms >= 0:
        yield Finding(
            "warning", name, f"retention.ms={retention_ms} may delete state: set it to -1"
        )
    if (internal or audited) and (limit := int(topic["retention.bytes"])) >= 0:
        message = f"retention.bytes={limit} may delete records before audit.keep_days"
        yield Finding("warning", name, message)
