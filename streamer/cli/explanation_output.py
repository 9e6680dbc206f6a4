"""Formats an explanation as JSON, and for the terminal."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from streamer.audit.explain import Explanation
from streamer.audit.findings import format_position
from streamer.cli.terminal import MAX_ROWS, create_table, escape_for_console, print_line
from streamer.formats.display import format_count
from streamer.formats.values import quote_name
from streamer.journal.reader import format_timestamp
from streamer.report.decision_text import describe_decision
from streamer.report.formatting import format_percent
from streamer.report.models import convert_selection, describe_selection


def explanation_to_json(explanation: Explanation) -> Any:
    prediction, neighbours = explanation.prediction, explanation.neighbours
    batch = msgspec.to_builtins(prediction) | {"objects": [o.id for o in prediction.objects]}
    return msgspec.to_builtins(explanation.object) | {
        "labels": msgspec.to_builtins(neighbours.labels),
        "decision_details": msgspec.to_builtins(neighbours.decision),
        "type_sizes": neighbours.type_sizes,
        "selection": convert_selection(neighbours.selection) if neighbours.selection else None,
        "shard": explanation.shard,
        "served": format_timestamp(explanation.served_ms),
        "published": msgspec.to_builtins(explanation.position),
        "prediction": batch,
    }


def print_explanation(console: Console, explanation: Explanation) -> None:
    member = explanation.object
    print_line(console, Text(f"{member.id} got the region {{{', '.join(member.region)}}}", "bold"))
    for line in _describe_prediction(explanation):
        print_line(console, Text(line))
    if member.p_values:
        console.print(_build_label_table(console, explanation), soft_wrap=False)


def _describe_prediction(explanation: Explanation) -> Iterator[str]:
    prediction, time = explanation.prediction, format_timestamp(explanation.served_ms)
    examples = format_count(prediction.examples_seen, "example")
    position = format_position(explanation.position)
    yield f"Shard {explanation.shard} predicted it at {time}, after {examples}: {position}."
    if selection := explanation.neighbours.selection:
        yield from describe_selection(convert_selection(selection))
    if (size := len(prediction.objects)) > 1 or not prediction.complete:
        yield (
            f"Its batch {quote_name(prediction.batch)} had {format_count(size, 'object')}"
            f"{'' if prediction.complete else ' and was incomplete'}. The method is "
            f"{prediction.method}, and the p-values below aren't adjusted for the batch."
        )
    if names := ", ".join(map(quote_name, explanation.object.provisional)):
        yield f"Provisional, and so ranked among the other labels' pooled scores: {names}."
    for label, level in islice((explanation.object.adjusted_levels or {}).items(), MAX_ROWS):
        candidate = explanation.neighbours.labels[label]
        yield (
            f"The level of {quote_name(label)} was lowered from "
            f"{format_percent(candidate.significance)} to {format_percent(level)}, "
            f"and its type had {candidate.excess_errors:.1f} excess errors."
        )
    if (outlier_p_value := explanation.object.outlier_p_value) is not None:
        yield (
            f"Its outlier p-value was {outlier_p_value:.4g}: about that share of earlier objects "
            "were as far from the examples."
        )
    if explanation.neighbours.decision:
        yield from describe_decision(explanation.object, explanation.neighbours.decision)
    if explanation.object.warming_up:
        yield "It was warming up: some type had too few examples to exclude its label."


def _build_label_table(console: Console, explanation: Explanation) -> Table:
    member, neighbours = explanation.object, explanation.neighbours
    table = create_table()
    for heading in ("label", "p-value", "level", "in region", "type", "its size"):
        numeric = heading in ("p-value", "level", "its size")
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    table.add_column("nearest examples (distance)", overflow="fold")
    ranked = sorted(member.p_values.items(), key=lambda item: -item[1])
    for label, p_value in ranked[:MAX_ROWS]:
        candidate = neighbours.labels[label]
        nearest = (f"{n.id} ({n.distance:.4g})" for n in candidate.nearest)
        table.add_row(
            Text(escape_for_console(label, console)),
            f"{p_value:.4g}",
            format_percent((member.adjusted_levels or {}).get(label, candidate.significance)),
            Text("yes", "green") if label in member.region else "no",
            Text(escape_for_console(candidate.type, console)),
            f"{neighbours.type_sizes[candidate.type]:,}",
            Text("\n".join(escape_for_console(text, console) for text in nearest)),
        )
    if len(ranked) > MAX_ROWS:
        table.caption = f"The {MAX_ROWS} highest p-values of {len(ranked):,}: see --json"
    return table
