"""TLS clients that accept the same certificate authorities on every Python version."""

import ssl
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from streamer.errors import ConfigError


def create_tls_context(ca_file: Path | None, key: str) -> ssl.SSLContext:
    """Verify the chain and the host name. `key` is the setting that holds `ca_file`."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ConfigError(f"can't load {key} {ca_file}: {error.strerror}") from None
    # Python 3.13 sets this flag, which refuses an authority made by plain `openssl req -x509`.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def create_http_session(ca_file: Path | None, key: str) -> requests.Session:
    session = requests.Session()
    session.verify = str(ca_file) if ca_file else True
    session.mount("https://", _ContextAdapter(create_tls_context(ca_file, key)))
    return session


class _ContextAdapter(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__()
        self._context = context

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host, {**pool, "ssl_context": self._context}
