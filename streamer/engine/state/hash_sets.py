"""Compact sets that remember ids after the object store has forgotten them."""

import struct
from array import array
from bisect import bisect_left

from xxhash import xxh3_64_intdigest, xxh3_128_digest

_split_digest = struct.Struct("<4I").unpack


class HashSet:
    """Never forgets a key, and takes 8 bytes for each."""

    def __init__(self, hashes: list[int]) -> None:
        self.hashes = array("Q", hashes)  # sorted

    def __bool__(self) -> bool:
        return bool(self.hashes)

    def __contains__(self, key: str) -> bool:
        hash_ = xxh3_64_intdigest(key.encode())
        index = bisect_left(self.hashes, hash_)
        return index < len(self.hashes) and self.hashes[index] == hash_

    def add(self, key: str) -> None:
        if key not in self:
            hash_ = xxh3_64_intdigest(key.encode())
            self.hashes.insert(bisect_left(self.hashes, hash_), hash_)


class UnsampledIdFilter:
    """A Bloom filter of ids that were sampled out, allocated at its first id.

    8 MiB hold 6 million ids at 1% false positives. Even a saturated filter excludes the ids that
    the pending sample would always have kept: those whose hash is below `min_hash`.
    """

    SIZE_BYTES = 2**23

    def __init__(self, bits: bytes, min_hash: int) -> None:
        self.bits, self.min_hash = bytearray(bits), min_hash

    def __contains__(self, id_: str) -> bool:
        if not self.bits or xxh3_64_intdigest(id_.encode()) < self.min_hash:
            return False
        return all(self.bits[index >> 3] >> (index & 7) & 1 for index in self._locate_bits(id_))

    def add(self, id_: str) -> None:
        self.bits = self.bits or bytearray(self.SIZE_BYTES)
        self.min_hash = min(self.min_hash, xxh3_64_intdigest(id_.encode()))
        for index in self._locate_bits(id_):
            self.bits[index >> 3] |= 1 << (index & 7)

    def _locate_bits(self, id_: str) -> list[int]:
        bit_count = 8 * len(self.bits)
        return [word % bit_count for word in _split_digest(xxh3_128_digest(id_.encode()))]
