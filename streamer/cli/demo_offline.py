"""`streamer demo` without a broker."""

import numpy as np
from rich.columns import Columns
from rich.console import Console
from rich.text import Text

from streamer.cli import terminal
from streamer.cli.demo_loop import run_review_loop
from streamer.cli.notes import announce_compilation
from streamer.cli.progress import show_progress
from streamer.config.load import Config
from streamer.engine.events import EndOfInput, LabelArrived, ObjectArrived, RecordEvent
from streamer.engine.outputs import ObjectPrediction
from streamer.files.read import split_into_steps
from streamer.formats.display import escape_unprintable
from streamer.replay import digits
from streamer.replay.driver import ReplayDriver
from streamer.report.collector import ResultCollector
from streamer.report.summary import build_summary

_STEP_EVENTS = 400
_COLOURS = {"single": "green", "multiple": "cyan", "error (empty)": "yellow", "error": "yellow"}


def run_offline(config: Config) -> None:
    events = digits.load_digit_events(config)
    driver, collector, predicted = ReplayDriver(config), ResultCollector(), []
    with announce_compilation(), show_progress("Predicting") as update:
        for result in driver.run(split_into_steps([*events, EndOfInput()], _STEP_EVENTS)):
            collector.add(result)
            predicted += [member for p in result.predictions for member in p.objects]
            update(driver.event_count, driver.event_count / len(events))
    console, summary = terminal.create_console(), build_summary(collector)
    terminal.print_rejections(summary)
    print_sample_regions(console, events, predicted)
    terminal.print_summary(console, summary)
    run_review_loop(console, config, events)
    console.print("\nNext, try your own file: streamer replay FILE --report report.html")


def print_sample_regions(
    console: Console, events: list[RecordEvent], predicted: list[ObjectPrediction]
) -> None:
    """Print the latest region of each kind."""
    pixels = {event.id: event.features for event in events if isinstance(event, ObjectArrived)}
    labels = {event.id: event.label for event in events if isinstance(event, LabelArrived)}
    latest = {_classify_region(p.region, labels.get(p.id)): p for p in predicted}
    shades = " ░▒▓█" if console.encoding.startswith("utf") else " .+*#"
    panels = [
        Text.assemble(
            _render_digit(pixels[latest[kind].id], shades),
            (f"\nregion {{{escape_unprintable(', '.join(latest[kind].region))}}}", "bold"),
            f"\ntrue label {labels[latest[kind].id]}\n",
            (kind, colour),
        )
        for kind, colour in _COLOURS.items()
        if kind in latest
    ]
    console.print("\nA few regions:\n")
    console.print(Columns(panels, padding=(1, 3)), soft_wrap=False)
    console.print()


def _classify_region(region: list[str], label: str | None) -> str:
    if label in region:
        return "single" if len(region) == 1 else "multiple"
    return "error" if region else "error (empty)"


def _render_digit(features: bytes, shades: str) -> str:
    image = np.frombuffer(features, "<f4").reshape(digits.IMAGE_WIDTH, digits.IMAGE_WIDTH)
    levels = np.rint(image / digits.MAX_PIXEL_VALUE * (len(shades) - 1)).astype(int)
    return "\n".join("".join(2 * shades[level] for level in row) for row in levels)
