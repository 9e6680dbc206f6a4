from __future__ import annotations

from typing import TYPE_CHECKING

import click

from streamer.cli.options import pass_config

if TYPE_CHECKING:
    from streamer.config.load import Config

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "bold red"}


@click.command()
@click.option(
    "--sample",
    type=click.IntRange(1, 1_000_000),
    default=1_000,
    show_default=True,
    metavar="N",
    help="The approximate number of records to sample per input topic.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@pass_config
def check(config: Config, sample: int, as_json: bool) -> None:
    """Check the configuration, the connection, the topics and a sample of their records.

    Exits 1 if it finds a problem, and 0 if there are only warnings. Writes to no topic and joins no
    group.
    """
    import msgspec
    from rich.text import Text

    from streamer.check.checks import run_checks
    from streamer.cli import terminal
    from streamer.cli.notes import announce_compilation

    findings, console = [], terminal.create_console()
    with announce_compilation():
        for finding in run_checks(config, sample):
            findings.append(finding)
            if not as_json:
                level = Text(f"{finding.level:8}", _COLOURS[finding.level])
                line = Text.assemble(level, f"{finding.subject}: {finding.message}")
                terminal.print_line(console, line)
    passed = all(finding.level != "problem" for finding in findings)
    if as_json:
        terminal.print_json({"passed": passed, "findings": msgspec.to_builtins(findings)})
    raise click.exceptions.Exit(0 if passed else 1)
