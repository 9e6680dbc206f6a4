import signal
from functools import partial

import pytest

from tests.support.audit_helpers import (
    capture_timestamp,
    create_application,
    generate_records,
    wait_until_served,
)
from tests.support.faults import kill_at


@pytest.fixture(scope="session")
def served(bootstrap_servers, tmp_path_factory):
    """A run over three partitions, with two crashes, timeouts and a change of significance.

    Objects 0 to 199 were served before `timestamps[0]`, up to 397 before `timestamps[1]`, and up
    to 589 after it. A checkpoint immediately precedes each timestamp.
    """
    settings = {"batch.timeout_seconds": 0.2, "kafka.step_records": 40, "model.window": 300}
    with create_application(bootstrap_servers, tmp_path_factory.mktemp("served"), settings) as app:
        app.create_topics(app.objects, app.examples, partitions=3)
        app.timestamps = []
        app.shorten_session_timeout()
        for indices, significance, failpoint in (
            (range(200), 0.05, "committing"),
            (range(200, 398), 0.2, "committed"),
        ):
            app.settings["model.significance"] = significance
            app.send_records(generate_records(app, indices, 3))
            assert app.fork_worker(fault=partial(kill_at, failpoint, 4)).wait() == -signal.SIGKILL
            worker = app.fork_worker()
            worker.wait_for_log('"recovered"')
            wait_until_served(app)
            worker.stop()
            app.timestamps.append(capture_timestamp())
        app.send_records(generate_records(app, range(398, 590), 3))
        worker = app.fork_worker({"kafka.checkpoint_seconds": 1_000})
        wait_until_served(app)
        worker.kill()
        worker.wait()
        yield app
