"""Text formatting shared by the terminal and the report."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from streamer.formats.display import escape_unprintable
from streamer.report.binomial import compute_confidence_interval
from streamer.report.summary import (
    Summary,
)

_ALARM_NAMES = {"calibration": "calibration", "drift": "drift", "pooled_drift": "drift"}


def select_displayed_types(summary: Summary) -> tuple[str, dict[str, dict[str, Any]]]:
    """Select published predictions if any were labelled, and otherwise the examples."""
    if summary["types"] or not summary["examples"]:
        return "predictions", summary["types"]
    return "examples", summary["examples"]


def describe_alarm(alarm: dict[str, Any]) -> str:
    if alarm["kind"] == "input_drift":
        return "input drift"
    name = alarm["type"]
    scope = "all types pooled" if name is None else f"type {escape_unprintable(name)}"
    return f"{_ALARM_NAMES[alarm['kind']]} in {scope}"


def format_percent(share: float) -> str:
    """Use two decimals, or more for a very small value."""
    decimals = 2 if not 0 < share < 0.001 else min(1 - math.floor(math.log10(100 * share)), 8)
    return f"{share:.{decimals}%}"


def format_interval(interval: Sequence[float]) -> str:
    return " to ".join(
        f"{bound:.1%}" if bound >= 0.01 else format_percent(bound) for bound in interval
    )


def format_rates(row: dict[str, Any]) -> tuple[str, str, str, str]:
    """Return a row's error rate, its interval, and the shares of multiple and empty regions."""
    trials = row.get("trials", 0)
    rate = row.get("estimated_error_rate", row["errors"] / trials if trials else None)
    if rate is None:
        return "unknown", "-", "-", "-"
    interval = row.get("interval") or compute_confidence_interval(row["errors"], trials)
    multiple, empty = (
        f"{row.get(f'estimated_{name}_rate', row.get(name, 0) / max(trials, 1)):.1%}"
        for name in ("multiple", "empty")
    )
    return format_percent(rate), format_interval(interval), multiple, empty


def format_probability(value: float) -> str:
    if value < 1e-300:
        return "<1e-300"
    return f"{value:.3f}" if value >= 0.001 else f"{value:.1e}"


def format_timestamp(time_ms: int) -> str:
    try:
        time = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=time_ms)
    except OverflowError:
        return f"{time_ms} ms"
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"
