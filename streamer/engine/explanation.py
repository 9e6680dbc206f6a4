"""An object's nearest examples and types, for `streamer explain`. Field names are JSON keys."""

import numpy as np
from msgspec import Struct

from conformal.arrays import Floats
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from conformal.storage.array_capacity import ensure_capacity
from conformal.training.selection.schema import Selection
from streamer.engine.decision_explanation import DecisionExplanation
from streamer.engine.groups import resolve_groups
from streamer.engine.state.object_store import ObjectStateStore
from streamer.engine.state.schema import ObjectState


class Neighbour(Struct):
    id: str
    distance: float


class Candidate(Struct):
    """The object under one postulated label."""

    type: str
    significance: float
    nearest: list[Neighbour]  # stored examples of that label
    excess_errors: float  # of the type, just before the prediction


class NeighbourExplanation(Struct):
    labels: dict[str, Candidate]
    type_sizes: dict[str, int]  # the examples that an object of each type is ranked among
    decision: DecisionExplanation | None = None  # None under semantics 1
    selection: Selection | None = None  # of an automatic measure


def explain_object(
    model: Model, store: ObjectStateStore, state: ObjectState, count: int, excess_errors: Floats
) -> NeighbourExplanation:
    """`excess_errors` is by type, and omits the types of a group without examples."""
    with resolve_groups(model, [state]) as groups:
        return _explain_in_group(model, store, state, int(groups[0]), count, excess_errors)


def _explain_in_group(
    model: Model,
    store: ObjectStateStore,
    state: ObjectState,
    group: int,
    count: int,
    excess_errors: Floats,
) -> NeighbourExplanation:
    taxonomy = model.taxonomy
    nearest: list[list[Neighbour]] = [[] for _ in taxonomy.labels]
    if store.examples:
        vector = np.frombuffer(bytearray(state.features or b""), np.float32)
        ids, distances = model.find_nearest(vector, int(taxonomy.residues[group]), count)
        nearest = [
            [
                Neighbour(store.examples[example_id].id, distance)
                for example_id, distance in zip(label_ids, label_distances, strict=True)
                if example_id != NO_INDEX
            ]
            for label_ids, label_distances in zip(ids.tolist(), distances.tolist(), strict=True)
        ]
    types = taxonomy.type_table[group].tolist()
    excess_errors = ensure_capacity(excess_errors, len(taxonomy.type_names))
    return NeighbourExplanation(
        {
            label: Candidate(
                taxonomy.type_names[type_],
                float(taxonomy.levels[type_]),
                neighbours,
                float(excess_errors[type_]),
            )
            for label, type_, neighbours in zip(taxonomy.labels, types, nearest, strict=True)
        },
        dict(zip(taxonomy.type_names, model.get_type_sizes().tolist(), strict=True)),
        selection=model.get_selections().get(int(taxonomy.residues[group])),
    )
