"""Compares the true rates of a simulated review loop with the estimated ones."""

from collections.abc import Iterator
from typing import Any

from streamer.formats.values import quote_name
from streamer.report.formatting import format_percent, format_rates
from streamer.report.summary import Summary, get_natural_sort_key

MAX_LABELS = 40


def list_review_rows(summary: Summary) -> Iterator[tuple[str, str, str, str]]:
    """Yield each scope with its true error rate, the estimate, and the estimate's interval."""
    review, labels, decisions = summary["review"], summary["labels"], summary["decisions"]
    if not review["objects"]:
        return
    pooled = {
        key: sum(row[key] for row in labels.values())
        for key in ("trials", "errors", "multiple", "empty")
    }
    yield _build_row("all regions", review["true_error_rate"], summary["selection"] or pooled)
    rates = review["true_error_rate_by_label"]
    for label in sorted(rates, key=get_natural_sort_key)[:MAX_LABELS]:
        yield _build_row(f"label {quote_name(label)}", rates[label], labels.get(label, {}))
    if (rate := review["true_decision_error_rate"]) is not None:
        estimate = {"estimated_error_rate": decisions["error_rate"]}
        yield _build_row("decisions", rate, estimate | {"interval": decisions["interval"]})


def _build_row(scope: str, true_rate: float, row: dict[str, Any]) -> tuple[str, str, str, str]:
    return scope, format_percent(true_rate), *format_rates(row)[:2]
