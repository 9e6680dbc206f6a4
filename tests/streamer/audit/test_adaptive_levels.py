"""Error budgets in the service: across a restart and in an audit."""

import pytest

from tests.support.audit_helpers import (
    LABELS,
    invoke_json,
    read_predictions_by_id,
    wait_until_served,
)


def make_record(index):
    """The classifier is confident of `LABELS[index % 3]`."""
    probability = 0.9 if index >= 150 else 0.7 + index / 1000
    features = [probability if n == index % 3 else (1 - probability) / 2 for n in range(3)]
    return {"id": f"o{index}", "features": features}


def test_spent_budgets_survive_a_restart_and_the_audit_reproduces_them(app):
    app.settings |= {"model.measure": "lac", "model.labels": LABELS, "model.error_budget": 10}
    app.create_topics(app.objects, app.examples)
    worker = app.fork_worker()
    for topic, values in (
        (app.examples, [make_record(n) | {"label": LABELS[n % 3]} for n in range(150)]),
        (app.objects, [make_record(n) for n in range(150, 210)]),
        (app.examples, [{"id": f"o{n}", "label": LABELS[(n + 1) % 3]} for n in range(150, 210)]),
    ):
        app.send_records([(topic, value, {}) for value in values])
        wait_until_served(app)
    worker.stop()
    app.send_records([(app.objects, make_record(210), {})])
    worker = app.fork_worker()
    wait_until_served(app)
    worker.stop()

    published = read_predictions_by_id(app)["o210"]
    assert published["adjusted_levels"] == dict.fromkeys(LABELS, 0)
    assert set(published["region"]) == set(LABELS)
    status, output = invoke_json(app, "audit")
    errors = output["summary"]["types"]["ant"]["errors"]
    excess = output["summary"]["levels"]["ant"]["excess_errors"]
    assert status == 0 and errors - 20 * 0.05 <= excess + 1e-9 < errors
    explanation = invoke_json(app, "explain", "o210")[1]
    assert explanation["labels"]["ant"]["excess_errors"] == pytest.approx(excess)
