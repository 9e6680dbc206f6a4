"""The file of `streamer checkpoint --out`: a shard's state, and its position in the inputs."""

from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_intdigest

from conformal.archive import (
    ArchiveError,
    decode_from_array,
    encode_as_array,
    pack_state,
    unpack_state,
)
from conformal.arrays import State
from streamer.errors import ConfigError
from streamer.journal.partitions import to_offsets
from streamer.journal.schema import CheckpointSource, InputBookmark, Progress, encode
from streamer.kafka.admin import ClusterAdmin, Offsets, Topic, TopicPartition
from streamer.kafka.reader import read_partition
from streamer.kafka.records import Record

_SOURCE_KEY = "source"
_MAX_MARKER_COUNT = 1_000  # offsets without records that may follow the last record read


@dataclass(frozen=True)
class CheckpointFile:
    path: Path
    source: CheckpointSource
    state: State


def pack_checkpoint_file(
    cluster: ClusterAdmin, state: State, progress: Progress, shard_count: int
) -> bytes:
    settings, bookmarks = cluster.settings, []
    offsets = to_offsets(progress.positions)
    topics = cluster.describe_topics(settings.input_topics)
    for (topic, index), offset in offsets.items():
        if topic in topics:
            partition, is_examples = TopicPartition(topic, index), topic == settings.examples_topic
            start = max(
                cluster.get_start_offsets([partition])[partition], offset - _MAX_MARKER_COUNT
            )
            bookmark = InputBookmark(is_examples, index, offset, progress.topic_ids[topic])
            for record in read_partition(settings, partition, start, offset):
                bookmark.timestamp_ms, bookmark.record_hash = (
                    record.timestamp_ms,
                    _hash_record(record),
                )
            bookmarks.append(bookmark)
    source = CheckpointSource(settings.application, progress.shard, shard_count, bookmarks)
    return pack_state(state | {_SOURCE_KEY: encode_as_array(source)})


def read_checkpoint_file(path: Path) -> CheckpointFile:
    try:
        state = unpack_state(path.read_bytes())
    except (OSError, ArchiveError) as error:
        raise ConfigError(f"--from-checkpoint {path}: {error}") from None
    if _SOURCE_KEY not in state:
        raise ConfigError(
            f"--from-checkpoint {path} has a model, but no ids or pending predictions: "
            "save it with `streamer checkpoint --out`, without --model-only"
        )
    return CheckpointFile(path, decode_from_array(state.pop(_SOURCE_KEY), CheckpointSource), state)


def locate_bookmarks(
    cluster: ClusterAdmin, topics: tuple[Topic, Topic], bookmarks: list[InputBookmark]
) -> Offsets:
    """Return the next offset of each partition that is the bookmarked one, or a copy of it."""
    offsets: Offsets = {}
    for bookmark in bookmarks:
        topic = topics[bookmark.is_examples]
        partition = TopicPartition(topic.name, bookmark.partition)
        if topic.id and topic.id == bookmark.topic_id:
            offsets[partition] = bookmark.offset
        elif bookmark.record_hash is not None and bookmark.partition < topic.partition_count:
            offsets |= _find_copied_record(cluster, partition, bookmark)
    return offsets


def _find_copied_record(
    cluster: ClusterAdmin, partition: TopicPartition, bookmark: InputBookmark
) -> Offsets:
    """A copy of a topic has other offsets, but the same timestamps, keys and values."""
    start = cluster.get_offsets_for_time([partition], bookmark.timestamp_ms)[partition]
    end = cluster.get_last_stable_offsets([partition])[partition]
    for record in read_partition(cluster.settings, partition, start, end):
        if (
            record.timestamp_ms == bookmark.timestamp_ms
            and _hash_record(record) == bookmark.record_hash
        ):
            return {partition: record.offset + 1}
    return {}


def _hash_record(record: Record) -> int:
    return xxh3_64_intdigest(encode([record.key, record.value]))
