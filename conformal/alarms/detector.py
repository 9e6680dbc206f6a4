"""The Shiryaev-Roberts procedure over a mixture of bets, for each type, in log space.

A bet is a factor with mean at most 1 under the null hypothesis. Each trial adds one unit to its
type's wealth, split among the bets by their weights, and then multiplies each share by its bet:

    R ← (R + 1) × bet

The added unit keeps a long period without change from delaying detection. The expected wealth of
all types is at most the number of trials, and an alarm consumes `threshold` of it. So n trials
raise at most n / threshold false alarms on average, for any number of types.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from conformal.alarms.compiled import compiled
from conformal.arrays import Bools, Floats, Ints, State

# A firing type's wealth is capped, so the time to clear does not depend on the failure's duration.
# The hysteresis between the two limits prevents flapping.
CEILING = 100.0  # times the threshold
CLEAR_BELOW = 0.001  # times the threshold
IDLE_EXPIRY_DAYS = 7  # a firing type with no trial for longer is cleared: it may never recur


T = TypeVar("T", bound=np.generic)


class AlarmTransition(NamedTuple):
    """An alarm was raised or cleared."""

    row: int  # index of the trial in the call's arrays
    type: int
    firing: bool


class ChangeDetector:
    def __init__(self, weights: Floats, threshold: float) -> None:
        self._log_weights = np.log(weights / weights.sum())
        self._log_threshold = float(np.log(threshold))
        self._arrays: State = {
            "log_shares": np.full((1, len(weights)), -np.inf),
            "log_wealth": np.full(1, -np.inf),
            "firing": np.zeros(1, np.bool_),
            "last_days": np.zeros(1, np.int64),
            "today": np.zeros(1, np.int64),
        }

    def get_evidence(self, type_count: int) -> Floats:
        """Return each type's log wealth over the log threshold: 0 for no evidence, 1 to fire."""
        log_wealth: Floats = resize_rows(self._arrays["log_wealth"], type_count, -np.inf)
        return np.maximum(log_wealth, 0) / self._log_threshold

    def get_firing_types(self) -> Ints:
        return np.flatnonzero(self._arrays["firing"])

    def get_state(self) -> State:
        return {name: array.copy() for name, array in self._arrays.items()}

    def load_state(self, state: State) -> None:
        self._arrays = {name: state[name].copy() for name in self._arrays}

    def _apply_bets(
        self, types: Ints, log_bets: Floats, days: Ints | None
    ) -> list[AlarmTransition]:
        arrays = self._arrays
        if (size := get_row_capacity(types)) > len(arrays["firing"]):
            fills = {"log_shares": -np.inf, "log_wealth": -np.inf, "firing": False, "last_days": 0}
            arrays |= {name: resize_rows(arrays[name], size, fill) for name, fill in fills.items()}
        days = np.zeros_like(types) if days is None else days
        args = (arrays[key] for key in ("log_shares", "log_wealth", "firing", "last_days", "today"))
        transitions = _update_alarms(
            types, log_bets, days, self._log_weights, self._log_threshold, *args
        )
        return [AlarmTransition(*transition) for transition in transitions]


def get_row_capacity(types: Ints) -> int:
    """Return a power of two, so growth is cheap and state shapes do not depend on step size."""
    if types.min(initial=0) < 0:
        raise ValueError(f"types must not be negative, got {types.min()}")
    return 1 << int(types.max(initial=0)).bit_length()


def resize_rows(array: NDArray[T], row_count: int, fill: float) -> NDArray[T]:
    result = np.full((row_count, *array.shape[1:]), fill, array.dtype)
    result[: len(array)] = array[:row_count]
    return result


def require_same_length(*columns: NDArray[Any] | None) -> None:
    """Compiled loops don't check their bounds."""
    lengths = [len(column) for column in columns if column is not None]
    if len(set(lengths)) > 1:
        raise ValueError(f"columns must have equal lengths, got {lengths}")


@compiled
def _update_alarms(
    types: Ints,
    log_bets: Floats,
    days: Ints,
    log_weights: Floats,
    log_threshold: float,
    log_shares: Floats,
    log_wealth: Floats,
    firing: Bools,
    last_days: Ints,
    today: Ints,
) -> list[tuple[int, int, bool]]:
    transitions = []
    for trial in range(len(types)):
        if days[trial] > today[0]:
            today[0] = days[trial]
            for idle in np.flatnonzero(firing & (last_days < today[0] - IDLE_EXPIRY_DAYS)):
                firing[idle], log_shares[idle], log_wealth[idle] = False, -np.inf, -np.inf
                transitions.append((trial, int(idle), False))
        row = types[trial]
        last_days[row] = today[0]
        wealth = _update_wealth(log_shares[row], log_weights, log_bets[trial], log_threshold)
        log_wealth[row] = wealth
        if not firing[row] and wealth >= log_threshold:
            firing[row] = True
            transitions.append((trial, row, True))
        elif firing[row] and wealth < log_threshold + np.log(CLEAR_BELOW):
            firing[row], log_shares[row], log_wealth[row] = False, -np.inf, -np.inf
            transitions.append((trial, row, False))
    return transitions


@compiled
def _update_wealth(
    log_shares: Floats, log_weights: Floats, log_bets: Floats, log_threshold: float
) -> float:
    """Update one type's shares, and return the log of their sum."""
    largest = -np.inf
    for bet in range(len(log_shares)):
        log_shares[bet] = np.logaddexp(log_shares[bet], log_weights[bet]) + log_bets[bet]
        largest = max(largest, log_shares[bet])
    total = 0.0
    for bet in range(len(log_shares)):
        total += np.exp(log_shares[bet] - largest)
    log_wealth: float = largest + np.log(total)
    # Scaling all shares equally keeps the best-fitting bet dominant, so a large deviation clears
    # quickly, and a small one only with enough evidence to distinguish it from none.
    excess = log_wealth - (log_threshold + np.log(CEILING))
    if excess > 0:
        log_shares -= excess
        log_wealth -= excess
    return log_wealth
