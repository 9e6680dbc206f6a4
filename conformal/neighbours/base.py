from typing import Protocol

from conformal.arrays import Ints, State, Vectors
from conformal.kernels.distances import Space
from conformal.kernels.inductive.probing import NearestNeighbours


class NeighbourIndex(Protocol):
    """An index of a reference set. It may miss neighbours, and the guarantee holds, if:

    - a result depends on its own query alone, and
    - removing a member changes only the results that contained it, whose scores are repaired.
    """

    space: Space
    block_size: int  # the most queries worth searching together

    @property
    def nbytes(self) -> int: ...

    def search(self, vectors: Vectors, label_count: int, k: int) -> NearestNeighbours:
        """Return the `k` nearest members found of each label, with exact distances."""

    def remove_examples(self, example_ids: Ints) -> None:
        """Ignores ids that are not members."""

    def get_state(self) -> State:
        """Return what cannot be rebuilt from the members."""
