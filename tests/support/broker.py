"""A pytest plugin: real Apache Kafka for the session, and separate topics for each test."""

import os
import uuid

import pytest

from deploy.kafka.broker import Broker, find_missing_tools
from tests.support.application import Application
from tests.support.private_broker import run_private_broker


def require_local_kafka(remedy="install them, or set TEST_KAFKA_BOOTSTRAP_SERVERS"):
    if missing := find_missing_tools():
        reason = f"real Kafka needs Java 17 and Maven, and {' and '.join(missing)} can't be found"
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(f"{reason}: {remedy}")


@pytest.fixture(scope="session")
def bootstrap_servers(tmp_path_factory):
    """The address of the broker that the session's tests share."""
    if given := os.environ.get("TEST_KAFKA_BOOTSTRAP_SERVERS"):
        yield given
        return
    require_local_kafka()
    with Broker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker.address


@pytest.fixture
def app(bootstrap_servers, tmp_path):
    """An application whose name and topics no other test uses."""
    with Application(bootstrap_servers, make_unique_name(), tmp_path) as application:
        yield application


@pytest.fixture(scope="module")
def private_broker(tmp_path_factory):
    """A broker for one module, which may kill it. It also has TLS and SASL listeners."""
    require_local_kafka("install them")
    with run_private_broker(tmp_path_factory.mktemp("private-kafka")) as broker:
        yield broker


@pytest.fixture
def private_app(private_broker, tmp_path):
    with Application(private_broker.address, make_unique_name(), tmp_path) as application:
        yield application


def make_unique_name():
    return f"test-{uuid.uuid4().hex[:10]}"
