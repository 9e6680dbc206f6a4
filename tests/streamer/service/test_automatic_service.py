"""A running application that moves to an automatic measure."""

import json

from tests.support.service_helpers import learn_examples, predict_objects


def test_an_application_keeps_its_measure_then_moves_and_explains_its_choice(app):
    app.create_topics(app.objects, app.examples)
    worker = app.fork_worker()
    learn_examples(app, range(60))
    predict_objects(app, [100])
    worker.stop()

    del app.settings["model.measure"]
    worker = app.fork_worker()
    predict_objects(app, [101])
    worker.stop()

    app.settings["model.measure"] = "classifier"
    worker = app.fork_worker()
    learn_examples(app, range(60, 70))
    worker.wait_for_log("chose a model")
    predict_objects(app, [102])
    assert worker.get_metric("streamer_examples") == 70
    assert worker.get_metric("conformal_selected_models", model="classifier") == 1

    predictions = app.read_values(app.predictions)
    assert [each.get("model") for each in predictions] == [None, None, "classifier"]
    assert predictions[0]["config"] == predictions[1]["config"] != predictions[2]["config"]
    explanation = app.invoke_command("explain", predictions[2]["batch"], "--json").stdout
    assert json.loads(explanation)["selection"]["reason"] == "pinned"
    assert all(each["nearest"] for each in json.loads(explanation)["labels"].values())
    assert "Model: classifier" in app.invoke_command("explain", predictions[2]["batch"]).stdout
    assert app.invoke_command("audit").exit_code == 0
