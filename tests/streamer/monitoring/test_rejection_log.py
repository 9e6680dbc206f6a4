from streamer.engine.outputs import Rejection
from streamer.monitoring.rejection_log import RejectionLog
from tests.support.events import make_object


def test_each_reason_is_logged_once_a_minute_with_its_count(caplog):
    rejection_log = RejectionLog(shard=0)
    for second in range(121):
        reasons = ["wrong_dimension", *["malformed"] * (second == 5)]
        rejections = [Rejection(make_object("x"), reason, "secret") for reason in reasons]
        rejection_log.record_rejections(rejections, second)
    assert [(each.reason, each.count) for each in caplog.records] == [
        ("wrong_dimension", 1),
        ("malformed", 1),
        ("wrong_dimension", 60),
        ("wrong_dimension", 60),
    ]
    assert not any("secret" in str(vars(each)) for each in caplog.records)
