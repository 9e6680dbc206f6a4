"""A read-only client for a Confluent-compatible Schema Registry."""

import re
import string
from base64 import b64encode
from contextlib import suppress
from urllib.parse import quote, urlencode
from uuid import UUID

import msgspec
import requests

from streamer.config.input import InputSettings
from streamer.engine.errors import RecordRejectedError
from streamer.formats.values import DecoderUnavailable, make_malformed_error
from streamer.tls import create_http_session

TIMEOUT_SECONDS = 3  # short, so that a request doesn't delay a worker's shutdown

_NOT_FOUND_CODES = (40401, 40402, 40403)  # unknown subject, version, id

SchemaId = int | UUID


class Reference(msgspec.Struct, frozen=True):
    subject: str
    version: int
    name: str = ""


class Schema(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str = "AVRO"
    references: list[Reference] | None = None
    subject: str | None = None


class _ErrorResponse(msgspec.Struct):
    error_code: int = 0


class RegistryClient:
    """A record is rejected only if the registry's error code says that its schema is unknown.

    Any other failure, such as a proxy's 404 or a wrong password, raises DecoderUnavailable.
    """

    def __init__(self, settings: InputSettings) -> None:
        self._url = settings.registry_url
        self._session = create_http_session(settings.registry_ca_file, "input.registry_ca_file")
        self._session.headers["Accept"] = "application/vnd.schemaregistry.v1+json, application/json"
        if settings.registry_username is not None and settings.registry_password is not None:
            credentials = (
                f"{settings.registry_username}:{settings.registry_password.get_secret_value()}"
            )
            self._session.headers["Authorization"] = (
                f"Basic {b64encode(credentials.encode()).decode()}"
            )
        if settings.registry_token is not None:
            token = settings.registry_token.get_secret_value().strip()
            self._session.headers["Authorization"] = (
                f"Bearer {quote(token, safe=string.punctuation)}"
            )

    def fetch_by_id(self, schema_id: SchemaId, subject: str | None) -> Schema:
        """Ids repeat between contexts, which the registry searches only if given a subject."""
        path = f"schemas/{'guids' if isinstance(schema_id, UUID) else 'ids'}/{schema_id}"
        if subject is not None and isinstance(schema_id, int):
            with suppress(RecordRejectedError):  # Its subject may be named after the record.
                return self._fetch_descriptor(path, {"subject": subject}, "")
        hint = "check input.registry_url, which can end in /contexts/.NAME"
        return self._fetch_descriptor(path, {}, f"schema {schema_id}: {hint}")

    def fetch_references(self, schema: Schema) -> list[tuple[str, str]]:
        """Return the names and definitions of the transitive references, dependencies first."""
        definitions: list[tuple[str, str]] = []
        seen: set[Reference] = set()

        def visit_references(parent: Schema) -> None:
            context = re.match(r":\.[^:]*:", parent.subject or "")
            for reference in parent.references or ():
                if reference in seen:
                    continue
                seen.add(reference)
                subject = reference.subject
                if context and not subject.startswith(":."):
                    subject = context[0] + subject
                path = f"subjects/{quote(subject, safe='')}/versions/{reference.version}"
                description = "schema that the record's schema refers to"
                child = self._fetch_descriptor(path, {"deleted": "true"}, description)
                visit_references(child)
                definitions.append((reference.name, child.schema))

        visit_references(schema)
        return definitions

    def _fetch_descriptor(self, path: str, query: dict[str, str], description: str) -> Schema:
        """Fetch a Protobuf schema as a base64 descriptor, not as source that needs a compiler."""
        schema = self._fetch_schema(f"{path}?{urlencode(query)}", description)
        if schema.schema_type != "PROTOBUF":
            return schema
        query = query | {"format": "serialized"}
        schema = self._fetch_schema(f"{path}?{urlencode(query)}", description)
        if ";" in schema.schema:
            raise self._make_error("ignores format=serialized: use a decoder of your own")
        return schema

    def _fetch_schema(self, path: str, description: str) -> Schema:
        try:
            response = self._session.get(
                f"{self._url}/{path}",
                timeout=TIMEOUT_SECONDS,
                allow_redirects=False,
            )
        except requests.exceptions.SSLError:
            raise self._make_error("failed TLS verification: see input.registry_ca_file") from None
        except requests.RequestException as error:  # Its message may contain a secret header.
            raise self._make_error(f"can't be reached ({type(error).__name__})") from None
        status = response.status_code
        if status in (401, 403):
            raise self._make_error(f"refuses the credentials (HTTP {status})")
        try:
            if status == 200:
                return msgspec.json.decode(response.content, type=Schema)
            code = msgspec.json.decode(response.content, type=_ErrorResponse).error_code
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise self._make_error(f"sent an invalid response (HTTP {status})") from None
        if status == 404 and code in _NOT_FOUND_CODES:
            raise make_malformed_error(f"the registry has no {description}")
        raise self._make_error(f"returned HTTP {status}")

    def _make_error(self, cause: str) -> DecoderUnavailable:
        return DecoderUnavailable(f"the schema registry at {self._url} {cause}")
