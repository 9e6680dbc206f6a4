"""Lower bounds on squared distances, from low-precision matrix products.

Vectors are first packed: centred, so that a feature offset costs no precision, and laid out for
the product. A tile of packed rows stays in the L2 cache while it is multiplied by each panel of
queries, and the products are reduced while still in cache.

For packed vectors a and b, |a|² + |b|² − 2ab differs from the exact distance by less than
(2d + 32) 2⁻²⁴ (|a|² + |b|²). Each norm is reduced by that fraction, which gives a lower bound.

If the CPU multiplies 16-bit integers faster than floats, vectors are also quantised: scaled to a
length of 32,000 and rounded. That moves each by at most ε = √d / 64,000 of its length, and 2ab by
less than 2.5 ε (|a|² + |b|²), which is also subtracted from the norms.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from conformal.arrays import Vectors
from conformal.kernels.compiler import inlined, inner, kernel
from conformal.kernels.distances import (
    CHUNK_SIZE,
    COSINE,
    COSINE_NOISE,
    TANGENT,
    Space,
    compute_dot,
    get_inverse_norm,
    load_f32,
    load_f64,
)
from conformal.kernels.simd import (
    HAS_PAIR_PRODUCT,
    PANEL_SIZE,
    get_address,
    load_lanes,
    load_scalar,
    multiply_add,
    multiply_add_pairs,
    round_to_pairs,
    splat,
    store_lanes,
    sum_lanes,
    sums_to_floats,
    to_f32,
    where_less,
)

ROW_GROUP_SIZE = 6
LIMIT, SAME_CAP, OTHER_CAP, MIN_ROW = range(4)  # the rows of `Tile.lanes`

_QUANTISED_LENGTH = 32_000  # coordinates fit in 16 bits, and products in 32
_MIN_QUANTISED_NORM = 1e-34  # a smaller squared norm rounds to zero


class Panels(NamedTuple):
    """Packed queries. A plane is the vector itself, or one of its tangents."""

    vectors: Vectors  # [panel, plane, feature or quantised pair, lane]
    norms: Vectors  # [panel, plane, lane]: the reduced norm, then each tangent times the vector
    scales: Vectors  # [panel, lane]: the quantisation step
    centre: Vectors  # padded to whole chunks
    quantised: bool
    norm_factor: float
    norm_margin: float


class Tile(NamedTuple):
    """One thread's packed rows and their bounds against one panel."""

    vectors: Vectors  # [plane, row, padded feature]
    norms: Vectors  # [plane, row]
    scales: Vectors  # [row]
    bounds: Vectors  # [3, row, lane]: the bounds, and two sums for tangent distance
    lanes: Vectors  # [4, lane]


@inner
def pack_row(space: Space, panels: Panels, tile: Tile, row: int, vector: int) -> None:
    dim, centre = space.feature_count, get_address(panels.centre)
    packed = get_address(tile.vectors[0, row])
    squares = splat(np.float32(0), CHUNK_SIZE)
    scale = splat(get_inverse_norm(vector, dim) if space.metric == COSINE else 1.0, CHUNK_SIZE)
    for start in range(0, dim, CHUNK_SIZE):
        if space.metric == COSINE:
            centred = to_f32(load_f64(vector, start, dim) * scale - load_f64(centre, start, dim))
        else:
            centred = load_f32(vector, start, dim) - load_lanes(centre + 4 * start, CHUNK_SIZE)
        squares = multiply_add(store_lanes(packed + 4 * start, centred), centred, squares)
    norm = sum_lanes(squares)
    finite = norm < 1e37  # above it, products may overflow
    tile.norms[0, row] = norm * panels.norm_factor - panels.norm_margin if finite else -np.inf
    if panels.quantised:
        length = math.sqrt(norm) if finite and norm > _MIN_QUANTISED_NORM else 0.0
        tile.scales[row] = length / _QUANTISED_LENGTH
        factor = splat(np.float32(_QUANTISED_LENGTH / length if length else 0), CHUNK_SIZE)
        for start in range(0, dim if finite else 0, CHUNK_SIZE):
            scaled = load_lanes(packed + 4 * start, CHUNK_SIZE) * factor
            store_lanes(packed + 2 * start, round_to_pairs(scaled))
    for plane in range(1, len(tile.vectors)):
        tangent, copy = vector + 4 * dim * plane, get_address(tile.vectors[plane, row])
        for start in range(0, dim, CHUNK_SIZE):
            store_lanes(copy + 4 * start, load_f32(tangent, start, dim))
        tile.norms[plane, row] = compute_dot(tangent, packed, dim)


