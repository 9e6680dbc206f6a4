"""Options for input and output files."""

import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

INPUT_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


def validate_json_output(as_json: bool, *paths: Path | None) -> None:
    if as_json and Path("-") in paths:
        raise click.UsageError("--json uses standard output: name a file instead of -")


def _validate_encoding(context: click.Context, option: click.Parameter, name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise click.BadParameter(f"{name!r} is unknown: try utf-8, utf-16 or cp1252") from None
    return name


_OPTIONS = [
    click.option(
        "--label-column",
        metavar="COLUMN",
        help="A name, or an index from 0; -1 is the last. Inferred if unambiguous.",
    ),
    click.option("--no-labels", is_flag=True, help="The table has no label column."),
    click.option("--id-column", metavar="COLUMN", help="Default: the column named id."),
    click.option("--time-column", metavar="COLUMN", help="Default: the column named time."),
    click.option(
        "--label-time-column",
        metavar="COLUMN",
        help="Deliver each row's label at the time in this column.",
    ),
    click.option(
        "--attribute-column",
        multiple=True,
        metavar="[NAME=]COLUMN",
        help="A column that is an attribute, not a feature. Can be repeated.",
    ),
    click.option(
        "--feature-column",
        multiple=True,
        metavar="COLUMN",
        help="A column that is a feature, whatever its name or values. Can be repeated.",
    ),
    click.option(
        "--ignore-column",
        multiple=True,
        metavar="COLUMN",
        help="A column to skip. Can be repeated.",
    ),
    click.option(
        "--shuffle",
        type=click.IntRange(min=0),
        metavar="SEED",
        help="Read the rows in random order. Needed for a file sorted by class.",
    ),
    click.option(
        "--delay",
        type=click.IntRange(min=0),
        metavar="N",
        help="Deliver each row's label N rows later, not at the end of its batch.",
    ),
    click.option(
        "--predict-examples",
        is_flag=True,
        help="Split each JSON Lines example into an object and then its label.",
    ),
    click.option(
        "--encoding",
        default="utf-8",
        show_default=True,
        metavar="NAME",
        callback=_validate_encoding,
        help="The files' text encoding.",
    ),
]


def pass_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options, and pass them as one argument, `file_options`."""

    @functools.wraps(command)
    def wrapper(*arguments: Any, **options: Any) -> None:
        from streamer.files.columns import ColumnOptions
        from streamer.files.read import FileOptions

        if options["no_labels"] and options["label_column"] is not None:
            raise click.UsageError("give --label-column or --no-labels, not both")
        roles = ("label", "id", "time", "attribute", "ignore", "feature")
        values = [options.pop(f"{role}_column") for role in roles] + [options.pop("no_labels")]
        values.append(options.pop("label_time_column"))
        others = {n: options.pop(n) for n in ("shuffle", "delay", "predict_examples", "encoding")}
        command(*arguments, file_options=FileOptions(ColumnOptions(*values), **others), **options)

    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(_OPTIONS), wrapper)
