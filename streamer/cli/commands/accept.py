from __future__ import annotations

from typing import TYPE_CHECKING

import click

from streamer.cli.options import pass_config

if TYPE_CHECKING:
    from streamer.config.load import Config
    from streamer.journal.schema import NoteKind


@click.command()
@click.argument("loss", type=click.Choice(["expired-input", "divergence"]))
@click.option("--shard", type=click.IntRange(min=0), default=0, help="The shard that stopped.")
@pass_config
def accept(config: Config, loss: NoteKind, shard: int) -> None:
    """Let a stopped shard resume, and record the reason in its journal.

    \b
    expired-input  Skip input that Kafka deleted before it was read.
    divergence     Resume although a replayed step differs from what was published.
    """
    from streamer.service.accept import accept_loss

    click.echo(f"Accepted for shard {shard}: {accept_loss(config.kafka, shard, loss)}.")
