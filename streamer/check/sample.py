"""Runs a sample of the input records through temporary engines, and reports their rejections."""

from collections import defaultdict
from collections.abc import Iterator

from streamer.check.finding import Finding, Level
from streamer.check.input_formats import check_input_formats
from streamer.check.timestamps import check_timestamps
from streamer.config.load import Config
from streamer.engine.engine import Engine
from streamer.engine.events import LabelArrived, ObjectArrived, Position, RecordEvent
from streamer.engine.outputs import Rejection
from streamer.engine.snapshot import EngineSnapshot, find_unmatched_level_keys
from streamer.formats.decode import RecordDecoder, format_position_id
from streamer.formats.display import format_count
from streamer.formats.values import quote_name
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.inputs import decode_record, get_current_time_ms, read_merged_range
from streamer.kafka.records import Record
from streamer.report.features import (
    describe_missing_shares,
    find_feature_problems,
    summarise_features,
)

# These depend on records that the sample may omit.
_IGNORED_REASONS = {"orphaned_label", "late_label", "stale_label", "unknown_example"}


def check_sample(
    admin: ClusterAdmin,
    config: Config,
    decoder: RecordDecoder,
    engines: dict[int, Engine],
    size: int,
) -> Iterator[Finding]:
    """A shard that isn't in `engines` starts with an empty model."""
    settings = config.kafka
    records = list(_read_sample(admin, size))
    events = [decode_record(decoder, record, settings.objects_topic) for record in records]
    by_shard: dict[int, list[RecordEvent]] = defaultdict(list)
    for event in events:
        by_shard[_get_source(event).partition % settings.shards].append(event)
    rejections: list[Rejection] = []
    snapshots = []
    for shard, shard_events in by_shard.items():
        result = (engines.get(shard) or Engine(config.engine, shard)).step(shard_events)
        snapshots.append(result.snapshot)
        rejections += [r for r in result.rejections if r.reason not in _IGNORED_REASONS]
    for topic in settings.input_topics:
        count = sum(_get_source(event).topic == topic for event in events)
        topic_rejections = [r for r in rejections if _get_source(r.event).topic == topic]
        yield from _report_rejections(topic, count, topic_rejections)
    for key in find_unmatched_level_keys(snapshots):
        message = f"{quote_name(key)} matches no type of the stored state or the sample"
        yield Finding("warning", "model.significance_by_type", message)
    yield from _check_features(snapshots)
    yield from check_timestamps(records, get_current_time_ms())
    yield from check_input_formats(config, decoder, records, events)
    yield from _check_ids(events)
    if settings.shards > 1:
        yield from _check_partitioning(by_shard)


def _read_sample(admin: ClusterAdmin, size: int) -> Iterator[Record]:
    """Yield the oldest records, which set a new model's features, and then the newest."""
    settings, starts, head_ends, tail_starts, ends = admin.settings, {}, {}, {}, {}
    for topic in admin.describe_topics(settings.input_topics).values():
        log_starts = admin.get_start_offsets(topic.get_partitions())
        log_ends = admin.get_last_stable_offsets(log_starts)
        nonempty = [tp for tp in log_starts if log_starts[tp] < log_ends[tp]]
        for tp in nonempty:
            half = -(-size // (2 * len(nonempty)))
            starts[tp], ends[tp] = log_starts[tp], log_ends[tp]
            head_ends[tp] = min(starts[tp] + half, ends[tp])
            tail_starts[tp] = max(ends[tp] - half, head_ends[tp])
    for low, high in ((starts, head_ends), (tail_starts, ends)) if starts else ():
        for records in read_merged_range(settings, low, high):
            yield from records


def _report_rejections(topic: str, count: int, rejections: list[Rejection]) -> Iterator[Finding]:
    sampled = format_count(count, "sampled record")
    if count and not rejections:
        yield Finding("ok", topic, f"none of {sampled} would be rejected")
    level: Level = "problem" if 2 * len(rejections) >= count else "warning"
    by_cause: dict[tuple[str, bool], list[Rejection]] = defaultdict(list)
    for rejection in rejections:
        by_cause[rejection.reason, "Schema Registry" in rejection.message].append(rejection)
    for (reason, _), (first, *others) in by_cause.items():
        source = _get_source(first.event)
        message = (
            f"{len(others) + 1:,} of {sampled} would be rejected as {reason}, first at offset "
            f"{source.offset} of partition {source.partition}: {first.message}"
        )
        yield Finding(level, topic, message)


def _check_features(snapshots: list[EngineSnapshot]) -> Iterator[Finding]:
    if rows := summarise_features(snapshots):
        missing = describe_missing_shares(rows)
        message = f"missing values: {missing}" if missing else "no missing values"
        yield Finding("ok", "features", f"{format_count(len(rows), 'named feature')}; {message}")
    for problem in find_feature_problems(snapshots):
        yield Finding("warning", "features", problem)


def _check_ids(events: list[RecordEvent]) -> Iterator[Finding]:
    objects = [event for event in events if type(event) is ObjectArrived]
    ids = {event.id for event in events if type(event) is LabelArrived}
    lack_ids = objects and all(event.id == format_position_id(event.source) for event in objects)
    if lack_ids and ids and not any(id_.startswith(_get_source(objects[0]).topic) for id_ in ids):
        message = (
            "no sampled object has an id, so no label can be joined to one: check fields.id, "
            'which can also be "@key" or "@header:NAME"'
        )
        yield Finding("problem", "ids", message)


def _check_partitioning(by_shard: dict[int, list[RecordEvent]]) -> Iterator[Finding]:
    object_shards: dict[str, set[int]] = defaultdict(set)
    batch_shards: dict[str, set[int]] = defaultdict(set)
    labels: list[tuple[str, int]] = []
    for shard, events in by_shard.items():
        for event in events:
            if not isinstance(event, ObjectArrived):
                labels.append((event.id, shard))
                continue
            object_shards[event.id].add(shard)
            if event.batch is not None:
                batch_shards[event.batch].add(shard)
    matched = [(id_, shard) for id_, shard in labels if id_ in object_shards]
    sampled = format_count(len(matched), "sampled label")
    if misrouted := [id_ for id_, shard in matched if shard not in object_shards[id_]]:
        message = (
            f"{len(misrouted):,} of {sampled} miss their object's shard, such as "
            f"{quote_name(misrouted[0])}: write both topics with the same key and partitioner"
        )
        yield Finding("problem", "shards", message)
    elif matched:
        yield Finding("ok", "shards", f"{sampled} reach their object's shard")
    else:
        message = "no sampled label matches an object, so the keys are unchecked: raise --sample"
        yield Finding("warning", "shards", message)
    if split := [name for name, shards in batch_shards.items() if len(shards) > 1]:
        message = f"batches such as {quote_name(split[0])} span shards: key them by batch name"
        yield Finding("problem", "shards", message)


def _get_source(event: RecordEvent) -> Position:
    assert isinstance(event.source, Position)
    return event.source
