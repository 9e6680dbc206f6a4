"""Runs an audit, and writes its report and verdict."""

from contextlib import ExitStack
from pathlib import Path

from streamer.audit.audit import Audit
from streamer.audit.findings import Findings
from streamer.audit.verdict import build_verdict, findings_to_json
from streamer.audit.window import TimeWindow
from streamer.cli import terminal
from streamer.cli.notes import announce_compilation
from streamer.cli.progress import show_progress
from streamer.config.load import Config
from streamer.files.output import open_output_file
from streamer.kafka.admin import ClusterAdmin
from streamer.report.collector import ResultCollector
from streamer.report.summary import Summary, build_summary
from streamer.report.verdict import summary_to_json


def run_audit(
    config: Config, window: TimeWindow, skip_inputs: bool, report: Path | None, as_json: bool
) -> tuple[Findings, Summary]:
    collector, event_count = ResultCollector(with_charts=report is not None), 0
    with ExitStack() as stack:
        page = stack.enter_context(open_output_file(report)) if report else None
        audit = Audit(stack.enter_context(ClusterAdmin(config.kafka)), config, window, skip_inputs)
        with announce_compilation(), show_progress("Auditing") as update:
            for step in audit.verify_steps():
                collector.add(step.result)
                event_count += len(step.entry.events)
                update(event_count, audit.get_progress())
        findings, ranges = audit.findings, audit.describe_ranges()
        if page:
            from streamer.report.page import render_report  # Matplotlib is slow to import.

            title = f"Audit of {config.kafka.application}"
            page.write(render_report(collector, title, ranges, build_verdict(findings)).encode())
    summary = build_summary(collector)
    if as_json:
        extra = {"ranges": dict(ranges), "summary": summary_to_json(summary)}
        terminal.print_json(findings_to_json(findings) | extra)
        return findings, summary
    console = terminal.create_console(stderr=report == Path("-"))
    if collector.snapshots:
        terminal.print_summary(console, summary)
        console.print()
    for name, text in ranges[:1]:
        console.print(f"{name} from {text}")
    terminal.print_finding(console, build_verdict(findings))
    return findings, summary
