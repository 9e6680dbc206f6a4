"""Token providers for OAUTHBEARER. The client asks for a token at each (re)authentication."""

import logging
import re
import threading
import time
from typing import NamedTuple
from urllib.parse import quote_plus

import msgspec
import requests
from kafka.net.sasl.oauth import AbstractTokenProvider

from streamer.config.kafka import KafkaSettings
from streamer.config.section import read_secret_file
from streamer.errors import StreamerError
from streamer.kafka.errors import KafkaRefusedError, KafkaUnavailableError
from streamer.tls import create_http_session

log = logging.getLogger(__name__)

# As shares of a token's lifetime. The client reauthenticates at 85% to 95% of its session.
_REFRESH_SHARE = 0.5
_EXPIRY_SHARE = 0.98
_MAX_RETRY_SECONDS = 5.0
_MAX_LIFETIME_SECONDS = 86_400

_TOKEN_PATTERN = re.compile(r"[!-~]+")
# RFC 6749, section 5.2. The rest of an error response could echo the secret.
_ERROR_CODES = re.compile(r"invalid_(request|client|grant|scope)|unauthorized_client")


class _TokenResponse(msgspec.Struct):
    access_token: str
    expires_in: float = 60  # The field is optional, so assume a short lifetime.


class _Token(NamedTuple):
    value: str
    refresh_at: float  # on the monotonic clock
    expires_at: float


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings

    def extensions(self) -> dict[str, str]:
        return dict(each.split("=", 1) for each in self._settings.sasl_oauth_extensions)


class FileTokenProvider(TokenProvider):
    """Reads the file each time, since another process replaces it before the token expires."""

    def token(self) -> str:
        try:
            value = read_secret_file(self._settings.sasl_oauth_token_file).strip()
            if not _TOKEN_PATTERN.fullmatch(value):
                raise ValueError("the file must hold one token and nothing else")
        except ValueError as error:
            raise KafkaUnavailableError(f"kafka.sasl_oauth_token_file: {error}") from None
        return value


class ClientCredentialsProvider(TokenProvider):
    """Refreshes a token in use on a timer, since `token` blocks the client's I/O thread."""

    def __init__(self, settings: KafkaSettings) -> None:
        super().__init__(settings)
        self._session = create_http_session(settings.sasl_oauth_ca_file, "kafka.sasl_oauth_ca_file")
        self._lock = threading.Lock()
        self._token = _Token("", 0, 0)
        self._is_refresh_scheduled = False

    def token(self) -> str:
        with self._lock:
            if time.monotonic() >= self._token.expires_at:
                self._token = self._fetch_token()
            if not self._is_refresh_scheduled:
                self._schedule_refresh(self._token.refresh_at - time.monotonic())
            return self._token.value

    def _schedule_refresh(self, delay_seconds: float) -> None:
        self._is_refresh_scheduled = True
        timer = threading.Timer(delay_seconds, self._refresh_token)
        timer.daemon = True
        timer.start()

    def _refresh_token(self) -> None:
        try:
            self._token = self._fetch_token()
        except StreamerError as error:
            log.warning("failed to refresh the OAuth token", extra={"cause": str(error)})
            if (remaining_seconds := self._token.expires_at - time.monotonic()) > 0:
                return self._schedule_refresh(min(remaining_seconds / 4 + 0.1, _MAX_RETRY_SECONDS))
        self._is_refresh_scheduled = False

    def _fetch_token(self) -> _Token:
        requested_at, response = time.monotonic(), self._send_request()
        endpoint, status = self._describe_endpoint(), response.status_code
        if status in (400, 401, 403):
            code = _ERROR_CODES.search(response.text)
            raise KafkaRefusedError(
                f"{endpoint} refused the request ({code[0] if code else f'HTTP {status}'}): check "
                "kafka.sasl_oauth_client_id, kafka.sasl_oauth_client_secret, "
                "kafka.sasl_oauth_scope and kafka.sasl_oauth_audience"
            )
        try:
            body = msgspec.json.decode(response.content, type=_TokenResponse, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError):
            body = _TokenResponse("")
        if status != 200 or not (
            _TOKEN_PATTERN.fullmatch(body.access_token) and body.expires_in > 0
        ):
            raise KafkaUnavailableError(
                f"{endpoint} returned no token (HTTP {status}): check kafka.sasl_oauth_token_url"
            )
        lifetime = min(body.expires_in, _MAX_LIFETIME_SECONDS)
        return _Token(
            body.access_token,
            refresh_at=requested_at + _REFRESH_SHARE * lifetime,
            expires_at=requested_at + _EXPIRY_SHARE * lifetime,
        )

    def _send_request(self) -> requests.Response:
        settings = self._settings
        url, client_id = settings.sasl_oauth_token_url, settings.sasl_oauth_client_id
        assert url and client_id and settings.sasl_oauth_client_secret
        secret = settings.sasl_oauth_client_secret.get_secret_value()
        form = {"scope": settings.sasl_oauth_scope, "audience": settings.sasl_oauth_audience}
        try:
            return self._session.post(
                url,
                data={"grant_type": "client_credentials", **form},  # None is omitted.
                auth=(quote_plus(client_id), quote_plus(secret)),  # RFC 6749, section 2.3.1
                timeout=settings.connect_timeout_seconds,
                allow_redirects=False,
            )
        except requests.exceptions.SSLError:
            cause = "failed TLS verification: check kafka.sasl_oauth_ca_file and its host name"
        except requests.RequestException as error:  # Its message may contain a secret header.
            cause = f"can't be reached ({type(error).__name__}): check kafka.sasl_oauth_token_url"
        raise KafkaUnavailableError(f"{self._describe_endpoint()} {cause}")

    def _describe_endpoint(self) -> str:
        return f"the token endpoint {self._settings.sasl_oauth_token_url}"
