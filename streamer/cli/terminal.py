"""Prints results to the terminal. Users' text is never interpreted as markup or control codes."""

import json
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from streamer.cli.notes import print_note
from streamer.formats.display import escape_unprintable, format_count
from streamer.report import formatting
from streamer.report.decision_text import describe_decisions
from streamer.report.formatting import format_percent
from streamer.report.models import describe_selection
from streamer.report.review_text import list_review_rows
from streamer.report.summary import (
    INCONCLUSIVE,
    TOO_FEW_TRIALS,
    TOO_MANY_ERRORS,
    UNKNOWN,
    Summary,
    get_natural_sort_key,
)
from streamer.report.verdict import Finding, build_findings

MAX_ROWS = 40

_COLOURS = {"good": "green", "doubt": "yellow", "bad": "red"}
_STATUS_COLOURS = {
    TOO_MANY_ERRORS: "bold red",
    INCONCLUSIVE: "yellow",
    TOO_FEW_TRIALS: "yellow",
    UNKNOWN: "yellow",
}


def create_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200  # A pipe has no width, so don't wrap tables.
    return console


def create_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_finding(console: Console, finding: Finding) -> None:
    style = f"bold {_COLOURS[finding.severity]}"
    headline = Text(f"{escape_unprintable(finding.headline)}.", style)
    print_line(console, Text.assemble(headline, " ", escape_unprintable(finding.detail)))
    for line in finding.detail_lines:
        print_line(console, Text(line))


def print_summary(console: Console, summary: Summary) -> None:
    objects, labelled, batches = summary["objects"], summary["labelled"], summary["batches"]
    console.print(
        f"{format_count(objects, 'object')} predicted, {labelled:,} labelled, "
        f"{format_count(summary['rejected'], 'record')} rejected"
    )
    source, types = formatting.select_displayed_types(summary)
    if source == "examples":
        console.print("No prediction was labelled. Each example was scored before it was learned:")
    if types:
        print_types(console, types)
    if batches["trials"] and summary["predictions"] != objects:
        console.print(
            f"Batches: {batches['errors']:,} of {batches['trials']:,} had an error "
            f"({format_percent(batches['errors'] / batches['trials'])}), "
            f"{batches['multiple']:,} multiple, {batches['empty']:,} empty"
        )
    for line in describe_decisions(summary["decisions"]) if summary["decisions"] else ():
        print_line(console, Text(line))
    for choice in [choice for choice in summary["models"] if choice["fit"]][:1]:
        print_line(console, Text(" ".join(describe_selection(choice))))
    if "review" in summary:
        _print_review(console, summary)
    for finding in build_findings(summary):
        print_finding(console, finding)
    for line in _format_alarms(summary["alarms"]):
        print_line(console, Text(line, "yellow"))
    if summary["counts"]:
        counts = (f"{name.replace('_', ' ')} {n:,}" for name, n in summary["counts"].items())
        console.print(f"Also counted: {', '.join(counts)}")
    for advice in summary["advice"]:
        print_line(console, Text(advice, "cyan"))


def _print_review(console: Console, summary: Summary) -> None:
    review, table = summary["review"], create_table()
    console.print(f"Simulated review: {review['reviewed']:,} of {review['objects']:,} objects")
    table.add_column("errors of", overflow="fold", max_width=40)
    for heading in ("true rate", "estimate", "95% interval"):
        table.add_column(heading, justify="right", no_wrap=True)
    for scope, *cells in list_review_rows(summary):
        table.add_row(Text(escape_for_console(scope, console)), *cells)
    console.print(table, soft_wrap=False)


def print_lifetime_counts(console: Console, counts: dict[str, Any]) -> None:
    """Print `counts` without a calibration test, which would need the label delays."""
    console.print(
        f"Since its first step: {format_count(counts['objects'], 'object')} predicted, "
        f"{format_count(counts['rejected'], 'record')} rejected"
    )
    rows = sorted(counts["types"].items(), key=lambda item: get_natural_sort_key(item[0]))
    types = {
        name: row | {"level": row["expected_errors"] / row["trials"]}
        for name, row in rows
        if row["trials"]
    }
    if types:
        print_types(console, types)


def print_rejections(summary: Summary) -> None:
    for reason, rejections in summary["rejections"].items():
        for line in rejections["first"]:
            print_note(f"Rejected ({reason}): {line}")
        if more := rejections["count"] - len(rejections["first"]):
            print_note(f"Rejected ({reason}): {more:,} more")


def print_line(console: Console, text: Text) -> None:
    text.plain = escape_for_console(text.plain, console)
    console.print(text, soft_wrap=not console.is_terminal)


def escape_for_console(text: str, console: Console) -> str:
    encoding = console.encoding
    return escape_unprintable(text).encode(encoding, "backslashreplace").decode(encoding)


def print_types(console: Console, types: dict[str, dict[str, Any]]) -> None:
    has_status = all("status" in row for row in types.values())
    displayed = set(sorted(types, key=lambda name: _get_sort_key(types[name]))[:MAX_ROWS])
    table = create_table()
    table.add_column("type", overflow="fold", max_width=40)
    for heading in ("trials", "errors", "rate", "95% interval", "target", "multiple", "empty"):
        table.add_column(heading, justify="right", no_wrap=True)
    if has_status:
        table.add_column("finding", overflow="fold")
    for name, row in types.items():
        if name not in displayed:
            continue
        status = [row["status"]] if has_status else []
        rate, interval, multiple, empty = formatting.format_rates(row)
        table.add_row(
            Text(escape_for_console(name, console)),
            f"{row['trials']:,}",
            f"{row['errors']:,}",
            Text(rate, "bold"),
            interval,
            format_percent(row["level"]),
            multiple,
            empty,
            *(Text(text, _STATUS_COLOURS.get(text, "green")) for text in status),
        )
    if len(types) > MAX_ROWS:
        table.caption = f"The {MAX_ROWS} of {len(types):,} types furthest from target: see --json"
    console.print(table, soft_wrap=False)


def _get_sort_key(row: dict[str, Any]) -> float:
    """Sort the types furthest from their target first."""
    return float(row["tail"] if "status" in row else -abs(row["errors"] - row["expected_errors"]))


def _format_alarms(alarms: dict[str, Any]) -> list[str]:
    lines = []
    for change in [change for change in alarms["history"] if change["firing"]][:5]:
        examples = format_count(change["examples"], "example")
        lines.append(f"Alarm after {examples}: {formatting.describe_alarm(change)}")
    if (more := sum(alarms["raised"].values()) - len(lines)) > 0:
        lines.append(f"{format_count(more, 'more alarm')}: see --json or --report")
    if firing := alarms["firing"]:
        names = "; ".join(map(formatting.describe_alarm, firing[:5]))
        lines.append(f"Still firing at the end: {names}{'; and more' * (len(firing) > 5)}")
    return lines
