"""Brokers without topic ids, imitated by using the requests of Kafka 2.7 with a real broker."""

from kafka.protocol.metadata import MetadataRequest

from streamer.journal.input_plan import plan_inputs
from streamer.journal.schema import Progress
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.compat import network


def test_a_topic_id_that_appears_or_disappears_is_not_data_loss(app, monkeypatch):
    app.create_topics(app.objects, app.examples)
    settings = app.load_config().kafka
    with ClusterAdmin(settings) as cluster:
        with_ids = plan_inputs(cluster, Progress(0)).topic_ids
    send = network._ConnectionManager.send

    def send_old_request(manager, request, *args, **kwargs):
        if isinstance(request, MetadataRequest):
            request._max_version = 9
        return send(manager, request, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(network._ConnectionManager, "send", send_old_request)
        with ClusterAdmin(settings) as cluster:
            plan = plan_inputs(cluster, Progress(0, topic_ids=with_ids))
    assert all(with_ids.values()) and not any(plan.topic_ids.values())
    assert plan.data_loss is None
    with ClusterAdmin(settings) as cluster:
        assert plan_inputs(cluster, Progress(0, topic_ids=plan.topic_ids)).data_loss is None
        other_ids = dict.fromkeys(with_ids, "another-id")
        assert "created again" in plan_inputs(cluster, Progress(0, topic_ids=other_ids)).data_loss
