"""A real Apache Kafka broker on loopback, without Docker. It needs Java 17 and Maven.

    python -m deploy.kafka.broker                 keeps running, and prints its address
    python -m deploy.kafka.broker -- COMMAND...   runs COMMAND against it, then stops

COMMAND finds the address in STREAMER_KAFKA__BOOTSTRAP_SERVERS. The broker's data is temporary.
KAFKA_VERSION in the environment selects another release than pom.xml's.
"""

import fcntl
import hashlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

POM_PATH = Path(__file__).with_name("pom.xml")
KAFKA_VERSION = os.environ.get("KAFKA_VERSION", "")
HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 180

# Kafka 3.9 added dynamic controller quorums.
_HAS_STATIC_QUORUM = bool(KAFKA_VERSION) and [*map(int, KAFKA_VERSION.split("."))] < [3, 9]

# A short-lived broker gains nothing from the optimising compiler or from parallel collection.
_JAVA_OPTIONS = ("-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")

_PROPERTIES = {
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "offsets.topic.replication.factor": "1",
    "offsets.topic.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "transaction.state.log.num.partitions": "1",
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "500",
    "auto.create.topics.enable": "false",
    "log.cleaner.backoff.ms": "500",
    "log.cleaner.dedupe.buffer.size": "8388608",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": "500",
}


class BrokerError(Exception):
    """The broker can't be fetched or started."""


def find_missing_tools() -> list[str]:
    """Return the required programs that are not on PATH."""
    required = ["java"] if _get_jar_directory().is_dir() else ["java", "mvn"]
    return [tool for tool in required if shutil.which(tool) is None]


def find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _get_jar_directory() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    version = hashlib.sha256(POM_PATH.read_bytes() + KAFKA_VERSION.encode()).hexdigest()[:12]
    return cache / "conformal-streamer" / f"kafka-{version}"


def fetch_jars() -> Path:
    """Fetch Kafka's jars once, even with concurrent callers."""
    directory = _get_jar_directory()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.is_dir():
            partial = directory.with_suffix(".partial")
            goal = ["dependency:copy-dependencies", f"-DoutputDirectory={partial}"]
            goal += [f"-Dkafka.version={KAFKA_VERSION}"] * bool(KAFKA_VERSION)
            _run_command(
                "Maven couldn't fetch Kafka", ["mvn", "-q", "-B", "-f", str(POM_PATH), *goal]
            )
            partial.rename(directory)
    return directory


def _run_command(error_message: str, command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise BrokerError(f"{error_message}:\n{(result.stdout + result.stderr)[-2000:]}")


class Broker:
    """A broker with its data in `directory`. It can be killed and started again on the same ports.

    `listeners` maps the names of extra listeners to their security protocols. `advertised`
    overrides a listener's advertised port, such as with a proxy's. A broker is also the
    controller, unless it `joins` another broker's cluster.
    """

    def __init__(
        self,
        directory: Path,
        properties: Mapping[str, str] | None = None,
        listeners: Mapping[str, str] | None = None,
        advertised: Mapping[str, int] | None = None,
        joins: "Broker | None" = None,
    ) -> None:
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self.ports = dict(zip(protocols, find_free_ports(len(protocols)), strict=True))
        self.address = f"{HOST}:{self.ports['PLAINTEXT']}"
        self._node_ids: Iterator[int] = joins._node_ids if joins else itertools.count(1)
        self.node_id = next(self._node_ids)
        self._cluster_id: str = joins._cluster_id if joins else uuid.uuid4().hex[:22]
        controller = (joins or self).ports["CONTROLLER"]
        if joins:
            del self.ports["CONTROLLER"]
        self.log_path = directory / "broker.log"
        self._data_directory = directory / "data"
        self._config_path = directory / "server.properties"
        self._process: subprocess.Popen[bytes] | None = None
        settings = {
            **_PROPERTIES,
            "node.id": str(self.node_id),
            "process.roles": "broker" if joins else "broker,controller",
            "log.dirs": str(self._data_directory),
            "controller.quorum.bootstrap.servers": f"{HOST}:{controller}",
            "listeners": _format_listeners(self.ports),
            "advertised.listeners": _format_listeners({**self.ports, **(advertised or {})}),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            **(properties or {}),
        }
        if _HAS_STATIC_QUORUM:
            address = settings.pop("controller.quorum.bootstrap.servers")
            settings["controller.quorum.voters"] = f"1@{address}"
            advertised_ports = {**self.ports, **(advertised or {})}
            advertised_ports.pop("CONTROLLER", None)
            settings["advertised.listeners"] = _format_listeners(advertised_ports)
        self._config_path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    def start(self) -> None:
        if missing := find_missing_tools():
            raise BrokerError(f"a local Kafka needs Java 17 and Maven: {missing[0]} is not on PATH")
        # The broker's own directory can hold plug-in classes.
        java = ["java", *_JAVA_OPTIONS, "-cp", f"{fetch_jars()}/*:{self._config_path.parent}"]
        if not self._data_directory.exists():
            tool = ["kafka.tools.StorageTool", "format"]
            options = ["-t", self._cluster_id, "-c", str(self._config_path)]
            options += ["--standalone"] * ("CONTROLLER" in self.ports and not _HAS_STATIC_QUORUM)
            _run_command("Kafka couldn't format its storage", [*java, *tool, *options])
        with self.log_path.open("wb") as log:
            # In a session of its own, so that Ctrl-C reaches its clients first.
            self._process = subprocess.Popen(
                [*java, "kafka.Kafka", str(self._config_path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while b"Kafka Server started" not in self.log_path.read_bytes():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise BrokerError(f"Kafka didn't start:\n{self.log_path.read_text()[-2000:]}")
            time.sleep(0.1)

    def stop(self) -> None:
        """Shut down gracefully: unlike `kill`, this gives up partition leadership at once."""
        if self._process:
            self._process.terminate()
            self._process.wait()

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.callback(self.kill)
            self.start()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def _format_listeners(ports: Mapping[str, int]) -> str:
    return ",".join(f"{name}://{HOST}:{port}" for name, port in ports.items())


def _run_with_broker(broker: Broker, command: list[str]) -> int:
    environment = os.environ | {"STREAMER_KAFKA__BOOTSTRAP_SERVERS": broker.address}
    with subprocess.Popen(command, env=environment) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.terminate()
            return process.wait()


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    command = arguments[1:] if arguments[:1] == ["--"] else arguments
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    print("Starting Apache Kafka...", file=sys.stderr)
    try:
        with (
            suppress(KeyboardInterrupt),
            tempfile.TemporaryDirectory(prefix="kafka-") as directory,
            Broker(Path(directory)) as broker,
        ):
            if command:
                return _run_with_broker(broker, command)
            print(f"export STREAMER_KAFKA__BOOTSTRAP_SERVERS={broker.address}", flush=True)
            signal.pause()
    except (BrokerError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 130 if command else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
