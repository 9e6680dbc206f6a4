"""A second broker that tests may kill, with listeners for TLS, SASL and a proxy."""

import datetime
import ipaddress
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from functools import partial

from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from deploy.kafka.broker import HOST, Broker

PASSWORD = "a-made-up-sasl-password"
KEY_PASSWORD = "a-made-up-key-password"

_END_TRANSACTION = 26  # the request's key in Kafka's protocol
_LOGIN = "org.apache.kafka.common.security"


@contextmanager
def run_private_broker(directory):
    _write_keys(directory)
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": f"{directory}/broker.both",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": f"{directory}/authority.pem",
        "listener.name.tls.ssl.client.auth": "required",
        "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        "listener.name.sasl.plain.sasl.jaas.config": (
            f'{_LOGIN}.plain.PlainLoginModule required user_worker="{PASSWORD}";'
        ),
        "listener.name.sasl.scram-sha-512.sasl.jaas.config": (
            f"{_LOGIN}.scram.ScramLoginModule required;"
        ),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        # A restarted broker waits for its previous session to expire.
        "broker.session.timeout.ms": "4000",
        "broker.heartbeat.interval.ms": "500",
    }
    listeners = {"TLS": "SSL", "SASL": "SASL_SSL", "PROXIED": "PLAINTEXT"}
    with (
        FaultInjectingProxy() as proxy,
        Broker(directory, properties, listeners, {"PROXIED": proxy.port}) as broker,
    ):
        proxy.target_port = broker.ports["PROXIED"]
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        broker.keys, broker.data_directory, broker.proxy = directory, directory / "data", proxy
        broker.create_peer = partial(
            Broker, properties=properties, listeners=listeners, joins=broker
        )
        yield broker
        proxy.shutdown()


def create_coordinators(app, brokers):
    """Create the topics of the transaction and group coordinators, before their first use."""
    topics, config = ("__transaction_state", "__consumer_offsets"), {"cleanup.policy": "compact"}
    if topics[0] not in app.get_partition_counts():
        app.create_topics(*topics, brokers=brokers, config=config)


def build_worker_settings(broker):
    """Return the settings of a user who has only the ACLs granted to it."""
    return {
        "kafka.bootstrap_servers": f"{HOST}:{broker.ports['SASL']}",
        "kafka.security_protocol": "SASL_SSL",
        "kafka.ssl_ca_file": str(broker.keys / "authority.pem"),
        "kafka.sasl_username": "worker",
        "kafka.sasl_password": PASSWORD,
    }


def grant_acls(app, kind, prefix, *operations):
    """Return the filters with which `delete_acls` revokes the ACLs."""
    pattern = ResourcePatternType["LITERAL" if kind == "BROKER" else "PREFIXED"]
    resource, allow = (ResourceType[kind], prefix, pattern), AclPermissionType.ALLOW
    rules = [(*resource, "User:worker", "*", AclOperation[each], allow) for each in operations]
    for future in app.admin.create_acls([AclBinding(*rule) for rule in rules]).values():
        future.result()
    return [AclBindingFilter(*rule) for rule in rules]


def grant_documented_acls(app, output_operations=("READ", "WRITE")):
    for topic in (app.objects, app.examples):
        grant_acls(app, "TOPIC", topic, "READ", "CREATE")
    for topic in (app.predictions, app.dead_letters, app.outcomes):
        grant_acls(app, "TOPIC", topic, *output_operations, "CREATE")
    for topic in (app.journal, app.checkpoints, app.manifests):
        grant_acls(app, "TOPIC", topic, "READ", "WRITE", "DELETE", "DESCRIBE_CONFIGS", "CREATE")
    grant_acls(app, "GROUP", app.name, "READ")
    grant_acls(app, "TRANSACTIONAL_ID", app.name, "WRITE")


class FaultInjectingProxy(socketserver.ThreadingTCPServer):
    """Forwards to the broker, and applies one entry of `faults` to each of the next commits.

    "response" drops the broker's response, "request" drops the commit request, and "connection"
    closes the connection after the broker has received the request.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__((HOST, 0), _ProxyHandler)
        self.port = self.server_address[1]
        self.faults = []


class _ProxyHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    fault = None

    def handle(self):
        with suppress(OSError), socket.create_connection((HOST, self.server.target_port)) as broker:
            broker.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._forward_responses, args=[broker], daemon=True).start()
            while size := self.rfile.read(4):
                request = self.rfile.read(int.from_bytes(size))
                if int.from_bytes(request[:2]) == _END_TRANSACTION and self.server.faults:
                    self.fault = self.server.faults.pop(0)
                if self.fault != "request":
                    broker.sendall(size + request)
            broker.shutdown(socket.SHUT_RDWR)

    def _forward_responses(self, broker):
        with suppress(OSError):
            while (data := broker.recv(2**20)) and self.fault != "connection":
                if self.fault is None:
                    self.connection.sendall(data)
            self.connection.shutdown(socket.SHUT_RDWR)


def _write_keys(directory):
    """Write a certificate authority, and certificates from it for the broker and a client."""
    keys = {
        name: ec.generate_private_key(ec.SECP256R1()) for name in ("authority", "broker", "client")
    }
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    for name, key in keys.items():
        certificate = _build_certificate(name, key, keys["authority"]).public_bytes(pem)
        (directory / f"{name}.pem").write_bytes(certificate)
    broker_key = keys["broker"].private_bytes(pem, pkcs8, serialization.NoEncryption())
    (directory / "broker.both").write_bytes(broker_key + (directory / "broker.pem").read_bytes())
    encryption = serialization.BestAvailableEncryption(KEY_PASSWORD.encode())
    (directory / "client.key").write_bytes(keys["client"].private_bytes(pem, pkcs8, encryption))


def _build_certificate(name, key, authority):
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    is_authority = key is authority
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - day)
        .not_valid_after(now + day)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(x509.KeyUsage(True, *[False] * 4, is_authority, *[False] * 3), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), False
        )
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))]), False
        )
        .sign(authority, hashes.SHA256())
    )
