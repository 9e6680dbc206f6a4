from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamer.cli.calibration_gate import exit_unless_calibrated, gate_option
from streamer.cli.file_options import (
    INPUT_FILE,
    OUTPUT_FILE,
    pass_file_options,
    validate_json_output,
)
from streamer.cli.options import pass_config
from streamer.cli.range_options import offset_option, time_option, validate_time_range

if TYPE_CHECKING:
    from streamer.config.load import Config
    from streamer.files.read import FileOptions
    from streamer.replay.topics import OffsetScope


@click.command()
@click.argument("paths", metavar="[FILE]...", nargs=-1, type=INPUT_FILE)
@time_option("--from", "Start the topics at this ISO 8601 time, or age such as 7d.")
@time_option("--to", "End the topics before this time or age.")
@offset_option("--from-offset", "Start at this offset. Can be repeated.")
@offset_option("--to-offset", "End before this offset. Can be repeated.")
@click.option("--out", type=OUTPUT_FILE, help="Write the predictions here, as JSON Lines.")
@click.option("--report", type=OUTPUT_FILE, help="Write an HTML report here.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@click.option(
    "--learn",
    multiple=True,
    type=INPUT_FILE,
    help="Learn this file first, without predicting it. Can be repeated.",
)
@click.option(
    "--review-rate",
    type=click.FloatRange(0, 1),
    metavar="R",
    help="Label only the undecided objects and this share of the rest, and show the true rates.",
)
@gate_option
@pass_file_options
@pass_config
def replay(
    config: Config,
    paths: tuple[Path, ...],
    from_ms: int | None,
    to_ms: int | None,
    from_offset: dict[OffsetScope, int],
    to_offset: dict[OffsetScope, int],
    out: Path | None,
    report: Path | None,
    as_json: bool,
    fail_on_miscalibration: bool,
    learn: tuple[Path, ...],
    review_rate: float | None,
    file_options: FileOptions,
) -> None:
    """Run files, or else a range of the input topics, through any configuration.

    A FILE is JSON Lines, a table such as CSV, or what `streamer journal` exported, with or without
    gzip. Each row of a table is predicted, and then its label is learned. Writes to no topic and
    joins no group.
    """
    from conformal.decision_settings import ReviewSettings
    from streamer.cli.notes import print_note
    from streamer.cli.replay_runner import ReplaySource, run_replay
    from streamer.files.output import require_distinct_paths
    from streamer.files.read import FileOptions, FileSource
    from streamer.replay.review_loop import ReviewLoop

    validate_json_output(as_json, out, report)
    if paths and (from_offset or to_offset or (from_ms, to_ms) != (None, None)):
        raise click.UsageError("a range is for the topics, and can't be applied to a FILE")
    if not paths and (file_options.delay is not None or file_options.predict_examples):
        raise click.UsageError("--delay and --predict-examples need a FILE")
    if not (paths or learn) and file_options != FileOptions():
        raise click.UsageError("options for reading files need a FILE or --learn")
    validate_time_range(from_ms, to_ms)
    require_distinct_paths((*paths, *learn), (out, report))
    with FileSource(paths, config, file_options, learn) as files:
        review = None
        if review_rate is not None:
            if not paths or files.is_export:
                raise click.UsageError("--review-rate needs a labelled FILE that isn't an export")
            config = config.model_copy(update={"review": ReviewSettings(review_rate)})
            review = ReviewLoop(review_rate)
        for line in files.get_notes():
            print_note(line)
        source: ReplaySource = files
        if not paths:
            from streamer.kafka.admin import ClusterAdmin
            from streamer.replay.topics import RangeBound, TopicSource

            with ClusterAdmin(config.kafka) as admin:
                bounds = RangeBound(from_ms, from_offset), RangeBound(to_ms, to_offset)
                source = topics = TopicSource(admin, config, *bounds, history=files)
            for line in topics.notes:
                print_note(line)
        summary = run_replay(config, source, out, report, as_json, review)
    if fail_on_miscalibration:
        exit_unless_calibrated(summary)
