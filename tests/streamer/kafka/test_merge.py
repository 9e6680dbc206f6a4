import random

import pytest

from streamer.kafka.admin import TopicPartition
from streamer.kafka.merge import LOOKAHEAD, MAX_STEP_BYTES, PartitionMerger
from streamer.kafka.records import Record

OBJECTS, MORE_OBJECTS = TopicPartition("objects", 0), TopicPartition("objects", 1)
EXAMPLES = TopicPartition("examples", 0)


def make_records(partition, times, value=b""):
    return [
        Record(*partition, index, time, None, value, [], time) for index, time in enumerate(times)
    ]


def make_merger(times):
    merger = PartitionMerger(times, "objects")
    for partition, each in times.items():
        merger.add(partition, make_records(partition, each))
    return merger


def get_positions(popped):
    return [((record.topic, record.partition), record.offset) for record in popped]


def test_the_order_is_time_then_objects_then_partition_then_offset():
    times = {EXAMPLES: [1, 5], MORE_OBJECTS: [5, 5], OBJECTS: [5, 6]}
    assert get_positions(make_merger(times).pop_records(times, 100)) == [
        (EXAMPLES, 0),
        (OBJECTS, 0),
        (MORE_OBJECTS, 0),
        (MORE_OBJECTS, 1),
        (EXAMPLES, 1),
        (OBJECTS, 1),
    ]


def test_labels_wait_while_the_objects_partition_lags():
    merger = make_merger({OBJECTS: [], EXAMPLES: range(100)})
    assert merger.pop_records({EXAMPLES}, 100) == []
    merger.add(OBJECTS, make_records(OBJECTS, range(LOOKAHEAD + 2)))
    assert get_positions(merger.pop_records({EXAMPLES}, 100)) == [
        (OBJECTS, 0),
        (EXAMPLES, 0),
        (OBJECTS, 1),
    ]
    assert merger.get_next_offset(EXAMPLES) == 1


@pytest.mark.parametrize("run_length", [1, 2, LOOKAHEAD // 2])
@pytest.mark.parametrize("outlier_ms", [10**15, 0, -1])
def test_a_short_run_of_outlier_timestamps_blocks_nothing(run_length, outlier_ms):
    timestamps = range(1_000, 1_200)
    objects = [
        outlier_ms if 50 <= index < 50 + run_length else time
        for index, time in enumerate(timestamps)
    ]
    times = {OBJECTS: objects, EXAMPLES: timestamps}
    popped = make_merger(times).pop_records(times, 1_000)
    order = get_positions(popped)
    assert all(order.index((OBJECTS, n)) < order.index((EXAMPLES, n)) for n in range(70, 200))
    assert all(0 <= record.time_ms < 1_200 for record in popped)


def test_times_are_capped_at_the_clock_but_keep_their_order():
    times = {OBJECTS: [101, 103], EXAMPLES: [99, 102]}
    popped = make_merger(times).pop_records(times, 100, now_ms=100)
    assert [record.timestamp_ms for record in popped] == [99, 101, 102, 103]
    assert [record.time_ms for record in popped] == [99, 100, 100, 100]


@pytest.mark.parametrize("seed", range(10))
def test_the_order_does_not_depend_on_fetch_or_step_sizes(seed):
    rng = random.Random(seed)
    times = {
        partition: [
            rng.choice([index, index, index - 9, index + 4, 10**9, 0])
            for index in range(rng.randrange(200))
        ]
        for partition in (OBJECTS, MORE_OBJECTS, EXAMPLES)
    }
    unfetched = {partition: make_records(partition, each) for partition, each in times.items()}
    merger, popped = PartitionMerger(times, "objects"), []
    while any(unfetched.values()) or not merger.is_empty():
        partition, count = rng.choice(list(times)), rng.choice([0, 1, 3, 40])
        merger.add(partition, unfetched[partition][:count])
        del unfetched[partition][:count]
        popped += merger.pop_records(
            {each for each in times if not unfetched[each]}, rng.randint(1, 30)
        )
    assert popped == make_merger(times).pop_records(times, 1_000)


def test_steps_and_buffers_are_bounded_in_bytes():
    merger = PartitionMerger([OBJECTS, EXAMPLES], "objects")
    merger.add(OBJECTS, make_records(OBJECTS, range(40), bytes(2**20)))
    assert merger.get_full_partitions(30 * 2**20) == [OBJECTS]
    assert len(merger.pop_records({OBJECTS, EXAMPLES}, 1_000)) == MAX_STEP_BYTES // 2**20
    assert merger.get_full_partitions(30 * 2**20) == []
