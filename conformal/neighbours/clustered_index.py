"""The default approximate index: an inverted file over k-means centroids.

FAISS fits the centroids. Its search isn't used, since its rounding depends on the processor and on
the number of queries. Exact distances assign members to clusters, and select the lists to probe.
"""

import numpy as np

from conformal.arrays import Ints, State, Vectors
from conformal.kernels.distances import Space
from conformal.kernels.inductive.probing import IndexMembers, InvertedLists, NearestNeighbours
from conformal.limits import Limits
from conformal.neighbours.probing import ListSearcher, build_lists
from conformal.storage.column_table import ID_KEY
from conformal.storage.vector_store import copy_aligned, get_addresses, read_rows

_BLOCK_FLOATS = 2**16  # a block of vectors stays in the cache while the centroids are read


class CentroidSearcher(ListSearcher):
    def __init__(self, space: Space, centroids: Vectors, limits: Limits) -> None:
        self.centroids, ids = copy_aligned(centroids), np.arange(len(centroids))
        members = IndexMembers(ids, np.zeros_like(ids), get_addresses(self.centroids))
        super().__init__(space, members, ids, limits)
        self._lists = InvertedLists(np.array([0, len(ids)]), ids)

    def find_nearest(self, vectors: Vectors, count: int) -> Ints:
        size, k = max(64, _BLOCK_FLOATS // self.space.width), min(count, len(self.centroids))
        nearest = np.empty((len(vectors), k), np.int64)
        for start in range(0, len(vectors), size):
            block, out = vectors[start : start + size], nearest[start : start + size]
            probes = np.zeros((len(block), 1), np.int64)
            out[:] = self.search_lists(self._lists, probes, block, 1, k).example_ids[0]
        return nearest


def assign_clusters(space: Space, centroids: Vectors, addresses: Ints, limits: Limits) -> Ints:
    clusters, size = np.empty(len(addresses), np.int64), max(64, 2**20 // space.width)
    searcher = CentroidSearcher(space, centroids, limits)
    for start in range(0, len(clusters), size):
        vectors = read_rows(addresses[start : start + size], space.width)
        clusters[start : start + size] = searcher.find_nearest(vectors, 1)[:, 0]
    return clusters


class ClusteredIndex(ListSearcher):
    """Its state holds `centroids`, and by member the id, `homes` (the cluster) and `landmarks`."""

    block_size = 8192

    def __init__(
        self, space: Space, members: IndexMembers, state: State, probe_count: int, limits: Limits
    ) -> None:
        super().__init__(space, members, state[ID_KEY], limits)
        self._state, self._probe_count = state, probe_count
        self._centroids = CentroidSearcher(space, state["centroids"], limits)
        self._landmark_list = last = len(state["centroids"])
        self._lists = build_lists(np.where(state["landmarks"], last, state["homes"]), last + 1)

    @property
    def nbytes(self) -> int:
        arrays = (*self._members[1:], *self._lists, *self._state.values())
        return sum(array.nbytes for array in arrays)

    def search(self, vectors: Vectors, label_count: int, k: int) -> NearestNeighbours:
        vectors = copy_aligned(vectors)
        nearest = self._centroids.find_nearest(vectors, self._probe_count)
        probes = np.column_stack([nearest, np.full(len(vectors), self._landmark_list)])
        return self.search_lists(self._lists, probes, vectors, label_count, k)

    def get_state(self) -> State:
        return self._state
