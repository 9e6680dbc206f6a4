"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def pass_config(command: Callable[..., None]) -> Callable[..., None]:
    """Add `-c` and `--set`, and pass the loaded configuration as the first argument."""

    @click.option(
        "-c",
        "--config",
        "config_file",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A TOML file of settings.",
    )
    @click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override one setting, such as model.seed=1.",
    )
    @functools.wraps(command)
    def wrapper(config_file: Path | None, assignments: tuple[str, ...], **options: Any) -> None:
        from streamer.config.load import load_config

        command(load_config(config_file, assignments), **options)

    return wrapper
