"""The training process, and a worker that serves, dies or stops during a fit."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from conformal.archive import unpack_state
from conformal.training.requests import TrainingRequest
from streamer.engine.events import ModelActivated, TrainingFailed
from streamer.service.training_process import TrainingError, TrainingProcess
from tests.support import fits
from tests.support.application import wait_until
from tests.support.crashes import TrafficGenerator, drain_and_assert_exactly_once
from tests.support.faults import BLOCKED_MESSAGE, block_at, kill_at
from tests.support.service_helpers import learn_examples, predict_objects, read_journal_entries

LEARNED = {"model.distance": "learned", "model.fit_after": 60}


def test_a_process_returns_arrays_survives_an_error_and_reports_its_death():
    process = TrainingProcess()
    arrays = {"scalar": np.array(True), "empty": np.empty((0, 2)), "large": np.eye(300)[::2]}
    with pytest.raises(TrainingError, match="ValueError: no fit"):
        process.train_model(TrainingRequest(fits.raise_error, {}))
    result = unpack_state(process.train_model(TrainingRequest(fits.return_arguments, dict(arrays))))
    np.testing.assert_equal(result, arrays)
    with pytest.raises(TrainingError, match="ended with signal 9"):
        process.train_model(TrainingRequest(fits.kill_process, {}))
    process.close()


def get_training_pid(worker):
    lines = [line for line in worker.read_output().splitlines() if '"message": "training"' in line]
    return json.loads(lines[-1])["pid"]


def has_exited(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def list_events(app, event_type):
    events = (event for entry in read_journal_entries(app) for event in entry.events)
    return [event for event in events if isinstance(event, event_type)]


def test_kills_during_a_fit_lose_and_repeat_nothing_and_the_audit_passes(app, tmp_path):
    app.settings |= LEARNED
    app.shorten_session_timeout(0.5)
    traffic = TrafficGenerator(app)
    traffic.send_records(400)
    worker = app.fork_worker(fault=partial(block_at, "training", tmp_path / "never"))
    worker.wait_for_log(BLOCKED_MESSAGE)
    traffic.wait_for_progress()  # Predictions, corrections and retractions go on during the fit.
    assert worker.get_metric("streamer_pending_fits") == 1
    worker.kill()
    wait_until(lambda: has_exited(get_training_pid(worker)), "the training process to exit")

    worker = app.fork_worker(fault=partial(kill_at, "trained"))
    assert worker.wait() == -signal.SIGKILL
    assert not list_events(app, ModelActivated)

    app.fork_worker().wait_for_log("activated a fit")
    traffic.send_records(200)
    drain_and_assert_exactly_once(traffic)
    request_ids = [event.request_id for event in list_events(app, ModelActivated)]
    assert request_ids[0] == "0/metric#1" and len(set(request_ids)) == len(request_ids)
    assert app.invoke_command("audit").exit_code == 0


def test_a_killed_fit_is_reported_and_a_stop_ends_the_next_one(app, tmp_path):
    app.settings |= LEARNED
    app.create_topics(app.objects, app.examples)
    worker = app.fork_worker(fault=partial(block_at, "training", tmp_path / "never", None))
    learn_examples(app, range(60))
    worker.wait_for_log('"message": "training"')
    os.kill(get_training_pid(worker), signal.SIGKILL)
    worker.wait_for_log("a fit failed")
    assert worker.get_metric("streamer_failed_fits_total") == 1
    assert "signal 9" in list_events(app, TrainingFailed)[0].message
    assert len(predict_objects(app, range(3))) == 3

    learn_examples(app, range(60, 120))
    worker.wait_for_log('"message": "training"', count=2)
    worker.stop()
    wait_until(lambda: has_exited(get_training_pid(worker)), "the training process to exit")
    assert len(list_events(app, TrainingFailed)) == 1
    assert app.invoke_command("audit").exit_code == 0
