"""Reads an input file as numbered lines of text, any number of times."""

import functools
import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import xxhash

from streamer.errors import StreamerError
from streamer.formats.values import MAX_RECORD_BYTES

MAX_LINE_LENGTH = 4 * MAX_RECORD_BYTES  # An export writes features as decimal text.

_GZIP_MAGIC = b"\x1f\x8b"


class InputFile:
    """Bytes that are invalid in `encoding` become surrogates, which the caller rejects."""

    def __init__(self, path: Path, encoding: str, cleanup: ExitStack) -> None:
        name = path.name.encode(errors="replace").decode()
        self.name = "standard input" if str(path) == "-" else name
        self.suffixes = {suffix.lower() for suffix in path.suffixes}
        self.encoding = encoding
        self.is_binary = False
        self.bytes_read = 0
        self.line_count = 0  # set at the end of the file
        try:
            self._path = path if path.is_file() else _spool_to_file(path, cleanup)
            self.size = self._path.stat().st_size
        except OSError as error:
            raise StreamerError(f"{self.name}: {error.strerror}") from None

    def read_lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line with its number, from 1, using universal newlines."""
        number = 0
        try:
            with self._path.open("rb") as raw, self._open_text(raw) as text:
                while line := text.readline(MAX_LINE_LENGTH + 1):
                    number += 1
                    if len(line) > MAX_LINE_LENGTH:
                        raise self.make_error(number, f"longer than {MAX_LINE_LENGTH:,} characters")
                    if number % 64 == 0:
                        self.bytes_read = raw.tell()
                    yield number, line.removeprefix("\ufeff")
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise self.make_error(number + 1, f"can't be read: {error}") from None
        self.bytes_read, self.line_count = self.size, number

    @contextmanager
    def open_binary(self) -> Iterator[io.BufferedIOBase]:
        """Yield the decompressed content."""
        with self._path.open("rb") as raw:
            yield _decompress(raw)

    def read_head(self, size: int) -> bytes:
        """Return the first bytes, or none if they can't be read: `read_lines` reports why."""
        try:
            with self.open_binary() as stream:
                return stream.read(size)
        except (OSError, EOFError, zlib.error):
            return b""

    def generate_id(self, row: int) -> str:
        """Return an id that depends only on the file's content and `row`."""
        return f"{self._digest}-{row}"

    def make_error(self, line: int, message: str) -> StreamerError:
        return StreamerError(f"{self.name}, line {line}: {message}")

    def require_text(self, number: int, line: str) -> None:
        try:
            line.encode()
        except UnicodeEncodeError:
            message = f"not {self.encoding} text: save it as UTF-8, or give its --encoding"
            raise self.make_error(number, message) from None

    @functools.cached_property
    def _digest(self) -> str:
        """Independent of compression, line endings, a byte-order mark and empty lines."""
        digest, bytes_read = xxhash.xxh3_64(), self.bytes_read
        if self.is_binary:
            with self.open_binary() as stream:
                while chunk := stream.read(2**20):
                    digest.update(chunk)
            return digest.hexdigest()
        for _, line in self.read_lines():
            if content := line.strip():
                digest.update(f"{content}\n".encode(errors="surrogateescape"))
        self.bytes_read = bytes_read
        return digest.hexdigest()

    def _open_text(self, raw: io.BufferedReader) -> IO[str]:
        return io.TextIOWrapper(_decompress(raw), self.encoding, errors="surrogateescape")


def _decompress(raw: io.BufferedReader) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw


def _spool_to_file(path: Path, cleanup: ExitStack) -> Path:
    """A pipe can be read only once, so it is copied."""
    copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "input"
    source = sys.stdin.buffer if str(path) == "-" else cleanup.enter_context(path.open("rb"))
    with copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy
