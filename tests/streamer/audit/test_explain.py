"""`explain` and `checkpoint`, compared with a direct scan of the journal."""

import numpy as np
import pytest

from conformal import Predictor
from streamer.engine.events import LabelArrived, ObjectArrived, RetractionArrived
from tests.support.audit_helpers import (
    LABELS,
    invoke_json,
    make_example,
    read_journal_entries,
    read_predictions_by_id,
)
from tests.support.estimators import make_predictor


def read_labels_before(served, object_id):
    """Return the labels by id, as of the journal's event for the object `object_id`."""
    labels, retracted = {}, set()
    for event in (event for entry in read_journal_entries(served) for event in entry.events):
        if type(event) is ObjectArrived and event.id == object_id:
            break
        if type(event) is LabelArrived:
            labels[event.id] = event.label
        elif type(event) is RetractionArrived:
            retracted.add(event.id)
    return {id_: label for id_, label in labels.items() if id_ not in retracted}


def get_features(id_):
    return np.float32(make_example(int(id_[1:]))[0]).astype(float)


def test_neighbours_and_sizes_are_those_at_prediction_time(served):
    status, output = invoke_json(served, "explain", "o256", "--neighbours", 4)
    assert status == 0 and output.items() >= read_predictions_by_id(served)["o256"].items()
    stored = read_labels_before(served, "o256")
    for label in LABELS:
        ids = [id_ for id_ in stored if stored[id_] == label]
        distances = {id_: np.linalg.norm(get_features(id_) - get_features("o256")) for id_ in ids}
        nearest = output["labels"][label]["nearest"]
        assert [n["id"] for n in nearest] == sorted(ids, key=distances.get)[:4]
        assert nearest[0]["distance"] == pytest.approx(min(distances.values()))
        assert output["type_sizes"][label] == len(ids)
        assert output["labels"][label]["significance"] == 0.2


def test_a_member_of_a_batch_that_timed_out_is_explained(served):
    batch = next(p for p in served.read_values(served.predictions) if p["batch"] == "b132")
    status, output = invoke_json(served, "explain", "o397")
    assert status == 0 and output.items() >= batch["objects"][1].items()
    assert output["prediction"]["objects"] == ["o396", "o397"]
    stdout = served.invoke_command("explain", "o397").stdout
    assert "Its batch 'b132' had 2 objects and was incomplete" in stdout
    assert f"outlier p-value was {output['outlier_p_value']:.4g}:" in stdout
    assert output["labels"]["ant"]["nearest"][0]["id"] in stdout


@pytest.mark.parametrize(
    ("id_", "reason"), [("bad549", "rejected (wrong_dimension)"), ("o-1", "no object with that id")]
)
def test_an_id_without_a_prediction_fails_with_the_reason(served, id_, reason):
    result = served.invoke_command("explain", id_)
    assert result.exit_code == 1 and reason in result.stderr


def test_the_saved_model_equals_one_trained_on_the_retained_examples(served, tmp_path):
    path = tmp_path / "model.bin"
    assert (
        served.invoke_command("checkpoint", "--out", path, "--at", served.timestamps[0]).exit_code
        == 0
    )
    stored, loaded = read_labels_before(served, "o200"), Predictor.load(path)
    rebuilt = make_predictor(labels=loaded.labels)
    rebuilt.learn([get_features(id_) for id_ in stored], list(stored.values()))
    objects = [make_example(index)[0] for index in range(1_000, 1_020)]
    np.testing.assert_array_equal(
        loaded.p_values(objects, first_trial=0), rebuilt.p_values(objects, first_trial=0)
    )


def test_lifetime_counts_are_those_of_all_outcomes_despite_restarts(served):
    status, counts = invoke_json(served, "checkpoint")
    outcomes = served.read_values(served.outcomes)
    for label in LABELS:
        errors = [outcome["error"] for outcome in outcomes if outcome["type"] == label]
        row = counts["types"][label]
        assert (status, row["trials"], row["errors"]) == (0, len(errors), sum(errors))
    assert "590 objects predicted" in served.invoke_command("checkpoint").stdout
