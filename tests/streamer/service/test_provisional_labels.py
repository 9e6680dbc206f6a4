"""A mistyped label on a real broker."""

from tests.support.application import wait_until
from tests.support.service_helpers import (
    learn_examples,
    make_examples,
    predict_objects,
    start_recovered_worker,
)


def test_a_mistyped_label_is_named_in_predictions_the_log_and_a_metric(app):
    worker = start_recovered_worker(app)
    learn_examples(app, range(120))
    app.send_values(app.examples, [each | {"label": "spma"} for each in make_examples([120])])
    worker.wait_for_log('"spma"')
    wait_until(lambda: worker.get_metric("conformal_provisional_examples", label="spma") == 1)
    members = [each["objects"][0] for each in predict_objects(app, range(200, 240))]
    worker.stop()

    assert all(member["provisional"] == ["spma"] for member in members)
    assert sum("spma" in member["region"] for member in members) <= 4
    assert app.invoke_command("audit").exit_code == 0
