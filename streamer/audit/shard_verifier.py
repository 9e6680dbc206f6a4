"""Recomputes one shard's steps, and verifies their hash chain."""

import math
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import NamedTuple

from streamer.audit.findings import Difference, DifferenceKind, Findings
from streamer.audit.window import MARGIN_MS, TimeWindow
from streamer.engine import KNOWN_SEMANTICS
from streamer.engine.events import Position, Reconfigured
from streamer.engine.outputs import StepResult
from streamer.journal.reader import (
    Checkpoint,
    JournalEntry,
    JournalExpiredError,
    JournalReader,
    RestorePoint,
    format_timestamp,
)
from streamer.journal.replayer import JournalReplayer
from streamer.journal.schema import Progress, Step
from streamer.kafka.admin import TopicPartition
from streamer.kafka.chunks import CorruptDataError, NewerFormatError
from streamer.kafka.errors import OffsetOutOfRangeError

_MAX_TRANSACTION_MS = 900_000
_JOURNAL_ERRORS = (CorruptDataError, JournalExpiredError, NewerFormatError)


class RecomputedStep(NamedTuple):
    previous_progress: Progress
    entry: JournalEntry
    result: StepResult


def _get_last_output_ms(checkpoint: Checkpoint) -> int:
    """Return an upper bound on the timestamps of the records that its steps published."""
    return min(checkpoint.manifest.written_ms, checkpoint.progress.written_ms + _MAX_TRANSACTION_MS)


