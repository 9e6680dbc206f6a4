from __future__ import annotations

from typing import TYPE_CHECKING

import click

from streamer.cli.options import pass_config
from streamer.cli.range_options import time_option

if TYPE_CHECKING:
    from streamer.config.load import Config


@click.command()
@click.argument("id_", metavar="ID")
@click.option(
    "--neighbours",
    type=click.IntRange(1, 1_000),
    default=3,
    show_default=True,
    metavar="N",
    help="The number of nearest examples to show per label.",
)
@time_option("--to", "Search only before this ISO 8601 time or age, to select among reused ids.")
@click.option("--json", "as_json", is_flag=True, help="Print the explanation as JSON.")
@pass_config
def explain(config: Config, id_: str, neighbours: int, to_ms: int | None, as_json: bool) -> None:
    """Show an object's p-values and nearest examples at the time of its prediction.

    Writes to no topic and joins no group.
    """
    from streamer.audit.explain import PredictionFinder
    from streamer.cli import explanation_output, terminal
    from streamer.cli.notes import announce_compilation
    from streamer.cli.progress import show_progress
    from streamer.journal.reader import JournalReader
    from streamer.kafka.admin import ClusterAdmin

    with ClusterAdmin(config.kafka) as admin, announce_compilation():
        finder = PredictionFinder(JournalReader(admin), id_, neighbours)
        with show_progress("Searching") as update:
            explanation = finder.explain_latest(to_ms, update)
    if as_json:
        terminal.print_json(explanation_output.explanation_to_json(explanation))
    else:
        explanation_output.print_explanation(terminal.create_console(), explanation)
