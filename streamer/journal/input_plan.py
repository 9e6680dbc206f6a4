"""Compares the journal's input offsets with the current topics."""

from dataclasses import dataclass

from streamer.errors import NEW_APPLICATION_HINT, StateMismatchError
from streamer.journal.partitions import to_offsets
from streamer.journal.schema import Progress
from streamer.kafka.admin import ClusterAdmin, Offsets, Topic, TopicPartition, is_recreated
from streamer.kafka.topics import describe_input_topics


@dataclass(frozen=True)
class InputPlan:
    topics: tuple[Topic, Topic]
    start_offsets: Offsets
    data_loss: str | None  # describes the records that were deleted unread

    @property
    def topic_ids(self) -> dict[str, str]:
        return {topic.name: topic.id for topic in self.topics}


def plan_inputs(cluster: ClusterAdmin, progress: Progress) -> InputPlan:
    settings = cluster.settings
    topics = describe_input_topics(cluster)
    count = topics[0].partition_count
    if settings.shards > 1 and progress.origin and progress.origin.input_partitions != count:
        raise StateMismatchError(
            f"the inputs had {progress.origin.input_partitions} partitions and now have {count}, "
            f"which moves keys between shards: {NEW_APPLICATION_HINT}"
        )
    stored = to_offsets(progress.positions)
    starts: Offsets = {}
    losses = []
    for topic in {each.name: each for each in topics}.values():
        partitions = topic.get_partitions(progress.shard, settings.shards)
        log_starts = cluster.get_start_offsets(partitions)
        stored_id = progress.topic_ids.get(topic.name)
        if stored_id is None or is_recreated(stored_id, topic.id):
            starts |= log_starts
            if stored_id is not None:
                losses.append(f"{topic.name} was deleted and created again")
            continue
        for partition, end in cluster.get_end_offsets(partitions).items():
            expected = stored.get(partition, 0)
            starts[partition] = min(max(expected, log_starts[partition]), end)
            if starts[partition] != expected:
                losses.append(_describe_loss(partition, expected, starts[partition]))
    return InputPlan(topics, starts, "; ".join(losses) or None)


def _describe_loss(partition: TopicPartition, expected: int, start: int) -> str:
    name = f"{partition.topic}-{partition.partition}"
    if start < expected:
        return f"{name} was truncated to offset {start} after it had been read up to {expected}"
    return f"offsets {expected} to {start - 1} of {name} expired before they were read"
