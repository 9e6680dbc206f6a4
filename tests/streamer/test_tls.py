"""A private authority without the key usage extension, which Python 3.13 refuses by default."""

import socket
import ssl
import subprocess

import pytest
import requests

from streamer.tls import create_http_session, create_tls_context
from tests.support.identity_providers import TokenEndpoint
from tests.support.programs import require_program


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    (tmp_path / "extensions").write_text("subjectAltName=IP:127.0.0.1")
    for arguments in (
        f"req -x509 {new_key} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"req {new_key} -subj /CN=server -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -extfile extensions -out server.pem",
    ):
        subprocess.run([require_program("openssl"), *arguments.split()], cwd=tmp_path, check=True)
    create_default_context = ssl.create_default_context

    def create_strict_context(**options):  # Python 3.13's default, on every version
        context = create_default_context(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict_context)
    with TokenEndpoint(key_pair=(tmp_path / "server.pem", tmp_path / "server.key")) as server:
        yield server


def perform_handshake(context, endpoint, host_name="127.0.0.1"):
    with socket.create_connection(endpoint.server_address) as connection:
        context.wrap_socket(connection, server_hostname=host_name).close()


def test_the_authority_is_accepted_while_the_chain_and_host_name_are_verified(endpoint, tmp_path):
    ca_file = tmp_path / "ca.pem"
    with pytest.raises(ssl.SSLCertVerificationError):
        perform_handshake(ssl.create_default_context(cafile=ca_file), endpoint)
    perform_handshake(create_tls_context(ca_file, "key"), endpoint)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        perform_handshake(create_tls_context(ca_file, "key"), endpoint, "other.invalid")
    with pytest.raises(ssl.SSLCertVerificationError, match="issuer"):
        perform_handshake(create_tls_context(None, "key"), endpoint)


def test_an_http_session_accepts_only_the_configured_authority_and_host_name(endpoint, tmp_path):
    session = create_http_session(tmp_path / "ca.pem", "key")
    assert session.post(endpoint.url, auth=("a", "b")).status_code == 401
    with pytest.raises(requests.exceptions.SSLError, match="mismatch"):
        session.post(endpoint.url.replace("127.0.0.1", "localhost"))
    with pytest.raises(requests.exceptions.SSLError, match="issuer"):
        create_http_session(None, "key").post(endpoint.url)
