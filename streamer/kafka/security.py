"""Converts the TLS and SASL settings to kafka-python's options."""

import functools
import importlib
import ssl
from typing import Any

from streamer.config.kafka import KafkaSettings
from streamer.errors import ConfigError
from streamer.kafka.compat.sasl import get_aws_session
from streamer.kafka.errors import KafkaUnavailableError
from streamer.kafka.oauth import ClientCredentialsProvider, FileTokenProvider, TokenProvider
from streamer.tls import create_tls_context

_CREDENTIAL_HINTS = {
    "OAUTHBEARER": (
        "check that the token hasn't expired, and has the issuer, audience and scope that the "
        "broker expects (kafka.sasl_oauth_audience, kafka.sasl_oauth_scope)"
    ),
    "AWS_MSK_IAM": "check AWS_REGION, the AWS credentials, and their kafka-cluster:Connect policy",
    "GSSAPI": (
        "run kinit or set KRB5_CLIENT_KTNAME to a keytab, and check "
        "kafka.sasl_kerberos_service_name and kafka.sasl_kerberos_host_name"
    ),
}


def build_security_options(settings: KafkaSettings) -> dict[str, Any]:
    options: dict[str, Any] = {"security_protocol": settings.security_protocol}
    if "SSL" in settings.security_protocol:
        options["ssl_context"] = _create_broker_context(settings)
    if "SASL" in settings.security_protocol:
        options |= {"sasl_mechanism": settings.sasl_mechanism, **_build_sasl_options(settings)}
    return options


def get_credential_hint(settings: KafkaSettings) -> str:
    default = "check kafka.sasl_username and kafka.sasl_password"
    return _CREDENTIAL_HINTS.get(settings.sasl_mechanism, default)


def _build_sasl_options(settings: KafkaSettings) -> dict[str, Any]:
    """Fetch the credentials here, so that a failure is reported at once and with its cause."""
    match settings.sasl_mechanism:
        case "OAUTHBEARER":
            provider = _get_token_provider(settings)
            provider.token()
            return {"sasl_oauth_token_provider": provider}
        case "AWS_MSK_IAM":
            _require_extra("botocore", "aws")
            _check_aws_session()
            return {}
        case "GSSAPI":
            _require_extra("gssapi", "kerberos")
            return {
                "sasl_kerberos_service_name": settings.sasl_kerberos_service_name,
                "sasl_kerberos_domain_name": settings.sasl_kerberos_host_name,
            }
    assert settings.sasl_password
    return {
        "sasl_plain_username": settings.sasl_username,
        "sasl_plain_password": settings.sasl_password.get_secret_value(),
    }


@functools.cache
def _get_token_provider(settings: KafkaSettings) -> TokenProvider:
    """All of a process's clients share one token."""
    if settings.sasl_oauth_token_file:
        return FileTokenProvider(settings)
    return ClientCredentialsProvider(settings)


def _require_extra(module: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError:
        raise ConfigError(
            f"kafka.sasl_mechanism needs {module}: pip install 'conformal-streamer[{extra}]'"
        ) from None


def _check_aws_session() -> None:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        session = get_aws_session()
        if not session.get_config_variable("region"):
            raise ConfigError("AWS_MSK_IAM needs the cluster's region: set AWS_REGION")
        if credentials := session.get_credentials():
            credentials.get_frozen_credentials()
            return
        cause = "none were found"
    except (BotoCoreError, ClientError, OSError) as error:
        cause = str(error)
    raise KafkaUnavailableError(
        f"can't get AWS credentials ({cause}): attach a role, or set AWS_PROFILE, or "
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    )


def _create_broker_context(settings: KafkaSettings) -> ssl.SSLContext:
    context = create_tls_context(settings.ssl_ca_file, "kafka.ssl_ca_file")
    if certificate_file := settings.ssl_certificate_file:
        # Without a password, OpenSSL would prompt for one.
        password = settings.ssl_key_password.get_secret_value() if settings.ssl_key_password else ""
        try:
            context.load_cert_chain(certificate_file, settings.ssl_key_file, password)
        except OSError as error:
            raise ConfigError(
                f"can't load kafka.ssl_certificate_file {certificate_file} ({error.strerror}): "
                "check it, kafka.ssl_key_file and kafka.ssl_key_password"
            ) from None
    return context
