"""The `streamer` command."""

import gc
import importlib
import pkgutil
from typing import Any

import click

import streamer.cli.commands
from streamer import __version__
from streamer.errors import StreamerError


class _LazyCommandGroup(click.Group):
    """Each module of `commands` defines the command of its own name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(streamer.cli.commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"streamer.cli.commands.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StreamerError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_code)


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Conformal prediction on Kafka streams, with a guaranteed error rate for each type."""
    # A step makes many small objects and no cycles, so frequent collections are wasted.
    gc.set_threshold(50_000)
