"""Reads a range of the input topics for a replay, without a journal."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from streamer.config.load import Config
from streamer.engine.events import EndOfInput, Event
from streamer.errors import ConfigError, StreamerError
from streamer.files.export import ShardStep
from streamer.files.read import FileSource, split_into_steps
from streamer.formats.decode import RecordDecoder
from streamer.kafka.admin import ClusterAdmin, Offsets, TopicPartition
from streamer.kafka.inputs import decode_record, read_merged_range
from streamer.kafka.topics import describe_input_topics

OffsetScope = tuple[str | None, int | None]  # a topic and a partition, where None matches any


@dataclass(frozen=True)
class RangeBound:
    """One end of a range. An offset overrides `time_ms`, and a narrow scope a wide one."""

    time_ms: int | None = None
    offsets: Mapping[OffsetScope, int] = field(default_factory=dict)

    def get_offset(self, partition: TopicPartition) -> int | None:
        scopes = (partition, (partition.topic, None), (None, None))
        return next((self.offsets[scope] for scope in scopes if scope in self.offsets), None)


class TopicSource:
    """The range is fixed at construction. Every shard learns the `history` files first."""

    def __init__(
        self,
        cluster: ClusterAdmin,
        config: Config,
        start: RangeBound,
        end: RangeBound,
        history: FileSource,
    ) -> None:
        self.notes: list[str] = []
        self._cluster, self._config, self._history = cluster, config, history
        self._decoder = RecordDecoder(config)
        partitions = self._find_partitions()
        for topic, index in (*start.offsets, *end.offsets):
            if topic is not None and (topic, index or 0) not in partitions:
                name = topic if index is None else f"{topic}:{index}"
                raise ConfigError(f"an offset is given for {name}, which isn't among the inputs")
        firsts = cluster.get_start_offsets(partitions)
        lasts = cluster.get_last_stable_offsets(partitions)
        self._starts = self._resolve_bound(start, firsts, firsts, lasts)
        self._ends = self._resolve_bound(end, lasts, self._starts, lasts)
        self._positions = dict(self._starts)
        self._record_count = sum(self._ends.values()) - sum(self._starts.values())
        if not self._record_count:
            raise StreamerError(f"{self.get_title()} have no record in this range")
        for partition, first in firsts.items():
            if 0 < first == self._starts[partition] != start.get_offset(partition):
                name = _format_partition(partition)
                self.notes.append(f"{name} no longer has the records before offset {first}")

    def get_title(self) -> str:
        return " and ".join(self._config.kafka.input_topics)

    def read_steps(self) -> Iterator[ShardStep]:
        settings = self._config.kafka
        for shard in range(settings.shards):
            for _, step_events in split_into_steps(self._history.read_events()):
                yield shard, step_events
            starts = {
                partition: start
                for partition, start in self._starts.items()
                if partition.partition % settings.shards == shard and start < self._ends[partition]
            }
            for records in read_merged_range(settings, starts, self._ends) if starts else ():
                events: list[Event] = [
                    decode_record(self._decoder, record, settings.objects_topic)
                    for record in records
                ]
                latest = {(record.topic, record.partition): record.offset for record in records}
                self._positions |= {
                    TopicPartition(*each): offset + 1 for each, offset in latest.items()
                }
                yield shard, events
            yield shard, [EndOfInput()]

    def get_progress(self) -> float:
        return (sum(self._positions.values()) - sum(self._starts.values())) / self._record_count

    def describe_ranges(self) -> list[tuple[str, str]]:
        return [
            *self._history.describe_ranges(),
            *(
                (
                    _format_partition(partition),
                    f"offsets {start} to {end - 1}" if start < end else "nothing",
                )
                for partition, start in sorted(self._starts.items())
                for end in [self._ends[partition]]
            ),
        ]

    def _find_partitions(self) -> list[TopicPartition]:
        """Either input topic can be replayed without the other."""
        settings = self._config.kafka
        found = self._cluster.describe_topics(settings.input_topics)
        if not found:
            raise StreamerError(
                f"the topics {self.get_title()} don't exist: name a FILE, or check "
                "kafka.objects_topic and kafka.examples_topic"
            )
        if missing := [name for name in settings.input_topics if name not in found]:
            self.notes.append(f"The topic {missing[0]} doesn't exist, so only the other is read.")
        else:
            describe_input_topics(self._cluster)
        return [partition for topic in found.values() for partition in topic.get_partitions()]

    def _resolve_bound(
        self, bound: RangeBound, default: Offsets, low: Offsets, high: Offsets
    ) -> Offsets:
        if bound.time_ms is not None:
            default = self._cluster.get_offsets_for_time(default, bound.time_ms)
        return {
            partition: min(
                max(by_time if given is None else given, low[partition]), high[partition]
            )
            for partition, by_time in default.items()
            for given in [bound.get_offset(partition)]
        }


def _format_partition(partition: TopicPartition) -> str:
    return f"{partition.topic}-{partition.partition}"
