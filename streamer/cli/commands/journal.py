from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamer.cli.file_options import OUTPUT_FILE
from streamer.cli.options import pass_config
from streamer.cli.range_options import time_option, validate_time_range

if TYPE_CHECKING:
    from streamer.config.load import Config


@click.command()
@click.option("--out", required=True, type=OUTPUT_FILE, help="The file to write; .gz compresses.")
@time_option("--from", "Start at the last checkpoint before this ISO 8601 time, or age like 7d.")
@time_option("--to", "End before this time or age.")
@pass_config
def journal(config: Config, out: Path, from_ms: int | None, to_ms: int | None) -> None:
    """Export the events and ticks in the order served.

    `streamer replay` of the file reproduces the published predictions. Writes to no topic and
    joins no group.
    """
    from streamer.cli.notes import print_note
    from streamer.cli.progress import show_progress
    from streamer.files.export import ExportWriter
    from streamer.files.output import open_output_file
    from streamer.journal.export import export_shard
    from streamer.journal.reader import JournalReader
    from streamer.kafka.admin import ClusterAdmin

    validate_time_range(from_ms, to_ms)
    step_count = event_count = 0
    with ClusterAdmin(config.kafka) as admin:
        reader = JournalReader(admin)
        with open_output_file(out) as stream, show_progress("Exporting") as update:
            writer = ExportWriter(stream)
            for shard in range(reader.shard_count):
                for entry in export_shard(reader, shard, writer, from_ms, to_ms):
                    step_count, event_count = step_count + 1, event_count + len(entry.events)
                    update(event_count, None)
                    for note in entry.step.notes:
                        print_note(f"Shard {shard}, step {entry.step.sequence}: {note.message}")
    print_note(f"Exported {event_count:,} events of {step_count:,} steps to {out}")
