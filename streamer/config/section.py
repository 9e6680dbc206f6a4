from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, SecretStr, model_validator


def read_secret_file(path: object) -> str:
    """Errors omit `path`, which could be the secret itself in the wrong key."""
    try:
        secret = Path(str(path)).read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise ValueError(f"can't read the file ({error.strerror})") from None
    except UnicodeDecodeError:
        raise ValueError("the file isn't UTF-8 text") from None
    if not secret:
        raise ValueError("the file is empty")
    return secret


class Section(BaseModel):
    """A table of the configuration. A misspelt key is an error, and no error shows a value."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _read_secret_files(cls, table: Any) -> Any:
        """Each secret KEY can instead be given as KEY_file."""
        if not isinstance(table, dict):
            return table
        table = dict(table)
        for key, field in cls.model_fields.items():
            if SecretStr in get_args(field.annotation) and (file_key := f"{key}_file") in table:
                if key in table:
                    raise ValueError(f"set {key} or {file_key}, not both")
                try:
                    table[key] = read_secret_file(table.pop(file_key))
                except ValueError as error:
                    raise ValueError(f"{file_key}: {error}") from None
        return table
