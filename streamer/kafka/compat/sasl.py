"""The client's SASL mechanisms, patched so that a credential failure is a connection error."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kafka.errors import KafkaConnectionError
from kafka.net.sasl import get_sasl_mechanism, register_sasl_mechanism


class CredentialsUnavailableError(KafkaConnectionError):  # type: ignore[misc]
    """The client retries this like any failed connection."""


@functools.cache
def get_aws_session() -> Any:
    """One session caches and refreshes its credentials. The client makes one per connection."""
    from botocore.session import Session

    session = Session()
    if region := os.environ.get("AWS_REGION"):  # botocore reads only AWS_DEFAULT_REGION.
        session.set_config_variable("region", region)
    return session


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 (botocore, gssapi and our providers share no base)
        raise CredentialsUnavailableError(str(error)) from None


def _patch_mechanism(name: str) -> None:
    class Mechanism(get_sasl_mechanism(name)):  # type: ignore[misc]
        def __init__(self, **config: Any) -> None:
            with _convert_errors():
                super().__init__(**config)
            self._boto_session_cls = get_aws_session  # Only AWS_MSK_IAM uses it.

        def auth_bytes(self) -> Any:
            with _convert_errors():
                return super().auth_bytes()

        def receive(self, auth_bytes: bytes) -> None:
            with _convert_errors():
                super().receive(auth_bytes)

    register_sasl_mechanism(name, Mechanism, overwrite=True)


for _name in ("OAUTHBEARER", "AWS_MSK_IAM", "GSSAPI"):
    _patch_mechanism(_name)
