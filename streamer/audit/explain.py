"""Finds an object in the journal, and recomputes the step that predicted it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from streamer.engine import KNOWN_SEMANTICS
from streamer.engine.events import ObjectArrived, Position
from streamer.engine.explanation import NeighbourExplanation
from streamer.engine.outputs import ObjectPrediction, Prediction, StepResult
from streamer.errors import StreamerError
from streamer.formats.output_records import build_prediction_records
from streamer.formats.values import quote_name
from streamer.journal.reader import (
    JournalEntry,
    JournalExpiredError,
    JournalReader,
    format_timestamp,
)
from streamer.journal.replayer import JournalReplayer, find_divergence
from streamer.journal.schema import Progress
from streamer.kafka.inputs import get_current_time_ms


class Explanation(NamedTuple):
    shard: int
    served_ms: int
    position: Position  # of the prediction's first record
    prediction: Prediction
    object: ObjectPrediction
    neighbours: NeighbourExplanation


class _Segment(NamedTuple):
    """The steps between two checkpoints."""

    start: Progress
    end_offset: int
    end_ms: int


class PredictionFinder:
    """Searches the newest segment first, because most queries are about recent objects."""

    def __init__(self, journal: JournalReader, object_id: str, neighbour_count: int) -> None:
        self._journal, self._id, self._neighbour_count = journal, object_id, neighbour_count
        self._failure_reason: str | None = None

    def explain_latest(
        self, to_ms: int | None, on_progress: Callable[[int, float], None]
    ) -> Explanation:
        """Explain the id's latest prediction, of an object that arrived before `to_ms`."""
        segments = [s for s in self._list_segments() if to_ms is None or s.start.written_ms < to_ms]
        offset_count = sum(s.end_offset - s.start.offset for s in segments)
        event_count = read_count = retained_since_ms = 0
        for start, end_offset, end_ms in sorted(segments, key=lambda s: -s.end_ms):
            last_sequence = None
            try:
                for entry in self._journal.read_entries(start, end_offset):
                    if to_ms is not None and entry.step.written_ms >= to_ms:
                        break
                    if self._find_objects(entry):
                        last_sequence = entry.step.sequence
                    event_count += len(entry.events)
                    fraction = (read_count + entry.offset - start.offset) / offset_count
                    on_progress(event_count, fraction)
            except JournalExpiredError:
                retained_since_ms = max(retained_since_ms, end_ms)
                continue
            read_count += end_offset - start.offset
            if last_sequence is not None and (found := self._replay_from(start, last_sequence)):
                return found
        default = "no object with that id is in the journal"
        if retained_since_ms:
            default += f", which begins at {format_timestamp(retained_since_ms)}"
        reason = self._failure_reason or default
        raise StreamerError(f"{quote_name(self._id)} has no prediction to explain: {reason}")

    def _list_segments(self) -> Iterator[_Segment]:
        for shard in range(self._journal.shard_count):
            starts = [Progress(shard), *(c.progress for c in self._journal.list_checkpoints(shard))]
            end_offset, end_ms = self._journal.get_last_stable_offset(shard), get_current_time_ms()
            for start in reversed(starts):
                if start.offset < end_offset:
                    yield _Segment(start, end_offset, end_ms)
                end_offset, end_ms = start.offset, start.written_ms

    def _find_objects(self, entry: JournalEntry) -> list[ObjectArrived]:
        return [e for e in entry.events if type(e) is ObjectArrived and e.id == self._id]

    def _replay_from(self, progress: Progress, last_sequence: int) -> Explanation | None:
        """Replay through step `last_sequence`, and then until the object's batch closes."""
        start = self._journal.find_restore_point(progress.shard, before_offset=progress.offset)
        replayer, explanation = JournalReplayer(start), None
        captured: list[NeighbourExplanation] = []
        for entry in self._journal.read_entries(start.progress):
            if replayer.engine is not None:  # A shard's first step contains only its settings.
                captured = replayer.engine.watch_object(self._id, self._neighbour_count)
            result = replayer.apply_entry(entry)
            if captured:
                explanation = self._build_explanation(entry, result, captured[-1])
            self._update_failure_reason(entry, result)
            engine = replayer.engine
            assert engine is not None
            if entry.step.sequence >= last_sequence and not engine.is_in_open_batch(self._id):
                return explanation
        self._failure_reason = "its batch is still open"
        return explanation

    def _update_failure_reason(self, entry: JournalEntry, result: StepResult) -> None:
        if any(event.learn_only for event in self._find_objects(entry)):
            self._failure_reason = "it arrived before kafka.predict_from"
        for rejection in result.rejections:
            if type(rejection.event) is ObjectArrived and rejection.event.id == self._id:
                self._failure_reason = f"it was rejected ({rejection.reason}): {rejection.message}"

    def _build_explanation(
        self, entry: JournalEntry, result: StepResult, neighbours: NeighbourExplanation
    ) -> Explanation:
        step = entry.step
        if step.semantics not in KNOWN_SEMANTICS:
            raise StreamerError(
                f"it was predicted under other semantics: explain it with release {step.release}"
            )
        if divergence := find_divergence(entry, result):
            raise StreamerError(f"{divergence}: run `streamer audit`")
        positions, explanations = step.iter_prediction_positions(), []
        records = build_prediction_records(result, "")
        for prediction, parts in zip(result.predictions, records, strict=True):
            position, *_ = [next(positions) for _ in parts]
            explanations += [
                Explanation(step.shard, step.written_ms, position, prediction, member, neighbours)
                for member in prediction.objects
                if member.id == self._id
            ]
        return explanations[-1]
