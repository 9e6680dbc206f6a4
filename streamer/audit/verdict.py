"""Formats an audit's findings as text and as JSON."""

from typing import Any

import msgspec

from streamer.audit.findings import Findings
from streamer.audit.output_kinds import OUTPUT_KINDS
from streamer.formats.display import format_count
from streamer.journal.reader import format_timestamp
from streamer.report.verdict import Finding

EXIT_CODES = {"identical": 0, "different": 1, "unknown": 2}

_NOUNS = {kind.name: kind.noun for kind in OUTPUT_KINDS} | {"inputs": "input record"}


def build_verdict(findings: Findings) -> Finding:
    notes = [f"Note: {note}." for note in _list_notes(findings)]
    reasons = list(map(_format_sentence, findings.inconclusive_reasons.values()))
    if (from_ms := findings.checkable_from_ms) is not None:
        reasons.append(f"Later steps can be checked with --from {format_timestamp(from_ms)}.")
    if findings.verdict == "different":
        first, *others = findings.differences
        count = findings.difference_counts.total()
        kinds = ", ".join(f"{n:,} {kind}" for kind, n in findings.difference_counts.items())
        lines = [_format_sentence(difference.message) for difference in others]
        if omitted_count := count - len(findings.differences):
            lines.append(f"And {omitted_count:,} more.")
        headline = f"The audit found {format_count(count, 'difference')} ({kinds})"
        return Finding("bad", headline, f"First, {first.message}.", (*lines, *reasons, *notes))
    compared, step_count = _format_counts(findings.checked_counts), findings.checked_counts["steps"]
    if findings.verdict == "unknown":
        if step_count:
            notes.insert(0, f"It found no difference in {compared}.")
        return Finding("doubt", "The audit is inconclusive", " ".join(reasons), tuple(notes))
    detail = f"It recomputed {format_count(step_count, 'step')}, and compared {compared}."
    return Finding("good", "The audit found no difference", detail, tuple(notes))


def findings_to_json(findings: Findings) -> dict[str, Any]:
    from_ms = findings.checkable_from_ms
    return {
        "verdict": findings.verdict,
        "differences": msgspec.to_builtins(findings.differences),
        "difference_counts": dict(findings.difference_counts),
        "doubts": list(findings.inconclusive_reasons.values()),
        "checkable_from": from_ms and format_timestamp(from_ms),
        "notes": _list_notes(findings),
        "checked": {name: findings.checked_counts[name] for name in ("steps", *_NOUNS)},
        "no_longer_held": {name: findings.unavailable_counts[name] for name in _NOUNS},
    }


def _list_notes(findings: Findings) -> list[str]:
    notes, counts = list(findings.notes.values()), findings.unavailable_counts
    if counts.total():
        notes.append(f"Kafka no longer has {_format_counts(counts)}, so they weren't compared")
    return notes


def _format_counts(counts: dict[str, int]) -> str:
    parts = [format_count(counts[name], noun) for name, noun in _NOUNS.items() if counts.get(name)]
    *rest, last = parts or ["0 records"]
    return f"{', '.join(rest)} and {last}" if rest else last


def _format_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
