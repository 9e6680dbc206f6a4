"""Traffic for the audit tests, and helpers that read and rewrite its topics."""

import json
import time
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import OffsetSpec

from streamer.journal.reader import JournalReader, format_timestamp
from streamer.kafka import chunks
from streamer.kafka.admin import ClusterAdmin
from tests.support.application import Application, wait_until
from tests.support.broker import make_unique_name
from tests.support.faults import override_values

LABELS = ["ant", "bee", "cat"]

# The first chunk of an incomplete value, which readers skip.
with override_values(chunk_bytes=1):
    _PADDING_CHUNK = next(chunks.split_into_chunks(chunks.ValueKind.EVENTS, b"ab"))


class RecordCopy(NamedTuple):
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list


def create_application(bootstrap_servers, directory, settings=None):
    app = Application(bootstrap_servers, make_unique_name(), directory)
    app.settings |= {"kafka.outcomes_topic": app.outcomes, **(settings or {})}
    return app


def invoke_json(app, *arguments, settings=None):
    """Return the exit code and the parsed output."""
    result = app.invoke_command(*arguments, "--json", settings=settings)
    assert result.stdout, result.stderr
    return result.exit_code, json.loads(result.stdout)


def capture_timestamp():
    time.sleep(0.002)  # The timestamp lies strictly between earlier and later records.
    timestamp = format_timestamp(time.time_ns() // 1_000_000)
    time.sleep(0.002)
    return timestamp


def make_example(index, feature_count=8):
    """Return an object's features and label."""
    rng = np.random.default_rng(index)
    label_index = int(rng.integers(3))
    return rng.normal(label_index, 1.2, feature_count).round(3).tolist(), LABELS[label_index]


def generate_records(app, indices, partition_count=1, make_example=make_example):
    """Return objects, batches of 3, late labels, corrections, retractions and invalid records."""
    records = []

    def add_record(topic, index, value):
        records.append((topic, value, {"partition": index // 3 % partition_count}))

    for index in indices:
        batch = {"batch": f"b{index // 3}", "batch_size": 3} if index // 3 % 4 == 0 else {}
        add_record(
            app.objects, index, {"id": f"o{index}", "features": make_example(index)[0], **batch}
        )
        if (labelled := index - 20) >= 0:
            add_record(
                app.examples, labelled, {"id": f"o{labelled}", "label": make_example(labelled)[1]}
            )
        if (revised := index - 40) >= 0 and index % 11 == 0:
            add_record(app.examples, revised, {"id": f"o{revised}", "label": LABELS[index % 3]})
        elif revised >= 0 and index % 13 == 0:
            add_record(app.examples, revised, {"id": f"o{revised}", "retract": True})
        if index % 50 == 49:
            # The first may precede every example, and then no feature count is wrong yet.
            features = [1e99 if index == 49 else 1.0]
            add_record(app.objects, index, {"id": f"bad{index}", "features": features})
            add_record(app.examples, index, b"not JSON")
    return records


def wait_until_read(app):
    """Wait until every input record is in the journal."""
    app.wait_for_committed(sum(len(app.read(topic)) for topic in (app.objects, app.examples)))


def wait_until_served(app):
    """Wait until every input record is journaled, and every valid object has a prediction."""
    wait_until_read(app)
    ids = {each["id"] for each in app.read_values(app.objects)}
    valid_ids = {id_ for id_ in ids if not id_.startswith("bad")}
    wait_until(
        lambda: read_predictions_by_id(app).keys() >= valid_ids,
        "the last batches to time out",
        interval_seconds=0.1,
    )


def read_journal_entries(app):
    with ClusterAdmin(app.load_config().kafka) as cluster:
        journal = JournalReader(cluster)
        starts = [
            journal.find_earliest_restore_point(shard).progress
            for shard in range(journal.shard_count)
        ]
        return [entry for start in starts for entry in journal.read_entries(start)]


def read_predictions_by_id(app):
    return {
        each["id"]: each for batch in app.read_values(app.predictions) for each in batch["objects"]
    }


def snapshot_cluster_state(app):
    """Return the offsets and consumer groups that a read-only command must not change."""
    consumer = app.create_consumer()
    watermarks = {
        (topic, partition): consumer.get_watermark_offsets(TopicPartition(topic, partition))
        for topic, count in app.get_partition_counts().items()
        if topic.startswith(app.name)
        for partition in range(count)
    }
    consumer.close()
    groups = app.admin.list_consumer_groups().result().valid
    own_groups = [each for each in groups if each.group_id.startswith(("kafka-python", app.name))]
    return watermarks, {each.group_id: each.state for each in own_groups}


def copy_records(app, topic):
    return [
        RecordCopy(
            m.partition(), m.offset(), m.timestamp()[1], m.key(), m.value(), m.headers() or []
        )
        for m in app.read(topic)
        if m.value() != _PADDING_CHUNK
    ]


@contextmanager
def rewrite_topic(app, topic, edit=list, config=None):
    """Recreate `topic` from `edit(records)`, and restore it on exit. Records are immutable."""
    original, partition_count = copy_records(app, topic), app.get_partition_counts()[topic]
    try:
        _recreate_topic(app, topic, partition_count, edit(list(original)), config)
        yield original
    finally:
        _recreate_topic(app, topic, partition_count, original, None)


def _recreate_topic(app, topic, partition_count, records, config):
    app.admin.delete_topics([topic])[topic].result()
    wait_until(
        lambda: topic not in app.get_partition_counts(),
        "the topic's deletion",
        interval_seconds=0.01,
    )
    app.create_topics(topic, partitions=partition_count, config=config)
    wait_until(
        lambda: _has_leaders(app, topic, partition_count),
        "the topic's leaders",
        interval_seconds=0.01,
    )
    # Checkpoints store offsets in the internal topics, so the gaps that markers left are kept.
    keep_offsets = topic in app.load_config().kafka.internal_topics
    sends, next_offsets = [], dict.fromkeys(range(partition_count), 0)
    for each in records:
        gap = max(each.offset - next_offsets[each.partition], 0) if keep_offsets else 0
        next_offsets[each.partition] += gap + 1
        options = {"partition": each.partition, "timestamp": each.timestamp}
        sends += [(topic, _PADDING_CHUNK, options)] * gap
        sends.append((topic, each.value, options | {"key": each.key, "headers": each.headers}))
    app.send_records(sends, **{"enable.idempotence": False, "max.in.flight": 1})


def _has_leaders(app, topic, partition_count):
    specs = {TopicPartition(topic, index): OffsetSpec.latest() for index in range(partition_count)}
    try:
        return all(each.result().offset == 0 for each in app.admin.list_offsets(specs).values())
    except KafkaException:
        return False
