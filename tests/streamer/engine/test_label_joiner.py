"""Late labels, sampled-out labels and bad timestamps."""

import numpy as np
import pytest

from streamer.engine.engine import Engine
from streamer.engine.events import EndOfInput
from tests.support.events import make_engine, make_label, make_object, make_tick
from tests.support.files import format_json_lines, run_replay_command, write_file

NOW, DAY = 1_772_323_200, 86_400


def make_objects(ids, time_seconds):
    return [make_object(id_, time_seconds=time_seconds) for id_ in ids]


def replay_chargebacks(directory, *arguments):
    """A payment every six hours, each labelled 3 to 30 days later."""
    rng, records = np.random.default_rng(0), []
    for n in range(400):
        seconds = NOW + n * DAY // 4
        records.append({"id": n, "features": [rng.normal()], "time": seconds})
        records.append({"id": n, "label": n % 2, "time": seconds + int(rng.uniform(3, 30) * DAY)})
    lines = format_json_lines(*sorted(records, key=lambda record: record["time"]))
    path = write_file(directory, lines, "payments.jsonl")
    return run_replay_command(directory, path, *arguments)[0]


def test_labels_that_are_30_days_late_are_joined_by_default(tmp_path):
    summary = replay_chargebacks(tmp_path)
    assert (summary["labelled"], summary["rejected"]) == (400, 0)


@pytest.mark.parametrize(
    ("assignment", "headline"),
    [
        (f"labels.max_delay_seconds={7 * DAY}", "labels arrived too late"),
        ("limits.pending_predictions=20", "labels sampled out"),
    ],
)
def test_lost_labels_are_in_the_verdict(tmp_path, assignment, headline):
    summary = replay_chargebacks(tmp_path, "--set", assignment)
    expected = f"{400 - summary['labelled']} {headline}"
    assert any(finding["headline"].startswith(expected) for finding in summary["findings"])


def test_a_sampled_out_label_is_no_orphan_after_its_id_is_forgotten():
    engine = make_engine(limits={"pending_predictions": 20, "remembered_ids": 30})
    engine.step(make_objects(range(300), NOW))
    engine = Engine.from_state(engine.get_state())
    result = engine.step([*(make_label(n, "a", NOW) for n in range(301)), EndOfInput()])
    assert [(each.event.id, each.reason) for each in result.rejections] == [
        ("300", "orphaned_label")
    ]
    assert result.counts["unsampled_labels"] + len(result.outcomes) == 300


@pytest.mark.parametrize("run_length", [2, 500])
@pytest.mark.parametrize("inputs", ["objects", "labels", "rows"])
def test_a_run_of_future_timestamps_expires_no_prediction(inputs, run_length):
    events = make_objects(range(20), NOW)
    for n in range(run_length):
        events += make_objects([f"x{n}"], 2 * NOW) * (inputs != "labels")
        events += [make_label(f"x{n}", "a", 2 * NOW)] * (inputs != "objects")
    result = make_engine().step([*events, *(make_label(n, "a", NOW + 1) for n in range(20))])
    assert [outcome.id for outcome in result.outcomes][-20:] == [str(n) for n in range(20)]
    assert not result.rejections


def test_labels_that_all_have_future_timestamps_are_joined():
    labels = [make_label(n, "a", 2 * NOW) for n in range(20)]
    assert len(make_engine().step([*make_objects(range(20), NOW), *labels]).outcomes) == 20


def test_predictions_with_timestamps_in_seconds_wait_from_the_first_tick():
    engine = make_engine(max_delay_seconds=DAY)
    engine.step([*make_objects(range(5), NOW / 1000), make_tick(NOW)])
    assert engine.get_sizes().pending_predictions == 5
    assert engine.step([make_tick(NOW + DAY)]).counts["expired_predictions"] == 5


def test_overdue_predictions_make_room_before_any_is_sampled_out():
    engine = make_engine(max_delay_seconds=10, limits={"pending_predictions": 40})
    counts = engine.step([make_object(n, time_seconds=NOW + n) for n in range(200)]).counts
    assert counts["expired_predictions"] > 150 and not counts["unsampled_predictions"]
