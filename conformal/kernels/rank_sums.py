"""Counting subsets by the sum of their ranks. Ranks start at 0, which shifts all sums alike."""

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.kernels.compiler import inner, kernel


@kernel
def merge_ranks(stored: Floats, removed: Floats, added: Floats, own: Floats, sizes: Ints) -> int:
    """Set `sizes[r]` to how many scores have rank r, and return the sum of the ranks of `own`.

    The scores are `stored` minus `removed` plus `added`, which includes `own`. All are sorted.
    """
    i_stored = i_removed = i_added = i_own = rank = observed = 0
    previous = -np.inf
    for index in range(len(sizes)):
        while i_removed < len(removed) and stored[i_stored] == removed[i_removed]:
            i_stored, i_removed = i_stored + 1, i_removed + 1
        if i_stored < len(stored) and (i_added == len(added) or stored[i_stored] < added[i_added]):
            value, i_stored = stored[i_stored], i_stored + 1
        else:
            value, i_added = added[i_added], i_added + 1
        rank, previous = rank if value == previous else index, value
        sizes[rank] += 1
        while i_own < len(own) and own[i_own] == value:
            observed, i_own = observed + rank, i_own + 1
    return observed


@inner
def _add_power_sum(
    sizes: Ints, base_size: int, power: int, counts: Floats, running: Floats, out: Floats
) -> None:
    """Add `counts` times ±Σ sizes[r] q^(power r) to `out`, as polynomials in q."""
    sign, span = 1.0 if power % 2 else -1.0, power * len(sizes)
    # Equal sizes make the factor a geometric series, and the product a sliding sum.
    for total in range(len(out)):
        running[total] = counts[total] if total < len(counts) else 0.0
        if total >= power:
            running[total] += running[total - power]
        if 0 <= total - span < len(counts):
            running[total] -= counts[total - span]
        out[total] += sign * base_size * running[total]
    for rank in range(len(sizes)):
        window, weight = out[power * rank :], sign * (sizes[rank] - base_size)
        for total in range(len(counts) if weight else 0):
            window[total] += weight * counts[total]


@kernel
def count_subset_sums(sizes: Ints, base_size: int, counts: Floats) -> None:
    """Set `counts[j, s]` to the number of j-subsets with rank sum s, by Newton's identities.

    The last row is scratch space. The work grows with the `sizes` other than `base_size`.
    """
    counts[0, 0] = 1
    for subset_size in range(1, len(counts) - 1):
        out = counts[subset_size, : subset_size * len(sizes) + 1]
        for power in range(1, subset_size + 1):
            smaller = counts[subset_size - power, : (subset_size - power) * len(sizes) + 1]
            _add_power_sum(sizes, base_size, power, smaller, counts[len(counts) - 1], out)
        for total in range(len(out)):
            out[total] /= subset_size


@kernel
def convolve_counts(a: Floats, b: Floats, out: Floats) -> None:
    """`np.convolve` uses BLAS, whose order of summation varies."""
    for shift in range(len(a)):
        window = out[shift : shift + len(b)]
        for index in range(len(b)):
            window[index] += a[shift] * b[index]
