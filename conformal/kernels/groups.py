"""Counting within groups."""

from conformal.arrays import Ints
from conformal.kernels.compiler import kernel


@kernel
def enumerate_within_groups(groups: Ints, counts: Ints, out: Ints) -> None:
    """Write each item's index in its group to `out`, starting at and incrementing `counts`."""
    for index in range(len(groups)):
        out[index] = counts[groups[index]]
        counts[groups[index]] += 1
