from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamer.cli.calibration_gate import exit_unless_calibrated, gate_option
from streamer.cli.file_options import OUTPUT_FILE, validate_json_output
from streamer.cli.options import pass_config
from streamer.cli.range_options import time_option, validate_time_range
from streamer.errors import StreamerError

if TYPE_CHECKING:
    from streamer.config.load import Config


@click.command()
@time_option("--from", "Start at this ISO 8601 time, or age such as 7d. Default: the first step.")
@time_option("--to", "End before this time or age. Default: now.")
@click.option("--report", type=OUTPUT_FILE, help="Write an HTML report here.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@click.option("--skip-inputs", is_flag=True, help="Don't compare the inputs with the journal.")
@gate_option
@pass_config
def audit(
    config: Config,
    from_ms: int | None,
    to_ms: int | None,
    report: Path | None,
    as_json: bool,
    skip_inputs: bool,
    fail_on_miscalibration: bool,
) -> None:
    """Recompute what the service published, and compare it with the topics.

    Exits 0 if identical, 1 if different, and 2 if inconclusive. Writes to no topic and joins no
    group.
    """
    from streamer.audit.verdict import EXIT_CODES
    from streamer.audit.window import TimeWindow
    from streamer.cli.audit_runner import run_audit

    validate_time_range(from_ms, to_ms)
    validate_json_output(as_json, report)
    window = TimeWindow(from_ms or 0, to_ms)
    try:
        findings, summary = run_audit(config, window, skip_inputs, report, as_json)
    except StreamerError as error:
        error.exit_code = EXIT_CODES["unknown"]  # 1 would mean that something differs.
        raise
    if fail_on_miscalibration and findings.verdict == "identical":
        exit_unless_calibrated(summary)
    raise click.exceptions.Exit(EXIT_CODES[findings.verdict])
