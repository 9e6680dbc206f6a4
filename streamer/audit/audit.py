"""Recomputes every shard's steps, and compares them with the input and output topics."""

import heapq
from collections.abc import Iterator
from contextlib import ExitStack, closing

from streamer.audit.findings import Findings
from streamer.audit.input_verifier import InputVerifier
from streamer.audit.offset_range import AuditedOffsetRange, wait_for_stable_offsets
from streamer.audit.output_kinds import OUTPUT_KINDS, OutputKind
from streamer.audit.output_verifier import OutputVerifier
from streamer.audit.shard_verifier import RecomputedStep, ShardVerifier
from streamer.audit.window import MARGIN_MS, TimeWindow
from streamer.config.load import Config
from streamer.errors import StreamerError
from streamer.journal.partitions import get_journal_partition
from streamer.journal.reader import JournalReader, format_timestamp
from streamer.journal.schema import Step
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.inputs import get_current_time_ms


class Audit:
    """Exhaust `verify_steps()`, then read `findings`."""

    def __init__(
        self,
        admin: ClusterAdmin,
        config: Config,
        window: TimeWindow,
        skip_inputs: bool = False,
        max_unmatched_bytes: int = 64 * 2**20,
    ) -> None:
        self.findings, self._max_bytes = Findings(), max_unmatched_bytes
        self._admin, self._config, self._skip_inputs = admin, config, skip_inputs
        self._window = window  # narrowed later to the checkable range
        self._end_ms = min(filter(None, [window.to_ms, get_current_time_ms()]))
        self._shards: list[ShardVerifier] = []
        self._outputs: dict[tuple[OutputKind, str], OutputVerifier] = {}  # by kind and topic
        self._journal_offsets: list[range] = []
        self._input_topics = set(config.kafka.input_topics)
        self._sequences: dict[int, range] = {}  # of the verified steps, by shard

    def verify_steps(self) -> Iterator[RecomputedStep]:
        """Yield each step of the window after comparing it."""
        reasons = self.findings.inconclusive_reasons
        try:
            with ExitStack() as self._stack:
                self._create_verifiers()
                yield from self._run_verifiers()
        except StreamerError as error:
            reasons["stopped"] = f"the audit stopped early: {error}"
        if not self._sequences and not reasons:
            reasons["empty"] = "no step was served in this range"

    def get_progress(self) -> float:
        pairs = zip(self._shards, self._journal_offsets, strict=True)
        read_count = sum(shard.progress.offset - offsets.start for shard, offsets in pairs)
        return min(read_count / max(sum(map(len, self._journal_offsets)), 1), 1)

    def describe_ranges(self) -> list[tuple[str, str]]:
        """Return (name, range) for the times, steps and offsets that were read."""
        times_ms = self._window.from_ms, self._end_ms
        ranges = [("Served", " to ".join(map(format_timestamp, times_ms)))]
        for shard, sequences in sorted(self._sequences.items()):
            ranges.append((f"Shard {shard}", f"steps {sequences[0]:,} to {sequences[-1]:,}"))
        for output in self._outputs.values():
            for tp, start in sorted(output.offset_range.start_offsets.items()):
                if start < (end := output.offset_range.end_offsets[tp]):
                    ranges.append((f"{tp.topic}-{tp.partition}", f"offsets {start} to {end - 1}"))
        return ranges if self._sequences else []

    def _create_verifiers(self) -> None:
        admin, settings, to_ms = self._admin, self._config.kafka, self._window.to_ms
        journal = JournalReader(admin)
        # The service may be running. The journal's end offsets are fetched last, so that the
        # journal accounts for every output and checkpoint seen before.
        ranges = {
            kind: AuditedOffsetRange(admin, topic, to_ms)
            for kind in OUTPUT_KINDS
            if (topic := getattr(settings, kind.topic_key))
        }
        checkpoints = [journal.list_checkpoints(i) for i in range(journal.shard_count)]
        partitions = [get_journal_partition(settings, i) for i in range(journal.shard_count)]
        ends, _ = wait_for_stable_offsets(admin, partitions)
        self._shards = [
            ShardVerifier(journal, tp, checkpoints[tp.partition], ends[tp], self.findings)
            for tp in partitions
        ]
        self._narrow_window(ranges)
        if to_ms is not None:
            ends = admin.get_offsets_for_time(partitions, to_ms + MARGIN_MS)
        self._journal_offsets = [
            range(shard.progress.offset, ends[tp])
            for shard, tp in zip(self._shards, partitions, strict=True)
        ]

    def _narrow_window(self, ranges: dict[OutputKind, AuditedOffsetRange]) -> None:
        findings, requested_ms = self.findings, self._window.from_ms
        starts_ms = [shard.select_start(requested_ms) for shard in self._shards]
        retained_ms = findings.checkable_from_ms or 0
        from_ms = max(requested_ms, min(filter(None, starts_ms), default=0), retained_ms)
        self._window = TimeWindow(from_ms, self._window.to_ms)
        for kind, offset_range in ranges.items():
            self._add_output(kind, offset_range)
            if kind.required and not retained_ms and any(offset_range.read_before(requested_ms)):
                findings.mark_uncheckable_until(from_ms - 1)
                reason = f"{offset_range.topic} has records from before the first step"
                findings.inconclusive_reasons["older"] = reason

    def _run_verifiers(self) -> Iterator[RecomputedStep]:
        inputs, shard_steps, findings = [], [], self.findings
        if self._skip_inputs:
            findings.notes["inputs"] = "the inputs weren't compared with the journal"
        for shard in self._shards:
            if not self._skip_inputs:
                verifier = InputVerifier(self._admin, self._config, shard.get_latest, findings)
                inputs.append(self._stack.enter_context(closing(verifier)))
            steps = shard.recompute_steps(self._window)
            shard_steps.append(self._stack.enter_context(closing(steps)))
        for recomputed in heapq.merge(*shard_steps, key=lambda item: item.entry.step.written_ms):
            step = recomputed.entry.step
            self._input_topics.update(recomputed.entry.progress.topic_ids)
            if self._window.contains_time(step.written_ms):
                for output in self._get_outputs(step):
                    output.verify_step(step, recomputed.result)
                if inputs:
                    inputs[step.shard].verify_step(recomputed.previous_progress, recomputed.entry)
                first = self._sequences.get(step.shard, [step.sequence])[0]
                self._sequences[step.shard] = range(first, step.sequence + 1)
                findings.checked_counts["steps"] += 1
                yield recomputed
            elif self._window.contains_time(step.written_ms, MARGIN_MS):
                for output in self._get_outputs(step):
                    output.ignore_step(step, recomputed.result)
        for output in self._outputs.values():
            output.verify_remaining_records()

    def _get_outputs(self, step: Step) -> Iterator[OutputVerifier]:
        """Yield the verifiers of `step`'s output topics, which may not be the configured ones."""
        for kind in OUTPUT_KINDS:
            if topic := getattr(step, kind.topic_key):
                if (kind, topic) not in self._outputs:
                    self._add_output(kind, AuditedOffsetRange(self._admin, topic, self._end_ms))
                yield self._outputs[kind, topic]

    def _add_output(self, kind: OutputKind, offsets: AuditedOffsetRange) -> None:
        offsets.set_start_time(self._window.from_ms)
        settings, topics = self._admin.settings, self._input_topics
        verifier = OutputVerifier(kind, offsets, settings, topics, self.findings, self._max_bytes)
        self._outputs[kind, offsets.topic] = self._stack.enter_context(closing(verifier))
