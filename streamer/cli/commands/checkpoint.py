from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamer.cli.options import pass_config
from streamer.cli.range_options import time_option
from streamer.errors import ConfigError

if TYPE_CHECKING:
    from streamer.config.load import Config


@click.command()
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the state here, for `run --from-checkpoint` and `Predictor.load`.",
)
@click.option("--model-only", is_flag=True, help="Leave ids and pending objects out of --out.")
@click.option("--shard", type=click.IntRange(min=0), help="Required if there are several shards.")
@time_option("--at", "Use the state at this ISO 8601 time, or age such as 7d.")
@click.option("--json", "as_json", is_flag=True, help="Print the lifetime counts as JSON.")
@pass_config
def checkpoint(
    config: Config,
    out: Path | None,
    model_only: bool,
    shard: int | None,
    at_ms: int | None,
    as_json: bool,
) -> None:
    """Show a shard's lifetime error counts, and optionally save its state.

    Writes to no topic and joins no group.
    """
    from conformal.archive import add_prefix, pack_state, select_prefix
    from streamer.audit.point_in_time import restore_engine_at
    from streamer.cli import terminal
    from streamer.cli.notes import announce_compilation, print_note
    from streamer.files.output import open_output_file
    from streamer.formats.display import format_count
    from streamer.journal.checkpoint_file import pack_checkpoint_file
    from streamer.journal.reader import JournalReader
    from streamer.kafka.admin import ClusterAdmin

    if out and out.suffix == ".gz":
        raise click.UsageError(f"--out is {out}, but Predictor.load can't open .gz files")
    with ClusterAdmin(config.kafka) as admin, announce_compilation():
        journal = JournalReader(admin)
        if shard is None and journal.shard_count == 1:
            shard = 0
        if shard is None or shard >= journal.shard_count:
            raise ConfigError(f"models are per shard: give --shard 0 to {journal.shard_count - 1}")
        engine, progress = restore_engine_at(journal, shard, at_ms)
        if out:
            state = engine.get_state()
            if model_only:
                archive = pack_state(add_prefix("model", select_prefix("model", state)))
            else:
                archive = pack_checkpoint_file(admin, state, progress, journal.shard_count)
            with open_output_file(out) as stream:
                stream.write(archive)
            examples = format_count(engine.get_sizes().examples, "example")
            print_note(f"Saved a model of {examples} to {out}")
    if as_json:
        terminal.print_json(engine.counters.build_summary())
    else:
        terminal.print_lifetime_counts(terminal.create_console(), engine.counters.build_summary())
