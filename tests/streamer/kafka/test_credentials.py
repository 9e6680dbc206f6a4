"""Token refresh, IAM signatures and secret files, without a broker."""

import json
import os
import sys
import time
from datetime import datetime
from urllib.parse import parse_qs, urlsplit

import pytest
from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from kafka.net.sasl import get_sasl_mechanism

from streamer.config.load import load_config
from streamer.errors import ConfigError, StreamerError
from streamer.kafka.compat.sasl import get_aws_session
from streamer.kafka.security import build_security_options
from tests.support.application import wait_until
from tests.support.files import run_cli
from tests.support.identity_providers import CLIENT_SECRET, TokenEndpoint

IAM = {"sasl_mechanism": "AWS_MSK_IAM"}
AWS_KEYS = {
    "AWS_ACCESS_KEY_ID": "MADEUPKEYID",
    "AWS_SECRET_ACCESS_KEY": "made-up-secret",
    "AWS_SESSION_TOKEN": "made/up+token=",
}


def build_assignments(keys):
    keys = {"security_protocol": "SASL_SSL", "bootstrap_servers": "127.0.0.1:1"} | keys
    return [f"kafka.{key}={value}" for key, value in keys.items()]


def load_settings(**keys):
    return load_config(None, build_assignments(keys)).kafka


@pytest.fixture(autouse=True)
def isolate_aws(monkeypatch, tmp_path):
    """botocore must read no real credentials, and ask no metadata address."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "missing"))
    get_aws_session.cache_clear()
    yield
    get_aws_session.cache_clear()


def test_the_iam_signature_equals_botocores(monkeypatch):
    for name, value in (AWS_KEYS | {"AWS_REGION": "eu-west-1"}).items():
        monkeypatch.setenv(name, value)
    options = build_security_options(load_settings(**IAM))
    mechanism = get_sasl_mechanism("AWS_MSK_IAM")(host="broker.invalid", **options)
    payload = json.loads(mechanism.auth_bytes())
    signed_at = datetime.strptime(payload["x-amz-date"], "%Y%m%dT%H%M%SZ")
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: signed_at)
    request = AWSRequest("GET", "https://broker.invalid/", params={"Action": payload["action"]})
    credentials = Credentials(*AWS_KEYS.values())
    SigV4QueryAuth(credentials, "kafka-cluster", "eu-west-1", expires=900).add_auth(request)
    assert [payload["x-amz-signature"]] == parse_qs(urlsplit(request.url).query)["X-Amz-Signature"]


@pytest.mark.parametrize(
    ("keys", "region", "missing_module", "expected"),
    [
        (IAM, None, None, "set AWS_REGION"),
        (IAM, "eu-west-1", None, "AWS_ACCESS_KEY_ID"),
        (IAM, None, "botocore", "conformal-streamer[aws]"),
        (IAM | {"security_protocol": "SASL_PLAINTEXT"}, None, None, "security_protocol SASL_SSL"),
        ({"sasl_mechanism": "GSSAPI"}, None, "gssapi", "conformal-streamer[kerberos]"),
        ({"sasl_mechanism": "OAUTHBEARER"}, None, None, "either sasl_oauth_token_file"),
        ({"sasl_oauth_scope": "kafka"}, None, None, "set sasl_mechanism to OAUTHBEARER"),
        ({"sasl_oauth_token_url": "https://a:hunter2@b/"}, None, None, "without credentials"),
        ({"sasl_password_file": "hunter2"}, None, None, "sasl_password_file: can't read"),
        ({"sasl_password_file": "a", "sasl_password": "hunter2"}, None, None, "not both"),
    ],
)
def test_check_names_the_fix(monkeypatch, keys, region, missing_module, expected):
    if region:
        monkeypatch.setenv("AWS_REGION", region)
    if missing_module:
        monkeypatch.setitem(sys.modules, missing_module, None)
    result = run_cli("check", *(f"--set={each}" for each in build_assignments(keys)))
    assert result.exit_code and expected in result.output and "hunter2" not in result.output


@pytest.mark.parametrize("content", [b" pass word", b" pass word\n", b"\xef\xbb\xbf pass word\r\n"])
def test_a_secret_file_loses_only_its_line_ending(tmp_path, content):
    (path := tmp_path / "secret").write_bytes(content)
    settings = load_settings(sasl_username="worker", sasl_password_file=path)
    assert settings.sasl_password.get_secret_value() == " pass word"
    path.write_text("\n")
    with pytest.raises(ConfigError, match="is empty"):
        load_settings(sasl_username="worker", sasl_password_file=path)


def create_provider(endpoint, **keys):
    settings = load_settings(
        sasl_mechanism="OAUTHBEARER",
        sasl_oauth_token_url=endpoint.url,
        sasl_oauth_client_id="streamer",
        sasl_oauth_client_secret=CLIENT_SECRET,
        **keys,
    )
    return build_security_options(settings)["sasl_oauth_token_provider"]


def test_clients_share_one_token_with_the_configured_scope_and_extensions():
    keys = {"sasl_oauth_scope": "a b", "sasl_oauth_extensions": '["logicalCluster=lkc=1"]'}
    with TokenEndpoint() as endpoint:
        first, second = (create_provider(endpoint, **keys) for _ in range(2))
        assert [first.token()] == [second.token()] == endpoint.tokens
    assert endpoint.forms == [{"grant_type": ["client_credentials"], "scope": ["a b"]}]
    assert first.extensions() == {"logicalCluster": "lkc=1"}


def test_a_token_is_refreshed_without_a_call_and_never_used_after_its_expiry():
    with TokenEndpoint(lifetime_seconds=0.4) as endpoint:
        provider = create_provider(endpoint)
        wait_until(lambda: len(endpoint.tokens) >= 2)
        endpoint.failure_status = 503
        time.sleep(endpoint.lifetime_seconds)
        with pytest.raises(StreamerError, match="HTTP 503"):
            provider.token()
