import pandas as pd

from tests.streamer.engine.test_named_features import generate_rows
from tests.support.audit_helpers import invoke_json


def test_a_raw_parquet_table_is_sent_checked_served_and_audited(app, tmp_path):
    rows, labels = generate_rows(60)
    frame = pd.DataFrame(rows).assign(label=labels)
    frame.to_parquet(tmp_path / "history.parquet")
    result = app.invoke_command("send", str(tmp_path / "history.parquet"), "--as", "examples")
    assert result.exit_code == 0, result.output
    messages = [each["message"] for each in invoke_json(app, "check")[1]["findings"]]
    assert any(each.startswith("2 named features; missing values: 'age'") for each in messages)

    worker = app.start()
    app.wait_for_committed(60)
    app.send_values(app.objects, [b'{"features": {"age": NaN, "channel": "new", "vip": true}}'])
    app.wait_for_records(app.predictions, 1)
    app.wait_for_committed(61)
    worker.stop()
    assert invoke_json(app, "audit")[0] == 0
