"""Selects the index of a reference set, and trains it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from conformal.arrays import State
from conformal.kernels.distances import TANGENT, Space
from conformal.kernels.inductive.probing import IndexMembers
from conformal.limits import Limits
from conformal.neighbours.base import NeighbourIndex
from conformal.neighbours.clustered_index import ClusteredIndex, assign_clusters
from conformal.neighbours.exact_index import ExactIndex
from conformal.neighbours.factory_index import FactoryIndex
from conformal.neighbours.probing import select_landmarks
from conformal.neighbours.scanner import Scanner
from conformal.settings import ModelSettings
from conformal.storage.column_table import ID_KEY, find_sorted_indices
from conformal.training.artifact_cache import FittedArtifactCache
from conformal.training.factory_strings import get_min_training_size
from conformal.training.indexes import fit_centroids, fit_index


@dataclass
class IndexBuilder:
    settings: ModelSettings
    space: Space
    scanner: Scanner
    artifacts: FittedArtifactCache
    name: str
    limits: Limits

    def load_index(self, members: IndexMembers, state: State) -> NeighbourIndex:
        if "centroids" in state:
            return ClusteredIndex(self.space, members, state, self.settings.probes, self.limits)
        if "index" in state:
            return FactoryIndex(self.space, members, state, self.settings, self.limits)
        return ExactIndex(self.space, members, self.scanner)

    def needs_fit(self, member_count: int) -> bool:
        """False if `train_index` would certainly select exact search."""
        if self.settings.index == "Flat" or self.space.metric == TANGENT:
            return False
        if self.settings.index == "auto":
            return member_count > self.limits.max_exact_search_size
        return member_count >= get_min_training_size(self.settings.index)

    def train_index(self, members: IndexMembers, previous: State, renewal: int) -> State:
        """Return a state for `load_index`. `previous` is that of the last clustered index."""
        index, name = self.settings.index, f"{self.name}/index{renewal}"
        exact_limit = self.limits.max_exact_search_size if index == "auto" else 0
        if index == "Flat" or self.space.metric == TANGENT or len(members.labels) <= exact_limit:
            return {}
        k, state = self.settings.neighbours, {}
        landmarks = select_landmarks(members.labels, k, self.limits.landmark_count)
        if index == "auto":
            state = self._cluster_members(members, previous, name)
        elif len(addresses := members.addresses[~landmarks]) >= get_min_training_size(index):
            fit = partial(fit_index, index, addresses, self.space.width, self.settings.seed)
            state = self.artifacts.get_or_fit(name, fit)
        return state | {ID_KEY: members.example_ids, "landmarks": landmarks}

    def _cluster_members(self, members: IndexMembers, previous: State, name: str) -> State:
        """Centroids are reused until as many members have joined as they were fitted for."""
        ids, addresses = members.example_ids, members.addresses
        retained = find_sorted_indices(previous.get(ID_KEY, ids[:0]), ids)
        budget = previous.get("credit", 0) - (len(ids) - len(retained))
        clusters = np.full(len(ids), -1, np.int16)
        if budget > 0:
            centroids = previous["centroids"]
            clusters[retained] = previous["homes"][find_sorted_indices(ids, previous[ID_KEY])]
        else:
            fit = partial(fit_centroids, addresses, self.space.width, self.settings.seed)
            centroids, budget = self.artifacts.get_or_fit(name, fit)["centroids"], len(ids)
        new = clusters < 0
        clusters[new] = assign_clusters(self.space, centroids, addresses[new], self.limits)
        return {"centroids": centroids, "homes": clusters, "credit": np.array(budget)}
