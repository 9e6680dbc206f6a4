"""Kafka errors, classified by how to handle them."""

from collections.abc import Iterator
from contextlib import contextmanager

from kafka import errors

from streamer.errors import StreamerError


class KafkaUnavailableError(StreamerError):
    """A retry may succeed. The outcome of a failed write is unknown."""


class KafkaRefusedError(StreamerError):
    """A retry fails until a setting, a password or a permission changes."""


class TopicSettingsRefusedError(KafkaRefusedError):
    """The same request may succeed with other topic settings."""


class OffsetOutOfRangeError(StreamerError):
    """The requested offset is outside the partition's log."""


_SETTINGS_ERRORS = (errors.PolicyViolationError, errors.InvalidConfigurationError)

_REMEDIES = {
    errors.SaslAuthenticationFailedError: "check the SASL credentials in [kafka]",
    errors.UnsupportedSaslMechanismError: "check kafka.sasl_mechanism",
    errors.IllegalSaslStateError: "check kafka.security_protocol",
    errors.AuthorizationError: "grant the permissions that docs/operations.md lists",
    errors.MessageSizeTooLargeError: "the topic's max.message.bytes must be at least 1048576",
    errors.RecordListTooLargeError: "the topic's segment.bytes is too small",
    errors.InvalidRecordError: "a compacted topic refuses records without a key",
    errors.InvalidTimestampError: "this machine's clock is too far from the broker's",
    errors.InvalidSessionTimeoutError: "the broker limits kafka.session_timeout_seconds",
    errors.InvalidTransactionTimeoutError: "lower kafka.transaction_timeout_seconds",
    errors.InvalidReplicationFactorError: "set kafka.replication_factor",
    **dict.fromkeys(_SETTINGS_ERRORS, "create the topic as the cluster's policy requires"),
    errors.InvalidTopicError: "choose another name for the topic",
    errors.UnsupportedCodecError: "install kafka-python[crc32c,lz4,snappy,zstd]",
    errors.UnsupportedVersionError: "the broker is too old",
}


def format_cause(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def translate_error(error: BaseException, operation: str) -> StreamerError:
    """Convert a client error to one line. `operation` completes "Kafka refused to ..."."""
    cause = format_cause(error)
    for error_type, remedy in _REMEDIES.items():
        if isinstance(error, error_type):
            is_settings = isinstance(
                error, (*_SETTINGS_ERRORS, errors.InvalidReplicationFactorError)
            )
            refusal_type = TopicSettingsRefusedError if is_settings else KafkaRefusedError
            return refusal_type(f"Kafka refused to {operation} ({cause}): {remedy}")
    return KafkaUnavailableError(f"Kafka failed to {operation} ({cause})")


@contextmanager
def translate_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except (errors.KafkaError, OSError) as error:
        raise translate_error(error, operation) from None
