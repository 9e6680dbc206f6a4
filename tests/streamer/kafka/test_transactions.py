import time
from contextlib import contextmanager

import pytest
from kafka.protocol.admin import AlterClientQuotasRequest

from streamer.engine.events import LabelArrived, Position, RawRecord
from streamer.engine.outputs import Rejection
from streamer.kafka import chunks
from streamer.kafka.admin import ClusterAdmin, TopicPartition
from streamer.kafka.dead_letters import build_dead_letter
from streamer.kafka.errors import KafkaRefusedError, KafkaUnavailableError
from streamer.kafka.reader import read_partition
from streamer.kafka.transactions import TransactionalProducer
from tests.support.application import wait_until
from tests.support.faults import override_values


@pytest.fixture
def topic(app):
    app.create_topics(app.predictions)
    return app.predictions


@contextmanager
def open_producer(app, name=None, **settings):
    config = app.load_config({f"kafka.{key}": value for key, value in settings.items()})
    with (
        ClusterAdmin(config.kafka) as cluster,
        TransactionalProducer(cluster, name or app.name) as producer,
    ):
        yield producer


def read_committed(app, topic):
    return [message.value() for message in app.read(topic)]


def test_a_transaction_that_the_broker_timed_out_is_not_reported_as_committed(app, topic):
    partition = TopicPartition(topic, 0)
    with (
        ClusterAdmin(app.load_config().kafka) as cluster,
        open_producer(app, transaction_timeout_seconds=1) as slow,
    ):
        slow.timeout_seconds = 60  # Only the broker's timeout may expire.

        def exceed_timeout(transaction):
            transaction.send(topic, b"early")
            transaction.flush()
            wait_until(lambda: cluster.get_last_stable_offsets([partition])[partition], "the abort")
            transaction.send(topic, b"late")

        with pytest.raises(KafkaUnavailableError):
            slow.commit(exceed_timeout)
    assert read_committed(app, topic) == []


def test_a_fenced_producer_commits_nothing_and_is_never_used_again(app, topic):
    with open_producer(app) as stale, open_producer(app) as owner:
        with pytest.raises(KafkaUnavailableError):
            stale.commit(lambda transaction: transaction.send(topic, b"stale"))
        with pytest.raises(AssertionError, match="never used again"):
            stale.commit(lambda transaction: None)
        owner.commit(lambda transaction: transaction.send(topic, b"owner"))
    assert read_committed(app, topic) == [b"owner"]


def test_a_fenced_producer_does_not_abort_its_successors_transaction(app, topic):
    def send_before_fencing(stale):
        stale.send(topic, b"stale")
        stale.flush()

        def send_from_both_producers(current):
            current.send(topic, b"owner")
            current.flush()
            stale.send(topic, b"stale")
            with pytest.raises(KafkaUnavailableError):
                stale.flush()
            time.sleep(0.3)  # An epoch bump from the client's sender thread would happen now.

        with open_producer(app) as owner:
            owner.commit(send_from_both_producers)

    with open_producer(app) as first, pytest.raises(KafkaUnavailableError):
        first.commit(send_before_fencing)
    assert read_committed(app, topic) == [b"owner"]


def test_one_refused_record_fails_the_whole_transaction_and_names_its_topic(app, topic):
    app.create_topics(app.dead_letters, config={"max.message.bytes": 1_000})

    def send_records(transaction):
        transaction.send(topic, b"fine")
        transaction.send(app.dead_letters, bytes(5_000))

    with open_producer(app) as first, pytest.raises(KafkaRefusedError, match=app.dead_letters):
        first.commit(send_records)
    with open_producer(app):
        assert read_committed(app, topic) == []


def test_another_producers_open_transaction_blocks_neither_a_commit_nor_recovery(app, topic):
    partition = TopicPartition(topic, 0)

    def check_while_open(transaction):
        transaction.send(topic, b"slow")
        transaction.flush()
        assert slow.markers.find_hanging_transactions([partition])[partition].first_offset == 0
        assert fast.markers.find_hanging_transactions([partition]) == {}
        fast.commit(lambda other: other.send(topic, b"fast"))

    with open_producer(app) as slow, open_producer(app, f"{app.name}-other") as fast:
        slow.commit(check_while_open)
    assert read_committed(app, topic) == [b"slow", b"fast"]


