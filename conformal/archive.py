"""The stored form of a state: named arrays in a NumPy `.npz` archive.

The archive has a CRC-32 for each array and a format version, and is read without pickle.
"""

import io
import zipfile
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from conformal.arrays import State

FORMAT_VERSION = 2

T = TypeVar("T")


class ArchiveError(ValueError):
    """The bytes are corrupt, or have a newer format version than this release reads."""


def pack_state(state: State) -> bytes:
    """Unlike `np.savez`, it releases each array once written, which lowers a checkpoint's peak."""
    buffer, state = io.BytesIO(), {"format_version": np.array(FORMAT_VERSION), **state}
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in list(state):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(state.pop(name)), allow_pickle=False)
    return buffer.getvalue()


def unpack_state(data: bytes) -> State:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data)) as archive:
            state = dict(archive)
        version = int(state.pop("format_version"))
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise ArchiveError(f"the archive is truncated or corrupt: {error}") from error
    if version > FORMAT_VERSION:
        raise ArchiveError(
            f"the archive has format {version} and this release reads {FORMAT_VERSION}: upgrade"
        )
    return state


def add_prefix(prefix: str, state: State) -> State:
    return {f"{prefix}/{name}": array for name, array in state.items()}


def select_prefix(prefix: str, state: State) -> State:
    """The inverse of `add_prefix`."""
    start = f"{prefix}/"
    return {name[len(start) :]: array for name, array in state.items() if name.startswith(start)}


def encode_as_array(value: Any) -> NDArray[np.uint8]:
    """Encode a value that isn't an array, such as names and settings, as MessagePack bytes."""
    return np.frombuffer(msgspec.msgpack.encode(value), np.uint8)


def decode_from_array(array: NDArray[Any], value_type: type[T]) -> T:
    return msgspec.msgpack.decode(array.data, type=value_type)
