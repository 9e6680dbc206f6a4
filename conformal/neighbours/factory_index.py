"""An index from a FAISS factory string. FAISS selects candidates, whose distances are exact."""

import faiss
import numpy as np

from conformal.arrays import State, Vectors
from conformal.kernels.distances import Space
from conformal.kernels.inductive.probing import IndexMembers, InvertedLists, NearestNeighbours
from conformal.limits import Limits
from conformal.neighbours.probing import ListSearcher
from conformal.settings import ModelSettings
from conformal.storage.column_table import ID_KEY
from conformal.training.indexes import limit_faiss_threads, set_probe_count, standardise_vectors


class FactoryIndex(ListSearcher):
    """Its state holds the FAISS `index` of all but the `landmarks`, and its centre and scale."""

    block_size = 1024

    def __init__(
        self,
        space: Space,
        members: IndexMembers,
        state: State,
        settings: ModelSettings,
        limits: Limits,
    ) -> None:
        super().__init__(space, members, state[ID_KEY], limits)
        self._candidate_count, self._index_bytes = 56 + 8 * settings.neighbours, len(state["index"])
        self._state = {key: array for key, array in state.items() if key != "index"}
        self._landmarks = np.flatnonzero(state["landmarks"])
        self._indexed = np.flatnonzero(~state["landmarks"])
        self._index = faiss.deserialize_index(state["index"])
        set_probe_count(self._index, settings.probes)

    @property
    def nbytes(self) -> int:
        return self._index_bytes + sum(array.nbytes for array in (*self._members, self._indexed))

    def search(self, vectors: Vectors, label_count: int, k: int) -> NearestNeighbours:
        size, queries = len(vectors), standardise_vectors(vectors, self._state)
        found = np.empty((size, self._candidate_count), np.int64)
        # One query at a time: FAISS rounds a batch differently, and might select other candidates.
        with limit_faiss_threads():
            for row in range(size):
                found[row] = self._index.search(queries[row : row + 1], self._candidate_count)[1]
        # Removed members stay in the index, or others would become candidates.
        starts = np.cumsum([0, len(self._landmarks), *(found >= 0).sum(axis=1)])
        lists = InvertedLists(starts, np.append(self._landmarks, self._indexed[found[found >= 0]]))
        probes = np.column_stack([np.zeros(size, np.int64), np.arange(1, size + 1)])
        return self.search_lists(lists, probes, vectors, label_count, k)

    def get_state(self) -> State:
        return self._state | {"index": faiss.serialize_index(self._index)}
