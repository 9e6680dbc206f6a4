"""OAuth, Kerberos, IAM and the restrictions of managed services, against a real broker."""

import importlib.util
import os
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from deploy.kafka.broker import HOST, Broker, fetch_jars
from streamer.kafka.admin import ClusterAdmin
from tests.support import identity_providers
from tests.support.application import Application
from tests.support.broker import make_unique_name, require_local_kafka
from tests.support.identity_providers import CLIENT_SECRET, REALM, TokenEndpoint, make_token
from tests.support.programs import require_program
from tests.support.service_helpers import (
    predict_objects,
    read_published_ids,
    start_recovered_worker,
    wait_for_error_line,
)

SECURITY = "org.apache.kafka.common.security"
HAS_KERBEROS = bool(importlib.util.find_spec("gssapi") and shutil.which("krb5kdc"))


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    require_local_kafka("install them")
    directory = tmp_path_factory.mktemp("managed-kafka")
    policy = Path(identity_providers.__file__).with_name("RestrictedTopicPolicy.java")
    javac = [require_program("javac"), "-proc:none", "-cp", f"{fetch_jars()}/*"]
    subprocess.run([*javac, "-d", directory, policy], check=True)
    listeners = {"OAUTH": "SASL_PLAINTEXT"}
    properties = {
        "create.topic.policy.class.name": "RestrictedTopicPolicy",
        "connections.max.reauth.ms": "3600000",  # A session then ends with its token.
        "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.oauth.oauthbearer.sasl.jaas.config": (
            f"{SECURITY}.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker";'
        ),
    }
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        kerberos_environment = {}
        if HAS_KERBEROS:
            kerberos_environment = stack.enter_context(identity_providers.run_kdc(directory))
            patch.setenv("JDK_JAVA_OPTIONS", f"-Djava.security.krb5.conf={directory}/krb5.conf")
            listeners["KERBEROS"] = "SASL_PLAINTEXT"
            properties |= {
                "sasl.kerberos.service.name": "kafka",
                "listener.name.kerberos.sasl.enabled.mechanisms": "GSSAPI",
                "listener.name.kerberos.gssapi.sasl.jaas.config": (
                    "com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true "
                    f'storeKey=true isInitiator=false keyTab="{directory}/kafka.keytab" '
                    f'principal="kafka/localhost@{REALM}";'
                ),
            }
        broker = stack.enter_context(Broker(directory, properties, listeners))
        patch.undo()
        broker.directory, broker.kerberos_environment = directory, kerberos_environment
        yield broker


@pytest.fixture
def app(broker, tmp_path):
    with Application(broker.address, make_unique_name(), tmp_path) as application:
        yield application


def build_sasl_settings(broker, listener, mechanism, **keys):
    return {
        "kafka.bootstrap_servers": f"{HOST}:{broker.ports[listener]}",
        "kafka.security_protocol": "SASL_PLAINTEXT",
        "kafka.sasl_mechanism": mechanism,
        **{f"kafka.sasl_{key}": str(value) for key, value in keys.items()},
    }


def build_oauth_settings(broker, endpoint, secret_path):
    keys = {"oauth_token_url": endpoint.url, "oauth_client_secret_file": secret_path}
    return build_sasl_settings(broker, "OAUTH", "OAUTHBEARER", oauth_client_id="streamer", **keys)


def test_oauth_serves_across_token_expiry_without_leaking_a_secret(app, broker, tmp_path):
    (secret_path := tmp_path / "secret").write_text(f"{CLIENT_SECRET}\n")
    with TokenEndpoint(lifetime_seconds=5) as endpoint:
        worker = start_recovered_worker(app, build_oauth_settings(broker, endpoint, secret_path))
        predict_objects(app, range(3))
        time.sleep(endpoint.lifetime_seconds)  # Every token issued so far expires.
        predict_objects(app, range(3, 6))
        endpoint.failure_status = 503
        time.sleep(endpoint.lifetime_seconds)
        endpoint.failure_status = None
        predict_objects(app, range(6, 9))
        exposed = worker.get("/metrics").text
        worker.stop()
    assert read_published_ids(app) == [f"o{index}" for index in range(9)]
    assert len(endpoint.tokens) >= 3 and "failed to refresh" in worker.read_output()
    topics = (app.journal, app.checkpoints, app.manifests, app.predictions)
    stored = [(each.value(), each.headers()) for topic in topics for each in app.read(topic)]
    exposed += worker.read_output() + repr(stored)
    assert not [secret for secret in (CLIENT_SECRET, *endpoint.tokens) if secret in exposed]


def test_check_names_the_fix_for_a_wrong_client_secret(app, broker, tmp_path):
    (secret_path := tmp_path / "secret").write_text("hunter2")
    with TokenEndpoint() as endpoint:
        settings = build_oauth_settings(broker, endpoint, secret_path)
        result = app.invoke_command("check", settings=settings)
        assert result.exit_code == 1 and "hunter2" not in result.output
        assert "(invalid_client)" in result.output and "sasl_oauth_client_secret" in result.output
        secret_path.write_text(CLIENT_SECRET)
        assert app.invoke_command("check", settings=settings).exit_code == 0


def test_a_token_file_is_read_again_after_it_is_replaced(app, broker, tmp_path):
    path = tmp_path / "token"
    settings = build_sasl_settings(broker, "OAUTH", "OAUTHBEARER", oauth_token_file=path)
    assert "sasl_oauth_token_file: can't" in app.invoke_command("check", settings=settings).output
    path.write_text(expired_token := make_token(-50))
    output = app.invoke_command("check", settings=settings).output
    assert "hasn't expired" in output and expired_token not in output
    path.write_text(f"{make_token(600)}\n")
    assert app.invoke_command("check", settings=settings).exit_code == 0


def test_kerberos_serves_with_a_keytab_and_names_the_fix_without_one(app, broker, tmp_path):
    if not HAS_KERBEROS:
        report = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        report("Kerberos needs the kerberos extra, and MIT's krb5kdc on PATH")
    settings = build_sasl_settings(broker, "KERBEROS", "GSSAPI", kerberos_host_name="localhost")
    environment = broker.kerberos_environment | {"KRB5CCNAME": str(tmp_path / "tickets")}
    environment["KRB5_CLIENT_KTNAME"] = str(tmp_path / "missing.keytab")
    refused = app.start(settings | {"kafka.connect_timeout_seconds": 1}, environment)
    assert "KRB5_CLIENT_KTNAME" in wait_for_error_line(refused)
    environment["KRB5_CLIENT_KTNAME"] = str(broker.directory / "worker.keytab")
    app.start(settings, environment).wait_for_log('"recovered"')
    assert len(predict_objects(app, range(3))) == 3


def test_topics_are_created_without_the_settings_that_the_cluster_refuses(broker, tmp_path):
    with Application(broker.address, f"{make_unique_name()}-restricted", tmp_path) as app:
        worker = start_recovered_worker(app)
        predict_objects(app, range(3))
        assert '"segment.bytes"' in worker.read_output()
        with ClusterAdmin(app.load_config().kafka) as cluster:
            assert cluster.get_topic_config(app.journal)["retention.ms"] == "-1"
