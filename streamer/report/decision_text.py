"""Describes decisions in sentences, for the terminal and `streamer explain`."""

from collections.abc import Iterator
from typing import Any

from streamer.engine.decision_explanation import DecisionExplanation, LimitExplanation
from streamer.engine.outputs import ObjectPrediction
from streamer.formats.values import quote_name
from streamer.report.formatting import format_interval, format_percent

_MAX_LABELS = 10


def describe_decisions(decisions: dict[str, Any]) -> Iterator[str]:
    """`decisions` is that key of a summary."""
    yield f"Decisions: {_describe_row(decisions)}"
    limited = [item for item in decisions["labels"].items() if item[1]["max_error_rate"]]
    for label, row in limited[:_MAX_LABELS]:
        yield f"Decisions for {quote_name(label)}: {_describe_row(row)}"
    points = [
        point for point in decisions["curve"] if point["max_error_rate"] in (0.01, 0.02, 0.05)
    ]
    if decisions["max_error_rate"] is None and any(each["automated_share"] for each in points):
        shares = (f"{p['automated_share']:.0%} at {p['max_error_rate']:g}" for p in points)
        yield f"decision.max_error_rate would now automate {', '.join(shares)}."


def describe_decision(member: ObjectPrediction, explanation: DecisionExplanation) -> Iterator[str]:
    reason, limit = explanation.reason, explanation.limit
    is_decided = isinstance(member.decision, str)
    outcome = f"decided as {quote_name(str(member.decision))}" if is_decided else "not decided"
    yield f"It was {outcome}: {_describe_reason(member, explanation)}."
    is_thresholded = reason in ("confident", "low_confidence", "withheld", "no_evidence")
    if is_thresholded and limit and limit.effective_max_error_rate < limit.max_error_rate:
        yield (
            f"That limit was lowered to {format_percent(limit.effective_max_error_rate)} "
            f"by {limit.excess_errors:.1f} excess errors."
        )
    if member.review == "sample":
        yield "It is in the random sample of decisions for review."


def _describe_row(row: dict[str, Any]) -> str:
    text = f"{row['decided']:,} automated ({row['automated_share']:.1%} of objects)"
    if row["error_rate"] is not None:
        text += (
            f", {format_percent(row['error_rate'])} of them wrong "
            f"({row['errors']:,} of {row['trials']:,} labelled; {format_interval(row['interval'])})"
        )
    elif row["decided"]:
        text += ", none of them labelled"
    limit = row["max_error_rate"]
    return f"{text}, with a limit of {format_percent(limit)}" if limit else text


def _describe_reason(member: ObjectPrediction, explanation: DecisionExplanation) -> str:
    reason, limit, rank = explanation.reason, explanation.limit, explanation.confidence_rank
    proposal = quote_name(explanation.proposal or "")
    if reason == "singleton":
        return "that is its region's only label, and no limit applies"
    if reason == "not_singleton":
        return f"its region has {len(member.region)} labels, and no limit applies"
    if reason == "no_proposal":
        return "the model preferred no label that has a guarantee"
    if reason == "outlier":
        return f"it is an outlier, with an outlier p-value of {member.outlier_p_value:.2g}"
    if limit is None:
        return f"its region's only label has a limit, and the model preferred {proposal}"
    if rank is None:
        return "the model had scored too few objects since its last fit to rank its confidence"
    text = f"the model was more confident of {proposal} than for {rank:.1%} of earlier objects"
    if limit.min_confidence_rank is None:
        return f"{text}, but the labels so far supported no threshold for {_name_limit(limit)}"
    return f"{text}, and {_name_limit(limit)} required {limit.min_confidence_rank:.1%}"


def _name_limit(limit: LimitExplanation) -> str:
    scope = "" if limit.label is None else f" on {quote_name(limit.label)}"
    return f"the limit of {format_percent(limit.max_error_rate)}{scope}"
