"""Generates the Grafana dashboard: python -m deploy.grafana.dashboard"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from string import ascii_uppercase

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models

OUTPUT_PATH = Path(__file__).parent / "dashboards" / "conformal.json"

Panel = stat.Panel | bargauge.Panel | timeseries.Panel
Queries = dict[str, str]  # by legend

DATASOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
JOB = 'job="$job"'
SHARD = f'{JOB}, shard=~"$shard"'
SOURCE = f'{SHARD}, source="$source"'
MAX_SERIES = 20


def sum_rate(counter: str, by: str = "", selector: str = SHARD) -> str:
    return f"sum by ({by}) (rate({counter}{{{selector}}}[$__rate_interval]))"


def sum_increase(counter: str, by: str = "", selector: str = SHARD) -> str:
    return f"sum by ({by}) (increase({counter}{{{selector}}}[$__range]))"


def sum_gauge(gauge: str, by: str = "", selector: str = SHARD) -> str:
    return f"sum by ({by}) ({gauge}{{{selector}}})"


def divide_by_trials(counter: str, by: str = "type") -> str:
    numerator, denominator = (
        sum_gauge(f"type:conformal_{x}:rate5m", by, SOURCE) for x in (counter, "trials")
    )
    return f"{numerator} / ({denominator} > 0)"


def select_top(query: str) -> str:
    return f"topk({MAX_SERIES}, {query})"


def query_quantiles(histogram: str, prefix: str = "") -> Queries:
    buckets = sum_rate(f"{histogram}_bucket", "le")
    return {f"{prefix}p{p}": f"histogram_quantile({p / 100}, {buckets})" for p in (50, 99)}


def query_evidence(alarm: str) -> str:
    return f'max by (type) (conformal_alarm_evidence{{{SHARD}, alarm="{alarm}"}})'


def count_firing(alarms: str) -> str:
    return sum_gauge("conformal_alarms_firing", selector=f'{SHARD}, alarm=~"{alarms}"')


def build_calibration_row() -> Iterator[Panel]:
    description = "Types whose error rate significantly exceeds their significance level."
    yield build_status_panel("Miscalibrated types", count_firing("calibration"), "red", description)
    description = "Firing drift alarms: one for each type, one for all types, and one for objects."
    yield build_status_panel(
        "Drift alarms", count_firing("drift|pooled_drift|input_drift"), "orange", description
    )
    description = (
        "A rate over few trials is noisy: the alarms test whether an excess is significant."
    )
    errors, expected = (
        sum_increase(f"conformal_{name}_total", "type", SOURCE)
        for name in ("errors", "expected_errors")
    )
    ratio = select_top(f"{errors} / ({expected} > 0)")
    yield build_bar_panel(
        "Ratio of errors to expected errors, by type", {"{{type}}": ratio}, "none", description
    ).span(16)
    queries = {
        "{{type}}": select_top(divide_by_trials("errors")),
        "expected": divide_by_trials("expected_errors", by=""),
    }
    yield dash_expected_line(
        build_line_panel("Error rate by type", queries, "percentunit", description)
    )
    yield build_evidence_panel(
        "Calibration evidence", {"{{type}}": select_top(query_evidence("calibration"))}
    )
    batches = sum_rate("conformal_batch_trials_total")
    queries = {
        "errors": f"{sum_rate('conformal_batch_errors_total')} / ({batches} > 0)",
        "expected": f"{sum_rate('conformal_batch_expected_errors_total')} / ({batches} > 0)",
    }
    yield dash_expected_line(build_line_panel("Batch error rate", queries, "percentunit"))


def build_decision_row() -> Iterator[Panel]:
    undecided = sum_rate("conformal_undecided_total")
    objects = f"({sum_rate('conformal_region_size_count')} > 0)"
    by_label = sum_rate("conformal_decisions_total", "label")
    queries = {
        "all": f"1 - {undecided} / {objects}",
        "{{label}}": select_top(f"{by_label} / ignoring (label) group_left () {objects}"),
    }
    yield build_line_panel("Automated share, by decided label", queries, "percentunit").span(12)

    def divide_errors(by: str) -> str:
        errors, trials = (
            sum_rate(f"conformal_decision_weighted_{x}_total", by) for x in ("errors", "trials")
        )
        return f"{errors} / ({trials} > 0)"

    queries = {
        "all": divide_errors(""),
        "{{label}}": select_top(divide_errors("label")),
        "limit": f'max(conformal_decision_max_error_rate{{{SHARD}, label=""}})',
    }
    description = "Estimated from the decisions that got labels, so it is noisy if few do."
    panel = build_line_panel("Error rate among decisions", queries, "percentunit", description)
    yield dash_expected_line(panel, "limit").span(12)
    shares = f"avg by (max_error_rate) (conformal_decision_attainable_share{{{SHARD}}})"
    description = "What each decision.max_error_rate would automate, on the recent labels."
    queries = {"{{max_error_rate}}": shares}
    yield build_bar_panel(
        "Automated share at each limit", queries, "percentunit", description
    ).span(12)
    limits = f"min by (label) (conformal_decision_effective_max_error_rate{{{SHARD}}})"
    description = "It falls below the configured limit while decisions err too often."
    queries = {"limit {{label}}": f"bottomk({MAX_SERIES}, {limits})"}
    yield build_line_panel("Effective limits", queries, "percentunit", description).span(12)
    ratios = f"min by (shard) (conformal_label_rate_ratio{{{SHARD}}})"
    description = (
        "Below 100%, error rates are weighted estimates. At 0 they are unknown, and aren't shown: "
        "label the objects whose review is 'sample'."
    )
    title, queries = "Label rate of decided objects, over undecided", {"shard {{shard}}": ratios}
    yield build_line_panel(title, queries, "percentunit", description).span(24)


def build_level_row() -> Iterator[Panel]:
    levels = f"min by (type) (conformal_effective_significance{{{SHARD}}})"
    description = "It falls below the configured level while the type compensates for drift."
    queries = {"{{type}}": f"bottomk({MAX_SERIES}, {levels})"}
    yield build_line_panel("Effective level by type", queries, "percentunit", description).span(12)
    queries = {
        "{{type}}": select_top(f"max by (type) (conformal_excess_errors{{{SHARD}}})"),
        "budget": f"max(conformal_error_budget{{{SHARD}}})",
    }
    description = "At the budget, the type's level is 0 and its label is in every region."
    panel = build_line_panel("Excess errors by type", queries, "none", description)
    yield dash_expected_line(panel, "budget").span(12)


def build_efficiency_row() -> Iterator[Panel]:
    outcomes = sum_rate("conformal_predictions_total", "outcome")
    objects = f"({sum_rate('conformal_region_size_count')} > 0)"
    queries = {
        "{{outcome}}": f"{outcomes} / ignoring (outcome) group_left () (sum({outcomes}) > 0)",
        "warming up": f"{sum_rate('conformal_warming_up_total')} / {objects}",
    }
    yield build_line_panel("Prediction outcomes", queries, "percentunit")
    yield build_line_panel(
        "Region size", {"mean": f"{sum_rate('conformal_region_size_sum')} / {objects}"}
    )
    queries = {"{{type}}": select_top(divide_by_trials("multiple"))}
    yield build_line_panel("Regions with multiple labels, by type", queries, "percentunit")
    queries = {"{{label}}": select_top(sum_gauge("conformal_provisional_examples", "label"))}
    yield build_line_panel("Examples of provisional labels", queries).span(24)
    queries = {"{{model}}": sum_gauge("conformal_selected_models", "model")}
    yield build_line_panel("Shards, by selected model", queries).span(24)
    missing = sum_rate("conformal_feature_missing_total", "feature")
    records = sum_rate("conformal_feature_records_total")
    queries = {
        "{{feature}}": select_top(f"{missing} / ignoring (feature) group_left () ({records} > 0)")
    }
    yield build_line_panel("Missing share, by feature", queries, "percentunit").span(24)


def build_drift_row() -> Iterator[Panel]:
    queries = {
        "{{type}}": select_top(query_evidence("drift")),
        "all types": query_evidence("pooled_drift"),
        "objects, without labels": query_evidence("input_drift"),
    }
    yield build_evidence_panel("Drift evidence", queries).span(24)
    yield build_p_value_panel("Fraction of small p-values", "conformal_p_value")
    yield build_p_value_panel("Fraction of small outlier p-values", "conformal_outlier_p_value")
    shares = select_top(f'avg by (label) (conformal_label_share{{{SHARD}, span="recent"}})')
    description = "The alarms don't detect label shift when the taxonomy includes the label."
    yield build_line_panel("Label frequencies", {"{{label}}": shares}, "percentunit", description)
    description = "Includes alarms that cleared between scrapes."
    queries = {"{{alarm}}": f"round({sum_increase('conformal_alarms_raised_total', 'alarm')})"}
    yield build_bar_panel("Alarms raised", queries, "none", description)
    yield build_line_panel("Label delay", query_quantiles("streamer_label_delay_seconds"), "s")
    queries = {
        "joined": sum_rate("streamer_label_delay_seconds_count"),
        "orphaned": sum_rate("streamer_orphaned_labels_total"),
        "late": sum_rate("streamer_dead_letters_total", selector=f'{SHARD}, reason="late_label"'),
        "timed out": sum_rate("streamer_expired_predictions_total"),
        "unsampled": sum_rate("streamer_unsampled_labels_total"),
    }
    yield build_line_panel("Labels", queries, "cps")


def build_service_row() -> Iterator[Panel]:
    yield build_line_panel(
        "Input", {"shard {{shard}}": sum_gauge("shard:streamer_records:rate5m", "shard")}, "cps"
    )
    yield build_line_panel("Lag", {"{{topic}}": sum_gauge("streamer_lag_records", "topic")})
    queries = query_quantiles("streamer_latency_seconds") | query_quantiles(
        "streamer_commit_seconds", "commit "
    )
    yield build_line_panel("Latency from record to commit", queries, "s")
    queries = {"{{reason}}": sum_gauge("shard:streamer_dead_letters:rate5m", "reason")}
    yield build_line_panel("Dead letters", queries, "cps")
    gauges = ("examples", "pending_predictions", "waiting_labels", "open_objects")
    yield build_line_panel(
        "State", {name.replace("_", " "): sum_gauge(f"streamer_{name}") for name in gauges}
    )
    queries = {
        "examples": sum_gauge("streamer_example_bytes"),
        "checkpoints": sum_gauge("streamer_checkpoint_bytes"),
        "{{instance}}": sum_gauge("process_resident_memory_bytes", "instance", JOB),
    }
    yield build_line_panel("Memory", queries, "bytes")
    queries = {
        "checkpoint age, shard {{shard}}": sum_gauge("streamer_checkpoint_age_seconds", "shard"),
        "last recovery, shard {{shard}}": sum_gauge("streamer_recovery_duration_seconds", "shard"),
    }
    yield build_line_panel("Checkpoints and recovery", queries, "s")
    queries = {
        "pending, shard {{shard}}": sum_gauge("streamer_pending_fits", "shard"),
        "activated since the start": sum_gauge("streamer_activated_fits_total"),
        "failed since the start": sum_gauge("streamer_failed_fits_total"),
    }
    yield build_line_panel("Fits", queries)
    queries = {
        "shards {{state}}": sum_gauge("streamer_shard_state", "state"),
        "ready workers": sum_gauge("streamer_ready", selector=JOB),
    }
    yield build_line_panel("Shards and workers", queries)
    yield build_line_panel(
        "Failures", {"{{kind}}": sum_rate("streamer_failures_total", "kind", JOB)}, "cps"
    )


def build_status_panel(title: str, query: str, colour: str, description: str) -> stat.Panel:
    panel = stat.Panel().color_mode(options.BigValueColorMode.BACKGROUND).no_value("no data")
    # Missing data takes the base colour, which must not be green.
    panel.graph_mode(options.BigValueGraphMode.NONE).thresholds(
        build_thresholds("gray", green=0, **{colour: 1})
    )
    _configure_panel(
        panel.reduce_options(_select_last_value()), title, {title: query}, "none", description
    )
    return panel.span(4)


def build_bar_panel(title: str, queries: Queries, unit: str, description: str) -> bargauge.Panel:
    panel = (
        bargauge.Panel()
        .orientation(options.VizOrientation.VERTICAL)
        .thresholds(build_thresholds("blue"))
    )
    _configure_panel(panel.reduce_options(_select_last_value()), title, queries, unit, description)
    return panel


def build_line_panel(
    title: str, queries: Queries, unit: str = "short", description: str = ""
) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)
    panel = timeseries.Panel().legend(legend.display_mode(options.LegendDisplayMode.LIST))
    _configure_panel(panel, title, queries, unit, description)
    return panel


def build_p_value_panel(title: str, histogram: str) -> timeseries.Panel:
    total, queries = f"({sum_rate(f'{histogram}_count')} > 0)", {}
    for bound in ("0.01", "0.05", "0.2", "0.5"):
        below = sum_rate(f"{histogram}_bucket", selector=f'{SHARD}, le="{bound}"')
        queries[f"p ≤ {bound}"] = f"{below} / {total}"
    description = "Without drift, the fraction of p-values at or below a bound equals that bound."
    return build_line_panel(title, queries, "percentunit", description)


def build_evidence_panel(title: str, queries: Queries) -> timeseries.Panel:
    line = common.GraphThresholdsStyleConfig().mode(options.GraphThresholdsStyleMode.LINE)
    panel = build_line_panel(
        title, queries, "none", "An alarm is raised when its evidence reaches 1."
    )
    return (
        panel.axis_soft_max(1.4).thresholds(build_thresholds("green", red=1)).thresholds_style(line)
    )


def dash_expected_line(panel: timeseries.Panel, legend: str = "expected") -> timeseries.Panel:
    style = {
        "custom.lineStyle": {"fill": "dash", "dash": [10, 10]},
        "custom.lineWidth": 3,
        "color": {"mode": "fixed", "fixedColor": "text"},
    }
    return panel.override_by_name(legend, [models.DynamicConfigValue(*x) for x in style.items()])


def build_thresholds(base: str, **starts: float) -> dashboard.ThresholdsConfig:
    colours = [models.Threshold(start, colour) for colour, start in ({base: None} | starts).items()]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(colours)


def _select_last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _configure_panel(
    panel: Panel, title: str, queries: Queries, unit: str, description: str
) -> None:
    panel.title(title).description(description).datasource(DATASOURCE).unit(unit).min(0).span(
        8
    ).height(8)
    for letter, (legend, expression) in zip(ascii_uppercase, queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend)
        panel.with_target(query.range() if isinstance(panel, timeseries.Panel) else query.instant())


def _build_variable(name: str, query: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).datasource(DATASOURCE).query(query)
    return variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)


def render_dashboard() -> str:
    shards = _build_variable("shard", f"label_values(streamer_shard_state{{{JOB}}}, shard)")
    builder = (
        dashboard.Dashboard("Conformal streamer")
        .uid("conformal-streamer")
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(_build_variable("job", "label_values(streamer_info, job)"))
        .with_variable(
            shards.multi(True)
            .include_all(True)
            .all_value(".*")
            .current(models.VariableOption(text="All", value="$__all"))
        )
        # Single choice: a joined label counts under both.
        .with_variable(
            dashboard.CustomVariable("source")
            .values("prediction,example")
            .current(models.VariableOption(text="prediction", value="prediction"))
        )
    )
    ids = itertools.count(1)
    for title, panels in {
        "Calibration": build_calibration_row(),
        "Decisions": build_decision_row(),
        "Adaptive levels": build_level_row(),
        "Efficiency": build_efficiency_row(),
        "Drift and labels": build_drift_row(),
        "Service": build_service_row(),
    }.items():
        builder.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            builder.with_panel(panel.id(next(ids)))
    return json.dumps(builder.build(), cls=JSONEncoder, indent=1, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_dashboard(), encoding="utf-8")
