"""Creates topics with replication, omitting the optional settings that a cluster refuses."""

import logging
from collections.abc import Mapping

from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.errors import KafkaRefusedError, TopicSettingsRefusedError

log = logging.getLogger(__name__)

_MAX_DEFAULT_REPLICAS = 3
_BROKER_DEFAULT = -1
_MIN_IN_SYNC_KEY = "min.insync.replicas"

# Serverless services manage these themselves. Each attempt omits more.
_SEGMENT_KEYS = ("segment.ms", "segment.bytes")
_OMITTED_KEYS = ((), _SEGMENT_KEYS, (*_SEGMENT_KEYS, _MIN_IN_SYNC_KEY))

TopicSpecs = Mapping[str, tuple[int, Mapping[str, object]]]  # (partition count, config) by name


def choose_replication_factor(cluster: ClusterAdmin) -> int:
    configured, broker_count = cluster.settings.replication_factor, cluster.get_broker_count()
    return configured or min(broker_count, _MAX_DEFAULT_REPLICAS)


def check_broker_count(cluster: ClusterAdmin, replica_count: int) -> None:
    if replica_count > (broker_count := cluster.get_broker_count()):
        raise KafkaRefusedError(
            f"kafka.replication_factor is {replica_count}, but the number of running brokers is "
            f"{broker_count}: lower it, or remove it"
        )


def choose_min_in_sync_replicas(replica_count: int) -> int:
    """Require two copies of a write, if that still tolerates one broker's failure."""
    return 2 if replica_count >= 3 else 1


def create_topics(cluster: ClusterAdmin, topics: TopicSpecs) -> None:
    if not topics:
        return
    replica_count = choose_replication_factor(cluster)
    check_broker_count(cluster, replica_count)
    for name, (partition_count, config) in topics.items():
        config = {**config, _MIN_IN_SYNC_KEY: choose_min_in_sync_replicas(replica_count)}
        _create_topic(cluster, name, partition_count, replica_count, config)
    cluster.wait_for_topics(list(topics))


def _create_topic(
    cluster: ClusterAdmin,
    name: str,
    partition_count: int,
    replica_count: int,
    config: Mapping[str, object],
) -> None:
    attempts = [(replica_count, keys) for keys in _OMITTED_KEYS]
    if cluster.settings.replication_factor is None:
        attempts.append((_BROKER_DEFAULT, _OMITTED_KEYS[-1]))
    for index, (replicas, omitted) in enumerate(attempts):
        accepted = {key: value for key, value in config.items() if key not in omitted}
        try:
            cluster.create_topic(name, partition_count, replicas, accepted)
        except TopicSettingsRefusedError:
            if index == len(attempts) - 1:
                raise
            continue
        fields: dict[str, object] = {"topic": name, "partitions": partition_count}
        fields["replicas"] = "default" if replicas == _BROKER_DEFAULT else replicas
        if omitted_keys := sorted(config.keys() - accepted.keys()):
            fields["omitted"] = omitted_keys
        log.info("created a topic", extra=fields)
        return
