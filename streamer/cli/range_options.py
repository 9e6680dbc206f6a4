"""Options that bound a range."""

import re
import time
from collections.abc import Callable
from typing import Any

import click


def time_option(flag: str, help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare an option such as `--from`, which is passed as `from_ms`."""
    return click.option(flag, f"{flag[2:]}_ms", metavar="T", callback=_parse_time, help=help)


def offset_option(flag: str, help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare an option passed as offsets by (topic, partition). None matches any."""
    metavar = "[TOPIC[:PARTITION]=]N"
    return click.option(flag, multiple=True, metavar=metavar, callback=_parse_offsets, help=help)


def validate_time_range(from_ms: int | None, to_ms: int | None) -> None:
    if to_ms is not None and to_ms <= (from_ms or 0):
        raise click.UsageError("--to must be later than --from")


def _parse_time(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    from streamer.config.kafka import parse_timestamp_ms

    try:
        return None if text is None else parse_timestamp_ms(text, round(time.time() * 1000))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _parse_offsets(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[tuple[str | None, int | None], int]:
    offsets = {}
    for text in texts:
        match = re.fullmatch(r"(?:([\w.-]+)(?::([0-9]{1,9}))?=)?([0-9]{1,18})", text)
        if not match:
            raise click.BadParameter(f"{text!r} must be like 120, objects=120 or objects:0=120")
        offsets[match[1], None if match[2] is None else int(match[2])] = int(match[3])
    return offsets