def test_a_fenced_producer_does_not_report_its_successors_transaction_as_hanging(app, topic):
    def check_while_open(transaction):
        transaction.send(topic, b"owner")
        transaction.flush()
        return stale.markers.find_hanging_transactions([TopicPartition(topic, 0)])

    with open_producer(app) as stale, open_producer(app) as owner:
        assert owner.commit(check_while_open) == {}


@pytest.mark.chaos
def test_a_marker_is_found_under_a_fetch_quota(app, topic):
    partition, quota = TopicPartition(topic, 0), ("consumer_byte_rate", 200_000.0, False)
    with open_producer(app) as producer, ClusterAdmin(app.load_config().kafka) as cluster:
        producer.commit(lambda t: [t.send(topic, bytes(800_000)) for _ in range(3)])
        network = cluster.client._manager
        request = AlterClientQuotasRequest(entries=[([("client-id", app.name)], [quota])])
        assert network.run(network.send, request).entries[0].error_code == 0
        time.sleep(0.5)  # for the quota to propagate
        assert producer.markers.is_committed(partition, 0) is True


def test_keys_go_to_the_partitions_that_java_clients_choose(app):
    app.create_topics(app.predictions, app.outcomes, partitions=5)
    keys = [b"key %d" % n for n in range(200)]
    app.send_records([(app.outcomes, b"", {"key": key}) for key in keys], partitioner="murmur2")
    with open_producer(app) as producer:
        producer.commit(lambda t: t.send_keyed(app.predictions, [(key, b"", ()) for key in keys]))
    actual, expected = app.wait_for_records(app.predictions, 200), app.read(app.outcomes)
    assert [(m.partition(), m.key()) for m in actual] == [
        (m.partition(), m.key()) for m in expected
    ]
    assert min(message.timestamp()[1] for message in actual) >= expected[0].timestamp()[1]


def test_records_are_still_batched_after_a_commit(app, topic):
    with open_producer(app) as producer:
        producer.commit(lambda transaction: transaction.send(topic, b"unflushed"))
        assert not producer._producer._accumulator.flush_in_progress()


def test_a_large_value_is_spread_over_transactions(app, topic):
    partition, value = TopicPartition(topic, 0), bytes(range(256)) * 16_000
    with open_producer(app) as producer, override_values(transaction_chunks=2):
        first, remaining = chunks.commit_leading_chunks(
            producer, partition, chunks.ValueKind.STATE, value
        )
        assert (first, len(remaining)) == (0, 1)
        producer.commit(lambda transaction: chunks.send_chunks(transaction, partition, remaining))
    records = read_partition(app.load_config().kafka, partition, 0, 5 + 3)  # chunks and markers
    assert [each.data for each in chunks.reassemble_chunks(records)] == [value]


def test_any_rejected_record_makes_a_dead_letter_that_kafka_accepts(app, topic):
    rejection = Rejection(LabelArrived("a", 0, Position("in", 3, 9), "x"), "why", "\udc80é" * 9_000)
    originals = [
        RawRecord(b"k", b"v", [("mine", b"1"), ("mine", None)]),
        RawRecord(None, None, []),
        RawRecord(b"k", None, []),
        RawRecord(bytes(2**20), bytes(8 * 2**20), [("big", bytes(2**20)), *[("h", b"1")] * 50_000]),
    ]

    def send_records(transaction):
        for original in originals:
            transaction.send(topic, *build_dead_letter(rejection, original))

    with open_producer(app) as producer:
        producer.commit(send_records)
    intact, empty, tombstone, truncated = app.wait_for_records(topic, 4)
    assert (intact.key(), intact.value()) == (b"k", b"v")
    assert [(name, value or b"") for name, value in intact.headers()[:6]] == [
        ("mine", b"1"),
        ("mine", b""),
        ("streamer.topic", b"in"),
        ("streamer.partition", b"3"),
        ("streamer.offset", b"9"),
        ("streamer.reason", b"why"),
    ]
    assert [name for name, _ in intact.headers()[6:]] == ["streamer.message"]
    assert (empty.key(), empty.value(), tombstone.value()) == (None, b"", None)
    assert dict(truncated.headers())["streamer.truncated"] == b"key,value,headers"
