"""The HTML report: one file without scripts or external resources."""

import json
from collections.abc import Sequence
from typing import Any

import jinja2

from conformal.decisions import compute_curve
from streamer import __version__
from streamer.engine.outputs import COUNTER_DESCRIPTIONS
from streamer.engine.settings import EngineSettings
from streamer.formats.display import escape_unprintable, format_count
from streamer.report import charts, formatting
from streamer.report.collector import ResultCollector, TrialStatistics
from streamer.report.summary import (
    BELOW_LEVEL,
    INCONCLUSIVE,
    TOO_FEW_TRIALS,
    TOO_MANY_ERRORS,
    UNKNOWN,
    WITHIN_NOISE,
    build_summary,
)
from streamer.report.verdict import Finding, build_findings

MAX_TABLE_ROWS = 1_000

_STATUS_CLASSES = {
    TOO_MANY_ERRORS: "bad",
    INCONCLUSIVE: "doubt",
    UNKNOWN: "doubt",
    TOO_FEW_TRIALS: "doubt",
    WITHIN_NOISE: "good",
    BELOW_LEVEL: "info",
}


def render_report(
    collector: ResultCollector,
    title: str,
    ranges: Sequence[tuple[str, str]],
    audit_finding: Finding | None = None,
) -> str:
    """`collector` needs `with_charts`. `ranges` has each input's name and the range read.

    `audit_finding` is shown above the summary's findings.
    """
    summary = build_summary(collector)
    source, types = formatting.select_displayed_types(summary)
    statistics = collector.published if source == "predictions" else collector.examples
    # If the table is truncated, keep the types with the smallest tails.
    displayed = set(sorted(types, key=lambda name: types[name]["tail"])[:MAX_TABLE_ROWS])
    with charts.apply_style():
        figures = _plot_charts(collector, statistics)
        shares, error_rates = compute_curve(collector.decisions.merge_histograms())
        if summary["decisions"] and len(shares):
            figures["automation"] = charts.plot_automation(
                shares, error_rates, summary["decisions"]
            )
        curves = {
            name: charts.plot_cumulative(statistics.type_charts[name], small=True)
            for name in types
            if name in statistics.type_charts
        }
    return _load_template().render(
        title=title,
        release=__version__,
        findings=[*filter(None, [audit_finding]), *build_findings(summary)],
        summary=summary,
        source=source,
        all_types=types,
        types={name: row for name, row in types.items() if name in displayed},
        status_classes=_STATUS_CLASSES,
        format_rates=formatting.format_rates,
        charts=figures,
        curves=curves,
        labelled_share=_compute_labelled_share(collector),
        ranges=ranges,
        times_ms=collector.times_ms if collector.times_ms != (0, 0) else None,
        shards=sorted(collector.snapshots),
        configurations=[(s.compute_config_hash(), _list_settings(s)) for s in collector.settings],
        descriptions=COUNTER_DESCRIPTIONS,
        max_rows=MAX_TABLE_ROWS,
    )


def _plot_charts(collector: ResultCollector, statistics: TrialStatistics) -> dict[str, Any]:
    figures = {}
    if collector.region_sizes:
        figures["sizes"] = charts.plot_region_sizes(collector.region_sizes)
    if (curve := statistics.overall_chart.curve).row_count:
        figures["cumulative"] = charts.plot_cumulative(statistics.overall_chart)
        figures["calibration"] = charts.plot_calibration(statistics)
        figures["efficiency"] = charts.plot_rates(
            curve, {"multiple": charts.MULTIPLE, "empty": charts.EMPTY}
        )
        figures["errors"] = charts.plot_rates(curve, {"errors": charts.ERRORS}, with_level=True)
        figures["evidence"] = charts.plot_evidence(collector.evidence)
    if collector.levels.has_history:
        figures["excess"], figures["levels"] = charts.plot_levels(collector.levels.history)
    return figures


def _compute_labelled_share(collector: ResultCollector) -> float | None:
    """A run from a checkpoint also evaluates earlier predictions, so the share is capped."""
    evaluable = collector.region_sizes.total() - collector.seen_objects
    return min(collector.published.trial_count / evaluable, 1) if evaluable else None


def _list_settings(settings: EngineSettings) -> list[tuple[str, str, bool]]:
    """Return each key, its value, and whether that differs from the default."""
    defaults = EngineSettings().get_tables()
    return [
        (
            f"{table}.{key}",
            "unset" if value is None else json.dumps(value, ensure_ascii=False),
            changed,
        )
        for table, values in settings.get_tables().items()
        for key, value in vars(values).items()
        if (changed := value != getattr(defaults[table], key)) or table != "limits"
    ]


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("streamer.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "alarm": formatting.describe_alarm,
        "interval": formatting.format_interval,
        "timestamp": formatting.format_timestamp,
        "number": "{:,}".format,
        "percent": formatting.format_percent,
        "plural": format_count,
        "probability": formatting.format_probability,
        "text": escape_unprintable,
    }
    return environment.get_template("report.html")
