"""The report's charts, as SVG. They contain no user text: the page adds the labels."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from conformal.arrays import Floats
from streamer.report.collector import ChartData, TrialCounts, TrialStatistics
from streamer.report.sketches import CumulativeCurve, PeakSampler, PValueHistogram

# Okabe and Ito's colours, safe for colour-blind readers. report.css repeats them.
ERRORS, MULTIPLE, EMPTY, LEVEL = "#d55e00", "#0072b2", "#009e73", "#475569"
_FAINT = "#b6c2d2"
_MAX_SIZE = 10
_LARGE, _SMALL = (5.6, 3.4), (3.0, 2.0)  # inches

INPUT_DRIFT = "#cc79a7"
_COLUMN = {name: index for index, name in enumerate(TrialCounts._fields)}


def plot_cumulative(data: ChartData, small: bool = False) -> Markup:
    """Plot error, multiple and empty counts against trials, as the papers do."""
    x, totals = data.curve.get_points()
    axes = _create_axes(_SMALL) if small else _create_axes(_LARGE, "Trials", "Cumulative count")
    for column, colour in (("multiple", MULTIPLE), ("empty", EMPTY), ("errors", ERRORS)):
        axes.plot(x, totals[:, _COLUMN[column]], color=colour)
    axes.plot(x, totals[:, _COLUMN["expected_errors"]], "--", color=LEVEL, linewidth=1)
    axes.set(xlim=(0, max(x[-1], 1)), ylim=(0, max(axes.get_ylim()[1], 1)))
    _set_count_ticks(axes, y=True, max_ticks=4 if small else 6)
    return _render_svg(axes, "Cumulative errors, multiple and empty predictions")


def plot_calibration(statistics: TrialStatistics) -> Markup:
    axes = _create_axes(_LARGE, "Significance level", "Error rate")
    for data in statistics.type_charts.values():
        axes.plot(
            PValueHistogram.levels, data.p_values.compute_error_rates(), color=_FAINT, linewidth=0.8
        )
    axes.plot(
        PValueHistogram.levels,
        statistics.overall_chart.p_values.compute_error_rates(),
        color=ERRORS,
    )
    axes.plot([0, 1], [0, 1], "--", color=LEVEL, linewidth=1)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _render_svg(axes, "Error rate at every significance level")


def plot_region_sizes(counts: Counter[int]) -> Markup:
    sizes = np.arange(max(min(max(counts), _MAX_SIZE), 2) + 1)
    totals = np.bincount(np.minimum(list(counts), _MAX_SIZE), list(counts.values()), len(sizes))
    shares = totals / counts.total()
    axes = _create_axes(_LARGE, "Labels in the region", "Fraction of objects")
    bars = axes.bar(sizes, shares, color=[EMPTY, LEVEL, *[MULTIPLE] * (len(sizes) - 2)], width=0.7)
    axes.bar_label(bars, [f"{share:.1%}" if share else "" for share in shares], padding=2, size=9)
    axes.set_xticks(sizes, [f"{size}{'+' * int(size == _MAX_SIZE)}" for size in sizes])
    axes.set_ylim(0, shares.max() * 1.12)
    axes.grid(False, axis="x")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _render_svg(axes, "Distribution of region sizes")


def plot_rates(curve: CumulativeCurve, columns: dict[str, str], with_level: bool = False) -> Markup:
    """Plot the rate of each of `columns`, in its colour, in windows of trials."""
    edges, means = curve.compute_means(min(max(curve.row_count // 200, 1), 40))
    axes = _create_axes(_LARGE, "Trials", "Rate in each window")
    for column, colour in columns.items():
        axes.stairs(means[:, _COLUMN[column]], edges, baseline=None, color=colour, linewidth=1.6)
    if with_level:
        expected = means[:, _COLUMN["expected_errors"]]
        axes.stairs(expected, edges, baseline=None, color=LEVEL, linestyle="--")
    highest = means[:, [_COLUMN[name] for name in (*columns, "expected_errors")]].max()
    axes.set(xlim=(0, edges[-1]), ylim=(0, highest * 1.15))
    _set_count_ticks(axes)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _render_svg(axes, f"Rate of {' and '.join(columns)} regions over time")


def plot_evidence(peaks: PeakSampler) -> Markup:
    x, values = peaks.get_points()
    axes = _create_axes(_LARGE, "Examples learned", "Evidence (an alarm fires at 1)")
    for series, colour in zip(values.T, (ERRORS, MULTIPLE, EMPTY, INPUT_DRIFT), strict=True):
        axes.plot(x, series, color=colour, linewidth=1.3, marker="o" if len(x) < 3 else "")
    axes.axhline(1, linestyle="--", color=LEVEL, linewidth=1)
    axes.set(xlim=(0, max(x[-1], 1)), ylim=(0, max(values.max(), 1) * 1.1))
    _set_count_ticks(axes)
    return _render_svg(axes, "Evidence for each kind of alarm")


def plot_levels(peaks: PeakSampler) -> tuple[Markup, Markup]:
    """Plot the largest excess as a share of the budget, and the lowest relative level."""
    x, values = peaks.get_points()
    figures = []
    for series, colour, label in (
        (values[:, 0], ERRORS, "Excess errors, of the budget"),
        (1 - values[:, 1], MULTIPLE, "Effective level, of the configured"),
    ):
        axes = _create_axes(_LARGE, "Trials", label)
        axes.plot(x, series, color=colour, linewidth=1.3, marker="o" if len(x) < 3 else "")
        axes.axhline(1, linestyle="--", color=LEVEL, linewidth=1)
        axes.set(xlim=(0, x[-1]), ylim=(0, max(series.max(), 1) * 1.1))
        _set_count_ticks(axes)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        figures.append(_render_svg(axes, label))
    return figures[0], figures[1]


def plot_automation(shares: Floats, error_rates: Floats, decisions: dict[str, Any]) -> Markup:
    """Plot each threshold's automated share against its error rate, and the run's own point."""
    axes = _create_axes(_LARGE, "Error rate among decisions", "Automated share")
    axes.plot(error_rates, shares, color=MULTIPLE)
    limit, rate = decisions["max_error_rate"], decisions["error_rate"]
    if limit:
        axes.axvline(limit, linestyle="--", color=LEVEL, linewidth=1)
    if rate is not None:
        axes.plot(rate, decisions["automated_share"], "o", color=ERRORS, clip_on=False)
    axes.set(xlim=(0, 1.1 * max(error_rates[-1], limit or 0, rate or 0, 0.01)), ylim=(0, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _render_svg(axes, "Automated share against the error rate among decisions")


@contextmanager
def apply_style() -> Iterator[None]:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {
                "svg.fonttype": "none",
                "svg.hashsalt": "streamer",
                "font.size": 9.5,
                "text.color": LEVEL,
                "axes.labelcolor": LEVEL,
                "axes.edgecolor": _FAINT,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "axes.spines.left": False,
                "axes.grid": True,
                "axes.axisbelow": True,
                "grid.color": "#e8edf3",
                "xtick.color": LEVEL,
                "ytick.color": LEVEL,
                "xtick.major.size": 0,
                "ytick.major.size": 0,
                "lines.linewidth": 1.6,
            }
        )
        yield


def _create_axes(size: tuple[float, float], x_label: str = "", y_label: str = "") -> Axes:
    width, height = size
    left, bottom = (0.72, 0.5) if x_label else (0.42, 0.25)
    box = (left / width, bottom / height, 1 - (left + 0.22) / width, 1 - (bottom + 0.1) / height)
    return Figure(size).add_axes(box, xlabel=x_label, ylabel=y_label)


def _set_count_ticks(axes: Axes, y: bool = False, max_ticks: int = 6) -> None:
    for axis in (axes.xaxis, axes.yaxis) if y else (axes.xaxis,):
        axis.set_major_locator(MaxNLocator(max_ticks, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axis.set_major_formatter(EngFormatter(sep=""))


def _render_svg(axes: Axes, description: str) -> Markup:
    """Return inline SVG, without a prologue, group ids or fonts."""
    figure, buffer = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    figure.savefig(buffer, format="svg", transparent=True)
    width, height = figure.get_size_inches() * 72
    drawing = buffer.getvalue().partition("</metadata>")[2]
    drawing = re.sub(r'(?<=<g) id="[^"]*"|font-family: [^;"]*;?|<style.*?</style>', "", drawing)
    opening = f'<svg viewBox="0 0 {width:g} {height:g}" role="img" aria-label="{description}">'
    return Markup(opening + re.sub(r"\s+", " ", drawing))
