from __future__ import annotations

from typing import TYPE_CHECKING

import click

from streamer.cli.options import pass_config

if TYPE_CHECKING:
    from streamer.config.load import Config


@click.command()
@click.option(
    "--kafka",
    "broker",
    is_flag=False,
    flag_value="",
    metavar="[HOST:PORT]",
    help="Run the service on temporary topics. Default broker: kafka.bootstrap_servers.",
)
@pass_config
def demo(_: Config, broker: str | None) -> None:
    """Predict handwritten digits, and show each digit's error rate beside its target."""
    click.echo(
        "Streaming 1,797 handwritten digits in random order. Each gets a region, a set of labels\n"
        "that should miss the true one no more often than the target. Then its label is learned."
    )
    from streamer.config.load import load_config
    from streamer.replay import digits

    params = click.get_current_context().params
    file, assignments = params["config_file"], [*digits.SETTINGS, *params["assignments"]]
    if broker is None:
        from streamer.cli.demo_offline import run_offline

        run_offline(load_config(file, assignments))
    else:
        from streamer.cli.demo_kafka import run_on_kafka

        run_on_kafka(file, assignments + [f"kafka.bootstrap_servers={broker}"] * bool(broker))
