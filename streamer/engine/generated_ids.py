"""The three forms of id that a record without one is given."""

import re

from streamer.engine.events import InputEvent, Position

ROW_ID_PREFIX = "row:"

_FILE_ID = re.compile(r"[0-9a-f]{16}-\d+")
_POSITION_ID = re.compile(r"[\w.-]+-\d+-\d+")


def format_row_id(content_hash: int, occurrence: int) -> str:
    """Return the id of a file's labelled row."""
    return f"{ROW_ID_PREFIX}{content_hash:016x}-{occurrence}"


def is_file_id(id_: str) -> bool:
    """Whether `id_` is a file's digest and a row number. 0.1.1 gave such ids to labelled rows."""
    return id_[16:17] == "-" and _FILE_ID.fullmatch(id_) is not None


def has_position_id(event: InputEvent) -> bool:
    """Whether the event is a Kafka record without an id field."""
    source = event.source
    return (
        isinstance(source, Position)
        and event.id == f"{source.topic}-{source.partition}-{source.offset}"
    )


def resembles_position_id(id_: str) -> bool:
    """For stored ids, whose source is unknown."""
    return _POSITION_ID.fullmatch(id_) is not None
