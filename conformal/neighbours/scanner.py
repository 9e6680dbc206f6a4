"""Runs the scan kernels: owns their working memory, and divides their work among threads."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from conformal.arrays import Ints, Vectors
from conformal.kernels.distances import CHUNK_SIZE, Space
from conformal.kernels.scan import compute_block_bounds, merge_results, scan_direct, scan_screened
from conformal.kernels.screen import ROW_GROUP_SIZE, Panels, Tile, choose_precision, pack_queries
from conformal.kernels.simd import PANEL_SIZE
from conformal.kernels.tables import HIT, NO_INDEX, ExampleStore, Queries, SearchResults
from conformal.limits import DEFAULT_LIMITS, Limits
from conformal.neighbours.threads import run_in_parallel
from conformal.storage.vector_store import allocate_aligned

MAX_DIRECT_QUERIES = 4
MAX_HITS, MAX_OTHER_HITS = 128, 32  # kept for each query, and of those for one other label
TILE_BYTES = 2**18

NO_ROWS = np.empty(0, np.int64)
NO_BOUNDS = np.empty((0, 0, PANEL_SIZE), np.float32)


def get_max_block_size(space: Space, limit: int = 512) -> int:
    return min(limit, max(64, 2**18 // space.width // 64 * 64))


def allocate_results(hit_scope: NDArray[np.int8], k: int) -> SearchResults:
    """Return empty results that request `k` neighbours of each label, and hits in `hit_scope`."""
    shape, size = (*hit_scope.shape, k), hit_scope.shape[1]
    neighbours = np.full(shape, np.inf), np.full(shape, NO_INDEX)
    quota, hits = np.full(hit_scope.shape, MAX_OTHER_HITS, np.int8), np.empty((size, MAX_HITS), HIT)
    return SearchResults(*neighbours, hit_scope, quota, hits, np.zeros(size, np.int64))


class _Workspace:
    """The screen's memory, allocated on first use."""

    def __init__(self, space: Space, panel_count: int, thread_count: int) -> None:
        zeros, planes = partial(allocate_aligned, zeroed=True), space.width // space.feature_count
        padded = -(-space.feature_count // CHUNK_SIZE) * CHUNK_SIZE
        group_count = TILE_BYTES // (4 * padded * planes * ROW_GROUP_SIZE)
        rows = ROW_GROUP_SIZE * min(max(group_count, 4), 64)
        self.queries = zeros(panel_count, space.width * PANEL_SIZE)
        self.units = zeros(panel_count, PANEL_SIZE)
        self.norms = zeros(panel_count, planes, PANEL_SIZE)
        self.centre = zeros(padded)
        # The extra chunk keeps rows of a power-of-two length from sharing cache sets.
        shapes = [(planes, rows, padded + CHUNK_SIZE), (planes, rows), (rows,)]
        shapes += [(3, rows, PANEL_SIZE), (4, PANEL_SIZE)]
        self.tiles = [Tile(*(zeros(*shape) for shape in shapes)) for _ in range(thread_count)]


class Scanner:
    """Not thread-safe."""

    def __init__(self, limits: Limits = DEFAULT_LIMITS) -> None:
        self._limits = limits
        self._workspaces: dict[Space, _Workspace] = {}

    def scan_store(
        self,
        store: ExampleStore,
        queries: Queries,
        results: SearchResults,
        exact_products: bool,
        own_rows: Ints = NO_ROWS,
    ) -> Vectors:
        """Fill `results`. Return distance bounds between all queries and those in `own_rows`."""
        space, size, next_task = store.space, len(queries.vectors), np.zeros(1, np.int64)
        work = 4 * space.width * len(store.examples) * min(size, MAX_DIRECT_QUERIES + size // 16)
        thread_count = self._limits.thread_count if work >= self._limits.min_parallel_bytes else 1
        parts = [results, *(_copy_results(results) for _ in range(1, thread_count))]
        if size <= MAX_DIRECT_QUERIES:
            bounds = NO_BOUNDS
            jobs = [partial(scan_direct, store, queries, part, next_task) for part in parts]
        else:
            tiles, panels = self._pack_panels(space, queries.vectors, exact_products)
            bounds = np.empty((len(panels.vectors), len(own_rows), PANEL_SIZE), np.float32)

            def scan_part(thread: int) -> None:
                if thread == 0 and len(own_rows):
                    compute_block_bounds(space, queries, own_rows, panels, tiles[0], bounds)
                scan_screened(store, queries, panels, tiles[thread], parts[thread], next_task)

            jobs = [partial(scan_part, thread) for thread in range(thread_count)]
        run_in_parallel(jobs)
        for part in parts[1:]:
            merge_results(store.examples, results, part)
        return bounds

    def _pack_panels(
        self, space: Space, vectors: Vectors, exact: bool
    ) -> tuple[list[Tile], Panels]:
        count, memory = -(-len(vectors) // PANEL_SIZE), self._workspaces.get(space)
        if memory is None or len(memory.queries) < count:
            memory = self._workspaces[space] = _Workspace(space, count, self._limits.thread_count)
        rounded, *error_bounds = choose_precision(space, exact)
        word_count = (space.feature_count + 1) // 2 if rounded else space.feature_count
        shape = (count, space.width // space.feature_count, word_count, PANEL_SIZE)
        queries = memory.queries.reshape(-1)[: math.prod(shape)].reshape(shape)
        panels = Panels(queries, memory.norms, memory.units, memory.centre, rounded, *error_bounds)
        pack_queries(space, vectors, panels, memory.tiles[0])
        return memory.tiles, panels


def _copy_results(results: SearchResults) -> SearchResults:
    copies = {key: array.copy() for key, array in results._asdict().items() if key != "hits"}
    return SearchResults(hits=np.empty_like(results.hits), **copies)
