"""A counter-based random generator: a trial's value does not depend on the order of calls."""

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.kernels.compiler import inlined, kernel


@inlined
def _mix_bits(state: np.uint64, count: int) -> np.uint64:
    """Return output `count` of SplitMix64 (Steele, Lea and Flood 2014), seeded with `state`."""
    bits = state + (np.uint64(count) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def fill_uniform(seed: int, shard: int, stream: int, counters: Ints, out: Floats) -> None:
    """Write one value in the open interval (0, 1) for each counter."""
    key = _mix_bits(_mix_bits(_mix_bits(np.uint64(0), seed), shard), stream)
    for index in range(len(counters)):
        out[index] = (float(_mix_bits(key, counters[index]) >> np.uint64(12)) + 0.5) * 2.0**-52
