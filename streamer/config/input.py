"""The `[fields]` and `[input]` tables."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from streamer.config.section import Section

RECORD_KEY = "@key"
HEADER_PREFIX = "@header:"

KeyFormat = Literal["auto", "text", "json", "int", "long", "uuid", "decimal", "registry"]
FieldPath = Annotated[str, Field(min_length=1)]


class FieldSettings(Section):
    """The path of each field in the user's records. A dot selects a field of a nested object.

    `features` and `attributes` also take a list of paths, which become the names of the values.
    """

    id: FieldPath = "id"
    features: FieldPath | tuple[FieldPath, ...] = "features"
    label: FieldPath = "label"
    batch: FieldPath = "batch"
    batch_size: FieldPath = "batch_size"
    attributes: FieldPath | tuple[FieldPath, ...] = "attributes"
    retract: FieldPath = "retract"
    time: FieldPath = "time"
    label_revision: FieldPath = "label_revision"
    calibrate: FieldPath = "calibrate"

    def list_header_paths(self) -> list[str]:
        paths = [each for _, path in self for each in ([path] if isinstance(path, str) else path)]
        return [path for path in paths if path.startswith(HEADER_PREFIX)]

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        for name, path in self:
            if path in (HEADER_PREFIX, "@header"):
                raise ValueError(f'{name} must name its header, as in "{HEADER_PREFIX}order-id"')
            if path == RECORD_KEY and name not in ("id", "batch"):
                raise ValueError(f'only id and batch can be "{RECORD_KEY}", not {name}')
        if isinstance(self.features, tuple) and self.label in self.features:
            raise ValueError(f"features lists the label {self.label!r}, which would leak it")
        return self


class InputSettings(Section):
    decoder: str = "json"
    key_format: KeyFormat = "auto"
    change_format: Literal["debezium"] | None = None
    registry_url: str | None = None
    registry_username: str | None = None
    registry_password: SecretStr | None = None
    registry_token: SecretStr | None = None
    registry_ca_file: Path | None = None

    @property
    def has_registry_values(self) -> bool:
        return self.decoder in ("registry", "avro")

    @property
    def is_plain_json(self) -> bool:
        """Whether the topics' own format is the one that `streamer send` writes."""
        has_text_keys = self.key_format in ("auto", "text")
        return self.decoder == "json" and has_text_keys and self.change_format is None

    @field_validator("decoder")
    @classmethod
    def _check_decoder(cls, decoder: str) -> str:
        if not re.fullmatch(r"json|registry|avro|\w+(\.\w+)*:\w+(\.\w+)*", decoder):
            raise ValueError(
                'must be "json", "registry" (Avro, Protobuf, JSON Schema) or "module:function"'
            )
        return decoder

    @field_validator("registry_url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if "@" in url:  # The URL is shown in messages and reports.
            raise ValueError("put the credentials in registry_username and registry_password")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("must start with http:// or https:// and a host")
        return url.rstrip("/")

    @model_validator(mode="after")
    def _check_registry(self) -> Self:
        if self.has_registry_values and self.registry_url is None:
            raise ValueError(f'decoder "{self.decoder}" needs registry_url')
        if self.key_format == "registry" and self.registry_url is None:
            raise ValueError('key_format "registry" needs registry_url')
        if (self.registry_username is None) != (self.registry_password is None):
            raise ValueError("registry_username and registry_password must be set together")
        if self.registry_username is not None and self.registry_token is not None:
            raise ValueError("give registry_token or registry_username, not both")
        return self
