"""Two applications and one predictions topic, on a real broker."""

import pytest

from streamer.errors import StateMismatchError
from streamer.formats.output_records import APPLICATION_HEADER
from streamer.journal.output_ownership import check_output_ownership
from streamer.kafka.admin import ClusterAdmin
from tests.support.application import wait_until
from tests.support.service_helpers import (
    predict_objects,
    read_published_ids,
    start_recovered_worker,
    wait_for_error_line,
)


def test_a_second_application_is_refused_until_it_follows_the_advice(app):
    first = start_recovered_worker(app)
    second = {"kafka.application": f"{app.name}-second"}
    # The topic is still empty, so only the first application's journal names it.
    assert f"the application {app.name}," in app.invoke_command("check", settings=second).stdout
    predict_objects(app, range(3))
    message = wait_for_error_line(app.fork_worker(second))
    assert f"the application {app.name}," in message and "kafka.predictions_topic" in message
    own_topic = second | {"kafka.predictions_topic": f"{app.name}-other"}
    assert app.invoke_command("check", settings=own_topic).exit_code == 0
    first.stop()
    takeover = {"kafka.allow_shared_outputs": True, "kafka.predict_from": "latest"}
    successor = start_recovered_worker(app, second | takeover)
    predict_objects(app, range(3, 6))
    successor.stop()
    start_recovered_worker(app, second)  # Its journal now names the topic.
    predict_objects(app, range(6, 9))
    assert read_published_ids(app) == [f"o{index}" for index in range(9)]


def test_of_two_applications_that_start_together_at_most_one_serves(app):
    app.create_topics(app.objects, app.examples, app.predictions, app.dead_letters)
    workers = [app.fork_worker({"kafka.application": f"{app.name}-{name}"}) for name in "ab"]
    refused = wait_until(lambda: [worker for worker in workers if worker.poll() is not None])
    assert "is already used by" in wait_for_error_line(refused[0])


@pytest.mark.parametrize(
    ("key", "publisher", "expected"),
    [
        ("predictions_topic", None, "another application"),  # 0.1.1 writes no header.
        ("predictions_topic", "other", "the application 'other'"),
        ("predictions_topic", "{name}", "before its journal was lost"),
        ("outcomes_topic", None, "set kafka.outcomes_topic"),
    ],
)
def test_records_reveal_a_publisher_without_a_readable_journal(app, key, publisher, expected):
    settings = app.load_config({"kafka.outcomes_topic": app.outcomes}).kafka
    topic = getattr(settings, key)
    app.create_topics(topic, partitions=2)
    headers = {APPLICATION_HEADER: publisher.format(name=app.name)} if publisher else {}
    with ClusterAdmin(settings) as cluster:
        check_output_ownership(cluster)
        app.send_values(topic, [{"batch": "a"}], headers=headers, partition=1)
        with pytest.raises(StateMismatchError, match=expected):
            check_output_ownership(cluster)
