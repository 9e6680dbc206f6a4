"""The option --fail-on-miscalibration of `replay` and `audit`."""

from typing import Any

import click

gate_option = click.option(
    "--fail-on-miscalibration",
    is_flag=True,
    help="Exit 3 if there are too many errors, and 4 if calibration can't be tested.",
)


def exit_unless_calibrated(summary: dict[str, Any]) -> None:
    from streamer.report.verdict import CALIBRATION_EXIT_CODES, classify_calibration

    if exit_code := CALIBRATION_EXIT_CODES[classify_calibration(summary)]:
        raise click.exceptions.Exit(exit_code)
