"""Re-sent records, bad timestamps and a wrong first object, on a real broker."""

import json
import time

from tests.support.files import format_table, make_blobs, write_file
from tests.support.service_helpers import (
    make_examples,
    make_labels,
    make_objects,
    predict_objects,
    start_recovered_worker,
)

DAY_MS = 86_400_000


def read_reasons(app):
    return [dict(each.headers())["streamer.reason"].decode() for each in app.read(app.dead_letters)]


def test_a_file_that_is_sent_again_with_one_more_row_is_learned_once(app, tmp_path):
    lines = format_table(*make_blobs(51)).splitlines(keepends=True)
    for content in ("".join(lines[:-1]), "".join(lines)):
        path = write_file(tmp_path, content)
        assert app.invoke_command("send", path, "--as", "examples").exit_code == 0
    worker = start_recovered_worker(app)
    app.wait_for_committed(101)
    app.send_values(app.objects, [{"features": {"a": 0, "b": 0, "c": 0}}])
    app.wait_for_records(app.predictions, 1)
    assert worker.get_metric("streamer_examples") == 51


def test_a_wrong_first_object_a_replay_and_old_labels_leave_the_right_model(app, tmp_path):
    app.create_topics(app.objects, app.examples)
    worker = start_recovered_worker(app)
    app.send_values(app.objects, [{"id": "smoke", "features": [1, 2, 3]}])
    app.wait_for_committed(1)
    examples = [each | {"id": None} for each in make_examples(range(60))]
    labels = [{"id": f"{app.examples}-0-0", "label": label} for label in (1, 0, 0, 0)]
    app.send_values(
        app.examples, [*examples, *examples, *labels, labels[1] | {"label_revision": 1}]
    )
    app.wait_for_committed(126)
    predict_objects(app, range(100, 130))
    assert read_reasons(app) == ["stale_label"] * 3
    assert worker.get_metric("streamer_corrections_total") == 2
    assert worker.get_metric("streamer_examples") == 60
    assert worker.read_output().count("records were dead-lettered") == 1
    assert app.invoke_command("journal", "--out", tmp_path / "journal.jsonl").exit_code == 0
    replayed = app.invoke_command("replay", tmp_path / "journal.jsonl", "--json")
    assert json.loads(replayed.stdout)["counts"]["corrections"] == 2


def test_a_backlog_keeps_its_labels_despite_bad_timestamps(app):
    app.create_topics(app.objects, app.examples, config={"retention.ms": -1})
    now_ms = int(time.time() * 1000)
    past_ms = now_ms - 100 * DAY_MS
    app.send_values(app.objects, make_objects(range(20)), timestamp=past_ms)
    app.send_values(app.objects, make_objects(range(20, 40)), timestamp=past_ms // 1000)
    app.send_values(app.examples, make_examples(range(30)), timestamp=now_ms + 1_800_000)
    app.send_values(app.examples, make_labels(range(40)), timestamp=past_ms + 30 * DAY_MS)
    output = app.invoke_command("check").output
    assert "20 of 40 sampled records have a timestamp in seconds" in " ".join(output.split())
    assert "30 of 70 sampled records have a timestamp in the future" in " ".join(output.split())
    worker = start_recovered_worker(app)
    app.wait_for_committed(110)
    predict_objects(app, [40])
    assert (worker.get_metric("streamer_examples"), read_reasons(app)) == (70, [])
