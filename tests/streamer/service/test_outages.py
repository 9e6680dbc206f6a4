"""The broker or the network fails under a worker."""

import os
import threading
import time
from pathlib import Path

import pytest

from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.errors import KafkaUnavailableError
from streamer.kafka.transactions import TransactionalProducer
from tests.support.application import wait_until
from tests.support.crashes import TrafficGenerator, drain_and_assert_exactly_once
from tests.support.service_helpers import make_objects, read_published_ids, start_recovered_worker


def test_commits_whose_response_or_request_is_lost_happen_once(private_app, private_broker):
    app, proxy = private_app, private_broker.proxy
    traffic = TrafficGenerator(app)
    settings = {
        "kafka.bootstrap_servers": f"127.0.0.1:{proxy.port}",
        "kafka.transaction_timeout_seconds": 2,
        "kafka.checkpoint_seconds": 3_600,
    }
    worker = start_recovered_worker(app, settings)
    for fault in ("response", "request", "connection"):
        traffic.wait_for_progress()
        proxy.faults.append(fault)
        traffic.send_until(lambda: not proxy.faults, "the next commit")
    traffic.wait_for_progress()
    drain_and_assert_exactly_once(traffic)
    assert worker.read_output().count("failed to commit within 2 s") >= 2


def test_a_commit_that_times_out_leaks_no_thread(private_app, private_broker):
    app, proxy = private_app, private_broker.proxy
    app.create_topics(app.predictions)
    settings = {
        "kafka.bootstrap_servers": f"127.0.0.1:{proxy.port}",
        "kafka.transaction_timeout_seconds": 1,
    }
    with (
        ClusterAdmin(app.load_config(settings).kafka) as cluster,
        TransactionalProducer(cluster, app.name) as producer,
    ):
        proxy.faults.append("response")
        with pytest.raises(KafkaUnavailableError, match="within 1 s"):
            producer.commit(lambda transaction: transaction.send(app.predictions, b""))
    proxy.faults.clear()
    wait_until(
        lambda: "transaction" not in [each.name for each in threading.enumerate()],
        timeout_seconds=20,
    )


def read_cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize(
    ("restart_count", "timeout_seconds"),
    [
        (1, 60),
        pytest.param(8, 2, marks=pytest.mark.chaos),
        pytest.param(8, 60, marks=pytest.mark.chaos),
    ],
)
def test_a_broker_kill_and_restart_loses_and_repeats_nothing(
    private_app, private_broker, restart_count, timeout_seconds
):
    traffic = TrafficGenerator(private_app)
    worker = start_recovered_worker(
        private_app, {"kafka.transaction_timeout_seconds": timeout_seconds}
    )
    for _ in range(restart_count):
        traffic.wait_for_progress()
        traffic.send_records(1_000)
        private_broker.kill()
        try:
            if Path("/proc/self/stat").exists():
                time.sleep(1.2)
                initial_seconds = read_cpu_seconds(worker.pid)
                time.sleep(1)
                cpu_seconds = read_cpu_seconds(worker.pid) - initial_seconds
                assert cpu_seconds < 0.25, "the worker busy-waits during the outage"
            assert worker.get("/healthz").status_code == 200
        finally:
            private_broker.start()
    traffic.wait_for_progress()
    assert worker.poll() is None
    drain_and_assert_exactly_once(traffic)


def test_a_batch_that_is_corrupt_on_disk_becomes_one_dead_letter(private_app, private_broker):
    app = private_app
    app.create_topics(app.objects)
    for index in (1, 2, 3):
        app.send_values(app.objects, make_objects([index]))
    (segment,) = (private_broker.data_directory / f"{app.objects}-0").glob("*.log")
    with segment.open("r+b") as file:
        file.seek(file.read().index(b'"o2"'))
        file.write(b'"oX"')
    start_recovered_worker(app)
    app.wait_for_records(app.predictions, 2)
    (letter,) = app.read(app.dead_letters)
    assert read_published_ids(app) == ["o1", "o3"]
    assert b"fails its checksum" in dict(letter.headers())["streamer.message"]
    assert b'"oX"' in letter.value()
