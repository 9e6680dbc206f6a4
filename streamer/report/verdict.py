"""A run's verdict: a list of findings, each derived from the summary by one rule.

To add a finding, write a rule and list it in `_RULES`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from streamer.formats.display import escape_unprintable, format_count
from streamer.formats.values import quote_name
from streamer.report.binomial import NOISE_LEVEL, compute_binomial_tail, compute_confidence_interval
from streamer.report.formatting import format_interval, format_percent, select_displayed_types
from streamer.report.summary import (
    BELOW_LEVEL,
    INCONCLUSIVE,
    TOO_FEW_TRIALS,
    TOO_MANY_ERRORS,
    Summary,
    compute_min_trial_count,
)

Calibration = Literal["consistent", "unknown", "miscalibrated"]

# The exit statuses under --fail-on-miscalibration. 1 and 2 are errors and audit results.
CALIBRATION_EXIT_CODES: dict[Calibration, int] = {"consistent": 0, "miscalibrated": 3, "unknown": 4}

# Above this share of rejected records, the accepted ones don't represent the input.
MAX_REJECTED_SHARE = 0.05
MAX_LATE_SHARE = 0.01


@dataclass(frozen=True)
class Finding:
    severity: Literal["good", "doubt", "bad"]
    headline: str
    detail: str = ""
    detail_lines: tuple[str, ...] = ()
    calibration: Calibration = "consistent"  # its effect on --fail-on-miscalibration


def build_findings(summary: Summary) -> list[Finding]:
    return [finding for rule in _RULES for finding in rule(summary)]


def classify_calibration(summary: Summary) -> Calibration:
    """Return the worst `calibration` among the findings."""
    values = {finding.calibration for finding in build_findings(summary)}
    if "miscalibrated" in values:
        return "miscalibrated"
    return "unknown" if "unknown" in values else "consistent"


def summary_to_json(summary: Summary) -> dict[str, Any]:
    findings = [
        {"severity": finding.severity, "headline": finding.headline, "detail": finding.detail}
        for finding in build_findings(summary)
    ]
    return {"calibration": classify_calibration(summary), "findings": findings} | summary


def format_types(names: list[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return f"type{'s' * (len(names) > 1)} {', '.join(map(escape_unprintable, names[:5]))}{more}"


def _check_rejections(summary: Summary) -> Iterator[Finding]:
    if not (rejected_count := summary["rejected"]):
        return
    example_count = sum(row["trials"] for row in summary["examples"].values())
    # A labelled object is also an example, and counts once.
    accepted_count = summary["objects"] + max(example_count - summary["labelled"], 0)
    share = rejected_count / (rejected_count + accepted_count)
    headline = f"{format_count(rejected_count, 'record')} rejected ({format_percent(share)})"
    reasons = ", ".join(f"{row['count']:,} {name}" for name, row in summary["rejections"].items())
    detail = f"Reasons: {reasons}. The error rates cover only the accepted records."
    if share > MAX_REJECTED_SHARE:
        yield Finding("bad", headline, detail, calibration="unknown")
    else:
        yield Finding("doubt", headline, detail)


def _check_lost_labels(summary: Summary) -> Iterator[Finding]:
    """Late labels are often those of one class, so even a small share of the records matters."""
    late_count = summary["rejections"].get("late_label", {}).get("count", 0)
    unsampled_count = summary["counts"].get("unsampled_labels", 0)
    label_count = summary["labelled"] + late_count + unsampled_count
    if late_count:
        share = late_count / label_count
        headline = f"{format_count(late_count, 'label')} arrived too late ({format_percent(share)})"
        detail = "The model and the error rates lack them: raise labels.max_delay_seconds."
        if share > MAX_LATE_SHARE:
            yield Finding("bad", headline, detail, calibration="unknown")
        else:
            yield Finding("doubt", headline, detail)
    if unsampled_count:
        percent = format_percent(unsampled_count / label_count)
        headline = f"{format_count(unsampled_count, 'label')} sampled out ({percent})"
        detail = (
            "Their predictions didn't fit in the pending buffer, so they weren't learned: raise "
            "the memory limit, or limits.pending_predictions and limits.buffer_bytes."
        )
        yield Finding("doubt", headline, detail)


def _check_replays(summary: Summary) -> Iterator[Finding]:
    if count := summary["counts"].get("replayed_examples", 0):
        headline = f"{format_count(count, 'replayed example')} removed"
        detail = "Examples without ids were sent more than once. Give each example an id."
        yield Finding("doubt", headline, detail)


def _check_fits(summary: Summary) -> Iterator[Finding]:
    if count := summary["counts"].get("failed_fits", 0):
        detail = "The previous fit stayed active, so regions may be larger. The log has the cause."
        yield Finding("doubt", f"{format_count(count, 'fit')} failed", detail)


def _check_level_keys(summary: Summary) -> Iterator[Finding]:
    for key in summary["unmatched_level_keys"]:
        detail = f"The key {quote_name(key)} of model.significance_by_type sets no level."
        yield Finding("doubt", "A configured level matches no type", detail)


def _check_provisional_labels(summary: Summary) -> Iterator[Finding]:
    if names := list(summary["provisional_labels"]):
        shown = ", ".join(map(quote_name, names[:5]))
        more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
        detail = (
            "A label that first appears after warm-up has no guarantee until it has enough "
            "examples. Correct it if it is misspelt, or else declare it in model.labels."
        )
        yield Finding("doubt", f"Provisional label{'s' * (len(names) > 1)} {shown}{more}", detail)


def _check_selection(summary: Summary) -> Iterator[Finding]:
    if not (selection := summary["selection"]) or not selection["is_selective"]:
        return
    rates = (
        f"{selection['undecided_label_rate']:.0%} of undecided objects get a label, and "
        f"{selection['decided_label_rate']:.1%} of decided ones"
    )
    if selection["estimated_error_rate"] is None:
        detail = (
            f"{rates}, so no error rate can be estimated, and calibration can't follow drift. "
            'Label the objects whose review is "sample", and keep review.sample_rate above 0.'
        )
        yield Finding("bad", "Decided objects get no labels", detail, calibration="unknown")
    else:
        detail = f"{rates}. Calibration is thinned to match, and the rates are weighted."
        yield Finding("good", "Labels depend on the decision", detail)


def _check_error_rates(summary: Summary) -> Iterator[Finding]:
    source, types = select_displayed_types(summary)
    if not types:
        detail = "There were no labelled trials."
        yield Finding("doubt", "Calibration is unknown", detail, calibration="unknown")
        return
    trials, errors, new_labels = (
        sum(row[count] for row in types.values()) for count in ("trials", "errors", "new_labels")
    )
    level = sum(row["level"] * row["trials"] for row in types.values()) / trials
    interval = format_interval(compute_confidence_interval(errors, trials))
    detail = (
        f"The true label was missed in {errors:,} of {trials:,} labelled {source} "
        f"({format_percent(errors / trials)}; 95% interval {interval}), "
        f"against a mean level of {format_percent(level)}."
    )
    new_errors = sum(row["new_label_errors"] for row in types.values())
    if 10 * new_errors > errors:
        detail += f" In {new_errors:,} of those the label was new: set model.labels to avoid this."
    trials, errors = trials - new_labels, errors - new_errors
    if selection := summary["selection"]:
        if (rate := selection["estimated_error_rate"]) is None:
            detail = "The labelled trials don't represent the objects."
            yield Finding("doubt", "Calibration is unknown", detail, calibration="unknown")
            return
        trials, errors = round(selection["effective_trials"]), round(selection["effective_errors"])
        detail = (
            f"The true label was missed in an estimated {format_percent(rate)} of {source} "
            f"(95% interval {format_interval(selection['interval'])}), "
            f"against a mean level of {format_percent(level)}."
        )
    if failing := [name for name, row in types.items() if row["status"] == TOO_MANY_ERRORS]:
        headline = f"Too many errors in {format_types(failing)}"
        yield Finding("bad", headline, detail, calibration="miscalibrated")
    elif inconclusive := [name for name, row in types.items() if row["status"] == INCONCLUSIVE]:
        detail += " Late labels make errors correlated, and no calibration alarm was raised."
        headline = f"High error rate in {format_types(inconclusive)}"
        yield Finding("doubt", headline, detail, calibration="unknown")
    elif errors > trials * level and compute_binomial_tail(errors, trials, level) < NOISE_LEVEL / 2:
        headline = "High error rate over all types pooled"
        yield Finding("doubt", headline, detail, calibration="miscalibrated")
    elif trials < (min_trial_count := compute_min_trial_count(level)):
        detail += f" That level needs at least {min_trial_count:,} trials."
        yield Finding("doubt", "Too few trials to test calibration", detail, calibration="unknown")
    elif untested := [name for name, row in types.items() if _has_too_few_trials(row)]:
        headline = f"No excess of errors, but too few trials in {format_types(untested)}"
        yield Finding("doubt", headline, detail)
    else:
        yield Finding("good", "Every type is within noise of its level, or below it", detail)


def _has_too_few_trials(row: dict[str, Any]) -> bool:
    """Test the counts, since summaries under semantics 1 have no status for too few trials."""
    is_small = row["trials"] - row["new_labels"] < compute_min_trial_count(row["level"])
    return bool(is_small and row["status"] != BELOW_LEVEL) or row["status"] == TOO_FEW_TRIALS


def _check_decisions(summary: Summary) -> Iterator[Finding]:
    if not (decisions := summary["decisions"]):
        return
    rows = {f" for {quote_name(label)}": row for label, row in decisions["labels"].items()}
    for scope, row in ({"": decisions} | rows).items():
        if row["is_above_limit"]:
            rate, limit = map(format_percent, (row["error_rate"], row["max_error_rate"]))
            detail = f"{rate} were wrong, against a limit of {limit}."
            headline = f"Decisions{scope} exceed their limit"
            yield Finding("bad", headline, detail, calibration="miscalibrated")
    if count := len(decisions["lowered_limits"]):
        detail = "Recent decisions erred too often, so fewer are made until labels restore it."
        yield Finding("doubt", f"{format_count(count, 'decision limit')} lowered", detail)
    if labels := decisions["unmatched_limit_labels"]:
        detail = f"No example has the label {' or '.join(map(quote_name, labels[:5]))}."
        yield Finding("doubt", "A key of decision.max_error_rate_by_label has no effect", detail)


def _check_levels(summary: Summary) -> Iterator[Finding]:
    """Noise alone lowers levels slightly, so report only types that spent half their budget."""
    rows = summary["levels"]
    if names := [
        n for n, row in rows.items() if row["peak_excess_errors"] > 0.4 * row["error_budget"]
    ]:
        worst = max((rows[name] for name in names), key=lambda row: row["peak_excess_errors"])
        detail = (
            "Regions were widened to compensate for drift. The largest excess was "
            f"{worst['peak_excess_errors']:,.0f} errors; the budget is {worst['error_budget']:,g}."
        )
        yield Finding("doubt", f"Levels were lowered for {format_types(names)}", detail)


def _are_alarms_within_budgets(summary: Summary) -> bool:
    """Whether each type with a calibration alarm kept the bound that holds for prompt labels."""
    history = summary["alarms"]["history"]
    rows = [
        summary["levels"].get(each["type"]) for each in history if each["kind"] == "calibration"
    ]
    return not summary["used_fixed_levels"] and all(
        row and row["peak_excess_errors"] < row["error_budget"] + 1 for row in rows
    )


def _check_alarms(summary: Summary) -> Iterator[Finding]:
    raised = summary["alarms"]["raised"]
    if calibration_count := raised.get("calibration", 0):
        headline = f"{format_count(calibration_count, 'calibration alarm')} raised"
        detail = "A type had too many errors in a part of the stream"
        if _are_alarms_within_budgets(summary):
            yield Finding("doubt", headline, f"{detail}, but stayed within its error budget.")
        else:
            yield Finding("bad", headline, f"{detail}.", calibration="miscalibrated")
    if drift_count := sum(raised.values()) - calibration_count:
        headline = f"{format_count(drift_count, 'drift alarm')} raised"
        yield Finding("doubt", headline, "The distribution of the stream changed.")


# In display order: rules about the input come first, since they qualify the error rates.
_RULES: tuple[Callable[[Summary], Iterator[Finding]], ...] = (
    _check_rejections,
    _check_lost_labels,
    _check_replays,
    _check_fits,
    _check_level_keys,
    _check_provisional_labels,
    _check_selection,
    _check_error_rates,
    _check_decisions,
    _check_levels,
    _check_alarms,
)
