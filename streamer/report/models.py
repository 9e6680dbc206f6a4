"""Describes what the automatic model chose, for summaries, logs and explanations."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from conformal.training.selection.schema import Selection
from streamer.engine.snapshot import EngineSnapshot
from streamer.formats.display import format_count
from streamer.formats.values import quote_name

_LISTED_FEATURES = 5


def convert_selection(selection: Selection) -> dict[str, Any]:
    """Return `selection`, ready for JSON."""
    fields: dict[str, Any] = msgspec.to_builtins(selection)
    return fields | {"explanation": selection.explanation}


def summarise_models(snapshots: Iterable[EngineSnapshot]) -> list[dict[str, Any]]:
    return [
        {"shard": snapshot.shard, "residue": residue} | convert_selection(selection)
        for snapshot in sorted(snapshots, key=lambda each: each.shard)
        for residue, selection in snapshot.selections.items()
    ]


def describe_selection(fields: dict[str, Any]) -> Iterator[str]:
    """Yield sentences about the result of `convert_selection`."""
    model, estimates = fields["model"], fields["false_labels"]
    examples = format_count(fields["example_count"], "example")
    fit = f" (fit {fields['fit']}, on {examples})" if fields["fit"] else ""
    yield f"Model: {model}{fit}, as {fields['explanation']}."
    best_other = next((name for name in estimates if name != model), None)
    names = dict.fromkeys([model, best_other, "nearest-neighbour"])
    if listed := [f"{name} {estimates[name]:.3g}" for name in names if name in estimates]:
        yield f"Estimated false labels per region: {', '.join(listed)}."
    if importances := list(fields["importances"].items())[:_LISTED_FEATURES]:
        shares = (f"{quote_name(name)} {share:.0%}" for name, share in importances)
        yield f"Most important features: {', '.join(shares)}."
