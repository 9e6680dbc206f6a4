"""Shuffles a stream through a temporary file, so that only an index stays in memory."""

import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import msgspec
import numpy as np

from streamer.errors import StreamerError
from streamer.files.protocol import Item, Row


def shuffle_items(
    items: Iterable[Item], seed: int, on_progress: Callable[[float], None]
) -> Iterator[Item]:
    """Yield rows in the order of `default_rng(seed).permutation`, with `time_ms` set to 0.

    Events that share an id move together, so a label still follows its object.
    """
    encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Item).decode
    offsets, groups = array("q", [0]), array("q")
    group_by_id: dict[str, int] = {}
    count = 0
    with _open_spill_file() as spill:
        for item in items:
            group = count if isinstance(item, Row) else group_by_id.setdefault(item.id, count)
            count += group == count
            groups.append(group)
            (item.object if isinstance(item, Row) else item).time_ms = 0
            offsets.append(offsets[-1] + spill.write(encode(item)))
        group_ranks = np.argsort(np.random.default_rng(seed).permutation(count))
        order = np.argsort(group_ranks[np.asarray(groups)], kind="stable")
        for position, index in enumerate(order, start=1):
            on_progress(position / len(order))
            spill.seek(offsets[index])
            yield decode(spill.read(offsets[index + 1] - offsets[index]))


@contextmanager
def _open_spill_file() -> Iterator[IO[bytes]]:
    try:
        with tempfile.SpooledTemporaryFile(max_size=16 * 2**20) as spill:
            yield spill
    except OSError as error:
        raise StreamerError(f"can't shuffle: {error.strerror}. TMPDIR sets the directory") from None
