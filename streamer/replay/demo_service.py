"""Runs `streamer run` on temporary topics, for the demo."""

import http.client
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from streamer.config.load import load_config
from streamer.engine.outputs import Prediction
from streamer.errors import StreamerError
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.clients import create_admin_client
from streamer.kafka.errors import translate_errors
from streamer.kafka.reader import read_partition

TIMEOUT_SECONDS = 300  # A first start compiles its kernels.

_TOPIC_KEYS = ("objects", "examples", "predictions", "dead_letter", "outcomes")

Samples = dict[str, list[tuple[dict[str, str], float]]]  # each metric's labels and values


class DemoService(ExitStack):
    def __init__(self, config_file: Path | None, assignments: Sequence[str]) -> None:
        super().__init__()
        name = f"demo-{uuid.uuid4().hex[:8]}"
        self._config_file = config_file
        self._assignments = [
            *assignments,
            f"kafka.application={name}",
            *(f"kafka.{key}_topic={name}-{key.replace('_', '-')}" for key in _TOPIC_KEYS),
            "kafka.predict_from=earliest",
            f"metrics.address=127.0.0.1:{_find_free_port()}",
        ]
        self.config = load_config(config_file, self._assignments)

    def connect(self) -> None:
        # SIGTERM unwinds like Ctrl-C, which stops the service and deletes its topics.
        self.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        self._cluster = self.enter_context(ClusterAdmin(self.config.kafka))
        self.callback(self._delete_topics)

    def start(self) -> None:
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [sys.executable, "-m", "streamer", "run"]
        command += ["-c", str(self._config_file)] if self._config_file else []
        command += [part for each in self._assignments for part in ("--set", each)]
        self._process = subprocess.Popen(command, stdout=self._log, stderr=self._log)
        self.callback(self._stop_process)

    def wait_until(self, condition: Callable[[], bool], action: str) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._log.seek(0)
                last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise StreamerError(f"the service didn't {action}. Last log line: {last_line}")
            time.sleep(0.1)

    def scrape_metrics(self) -> Samples:
        samples: Samples = defaultdict(list)
        for family in text_string_to_metric_families(self._fetch_metrics()):
            for sample in family.samples:
                samples[sample.name].append((sample.labels, sample.value))
        return samples

    def read_predictions(self) -> list[Prediction]:
        kafka = self.config.kafka
        (topic,) = self._cluster.describe_topics([kafka.predictions_topic]).values()
        return [
            msgspec.json.decode(record.value or b"", type=Prediction)
            for partition, end in self._cluster.get_end_offsets(topic.get_partitions()).items()
            for record in read_partition(kafka, partition, 0, end)
        ]

    def _fetch_metrics(self) -> str:
        connection = http.client.HTTPConnection(self.config.metrics.address, timeout=5)
        try:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()
        except (OSError, http.client.HTTPException):
            return ""  # The service isn't listening yet, or has stopped.
        finally:
            connection.close()

    def _stop_process(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(15)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _delete_topics(self) -> None:
        kafka = self.config.kafka
        topics = [*(getattr(kafka, f"{key}_topic") for key in _TOPIC_KEYS), *kafka.internal_topics]
        if created := list(self._cluster.describe_topics(topics)):
            with (
                closing(create_admin_client(kafka)) as admin,
                translate_errors("delete the demo's topics"),
            ):
                admin.delete_topics(created)


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port
