"""Reads topics written by other clients and compacted by the broker."""

import itertools
import threading

import pytest
from kafka import errors
from kafka.record.default_records import DefaultRecordBatch

from streamer.kafka import clients
from streamer.kafka.admin import ClusterAdmin, TopicPartition
from streamer.kafka.errors import KafkaRefusedError, KafkaUnavailableError, OffsetOutOfRangeError
from streamer.kafka.inputs import LiveInputReader, get_current_time_ms, read_merged_range
from streamer.kafka.reader import PartitionReader, read_partition
from tests.support.application import wait_until


def read_all(app, start=0):
    settings, partition = app.load_config().kafka, TopicPartition(app.objects, 0)
    with ClusterAdmin(settings) as cluster:
        end = cluster.get_end_offsets([partition])[partition]
    return list(read_partition(settings, partition, start, end))


def get_values(records):
    return [record.value for record in records]


def create_transactional_producer(app, name="upstream"):
    producer = app.create_producer(
        **{"transactional.id": f"{app.name}-{name}", "retry.backoff.ms": 5}
    )
    producer.init_transactions()
    return producer


def begin_and_send(producer, topic, *values):
    producer.begin_transaction()
    for value in values:
        producer.produce(topic, value, key=b"k")
    producer.flush()


def test_every_codec_is_read_with_keys_headers_and_timestamps(app):
    app.create_topics(app.objects)
    sent = []
    for codec in ("none", "gzip", "snappy", "lz4", "zstd"):
        batch = [
            (f"{codec} {n}".encode() * 50, f"k{n}".encode(), [("h", b"v"), ("", None)], 1_000 + n)
            for n in range(200)
        ] + [(None, None, [], 5)]
        options = [{"key": k, "headers": h, "timestamp": t} for _, k, h, t in batch]
        records = [
            (app.objects, each[0], option) for each, option in zip(batch, options, strict=True)
        ]
        app.send_records(records, **{"compression.type": codec})
        sent += batch
    assert [(r.value, r.key, r.headers, r.timestamp_ms) for r in read_all(app)] == sent
    assert get_values(read_all(app, start=777)) == [value for value, *_ in sent[777:]]


def test_the_brokers_own_timestamps_are_used_where_it_sets_them(app):
    app.create_topics(app.objects, config={"message.timestamp.type": "LogAppendTime"})
    before = get_current_time_ms()
    app.send_values(app.objects, [b"a", b"b"], timestamp=5)
    assert [record.timestamp_ms >= before for record in read_all(app)] == [True, True]


def test_aborted_records_are_skipped_and_a_last_marker_ends_the_reading(app):
    app.create_topics(app.objects)
    assert read_all(app) == []
    first, second = create_transactional_producer(app), create_transactional_producer(app, "other")
    begin_and_send(first, app.objects, b"aborted")
    begin_and_send(second, app.objects, b"a")
    first.abort_transaction()
    second.commit_transaction()
    begin_and_send(first, app.objects, b"b")
    first.commit_transaction()
    begin_and_send(first, app.objects, b"aborted last")
    first.abort_transaction()
    assert get_values(read_all(app)) == [b"a", b"b"]


def test_a_header_key_that_is_not_utf8_loses_no_record(app):
    class Latin1(str):
        def encode(self, *_):
            return str.encode(self, "latin-1")

    app.create_topics(app.objects)
    with clients.create_producer(app.load_config().kafka, linger_ms=60_000) as producer:
        for value, headers in [(b"a", []), (b"b", [(Latin1("caf\xe9"), b"1")]), (b"c", [])]:
            producer.send(app.objects, value, headers=headers)
    records = read_all(app)
    assert get_values(records) == [b"a", b"b", b"c"]
    assert records[1].headers == [("caf\\xe9", b"1")]


def test_a_compacted_topic_with_an_empty_control_batch_is_read_to_its_end(app):
    compaction = {"segment.ms": 50, "delete.retention.ms": 0, "min.cleanable.dirty.ratio": 0}
    app.create_topics(app.objects, config={"cleanup.policy": "compact", **compaction})
    begin_and_send(create_transactional_producer(app), app.objects, b"superseded")
    create_transactional_producer(app)  # This epoch writes only an abort marker.
    counter = itertools.count()

    def does_stock_consumer_fail():
        app.send_values(app.objects, [next(counter)], key=b"k")
        with clients.create_consumer(
            app.load_config().kafka, auto_offset_reset="earliest"
        ) as consumer:
            consumer.assign([TopicPartition(app.objects, 0)])
            try:
                consumer.poll(5_000)
            except RuntimeError:
                return True

    wait_until(does_stock_consumer_fail, "the cleaner to empty the marker's batch", 60, 0.2)
    app.send_values(app.objects, [b"last"], key=b"k")
    found = get_values(read_all(app))
    assert found[-1] == b"last"
    assert b"superseded" not in found


def test_deleted_records_are_reported_and_not_skipped(app):
    app.create_topics(app.objects)
    app.send_values(app.objects, range(10))
    app.delete_records_before(app.objects, 4)
    with pytest.raises(OffsetOutOfRangeError, match="doesn't hold offset 3"):
        read_all(app, start=3)
    assert len(read_all(app, start=4)) == 6


