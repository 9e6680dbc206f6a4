"""Why an object was or wasn't decided, for `streamer explain`. Field names are JSON keys."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from conformal.arrays import Ints
from conformal.decisions import (
    BIN,
    LIMIT_INDEX,
    OVERALL,
    PROPOSAL,
    STATUS,
    LimitState,
    Status,
    convert_bin_to_rank,
)
from conformal.kernels.tables import NO_INDEX


class LimitExplanation(Struct):
    """The limit that refused the object, or else the last one that it passed."""

    label: str | None  # None for the overall limit
    max_error_rate: float
    effective_max_error_rate: float
    excess_errors: float
    min_confidence_rank: float | None  # None if no threshold met the effective limit


class DecisionExplanation(Struct):
    reason: str  # a name of `Status`, in lower case
    proposal: str | None
    confidence_rank: float | None  # the share of earlier objects that had less confidence
    limit: LimitExplanation | None


def explain_decision(
    record: Ints, labels: Sequence[str], states: Mapping[str | None, LimitState]
) -> DecisionExplanation:
    """`states` are those from just before the prediction."""
    proposal = None if record[PROPOSAL] == NO_INDEX else labels[record[PROPOSAL]]
    label, limit = None if record[LIMIT_INDEX] == OVERALL else proposal, None
    if state := states.get(label):
        limit = LimitExplanation(label, *state[:3], convert_bin_to_rank(state.threshold))
    reason = Status(record[STATUS]).name.lower()
    return DecisionExplanation(reason, proposal, convert_bin_to_rank(int(record[BIN])), limit)
