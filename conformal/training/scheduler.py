"""Tracks each fit from its start to its activation, while the examples change in between.

An estimator starts a fit in its `FitSlot`. By default the fit is trained and activated at once. If
fits are deferred, the caller builds the request, trains it anywhere, and activates the result
between any two operations. Until then the previous fit serves, and all its calibration examples
remain valid. From then on, none of the new fit's `training_ids` calibrates.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from conformal.archive import add_prefix, decode_from_array, encode_as_array, select_prefix
from conformal.arrays import Ints, State
from conformal.storage.column_table import find_sorted_indices
from conformal.training.artifact_cache import FittedArtifactCache
from conformal.training.requests import FitOutcome, PendingFit, TrainingRequest, train_model

# An activation scores the examples that arrived during training. If there are more than this, the
# trainer scores them in another round. Rounds are limited: it might never catch up with a backlog.
MAX_ACTIVATION_ROWS, MAX_ROUNDS = 512, 4

_log = logging.getLogger(__name__)


class FitOwner(Protocol):
    def build_training_request(self, fit: PendingFit) -> TrainingRequest:
        """Copy what the fit needs of the examples that are still stored. Changes nothing."""

    def activate_fit(self, fit: PendingFit, result: State) -> None:
        """Use `result` from now on, and remove `fit.training_ids` from calibration."""

    def request_refit(self) -> None:
        """Start a fit from scratch, if the active or the pending one holds examples' values."""


class _StoredSlots(NamedTuple):
    """A stored schema, by position."""

    request_counts: dict[str, int]
    pending: list[tuple[str, int, bool]]  # the name, round_index and is_refit


class FitScheduler:
    """Owns the pending fits of one model. A request id is a slot's name, `#`, and a count."""

    def __init__(self) -> None:
        self.artifacts = FittedArtifactCache()
        self.is_deferred = False
        self.allows_refits = False  # if so, estimators keep all that `request_refit` needs
        self._owners: dict[str, FitOwner] = {}
        self._pending: dict[str, PendingFit] = {}
        self._request_counts: dict[str, int] = {}
        self._outcomes: list[FitOutcome] | None = None  # collected only for a caller that reads
        self._is_refitting = False

    def configure(self, is_deferred: bool, allows_refits: bool) -> None:
        """When deferral ends, the pending fits are trained at once."""
        names = sorted(self._pending) if self.is_deferred and not is_deferred else []
        self.is_deferred, self.allows_refits = is_deferred, allows_refits
        for name in names:
            if fit := self._pending.pop(name, None):
                self._train_now(name, fit, None)

    def create_slot(self, name: str, owner: FitOwner) -> "FitSlot":
        self._owners[name] = owner
        return FitSlot(self, name)

    def close_slots(self) -> None:
        self._owners.clear()
        self._pending.clear()

    def close_other_slots(self, prefix: str, kept: "FitSlot") -> None:
        """Close the slots whose names start with `prefix`, except `kept`."""
        for name in [name for name in self._owners if name.startswith(prefix)]:
            if name != kept.name:
                FitSlot(self, name).close()

    def list_request_ids(self) -> tuple[str, ...]:
        return tuple(f"{name}#{self._request_counts[name]}" for name in sorted(self._pending))

    def build_request(self, request_id: str) -> TrainingRequest:
        name = get_slot_name(request_id)
        return self._owners[name].build_training_request(self._pending[name])

    def activate_result(self, request_id: str, result: State) -> None:
        """Ignores the result of a request that has been superseded."""
        if request_id in self.list_request_ids():
            name = get_slot_name(request_id)
            self._activate_fit(name, self._pending.pop(name), result)

    def fail_request(self, request_id: str, error: str) -> None:
        if request_id in self.list_request_ids():
            name = get_slot_name(request_id)
            self._record_outcome(name, self._pending.pop(name), error)

    def request_refits(self) -> None:
        """Replace every fit with one that is trained on the examples that are stored now."""
        self._is_refitting = True
        for name in sorted(self._owners):
            if name in self._owners:  # A refit may close another slot.
                self._owners[name].request_refit()
        self._is_refitting = False

    def follow_relabelling(self, example_id: int, new_id: int) -> None:
        """A fit has seen an example's object, whatever its label and id become."""
        for name, fit in self._pending.items():
            if len(find_sorted_indices(np.array([example_id]), fit.training_ids)):
                self._pending[name] = replace(fit, training_ids=np.append(fit.training_ids, new_id))

    def take_outcomes(self) -> list[FitOutcome]:
        """Return the outcomes since the last call. Only the first call starts collecting them."""
        outcomes, self._outcomes = self._outcomes, []
        return outcomes or []

    def get_state(self) -> State:
        if not self._request_counts:
            return {}
        pending = sorted(self._pending.items())
        scalars = [(name, fit.round_index, fit.is_refit) for name, fit in pending]
        counts = dict(sorted(self._request_counts.items()))
        state: State = {"slots": encode_as_array(_StoredSlots(counts, scalars))}
        for index, (_, fit) in enumerate(pending):
            state[f"{index}/training_ids"] = fit.training_ids
            state |= add_prefix(f"{index}/parameters", fit.parameters)
            state |= add_prefix(f"{index}/partial_result", fit.partial_result)
        return state

    def load_state(self, state: State) -> None:
        if state:
            self._request_counts, pending = decode_from_array(state["slots"], _StoredSlots)
            for index, (name, round_index, is_refit) in enumerate(pending):
                self._pending[name] = PendingFit(
                    state[f"{index}/training_ids"],
                    select_prefix(f"{index}/parameters", state),
                    select_prefix(f"{index}/partial_result", state),
                    round_index,
                    is_refit,
                )

    def _issue_request(self, name: str, fit: PendingFit) -> None:
        self._pending[name] = fit
        self._request_counts[name] = self._request_counts.get(name, 0) + 1

    def _train_now(
        self, name: str, fit: PendingFit, train: Callable[[PendingFit], State] | None
    ) -> None:
        owner = self._owners[name]
        try:
            result = train(fit) if train else train_model(owner.build_training_request(fit))
        except Exception as error:  # noqa: BLE001 - Training changes no state, and is reported.
            _log.warning("Fit %s failed, and the previous one stays active", name, exc_info=True)
            self._record_outcome(name, fit, format_error(error))
        else:
            self._activate_fit(name, fit, result)

    def _activate_fit(self, name: str, fit: PendingFit, result: State) -> None:
        self._owners[name].activate_fit(fit, result)
        if name not in self._pending or self._pending[name].round_index == 0:
            self._record_outcome(name, fit, None)

    def _record_outcome(self, name: str, fit: PendingFit, error: str | None) -> None:
        if self._outcomes is not None:
            self._outcomes.append(FitOutcome(name, len(fit.training_ids), fit.is_refit, error))


