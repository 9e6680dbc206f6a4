"""Identifies binary and other non-tabular files, so that an error can name their format."""

import re
from typing import Literal

from streamer.errors import StreamerError
from streamer.files.lines import InputFile

ArrowFormat = Literal["parquet", "ipc", "ipc-stream"]

_HEAD_BYTES = 2**16
_ARROW_FORMATS: dict[bytes, ArrowFormat] = {
    b"PAR1": "parquet",
    b"ARROW1\0": "ipc",
    b"\xff\xff\xff\xff": "ipc-stream",
}
_UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04": "a ZIP archive or an Excel workbook",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"Obj\x01": "an Avro container file",
    rb"ORC[\0-\x08\n]": "an ORC file",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy array file",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"SQLite format 3\0": "an SQLite database",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY&SY|\xfd7zXZ\0": "compressed, but not with gzip",
    rb"(?i)(\xef\xbb\xbf)?(\s++|%[^\r\n]*+)*+@relation\s": "a Weka ARFF file",
}


def detect_arrow_format(file: InputFile) -> ArrowFormat | None:
    """Return None for text. Raise StreamerError for a format that is known, but unsupported."""
    head = file.read_head(_HEAD_BYTES)
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, head):
            raise StreamerError(
                f"{file.name} is {description}, which is unsupported: "
                "convert it to CSV, Parquet, Arrow or JSON Lines"
            )
    matches = (name for magic, name in _ARROW_FORMATS.items() if head.startswith(magic))
    return next(matches, None) if b"\0" in head else None