@kernel
def pack_queries(space: Space, queries: Vectors, panels: Panels, tile: Tile) -> None:
    _choose_centre(space, queries, panels.centre)
    for first in range(0, len(queries), CHUNK_SIZE):
        panel, lane = first // PANEL_SIZE, first % PANEL_SIZE
        count = min(CHUNK_SIZE, len(queries) - first)
        for row in range(count):
            pack_row(space, panels, tile, row, get_address(queries[first + row]))
        for plane in range(len(tile.vectors)):
            source, target = tile.vectors[plane], panels.vectors[panel, plane]
            for word in range(len(target)):
                for row in range(count):
                    target[word, lane + row] = source[row, word]
            for row in range(count):
                panels.norms[panel, plane, lane + row] = tile.norms[plane, row]
                panels.scales[panel, lane + row] = tile.scales[row]


@inner
def _choose_centre(space: Space, queries: Vectors, centre: Vectors) -> None:
    """Any centre gives the same results. A median of three is cheap, and ignores an outlier."""
    a, b, c = queries[0], queries[len(queries) // 2], queries[len(queries) - 1]
    scale_a = scale_b = scale_c = 1.0
    if space.metric == COSINE:
        scale_a = get_inverse_norm(get_address(a), space.feature_count)
        scale_b = get_inverse_norm(get_address(b), space.feature_count)
        scale_c = get_inverse_norm(get_address(c), space.feature_count)
    for feature in range(space.feature_count):
        x, y, z = a[feature] * scale_a, b[feature] * scale_b, c[feature] * scale_c
        centre[feature] = max(min(x, y), min(max(x, y), z))


def _build_matmul(accumulate: Any) -> Callable[[Vectors, int, Vectors, Vectors], None]:
    @inner
    def multiply_panel(rows: Vectors, count: int, panel: Vectors, products: Vectors) -> None:
        """Multiply six rows by one panel at a time, with every partial sum in a register."""
        stride, lanes = 4 * rows.shape[1], get_address(panel)
        for first in range(0, count, ROW_GROUP_SIZE):
            row = get_address(rows[first])
            a = b = c = d = e = f = splat(np.float32(0), PANEL_SIZE)
            for word in range(len(panel)):
                queries, item = (
                    load_lanes(lanes + 4 * PANEL_SIZE * word, PANEL_SIZE),
                    row + 4 * word,
                )
                a = accumulate(splat(load_scalar(item), PANEL_SIZE), queries, a)
                b = accumulate(splat(load_scalar(item + stride), PANEL_SIZE), queries, b)
                c = accumulate(splat(load_scalar(item + 2 * stride), PANEL_SIZE), queries, c)
                d = accumulate(splat(load_scalar(item + 3 * stride), PANEL_SIZE), queries, d)
                e = accumulate(splat(load_scalar(item + 4 * stride), PANEL_SIZE), queries, e)
                f = accumulate(splat(load_scalar(item + 5 * stride), PANEL_SIZE), queries, f)
            out = get_address(products[first])
            store_lanes(out, a)
            store_lanes(out + 4 * PANEL_SIZE, b)
            store_lanes(out + 8 * PANEL_SIZE, c)
            store_lanes(out + 12 * PANEL_SIZE, d)
            store_lanes(out + 16 * PANEL_SIZE, e)
            store_lanes(out + 20 * PANEL_SIZE, f)

    return multiply_panel


_matmul, _matmul_pairs = _build_matmul(multiply_add), _build_matmul(multiply_add_pairs)


@inlined
def get_lanes(rows: Vectors, row: int) -> Any:
    return load_lanes(get_address(rows) + 4 * PANEL_SIZE * row, PANEL_SIZE)


@inlined
def set_lanes(rows: Vectors, row: int, lanes: Any) -> None:
    store_lanes(get_address(rows) + 4 * PANEL_SIZE * row, lanes)


@inner
def _project_on_tangents(panels: Panels, panel: int, tile: Tile, count: int) -> None:
    """Write each difference's larger squared projection on a tangent plane to `bounds[1]`."""
    products, zero = tile.bounds[0], splat(np.float32(0), PANEL_SIZE)
    on_rows, on_queries = tile.bounds[1], tile.bounds[2]
    for row in range(count):
        set_lanes(on_rows, row, zero)
        set_lanes(on_queries, row, zero)
    for plane in range(1, len(tile.vectors)):
        _matmul(tile.vectors[plane], count, panels.vectors[panel, 0], products)
        for row in range(count):
            term = get_lanes(products, row) - splat(tile.norms[plane, row], PANEL_SIZE)
            set_lanes(on_rows, row, multiply_add(term, term, get_lanes(on_rows, row)))
        _matmul(tile.vectors[0], count, panels.vectors[panel, plane], products)
        for row in range(count):
            term = get_lanes(products, row) - get_lanes(panels.norms[panel], plane)
            set_lanes(on_queries, row, multiply_add(term, term, get_lanes(on_queries, row)))
    for row in range(count):
        a, b = get_lanes(on_rows, row), get_lanes(on_queries, row)
        set_lanes(on_rows, row, where_less(a, b, b, a))


@inner
def compute_bounds(space: Space, panels: Panels, panel: int, tile: Tile, count: int) -> None:
    """Fill `tile.bounds[0]` and MIN_ROW, for the first `count` packed rows and one panel."""
    if space.metric == TANGENT:
        _project_on_tangents(panels, panel, tile, count)
    bounds, norms = tile.bounds[0], get_lanes(panels.norms[panel], 0)
    zero, factors = splat(np.float32(0), PANEL_SIZE), splat(np.float32(-2), PANEL_SIZE)
    quantised, queries = panels.quantised, panels.vectors[panel, 0]
    if quantised:
        _matmul_pairs(tile.vectors[0], count, queries, bounds)
        factors = factors * get_lanes(panels.scales, panel)
    else:
        _matmul(tile.vectors[0], count, queries, bounds)
    minimum, min_row = splat(np.float32(np.inf), PANEL_SIZE), zero
    for row in range(count - 1, -1, -1):  # among ties the newest, which is evicted last
        products = get_lanes(bounds, row)
        if quantised:
            products = sums_to_floats(products) * splat(tile.scales[row], PANEL_SIZE)
        lower = multiply_add(products, factors, norms + splat(tile.norms[0, row], PANEL_SIZE))
        if space.metric == TANGENT:
            lower = lower - get_lanes(tile.bounds[1], row)
        lower = where_less(zero, lower, lower, zero)  # NaN also becomes 0
        set_lanes(bounds, row, lower)
        min_row = where_less(lower, minimum, splat(np.float32(row), PANEL_SIZE), min_row)
        minimum = where_less(lower, minimum, lower, minimum)
    set_lanes(tile.lanes, MIN_ROW, min_row)


def choose_precision(space: Space, small_integers: bool) -> tuple[bool, float, float]:
    """Return the `quantised`, `norm_factor` and `norm_margin` of `Panels`."""
    if small_integers:
        return False, 1.0, 0.0  # float32 is exact for them, so ties needn't be refined
    error = (2 * space.feature_count + 32) * 2.0**-24
    margin = COSINE_NOISE if space.metric == COSINE else space.feature_count * 1e-37  # to underflow
    if space.metric == TANGENT:
        # Each side's seven squared projections add at most 11 times the error of one product.
        return False, 1 - 16 * error, margin
    # In low dimensions products are cheap, and neighbours too close for the wider margin.
    if not HAS_PAIR_PRODUCT or space.feature_count < 32:
        return False, 1 - error, margin
    epsilon = math.sqrt(space.feature_count) / 2 / _QUANTISED_LENGTH
    return True, 1 - error - 2.5 * epsilon, margin + _MIN_QUANTISED_NORM / epsilon * 4
