"""A worker's memory under a stream whose state only the limits evict."""

import numpy as np
import pytest

from tests.support.application import wait_until
from tests.support.service_helpers import start_recovered_worker

SIZE_METRICS = [
    "process_resident_memory_bytes",
    "streamer_examples",
    "streamer_open_objects",
    "streamer_pending_predictions",
    "streamer_waiting_labels",
    "streamer_remembered_ids",
]
LOW_LIMITS = {
    "limits.open_batches": 250,
    "limits.pending_predictions": 1_000,
    "limits.waiting_labels": 1_000,
    "limits.remembered_ids": 2_000,
}


def generate_unmatched_records(app, indices, rng):
    """Yield examples, batches that never complete, and labels whose objects never arrive."""
    for n in indices:
        features = rng.random((2, 8)).round(3).tolist()
        member = {"id": f"o{n}", "features": features[0], "batch": f"b{n // 2}", "batch_size": 9}
        yield app.objects, member, {}
        yield app.examples, {"id": f"e{n}", "features": features[1], "label": n % 3}, {}
        yield app.examples, {"id": f"l{n}", "label": 0}, {}


@pytest.mark.parametrize(
    ("window", "limits"),
    [(500, LOW_LIMITS), pytest.param(100_000, {}, marks=pytest.mark.chaos)],
    ids=["small", "defaults"],
)
@pytest.mark.timeout(3_600)
def test_memory_stays_flat_over_ten_windows(app, window, limits):
    app.settings |= {"model.window": window, "batch.timeout_seconds": 86_400} | limits
    app.create_topics(app.objects, app.examples)
    worker, rng, samples = start_recovered_worker(app), np.random.default_rng(0), []
    for end in range(window, 11 * window, window):
        app.send_records(generate_unmatched_records(app, range(end - window, end), rng))
        wait_until(
            lambda end=end: app.get_committed_count() == 3 * end,
            timeout_seconds=600,
            interval_seconds=window / 1e5,
        )
        samples.append([worker.get_metric(name) for name in SIZE_METRICS])
    print(SIZE_METRICS, *samples, sep="\n")
    assert np.all(np.max(samples[7:], axis=0) < 1.1 * np.max(samples[3:6], axis=0))
    assert worker.get_metric("streamer_recoveries_total") == 1


def test_labels_later_than_the_pending_limit_are_still_learned(app):
    count, delay, rng = 4_000, 1_000, np.random.default_rng(0)

    def generate_records():
        for n in range(count):
            options = {"timestamp": 1_700_000_000_000 + n}
            yield app.objects, {"id": n, "features": rng.random(2).tolist()}, options
            if n >= delay:
                yield app.examples, {"id": n - delay, "label": n % 2}, options

    app.create_topics(app.objects, app.examples, config={"retention.ms": -1})
    app.send_records(generate_records())
    worker = start_recovered_worker(app, {"limits.pending_predictions": 300})
    wait_until(lambda: worker.get_metric("streamer_records_total") == 2 * count - delay)
    learned_count = worker.get_metric("streamer_examples")
    assert learned_count + worker.get_metric("streamer_unsampled_labels_total") == count - delay
    assert learned_count > 0.05 * (count - delay)
    assert app.read(app.dead_letters) == []
