"""Gives objects their group indices. A group has no permanent index until it has an example."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from conformal.arrays import Ints
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from conformal.taxonomy import Group
from streamer.engine.state.schema import ObjectState


@contextmanager
def resolve_groups(
    model: Model, states: Sequence[ObjectState], distinct: bool = True
) -> Iterator[Ints]:
    """Yield each state's group. Groups without examples are indexed inside the block only.

    Their types are all empty, so unless `distinct` is set, those of equal levels share an index.
    """
    indices = np.array([state.group for state in states], np.int64)
    rows = np.flatnonzero(indices == NO_INDEX).tolist()
    known, delay = model.taxonomy.group_indices, model.settings.delay
    groups = [(states[row].attributes or (), states[row].trial_index % delay) for row in rows]
    if not distinct and not model.settings.significance_by_type:
        shared: dict[int, Group] = {}
        groups = [each if each in known else shared.setdefault(each[1], each) for each in groups]
    with model.taxonomy.index_temporarily(groups):
        indices[rows] = [known[group] for group in groups]
        yield indices


def has_attributes(model: Model, state: ObjectState, attributes: tuple[str, ...]) -> bool:
    if state.group == NO_INDEX:
        return state.attributes == attributes
    return state.group == model.find_group(attributes, state.trial_index)
