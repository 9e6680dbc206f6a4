from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamer.cli.file_options import INPUT_FILE, pass_file_options
from streamer.cli.options import pass_config
from streamer.errors import ConfigError, StreamerError

if TYPE_CHECKING:
    from streamer.config.load import Config
    from streamer.files.protocol import Role
    from streamer.files.read import FileOptions, FileSource

_MAX_PRINTED_ERRORS = 10


@click.command()
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=INPUT_FILE)
@click.option(
    "--as",
    "role",
    type=click.Choice(["online", "examples", "objects"]),
    default="online",
    show_default=True,
    help="Each object and then its label; examples that are only learned; or unlabelled objects.",
)
@click.option(
    "--rate",
    type=click.FloatRange(min=0.001),
    metavar="N",
    help="Send at most N rows a second.",
)
@click.option("--skip-bad", is_flag=True, help="Skip invalid rows instead of sending nothing.")
@click.option(
    "--mix-formats",
    is_flag=True,
    help="Write JSON to topics of another input.decoder. The service can read it; others may not.",
)
@pass_file_options
@pass_config
def send(
    config: Config,
    paths: tuple[Path, ...],
    role: Role,
    rate: float | None,
    skip_bad: bool,
    mix_formats: bool,
    file_options: FileOptions,
) -> None:
    """Publish files to the input topics, in their order.

    A FILE is JSON Lines, Parquet, Arrow or a table such as CSV. A file sent twice is
    learned once.
    """
    from streamer.cli.progress import show_progress
    from streamer.engine.events import UnreadableArrived
    from streamer.files.read import FileSource
    from streamer.replay.sender import send_events

    if not config.input.is_plain_json and not mix_formats:
        raise ConfigError(
            "send writes plain JSON with text keys, and [input] selects another format: "
            "add --mix-formats if the topics' other consumers accept JSON"
        )
    with FileSource(paths, config, dataclasses.replace(file_options, role=role)) as files:
        total = _validate_files(files, config, skip_bad)
        events = (e for e in files.read_events() if not isinstance(e, UnreadableArrived))
        with show_progress("Sending", "records") as update:
            counts = send_events(config, events, rate, lambda sent: update(sent, sent / total))
    click.echo(f"Sent {' and '.join(f'{n:,} to {topic}' for topic, n in counts.items())}.")


def _validate_files(files: FileSource, config: Config, skip_bad: bool) -> int:
    """Count the valid events before sending any: correcting a file changes its rows' ids."""
    from streamer.cli.notes import print_note
    from streamer.cli.progress import show_progress
    from streamer.engine.events import UnreadableArrived

    for line in files.get_notes():
        print_note(line)
    valid = invalid = 0
    has_names = False
    with show_progress("Checking", "records") as update:
        for event in files.read_events():
            if not isinstance(event, UnreadableArrived):
                valid += 1
                has_names = has_names or getattr(event, "names", None) is not None
            elif (invalid := invalid + 1) <= _MAX_PRINTED_ERRORS:
                print_note(f"{event.source}: {event.message}")
            if (valid + invalid) % 1_024 == 0:
                update(valid + invalid, files.get_progress())
    if invalid and not skip_bad:
        raise StreamerError(
            f"invalid rows: {invalid:,}. Nothing was sent: fix them, or add --skip-bad"
        )
    if not valid:
        raise StreamerError("the files contain no valid row")
    if invalid:
        print_note(f"Invalid rows skipped: {invalid:,}")
    if has_names and config.model.features is None:
        print_note("Features are named. If live events use lists, set model.features to the names.")
    return valid
