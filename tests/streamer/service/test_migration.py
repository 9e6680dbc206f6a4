"""The recipes of docs/migrations.md, on a real broker."""

import json

import numpy as np
import pytest

from conformal import Predictor
from tests.support.audit_helpers import copy_records, create_application, invoke_json
from tests.support.service_helpers import (
    learn_examples,
    make_labels,
    make_objects,
    predict_objects,
    read_published_ids,
    start_recovered_worker,
)


@pytest.fixture
def successor(bootstrap_servers, tmp_path):
    with create_application(bootstrap_servers, tmp_path) as application:
        yield application


def serve_and_save(app):
    """Serve 60 examples and 10 objects without labels, and return the checkpoint file."""
    start_recovered_worker(app)
    learn_examples(app, range(60))
    predict_objects(app, range(100, 110))
    path = app.directory / "saved.npz"
    assert app.invoke_command("checkpoint", "--out", path).exit_code == 0
    return path


def start_from_checkpoint(app, path):
    worker = app.fork_worker(arguments=["--from-checkpoint", path])
    worker.wait_for_log('"recovered"')
    return worker


def find_log_entry(worker, message):
    return next(json.loads(each) for each in worker.read_output().splitlines() if message in each)


def test_a_move_to_copied_topics_continues_exactly_where_the_file_ends(app, successor):
    path = serve_and_save(app)
    app.send_values(app.examples, make_labels(range(100, 110)))
    app.wait_for_committed(80)
    expected = predict_objects(app, range(110, 115))

    successor.create_topics(successor.objects, successor.examples)
    for source, target in ((app.examples, successor.examples), (app.objects, successor.objects)):
        successor.send_values(target, [b"shifts the offsets"] * 3, timestamp=1)
        records = copy_records(app, source)
        successor.send_records([(target, r.value, {"timestamp": r.timestamp}) for r in records])
    worker = start_from_checkpoint(successor, path)
    successor.wait_for_records(successor.predictions, 5)

    def get_p_values(predictions):
        return [prediction["objects"][0]["p_values"] for prediction in predictions]

    assert get_p_values(successor.read_values(successor.predictions)) == get_p_values(expected)
    assert len(successor.read(successor.outcomes)) == 10
    assert not successor.read(successor.dead_letters)
    assert find_log_entry(worker, "imported a")["read_from_start"] == []

    worker.kill()
    successor.shorten_session_timeout()
    start_from_checkpoint(successor, path).wait_for_log("ignored --from-checkpoint")
    assert predict_objects(successor, [115])[0]["examples_seen"] == 70
    assert read_published_ids(successor) == [f"o{index}" for index in range(110, 116)]
    status, output = invoke_json(successor, "audit")
    assert (status, output["checked"]["predictions"]) == (0, 6)
    export_path = app.directory / "journal.jsonl"
    assert successor.invoke_command("journal", "--out", export_path).exit_code == 0
    assert invoke_json(successor, "replay", export_path)[1]["objects"] == 6


def test_a_challenger_starts_warm_beside_the_champion(app, successor):
    path = serve_and_save(app)
    successor.objects, successor.examples = app.objects, app.examples
    successor.settings |= {
        "kafka.objects_topic": app.objects,
        "kafka.examples_topic": app.examples,
        "model.neighbours": 3,
        "model.smoothed": False,
    }
    worker = start_from_checkpoint(successor, path)
    assert "model.neighbours: 1 -> 3" in find_log_entry(worker, "imported a")["changed"]
    app.send_values(app.examples, make_labels(range(100, 110)))
    app.wait_for_committed(80)
    predict_objects(app, [110])
    successor.wait_for_records(successor.predictions, 1)

    objects = make_objects([*range(60), *range(100, 111)])
    reference, points = Predictor(neighbours=3, smoothed=False), [o["features"] for o in objects]
    reference.learn(points[:-1], [index % 2 for index in range(70)])
    (prediction,) = successor.read_values(successor.predictions)
    assert list(prediction["objects"][0]["p_values"].values()) == list(
        reference.p_values(points[-1:])[0]
    )
    assert invoke_json(successor, "audit")[0] == 0


def test_a_file_without_ids_is_refused_and_both_kinds_load_in_the_library(app, successor):
    path, model_path = serve_and_save(app), app.directory / "model.npz"
    assert app.invoke_command("checkpoint", "--out", model_path, "--model-only").exit_code == 0
    assert b"o100" in path.read_bytes() and b"o100" not in model_path.read_bytes()
    assert [Predictor.load(each).examples_seen for each in (path, model_path)] == [60, 60]
    worker = successor.fork_worker(arguments=["--from-checkpoint", model_path])
    assert worker.wait() == 2 and "without --model-only" in worker.read_output()


def make_embedding(index, version):
    return np.random.default_rng(index).normal(3 * (index % 2), 1, 4 * version).tolist()


def make_probabilities(index, version):
    probability = 0.2 * np.random.default_rng(index).random() + (0.55, 0.78)[version - 1]
    return [probability, 1 - probability][:: 1 - 2 * (index % 2)]


@pytest.mark.parametrize(
    ("make_features", "settings"),
    [(make_embedding, {}), (make_probabilities, {"model.measure": "lac", "model.labels": [0, 1]})],
    ids=["embedding size", "upstream classifier"],
)
def test_new_features_take_over_with_no_cold_start_gap_or_duplicate(
    app, successor, make_features, settings
):
    settings = settings | {"kafka.allow_shared_outputs": True}
    app.settings |= settings
    successor.settings |= settings | {"kafka.predictions_topic": app.predictions}
    for version, each in enumerate((app, successor), 1):
        history = each.directory / f"history-{version}.jsonl"
        rows = [{"id": i, "features": make_features(i, version), "label": i % 2} for i in range(60)]
        history.write_text("\n".join(map(json.dumps, rows)))
        start_recovered_worker(each)
        assert each.invoke_command("send", history, "--as", "examples").exit_code == 0
        each.wait_for_committed(60)
    for index in range(100, 120):  # Two producers switch at different times.
        version, each = (2, successor) if index >= (105, 115)[index % 2] else (1, app)
        each.send_values(each.objects, [{"id": index, "features": make_features(index, version)}])
    app.wait_for_records(app.predictions, 20)
    objects = [prediction["objects"][0] for prediction in app.read_values(app.predictions)]
    assert sorted(int(each["id"]) for each in objects) == list(range(100, 120))
    assert all(
        not each["warming_up"] and each["best"] == str(int(each["id"]) % 2) for each in objects
    )
    assert [invoke_json(each, "audit")[0] for each in (app, successor)] == [0, 0]
