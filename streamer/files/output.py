"""Output files. An existing file is replaced atomically, and only by a complete one."""

import gzip
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from streamer.errors import ConfigError, StreamerError


def require_distinct_paths(inputs: Iterable[Path], outputs: Iterable[Path | None]) -> None:
    used_paths = {path.resolve() for path in inputs if str(path) != "-"}
    for output in filter(None, outputs):
        if output.resolve() in used_paths:
            raise ConfigError(f"{output} is named twice: an output would overwrite it")
        used_paths.add(output.resolve())


@contextmanager
def open_output_file(path: Path) -> Iterator[IO[bytes]]:
    """`-` is standard output. A name that ends in .gz is compressed."""
    if str(path) == "-":
        yield sys.stdout.buffer
        return
    in_place = path.exists() and not path.is_file()  # a pipe or a device
    target = path if in_place else path.resolve()
    temp_path = target if in_place else target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        with temp_path.open("wb") as raw:
            if target.is_file():
                shutil.copymode(target, temp_path)
            with gzip.GzipFile("", "wb", 6, raw, 0) if path.suffix == ".gz" else raw as stream:
                yield cast(IO[bytes], stream)
        if not in_place:
            temp_path.replace(target)
    except OSError as error:
        raise StreamerError(f"can't write {path}: {error.strerror}") from None
    finally:
        if not in_place and temp_path.exists():
            temp_path.unlink()
