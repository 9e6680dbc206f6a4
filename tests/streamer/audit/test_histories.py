"""Audits of applications after upgrades, accepted data loss, retention, and long runs."""

import gc
import sys
from contextlib import contextmanager
from functools import partial

import pytest

from streamer.cli import audit_runner
from streamer.kafka import clients
from tests.support.application import wait_until
from tests.support.audit_helpers import (
    capture_timestamp,
    generate_records,
    invoke_json,
    rewrite_topic,
    wait_until_served,
)
from tests.support.faults import simulate_other_release


@pytest.fixture
def app(app):
    app.settings |= {"batch.timeout_seconds": 0.2, "kafka.step_records": 100}
    app.shorten_session_timeout()
    app.create_topics(app.objects, app.examples)
    return app


def serve_records(app, indices, **options):
    app.send_records(generate_records(app, indices))
    worker = app.fork_worker(**options)
    wait_until_served(app)
    return worker


def test_checking_resumes_at_the_first_checkpoint_after_an_upgrade(app):
    serve_records(app, range(90), fault=partial(simulate_other_release, 0, "other values")).stop()
    worker = app.fork_worker()
    worker.wait_for_log("wrote a checkpoint")
    app.send_records(generate_records(app, range(90, 180)))
    wait_until_served(app)
    worker.stop()
    status, output = invoke_json(app, "audit")
    assert (status, output["differences"], output["summary"]["objects"]) == (2, [], 90)
    assert "other semantics" in output["doubts"][0] and "takes over" in output["notes"][0]
    status, later_output = invoke_json(app, "audit", "--from", output["checkable_from"])
    assert (status, later_output["checked"]["predictions"]) == (0, output["checked"]["predictions"])


def test_wrong_predictions_fail_even_if_the_journal_matches_them(app):
    serve_records(
        app, range(30), fault=partial(simulate_other_release, None, "other values")
    ).stop()
    timestamp = capture_timestamp()
    serve_records(app, range(30, 60)).stop()
    status, output = invoke_json(app, "audit")
    assert (status, output["differences"][0]["field"]) == (1, "objects[0].confidence")
    assert output["difference_counts"].keys() == {"changed", "recomputed"}
    assert invoke_json(app, "audit", "--from", timestamp)[0] == 0
    assert "streamer audit" in app.invoke_command("explain", "o20").stderr


def test_enabled_renamed_and_recreated_topics_pass(app):
    serve_records(app, range(60)).stop()
    app.settings |= {"kafka.outcomes_topic": app.outcomes}
    app.settings |= {"kafka.dead_letter_topic": f"{app.dead_letters}-2"}
    with rewrite_topic(app, app.objects, lambda records: records[:0]):
        assert app.invoke_command("accept", "expired-input").exit_code == 0
        serve_records(app, range(60, 120)).stop()
        status, output = invoke_json(app, "audit")
    assert (status, output["no_longer_held"]["inputs"]) == (0, 61), output
    assert output["checked"]["outcomes"] == len(app.read(app.outcomes)) > 0
    assert output["checked"]["dead_letters"] == 4 and "created again" in output["notes"][0]


def test_steps_within_keep_days_are_auditable_after_older_ones_expire(app):
    app.create_topics(app.predictions)
    app.settings["audit.keep_days"] = 4 / 86_400
    serve_records(app, range(90))
    wait_until(
        lambda: all(record.offset() > 3 for record in app.read(app.journal)), interval_seconds=0.2
    )
    timestamp = capture_timestamp()
    app.send_records(generate_records(app, range(90, 180)))
    wait_until_served(app)
    app.workers[-1].kill()
    status, output = invoke_json(app, "audit")
    assert status == 2 and "retention has removed" in output["doubts"][0]
    # On a busy machine, the later steps may have expired as well.
    if output["checkable_from"] < timestamp:
        status, output = invoke_json(app, "audit", "--from", timestamp)
        assert (status, output["summary"]["objects"]) == (0, 90)


@pytest.mark.chaos
def test_memory_does_not_grow_with_the_range(app, monkeypatch):
    """All limits are small, so that any unbounded growth is measurable."""
    limits = {
        "model.window": 100,
        "limits.remembered_ids": 200,
        "kafka.outcomes_topic": app.outcomes,
    }
    app.settings |= limits
    app.send_records(generate_records(app, range(4_500)), **{"batch.num.messages": 20})
    worker = app.fork_worker()
    wait_until_served(app)
    worker.stop()
    create_consumer, block_counts = clients.create_consumer, []
    small_fetches = {"max_partition_fetch_bytes": 10_000}
    monkeypatch.setattr(
        clients, "create_consumer", lambda *a, **k: create_consumer(*a, **k | small_fetches)
    )

    @contextmanager
    def count_blocks(_):
        def update(event_count, fraction):
            gc.collect()
            sys._clear_type_cache()  # It is bounded, but slow to fill.
            block_counts.append(sys.getallocatedblocks())

        gc.freeze()  # which keeps each collection short
        yield update
        gc.unfreeze()

    monkeypatch.setattr(audit_runner, "show_progress", count_blocks)
    status, output = invoke_json(app, "audit")
    assert (status, output["summary"]["objects"]) == (0, 4_500)
    third = len(block_counts) // 3
    # Keeping one Python object for each prediction would add over 1,000 between these.
    assert min(block_counts[2 * third : -5]) - min(block_counts[third : 2 * third]) < 700