class ShardVerifier:
    """List `checkpoints` before fetching `end_offset`: the journal must reach all of them."""

    def __init__(
        self,
        journal: JournalReader,
        partition: TopicPartition,
        checkpoints: list[Checkpoint],
        end_offset: int,
        findings: Findings,
    ) -> None:
        self._topic, self._shard = partition
        self.progress = Progress(self._shard)
        self.get_latest = cache(self._read_latest_progress)
        self._journal, self._end_offset, self._findings = journal, end_offset, findings
        self._checkpoints = {c.progress.sequence: c for c in checkpoints}
        self._start: RestorePoint | None = None
        self._entries: Iterator[JournalEntry] = iter(())
        self._replayer: JournalReplayer | None = None
        self._rebase_pending = False

    def select_start(self, from_ms: int) -> int | None:
        """Choose the restore point for `from_ms`. Return the first checkable time, if any."""
        journal, shard, findings = self._journal, self._shard, self._findings
        earlier = [c for c in self._checkpoints.values() if _get_last_output_ms(c) < from_ms]
        offset = earlier[-1].progress.offset if earlier else 0
        try:
            try:
                self._start = journal.find_restore_point(shard, before_offset=offset)
            except JournalExpiredError:
                self._start = journal.find_earliest_restore_point(shard)
            self.progress = self._start.progress
            for skipped in self._start.skipped_checkpoints:
                findings.notes[skipped] = f"shard {shard} can't use {skipped}"
            self._entries = journal.read_entries(self.progress, self._end_offset)
            if self._start.checkpoint is None:
                if (first := next(self._entries, None)) is None:
                    return None
                self._entries = chain([first], self._entries)
                return first.step.origin.time_ms if first.step.origin else None
        except _JOURNAL_ERRORS as error:
            self._start = None
            self._report_error(error)
            return None
        if (expired_ms := _get_last_output_ms(self._start.checkpoint)) >= from_ms:
            findings.mark_uncheckable_until(expired_ms)
            findings.inconclusive_reasons[f"journal {shard}"] = (
                f"retention has removed shard {shard}'s journal or checkpoints up to "
                f"{format_timestamp(expired_ms)}"
            )
        return expired_ms + 1

    def recompute_steps(self, window: TimeWindow) -> Generator[RecomputedStep, None, None]:
        """Yield the steps from the restore point until `MARGIN_MS` after `window`."""
        try:
            if self._start is not None:
                yield from self._replay_entries(window)
        except (*_JOURNAL_ERRORS, OffsetOutOfRangeError) as error:
            if not window.ends_before(self.progress.written_ms):
                self._report_error(error)

    def _replay_entries(self, window: TimeWindow) -> Iterator[RecomputedStep]:
        assert self._start is not None
        if self._start.checkpoint is None or self.progress.semantics in KNOWN_SEMANTICS:
            self._replayer = JournalReplayer(self._start)
        self._start = None  # Free its archive, which is as large as the model.
        entries, self._entries = self._entries, iter(())  # The consumer closes with this loop.
        for entry in entries:
            if window.ends_before(entry.step.written_ms, MARGIN_MS):
                return
            if recomputed := self._replay_entry(entry, window.contains_time(entry.step.written_ms)):
                yield recomputed
            self._rebase_pending |= entry.step.rebases
            if checkpoint := self._checkpoints.get(self.progress.sequence):
                self._verify_checkpoint(checkpoint)
        if (step_count := max(self._checkpoints, default=0)) > self.progress.sequence:
            raise CorruptDataError(
                f"shard {self._shard}'s journal ends after {self.progress.sequence:,} steps, but a "
                f"checkpoint covers {step_count:,}"
            )

    def _replay_entry(self, entry: JournalEntry, in_window: bool) -> RecomputedStep | None:
        step, previous, self.progress = entry.step, self.progress, entry.progress
        for note in step.notes if in_window else ():
            self._findings.notes[f"{note.kind} {self._shard}"] = (
                f"shard {self._shard} noted at {format_timestamp(step.written_ms)}: {note.message}"
            )
        if step.semantics not in KNOWN_SEMANTICS:
            self._replayer = None
        if (replayer := self._replayer) is None:
            if any(not isinstance(event, Reconfigured) for event in entry.events):
                self._skip_step(step, in_window)
            return None
        result = replayer.apply_entry(entry)
        if in_window and replayer.divergence:
            self._add_difference("recomputed", f"shard {self._shard}'s {replayer.divergence}")
        if in_window and result.fits:
            self._add_difference("recomputed", f"the journal lacks a fit of step {step.sequence}")
        replayer.divergence = None
        return RecomputedStep(previous, entry, result)

    def _verify_checkpoint(self, checkpoint: Checkpoint) -> None:
        if checkpoint.progress.previous_digest != self.progress.previous_digest:
            raise CorruptDataError(
                f"the hash of shard {self._shard}'s journal up to offset "
                f"{self.progress.offset - 1} differs from its checkpoint's"
            )
        if self._rebase_pending and self.progress.semantics in KNOWN_SEMANTICS:
            # The service continued from this state, even if the earlier steps now give another.
            archive = self._journal.load_checkpoint(checkpoint)
            self._replayer = JournalReplayer(RestorePoint(self.progress, checkpoint, archive))
            self._rebase_pending = False

    def _skip_step(self, step: Step, in_window: bool) -> None:
        """Record that no step can be recomputed until the next checkpoint with our semantics."""
        findings, intervals = self._findings, self._findings.unverified_intervals
        resume_times_ms = [
            _get_last_output_ms(checkpoint)
            for sequence, checkpoint in self._checkpoints.items()
            if sequence > step.sequence and checkpoint.progress.semantics in KNOWN_SEMANTICS
        ]
        end_ms = resume_times_ms[0] if resume_times_ms else math.inf
        if not any(start <= step.written_ms and end_ms <= end for start, end in intervals):
            intervals.append((step.written_ms, end_ms))
        if not in_window:
            return
        if resume_times_ms:
            findings.mark_uncheckable_until(resume_times_ms[0])
        if step.semantics not in KNOWN_SEMANTICS:
            findings.inconclusive_reasons[f"release {step.release}"] = (
                f"steps up to {format_timestamp(step.written_ms)} have other semantics: check "
                f"them with release {step.release}, which served them"
            )
        else:
            findings.inconclusive_reasons[f"takeover {self._shard}"] = (
                f"shard {self._shard} has no checkpoint from its change to release {step.release}"
            )

    def _report_error(self, error: Exception) -> None:
        self._findings.unverified_intervals.append((self.progress.written_ms, math.inf))
        reason = f"shard {self._shard} wasn't checked from step {self.progress.sequence:,} on"
        if isinstance(error, CorruptDataError):
            self._add_difference("broken-chain", str(error), self.progress.offset)
        else:
            reason += f": {error}"
        self._findings.inconclusive_reasons[f"journal {self._shard}"] = reason

    def _add_difference(
        self, kind: DifferenceKind, message: str, offset: int | None = None
    ) -> None:
        offset = self.progress.offset - 1 if offset is None else offset
        position = Position(self._topic, self._shard, offset)
        self._findings.add_difference(Difference(kind, message, self.progress.written_ms, position))

    def _read_latest_progress(self) -> Progress:
        known = [self.progress, *(c.progress for c in self._checkpoints.values())]
        progress = max(known, key=lambda item: item.sequence)
        with suppress(CorruptDataError, JournalExpiredError):  # `recompute_steps` reports these.
            for entry in self._journal.read_entries(progress, self._end_offset):
                progress = entry.progress
        return progress
