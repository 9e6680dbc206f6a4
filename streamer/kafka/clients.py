"""Creates kafka-python's clients with the configured address, TLS and SASL."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from kafka import KafkaConsumer
from kafka.errors import SaslAuthenticationFailedError

from streamer.config.kafka import KafkaSettings
from streamer.errors import StreamerError
from streamer.kafka.compat.admin import AdminClient
from streamer.kafka.compat.network import connect_client
from streamer.kafka.compat.producer import Producer
from streamer.kafka.compat.sasl import CredentialsUnavailableError
from streamer.kafka.errors import (
    KafkaRefusedError,
    KafkaUnavailableError,
    format_cause,
    translate_error,
)
from streamer.kafka.security import build_security_options, get_credential_hint

T = TypeVar("T")

# With its framing, a record or a batch of this size fits a broker's default limit of 1 MiB.
MAX_RECORD_BYTES = 900_000

# The client logs each retry, and sometimes whole requests. We report its failures ourselves.
logging.getLogger("kafka").setLevel(logging.CRITICAL)

_COMMON_OPTIONS = {"allow_auto_create_topics": False, "metrics_enabled": False}


def create_admin_client(settings: KafkaSettings) -> AdminClient:
    return _create_client(AdminClient, settings)


def create_producer(settings: KafkaSettings, **options: Any) -> Producer:
    """Create an idempotent producer. `flush` hides failed records: check each send's future."""
    defaults = {"enable_idempotence": True, "batch_size": MAX_RECORD_BYTES, "linger_ms": 5}
    return _create_client(Producer, settings, **_COMMON_OPTIONS | defaults | options)


def create_consumer(
    settings: KafkaSettings, factory: Callable[..., KafkaConsumer] = KafkaConsumer, **options: Any
) -> KafkaConsumer:
    defaults = {
        "isolation_level": "read_committed",
        "auto_offset_reset": "none",
        "enable_auto_commit": False,
    }
    return _create_client(factory, settings, **_COMMON_OPTIONS | defaults | options)


def _create_client(factory: Callable[..., T], settings: KafkaSettings, **options: Any) -> T:
    return connect_client(
        factory,
        partial(_build_connection_error, settings),
        bootstrap_servers=settings.bootstrap_servers.split(","),
        bootstrap_timeout_ms=settings.connect_timeout_seconds * 1000,
        client_id=settings.application,
        reconnect_backoff_max_ms=1_000,
        **build_security_options(settings),
        **options,
    )


def _build_connection_error(settings: KafkaSettings, cause: BaseException) -> StreamerError:
    servers = settings.bootstrap_servers
    if isinstance(cause, SaslAuthenticationFailedError | CredentialsUnavailableError):
        is_refusal = isinstance(cause, SaslAuthenticationFailedError)
        detail, hint = format_cause(cause), get_credential_hint(settings)
        error_type = KafkaRefusedError if is_refusal else KafkaUnavailableError
        return error_type(f"can't authenticate at {servers} ({detail}): {hint}")
    error = translate_error(cause, f"connect at {servers}")
    if isinstance(error, KafkaRefusedError):
        return error
    keys = "kafka.bootstrap_servers and kafka.security_protocol"
    if "certificate" in str(cause).lower():
        keys = "kafka.ssl_ca_file, kafka.ssl_certificate_file and the broker's host name"
    return KafkaUnavailableError(f"can't reach Kafka at {servers} ({cause}): check {keys}")
