"""Local stand-ins for an OAuth token endpoint and a Kerberos realm."""

import base64
import json
import os
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote_plus

from deploy.kafka.broker import HOST, find_free_ports
from tests.support.programs import require_program

CLIENT_SECRET = "a made-up:client/secret"
REALM = "STREAMER.TEST"


def make_token(lifetime_seconds):
    """Return an unsigned JWT, whose expiry Kafka's default validator enforces."""
    claims = {"sub": "worker", "iat": time.time() - 100, "exp": time.time() + lifetime_seconds}
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
    return "".join(f"{base64.urlsafe_b64encode(part).decode().rstrip('=')}." for part in parts)


class TokenEndpoint(ThreadingHTTPServer):
    """The client credentials grant. It answers with `failure_status` while that is set."""

    def __init__(self, lifetime_seconds=600, key_pair=None):
        super().__init__((HOST, 0), _TokenHandler)
        self.lifetime_seconds, self.failure_status = lifetime_seconds, None
        self.tokens, self.forms = [], []
        if key_pair:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*key_pair)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if key_pair else 'http'}://{HOST}:{self.server_port}/token"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, authorization = self.server, self.headers["Authorization"]
        server.forms.append(parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        credentials = base64.b64decode(authorization.removeprefix("Basic ")).decode()
        is_valid = credentials == f"streamer:{quote_plus(CLIENT_SECRET)}"
        status = server.failure_status or (200 if is_valid else 401)
        body = {"error": "invalid_client", "error_description": credentials}
        if status == 200:
            server.tokens.append(make_token(server.lifetime_seconds))
            body = {"access_token": server.tokens[-1], "expires_in": server.lifetime_seconds}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def run_kdc(directory):
    """Run MIT Kerberos, with keytabs for `worker` and `kafka/localhost`. Yield its environment."""
    kdb5_util, kadmin, kdc = map(require_program, ("kdb5_util", "kadmin.local", "krb5kdc"))
    address, config_path = f"{HOST}:{find_free_ports(1)[0]}", directory / "krb5.conf"
    config_path.write_text(f"""[libdefaults]
default_realm = {REALM}
dns_lookup_kdc = false
dns_lookup_realm = false
dns_canonicalize_hostname = false
qualify_shortname = ""
udp_preference_limit = 1
[realms]
{REALM} = {{
kdc = {address}
kdc_listen = {address}
kdc_tcp_listen = {address}
database_name = {directory}/principals
key_stash_file = {directory}/stash
}}
""")
    environment = {"KRB5_CONFIG": str(config_path), "KRB5_KDC_PROFILE": str(config_path)}
    options = {"env": os.environ | environment, "stdout": subprocess.DEVNULL}
    subprocess.run([kdb5_util, "create", "-s", "-P", "made-up"], check=True, **options)
    for principal in ("worker", "kafka/localhost"):
        keytab = directory / f"{principal.partition('/')[0]}.keytab"
        for query in (f"addprinc -randkey {principal}", f"ktadd -k {keytab} {principal}"):
            subprocess.run([kadmin, "-p", "admin", "-q", query], check=True, **options)
    with subprocess.Popen([kdc, "-n"], **options) as process:
        try:
            yield environment
        finally:
            process.terminate()
