"""A fit as a pure function of arrays, so that any thread or process can compute it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from conformal.arrays import Ints, State


class TrainingRequest(NamedTuple):
    function: Callable[[State], State]  # defined at module level: another process imports it
    arguments: State  # shares no mutable memory with the model


def train_model(request: TrainingRequest) -> State:
    return request.function(request.arguments)


@dataclass(frozen=True)
class PendingFit:
    """A fit that was started and is not active yet. Its request is built from this, on demand."""

    # Ascending. It includes removed examples, and both ids of an example that was relabelled.
    training_ids: Ints
    parameters: State = field(default_factory=dict)
    partial_result: State = field(default_factory=dict)  # of the previous round
    round_index: int = 0
    is_refit: bool = False  # it replaces a fit that may hold a retracted example's values


class FitOutcome(NamedTuple):
    name: str  # of its slot
    example_count: int
    is_refit: bool
    error: str | None  # None if the fit was activated