@dataclass(frozen=True)
class FitSlot:
    """An estimator's handle on the scheduler. It has at most one pending fit."""

    _scheduler: FitScheduler
    name: str

    @property
    def is_pending(self) -> bool:
        """Always False in the library, even for a checkpoint that was saved during a fit."""
        return self._scheduler.is_deferred and self.name in self._scheduler._pending

    def start(
        self,
        training_ids: Ints,
        parameters: State | None = None,
        train_locally: Callable[[PendingFit], State] | None = None,
    ) -> None:
        """Supersedes a pending fit. Unless fits are deferred, this one is active on return.

        In that case `train_locally`, which needn't copy the examples, replaces the request.
        """
        scheduler = self._scheduler
        fit = PendingFit(np.sort(training_ids), parameters or {}, is_refit=scheduler._is_refitting)
        if scheduler.is_deferred:
            scheduler._issue_request(self.name, fit)
        else:
            self.cancel()
            scheduler._train_now(self.name, fit, train_locally)

    def continue_fit(self, fit: PendingFit, result: State) -> bool:
        """In `activate_fit`: issue another round, if one is allowed. Return whether it was."""
        if not self._scheduler.is_deferred or fit.round_index + 1 >= MAX_ROUNDS:
            return False
        next_round = replace(fit, partial_result=result, round_index=fit.round_index + 1)
        self._scheduler._issue_request(self.name, next_round)
        return True

    def cancel(self) -> None:
        self._scheduler._pending.pop(self.name, None)

    def close(self) -> None:
        """Call when the owner is discarded."""
        self.cancel()
        self._scheduler._owners.pop(self.name, None)


def get_slot_name(request_id: str) -> str:
    return request_id.rpartition("#")[0]


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:1000]
