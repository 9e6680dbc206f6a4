"""Runs a replay from any source, and writes its predictions, report and summary."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from streamer.cli import terminal
from streamer.cli.notes import announce_compilation, print_note
from streamer.cli.progress import show_progress
from streamer.config.load import Config
from streamer.errors import StreamerError
from streamer.files.export import ShardStep
from streamer.files.output import open_output_file
from streamer.formats.display import escape_unprintable
from streamer.formats.output_records import build_prediction_records
from streamer.replay.driver import ReplayDriver
from streamer.replay.review_loop import ReviewLoop
from streamer.report.collector import ResultCollector
from streamer.report.summary import Summary, build_summary
from streamer.report.verdict import summary_to_json


class ReplaySource(Protocol):
    def read_steps(self) -> Iterator[ShardStep]:
        """Yield the events, with an EndOfInput for each shard if its input is complete."""

    def get_progress(self) -> float | None:
        """Return the fraction read, if known."""

    def describe_ranges(self) -> Sequence[tuple[str, str]]:
        """Return each input's name and the range read. Called after the replay."""

    def get_title(self) -> str: ...


def run_replay(
    config: Config,
    source: ReplaySource,
    out: Path | None,
    report: Path | None,
    as_json: bool,
    review: ReviewLoop | None = None,
) -> Summary:
    driver = ReplayDriver(config, small_steps=report is not None)
    collector = ResultCollector(with_charts=report is not None)
    with ExitStack() as stack:
        # Open both first, so that an invalid path fails before the replay.
        page = stack.enter_context(open_output_file(report)) if report else None
        stream = stack.enter_context(open_output_file(out)) if out else None
        with announce_compilation(), show_progress("Replaying") as update:
            steps = source.read_steps()
            for result in driver.run(review.filter_steps(steps) if review else steps):
                if review:
                    review.add_result(result)
                collector.add(result)
                if stream and result.predictions:
                    parts = build_prediction_records(result, config.kafka.application)
                    records = [value for part in parts for _, value, _ in part]
                    stream.write(b"\n".join([*records, b""]))
                update(driver.event_count, source.get_progress())
        summary = build_summary(collector) | ({"review": review.build_summary()} if review else {})
        terminal.print_rejections(summary)
        if summary["rejected"] and not (summary["objects"] or summary["examples"]):
            if as_json:
                terminal.print_json(summary_to_json(summary))
            first = next(iter(summary["rejections"].values()))["first"][0]
            raise StreamerError(f"every record was rejected, such as {escape_unprintable(first)}")
        if page:
            from streamer.report.page import render_report  # Matplotlib is slow to import.

            title = f"Replay of {source.get_title()}"
            page.write(render_report(collector, title, source.describe_ranges()).encode())
    if keys := sorted(driver.overridden_keys):
        print_note(f"Your settings replaced the journal's: {', '.join(keys)}")
    if as_json:
        terminal.print_json(summary_to_json(summary))
    else:
        stdout_in_use = Path("-") in (out, report)
        terminal.print_summary(terminal.create_console(stderr=stdout_in_use), summary)
    return summary
