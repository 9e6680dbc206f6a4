"""The keys of the `[kafka]` table for TLS and SASL."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import SecretStr, field_validator, model_validator

from streamer.config.section import Section

SaslMechanism = Literal[
    "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM", "GSSAPI"
]

_PASSWORD_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_MECHANISMS_BY_PREFIX = {
    "sasl_username": _PASSWORD_MECHANISMS,
    "sasl_password": _PASSWORD_MECHANISMS,
    "sasl_oauth_": ("OAUTHBEARER",),
    "sasl_kerberos_": ("GSSAPI",),
}


class SecuritySettings(Section):
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    ssl_ca_file: Path | None = None
    ssl_certificate_file: Path | None = None
    ssl_key_file: Path | None = None
    ssl_key_password: SecretStr | None = None
    sasl_mechanism: SaslMechanism = "PLAIN"
    sasl_username: str | None = None
    sasl_password: SecretStr | None = None
    sasl_oauth_token_url: str | None = None
    sasl_oauth_client_id: str | None = None
    sasl_oauth_client_secret: SecretStr | None = None
    sasl_oauth_scope: str | None = None
    sasl_oauth_audience: str | None = None
    sasl_oauth_ca_file: Path | None = None
    sasl_oauth_token_file: Path | None = None
    sasl_oauth_extensions: tuple[str, ...] = ()  # each is NAME=VALUE
    sasl_kerberos_service_name: str = "kafka"
    sasl_kerberos_host_name: str | None = None

    @field_validator("sasl_oauth_token_url")
    @classmethod
    def _check_token_url(cls, url: str | None) -> str | None:
        # The URL is shown in messages, so it must not contain credentials.
        if url is not None and not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
            raise ValueError("must be an https:// or http:// URL without credentials or a query")
        return url

    @field_validator("sasl_oauth_extensions")
    @classmethod
    def _check_extensions(cls, extensions: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[A-Za-z]+=[ -~]+", each) for each in extensions):
            raise ValueError('must be a list of NAME=VALUE, such as ["logicalCluster=lkc-1"]')
        return extensions

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        # A setting that is ignored would falsely suggest a secure connection.
        protocol, mechanism = self.security_protocol, self.sasl_mechanism
        for key in sorted(self.model_fields_set):
            family = key.partition("_")[0]
            if family in ("ssl", "sasl") and family.upper() not in protocol:
                raise ValueError(f"{key} is set, but security_protocol is {protocol}")
            for prefix, mechanisms in _MECHANISMS_BY_PREFIX.items():
                if key.startswith(prefix) and mechanism not in mechanisms:
                    raise ValueError(
                        f"{key} is set, but sasl_mechanism is {mechanism}: remove it, or set "
                        f"sasl_mechanism to {' or '.join(mechanisms)}"
                    )
        if self.ssl_key_file and not self.ssl_certificate_file:
            raise ValueError("ssl_key_file needs ssl_certificate_file")
        if "SASL" in protocol:
            self._check_credentials()
        return self

    def _check_credentials(self) -> None:
        mechanism = self.sasl_mechanism
        if mechanism in _PASSWORD_MECHANISMS and not (self.sasl_username and self.sasl_password):
            raise ValueError(f"{self.security_protocol} needs sasl_username and sasl_password")
        if mechanism == "AWS_MSK_IAM" and self.security_protocol != "SASL_SSL":
            raise ValueError("AWS_MSK_IAM needs security_protocol SASL_SSL")
        client = self.sasl_oauth_token_url, self.sasl_oauth_client_id, self.sasl_oauth_client_secret
        has_one_source = not any(client) if self.sasl_oauth_token_file else all(client)
        if mechanism == "OAUTHBEARER" and not has_one_source:
            raise ValueError(
                "OAUTHBEARER needs either sasl_oauth_token_file, or sasl_oauth_token_url, "
                "sasl_oauth_client_id and sasl_oauth_client_secret"
            )
