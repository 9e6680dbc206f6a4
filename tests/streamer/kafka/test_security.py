"""TLS, SASL and permissions, against a broker that requires them."""

import threading

import pytest
from confluent_kafka.admin import (
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from deploy.kafka.broker import find_free_ports
from streamer.errors import StreamerError
from streamer.kafka.admin import ClusterAdmin
from tests.support.application import wait_until
from tests.support.private_broker import (
    KEY_PASSWORD,
    PASSWORD,
    build_worker_settings,
    grant_documented_acls,
)


@pytest.fixture
def sasl(private_broker):
    return build_worker_settings(private_broker)


@pytest.fixture
def mutual_tls(private_broker):
    return {
        "kafka.bootstrap_servers": f"127.0.0.1:{private_broker.ports['TLS']}",
        "kafka.security_protocol": "SSL",
        "kafka.ssl_ca_file": str(private_broker.keys / "authority.pem"),
        "kafka.ssl_certificate_file": str(private_broker.keys / "client.pem"),
        "kafka.ssl_key_file": str(private_broker.keys / "client.key"),
        "kafka.ssl_key_password": KEY_PASSWORD,
    }


def can_connect(app, settings):
    with ClusterAdmin(app.load_config(settings).kafka):
        return True


def get_connection_error(app, settings):
    with pytest.raises(StreamerError) as raised:
        can_connect(app, settings | {"kafka.connect_timeout_seconds": 2})
    return str(raised.value)


def test_the_service_runs_over_sasl_and_tls_without_leaking_the_password(private_app, sasl):
    app = private_app
    grant_documented_acls(app)
    worker = app.fork_worker(sasl)
    worker.wait_for_log('"recovered"')
    app.send_values(app.objects, [{"features": [1]}, b"{"])
    app.wait_for_records(app.predictions, 1)
    metrics_text = worker.get("/metrics").text
    worker.stop()
    assert "wrote a checkpoint" in worker.read_output()
    topics = (app.journal, app.checkpoints, app.manifests, app.dead_letters)
    stored = b"".join(message.value() for topic in topics for message in app.read(topic))
    assert PASSWORD not in worker.read_output() + metrics_text + repr(app.load_config(sasl))
    assert PASSWORD.encode() not in stored


def test_a_client_certificate_and_scram_are_accepted(private_app, mutual_tls, sasl):
    assert can_connect(private_app, mutual_tls)
    credential = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4_096)
    user = UserScramCredentialUpsertion("scram", credential, PASSWORD.encode())
    private_app.admin.alter_user_scram_credentials([user])["scram"].result()
    scram = sasl | {"kafka.sasl_mechanism": "SCRAM-SHA-512", "kafka.sasl_username": "scram"}
    wait_until(lambda: private_app.admin.describe_user_scram_credentials().result())
    assert can_connect(private_app, scram)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"kafka.sasl_password": "not-the-secret"}, "kafka.sasl_password"),
        ({"kafka.sasl_mechanism": "SCRAM-SHA-256"}, "kafka.sasl_mechanism"),
        ({}, "grant the permissions"),
    ],
)
def test_a_refusal_is_reported_in_one_line(private_app, sasl, change, expected):
    worker = private_app.fork_worker(sasl | change)
    assert worker.wait() == 1
    (line,) = worker.read_output().splitlines()
    assert expected in line
    assert PASSWORD not in line and "not-the-secret" not in line


def test_a_broker_with_an_unverified_certificate_is_refused(private_app, sasl):
    unknown_authority = {key: value for key, value in sasl.items() if key != "kafka.ssl_ca_file"}
    assert "kafka.ssl_ca_file" in get_connection_error(private_app, unknown_authority)
    other_name = sasl["kafka.bootstrap_servers"].replace("127.0.0.1", "localhost")
    assert "mismatch" in get_connection_error(
        private_app, sasl | {"kafka.bootstrap_servers": other_name}
    )


def test_unusable_key_files_name_their_setting(private_app, mutual_tls):
    missing = {"kafka.ssl_ca_file": str(private_app.directory / "none.pem")}
    assert "kafka.ssl_ca_file" in get_connection_error(private_app, mutual_tls | missing)
    message = get_connection_error(
        private_app, mutual_tls | {"kafka.ssl_key_password": "not-the-secret"}
    )
    assert "kafka.ssl_key_password" in message and "not-the-secret" not in message


def test_an_unreachable_broker_is_reported_in_one_line(app):
    unused_address = f"127.0.0.1:{find_free_ports(1)[0]}"
    settings = {"kafka.bootstrap_servers": unused_address, "kafka.connect_timeout_seconds": 0.3}
    worker = app.fork_worker(settings)
    assert worker.wait() == 1
    (line,) = worker.read_output().splitlines()
    assert line.startswith(f"Error: can't reach Kafka at {unused_address}")
    threads = threading.active_count()
    with pytest.raises(StreamerError):
        can_connect(app, settings)
    assert threading.active_count() <= threads
