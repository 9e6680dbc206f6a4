"""The review loop on a broker: only objects that are marked for review get their labels."""

from tests.support.audit_helpers import invoke_json, read_predictions_by_id, wait_until_served
from tests.support.review_loop import make_overlapping_classes

HISTORY, ROUND_SIZE, COUNT = 600, 400, 3000


def test_the_loop_is_weighted_across_a_restart_and_passes_the_audit(app):
    app.settings |= {"batch.timeout_seconds": 0.2, "review.sample_rate": 0.1}
    points, labels = (each.tolist() for each in make_overlapping_classes(0, COUNT))
    app.create_topics(app.objects, app.examples)
    history = [
        {"id": f"h{i}", "features": points[i], "label": labels[i], "calibrate": i % 10 > 0}
        for i in range(HISTORY)
    ]
    app.send_records([(app.examples, value, {}) for value in history])
    worker = app.fork_worker()
    for start in range(HISTORY, COUNT, ROUND_SIZE):
        indices = range(start, start + ROUND_SIZE)
        app.send_records(
            [(app.objects, {"id": str(i), "features": points[i]}, {}) for i in indices]
        )
        wait_until_served(app)
        predictions = read_predictions_by_id(app)
        reviewed = [i for i in indices if predictions[str(i)]["review"]]
        app.send_records([(app.examples, {"id": str(i), "label": labels[i]}, {}) for i in reviewed])
        if start == HISTORY + 3 * ROUND_SIZE:
            worker.stop()
            worker = app.fork_worker()
    wait_until_served(app)
    worker.stop()
    status, output = invoke_json(app, "audit")
    assert (status, output["differences"]) == (0, [])
    errors = [str(labels[int(id_)]) not in each["region"] for id_, each in predictions.items()]
    selection = output["summary"]["selection"]
    assert selection["is_selective"] and 0.05 < selection["decided_label_rate"] < 0.15
    assert selection["interval"][0] < sum(errors) / len(errors) < selection["interval"][1]
