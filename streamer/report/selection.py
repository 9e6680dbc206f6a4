"""Estimates error rates over all objects from weighted trials, for selective labels."""

from collections.abc import Iterable
from typing import Any

from streamer.engine.snapshot import EngineSnapshot
from streamer.report.binomial import compute_confidence_interval
from streamer.report.collector import TrialCounts


def compute_effective_counts(counts: TrialCounts) -> TrialCounts:
    """Return unweighted counts with the same rates and precision (Korn and Graubard 1998).

    Their size is at most Kish's, since a sample can lack errors among its heaviest trials.
    """
    if not counts.weighted_trials:
        return counts
    weight, squares = counts.weight, counts.squared_weight
    if not weight:
        return TrialCounts(0, 0, 0, 0, 0)
    rate, size = counts.error_weight / weight, weight * weight / squares
    variance = counts.squared_error_weight * (1 - 2 * rate) + squares * rate * rate
    if variance > 0 and 0 < rate < 1:
        size = min(size, rate * (1 - rate) * weight * weight / variance)
    sums = counts._replace(
        trials=weight,
        errors=counts.error_weight,
        multiple=counts.multiple_weight,
        empty=counts.empty_weight,
        region_sizes=counts.region_size_weight,
        expected_errors=counts.expected_errors * weight / counts.trials,
        new_labels=counts.new_label_weight,
        new_label_errors=counts.new_label_error_weight,
        new_label_levels=counts.expected_errors * counts.new_label_weight / counts.trials,
        late=counts.late * weight / counts.trials,
    )
    # Rounded, since the last bits of a sum depend on the step boundaries.
    return TrialCounts._make(float(f"{value * size / weight:.9g}") for value in sums)


def estimate_rates(counts: TrialCounts, has_estimate: bool) -> dict[str, Any]:
    """Return the keys that replace the labelled trials' own rates. They are None if unknown."""
    effective = compute_effective_counts(counts)
    size = effective.trials if has_estimate else 0
    return {
        "estimated_error_rate": effective.errors / size if size else None,
        "interval": compute_confidence_interval(effective.errors, size) if size else None,
        "estimated_multiple_rate": effective.multiple / size if size else None,
        "estimated_empty_rate": effective.empty / size if size else None,
    }


def have_estimates(snapshots: Iterable[EngineSnapshot]) -> bool:
    return all(snapshot.label_selection.has_estimate for snapshot in snapshots)


def summarise_selection(
    snapshots: list[EngineSnapshot], type_counts: Iterable[TrialCounts]
) -> dict[str, Any] | None:
    """Return the label rates and the pooled estimate, or None if no trial needs a weight."""
    total = TrialCounts._make(map(sum, zip(TrialCounts(0, 0, 0, 0, 0), *type_counts, strict=True)))
    selections = [each.label_selection for each in snapshots if each.label_selection.is_selective]
    if not (selections or total.weighted_trials):
        return None
    lowest, effective = min(selections, default=None), compute_effective_counts(total)
    return {
        "is_selective": lowest is not None,
        "decided_label_rate": lowest.decided_label_rate if lowest else None,
        "undecided_label_rate": lowest.undecided_label_rate if lowest else None,
        **estimate_rates(total, have_estimates(snapshots)),
        "effective_trials": effective.trials - effective.new_labels,
        "effective_errors": effective.errors - effective.new_label_errors,
    }
