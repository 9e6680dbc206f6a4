"""Audits of other models and of several shards, each served once."""

import pytest
from scipy.special import softmax

from conformal.training.artifact_cache import FittedArtifactCache
from tests.support.audit_helpers import (
    LABELS,
    create_application,
    generate_records,
    invoke_json,
    make_example,
    read_predictions_by_id,
    wait_until_served,
)

FAST_SETTINGS = {"batch.timeout_seconds": 0.2, "kafka.step_records": 100}


def make_probability_example(index):
    features, label = make_example(index)
    mean = sum(features) / len(features)
    return softmax([-((mean - centre) ** 2) for centre in range(3)]).tolist(), label


def serve_records(app, count, partitions=1, **options):
    app.create_topics(app.objects, app.examples, partitions=partitions)
    app.send_records(generate_records(app, range(count), partitions, **options))
    worker = app.fork_worker()
    wait_until_served(app)
    return worker


def test_fits_are_loaded_from_the_journal_and_never_refitted(app, monkeypatch):
    app.settings |= FAST_SETTINGS | {"model.mode": "inductive", "model.distance": "learned"}
    app.settings["model.fit_after"] = 100
    records = list(generate_records(app, range(400), 1))
    app.create_topics(app.objects, app.examples)
    app.send_records(records[: len(records) // 2])
    worker = app.fork_worker()
    worker.wait_for_log("activated a fit")
    app.send_records(records[len(records) // 2 :])
    wait_until_served(app)
    worker.stop()
    monkeypatch.setattr(FittedArtifactCache, "get_or_fit", lambda *_: pytest.fail("fitted again"))
    status, output = invoke_json(app, "audit")
    assert (status, output["summary"]["objects"]) == (0, 400)
    assert (
        invoke_json(app, "explain", "o390")[1]["p_values"]
        == read_predictions_by_id(app)["o390"]["p_values"]
    )


def test_expired_predictions_are_inconclusive_and_later_ones_pass(app):
    app.settings |= FAST_SETTINGS | {"model.measure": "lac", "model.labels": LABELS}
    serve_records(app, 300, make_example=make_probability_example).stop()
    assert invoke_json(app, "audit")[0] == 0
    assert invoke_json(app, "explain", "o290")[1]["labels"]["ant"]["nearest"] == []
    app.delete_records_before(app.predictions, app.read(app.predictions)[70].offset())
    status, output = invoke_json(app, "audit")
    assert (status, output["no_longer_held"]["predictions"], output["differences"]) == (2, 70, [])
    status, later_output = invoke_json(app, "audit", "--from", output["checkable_from"])
    assert status == 0 and later_output["checked"]["predictions"] > 0


@pytest.fixture(scope="module")
def sharded(bootstrap_servers, tmp_path_factory):
    """Two shards with exact batches. The worker is still running."""
    settings = FAST_SETTINGS | {"kafka.shards": 2, "batch.method": "rankmax"}
    with create_application(bootstrap_servers, tmp_path_factory.mktemp("sharded"), settings) as app:
        app.create_topics(app.predictions, partitions=3)
        serve_records(app, 300, partitions=4)
        yield app


def test_an_object_is_explained_on_whichever_shard_it_was_served(sharded):
    published = read_predictions_by_id(sharded)
    for id_, shard in (("o241", 0), ("o244", 1)):
        status, output = invoke_json(sharded, "explain", id_)
        assert (status, output["shard"], output["prediction"]["method"]) == (0, shard, "rankmax")
        assert output.items() >= published[id_].items()


def test_checkpoint_requires_the_shard_option_with_several_shards(sharded, tmp_path):
    result = sharded.invoke_command("checkpoint", "--out", tmp_path / "model")
    assert result.exit_code == 2 and "--shard 0 to 1" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.chaos
def test_running_shards_pass_until_a_prediction_is_forged(sharded):
    for start in (300, 900):
        sharded.send_records(generate_records(sharded, range(start, start + 600), 4))
        status, output = invoke_json(sharded, "audit")
        assert status == 0, output["differences"] or output["doubts"]
    wait_until_served(sharded)
    sharded.send_values(
        sharded.predictions, [{"batch": "o7", "objects": []}], key=b"o7", partition=1
    )
    sharded.send_records(generate_records(sharded, range(1_500, 1_530), 4))
    wait_until_served(sharded)
    status, output = invoke_json(sharded, "audit")
    assert (status, output["difference_counts"]) == (1, {"forged": 1})
    assert output["checked"]["predictions"] == len(sharded.read(sharded.predictions)) - 1
