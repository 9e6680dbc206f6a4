"""The demo's review loop: only the digits that are marked for review get their labels."""

from dataclasses import replace

from rich.console import Console

from streamer.config.load import Config
from streamer.engine.engine import Engine
from streamer.engine.events import LabelArrived, ObjectArrived, RecordEvent
from streamer.engine.outputs import ObjectPrediction
from streamer.report.formatting import format_percent

HISTORY_SIZE, REVIEW_INTERVAL = 500, 20  # digits
DEFAULT_MAX_ERROR_RATE = 0.02


def run_review_loop(console: Console, config: Config, events: list[RecordEvent]) -> None:
    objects = [event for event in events if isinstance(event, ObjectArrived)]
    labels = {event.id: event for event in events if isinstance(event, LabelArrived)}
    limit = config.decision.max_error_rate or DEFAULT_MAX_ERROR_RATE
    engine = Engine(replace(config.engine, decision=replace(config.decision, max_error_rate=limit)))
    engine.step([event for each in objects[:HISTORY_SIZE] for event in (each, labels[each.id])])
    members: list[ObjectPrediction] = []
    reviewed: list[LabelArrived] = []
    for start in range(HISTORY_SIZE, len(objects), REVIEW_INTERVAL):
        result = engine.step([*reviewed, *objects[start : start + REVIEW_INTERVAL]])
        predicted = [member for each in result.predictions for member in each.objects]
        reviewed = [labels[member.id] for member in predicted if member.review]
        members += predicted

    decided = [member for member in members if member.decision is not None]
    sampled_count = sum(member.review == "sample" for member in decided)
    error_count = sum(member.decision != labels[member.id].label for member in decided)
    console.print(
        f"\nThe review loop, with decision.max_error_rate = {limit:g}. After {HISTORY_SIZE} "
        "labelled digits, only those marked for review get labels:"
    )
    for count, text in (
        (len(members), "digits arrived"),
        (len(members) - len(decided), "were undecided, and went to review"),
        (len(decided), f"were decided automatically ({len(decided) / max(len(members), 1):.1%})"),
        (sampled_count, "of those were sampled for review"),
        (
            error_count,
            f"decisions were wrong ({format_percent(error_count / max(len(decided), 1))})",
        ),
    ):
        console.print(f"{count:>7,} {text}")