def fail_batches(monkeypatch, error, count):
    """Make the client raise `error` when it decompresses each of the next `count` batches."""
    iterate_batch, calls = DefaultRecordBatch.__iter__, itertools.count()

    def fail_or_iterate(batch):
        if next(calls) < count:
            raise error
        return iterate_batch(batch)

    monkeypatch.setattr(DefaultRecordBatch, "__iter__", fail_or_iterate)


def test_a_failed_poll_is_retried_with_a_new_consumer(app, monkeypatch):
    app.create_topics(app.objects)
    app.send_values(app.objects, [b"a", b"b"])
    fail_batches(monkeypatch, errors.CorruptRecordError(), count=2)
    threads = threading.active_count()
    assert get_values(read_all(app)) == [b"a", b"b"]
    assert threading.active_count() <= threads


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (errors.CorruptRecordError(), KafkaUnavailableError),
        (errors.UnsupportedCodecError(), KafkaRefusedError),
    ],
)
def test_a_batch_that_always_fails_is_not_retried_indefinitely(app, monkeypatch, error, expected):
    app.create_topics(app.objects)
    app.send_values(app.objects, [b"a"])
    fail_batches(monkeypatch, error, count=1_000)
    with pytest.raises(expected, match=app.objects):
        read_all(app)


def test_a_merged_range_does_not_depend_on_fetch_or_step_sizes(app):
    app.create_topics(app.objects, app.examples, partitions=2)
    for topic in (app.examples, app.objects):
        options = [{"partition": n % 2, "timestamp": 1_000 + n} for n in range(3_000)]
        records = [(topic, bytes(200), each) for each in options]
        app.send_records(records, **{"batch.num.messages": 50})
    ends = {TopicPartition(t, p): 1_400 for t in (app.objects, app.examples) for p in (0, 1)}

    def read_merged(step_records, **limits):
        settings = app.load_config({"kafka.step_records": step_records}).kafka
        steps = read_merged_range(settings, dict.fromkeys(ends, 100), ends, **limits)
        return [(record.topic, record.time_ms) for step in steps for record in step]

    expected = [(t, 1_000 + n) for n in range(200, 2_800) for t in (app.objects, app.examples)]
    assert read_merged(4_000) == expected
    assert read_merged(7, max_bytes=15_000) == expected


def open_live_reader(app, **options):
    starts = {TopicPartition(topic, 0): 0 for topic in (app.objects, app.examples)}
    return LiveInputReader(app.load_config().kafka, starts, **options)


def test_an_open_transaction_upstream_does_not_block_other_partitions(app):
    app.create_topics(app.objects, app.examples)
    upstream = create_transactional_producer(app)
    begin_and_send(upstream, app.objects, b"open")
    app.send_values(app.examples, [b"example"])
    with open_live_reader(app, merge_timeout_seconds=3_600) as reader:
        assert get_values(wait_until(lambda: reader.poll(10, 0.1))) == [b"example"]
        upstream.commit_transaction()
        assert get_values(wait_until(lambda: reader.poll(10, 0.1))) == [b"open"]


def test_an_unavailable_partition_blocks_the_merge_until_the_timeout_and_never_drains(app):
    app.create_topics(app.examples)  # The objects topic doesn't exist, so it has no leader.
    app.send_values(app.examples, [b"example"])
    with open_live_reader(app, merge_timeout_seconds=0.3) as reader:
        assert reader.poll(10, 0.1) == []
        assert get_values(wait_until(lambda: reader.poll(10, 0.1))) == [b"example"]
        assert reader.get_drained_time_ms() is None


def test_a_burst_of_objects_waits_for_a_delayed_first_example(app):
    app.create_topics(app.objects, app.examples)
    app.send_values(app.objects, range(50), timestamp=2_000)
    timer = threading.Timer(
        0.3, app.send_values, [app.examples, [b"example"]], {"timestamp": 1_000}
    )
    with open_live_reader(app) as reader:
        reader.expect_first_example(timeout_seconds=100)
        timer.start()
        assert wait_until(lambda: reader.poll(100, 0.1))[0].value == b"example"
    timer.join()


def test_the_drained_time_is_set_only_without_lag(app):
    app.create_topics(app.objects, app.examples)
    app.send_values(app.objects, range(5))
    with open_live_reader(app) as reader:
        assert reader.get_drained_time_ms() is None
        wait_until(lambda: reader.poll(3, 0.1))
        assert reader.get_drained_time_ms() is None
        assert reader.get_lag()[app.objects, 0] == 2
        assert reader.get_positions()[app.objects, 0] == 3
        assert (
            wait_until(lambda: (reader.poll(3, 0.1), reader.get_drained_time_ms())[1])
            <= get_current_time_ms()
        )


def test_reading_creates_no_topic_and_joins_no_group(app):
    with PartitionReader(app.load_config().kafka, {TopicPartition(app.objects, 0): 0}) as reader:
        assert reader.poll(0.1) == {}
    assert app.objects not in app.get_partition_counts()
    groups = app.admin.list_consumer_groups().result().valid
    assert not any(app.name in group.group_id for group in groups)
