"""Simulates review on a fully labelled file: only objects marked for review get their labels."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from streamer.engine.events import EndOfInput, Event, LabelArrived, ObjectArrived
from streamer.engine.outputs import ObjectPrediction, StepResult
from streamer.files.export import ShardStep

# A label depends on its prediction, so it can't be in the same step.
ROUND_OBJECTS = 50


class ReviewLoop:
    """Each step of `filter_steps` must be passed to `add_result` before the next is taken."""

    def __init__(self, review_rate: float) -> None:
        self._review_rate = review_rate
        self._predictions: dict[str, ObjectPrediction | None] = {}  # by id, until its label
        self._labels: list[LabelArrived] = []  # held until the end of the round
        self._trials, self._errors = Counter[str](), Counter[str]()  # by true label
        self._decided_count = self._wrong_count = self._reviewed_count = 0

    def filter_steps(self, steps: Iterable[ShardStep]) -> Iterator[ShardStep]:
        """`steps` are those of a file, which has one shard and no stored state."""
        events: list[Event] = []
        object_count = 0
        for shard, payload in steps:
            assert isinstance(payload, list)
            for event in payload:
                is_last = isinstance(event, EndOfInput)
                is_object = isinstance(event, ObjectArrived) and not event.learn_only
                if is_last or (is_object and object_count == ROUND_OBJECTS):
                    yield shard, events
                    events, object_count = self._release_labels(), 0
                if is_object:
                    assert isinstance(event, ObjectArrived)
                    self._predictions.setdefault(event.id, None)
                    object_count += 1
                if isinstance(event, LabelArrived) and event.id in self._predictions:
                    self._labels.append(event)
                else:
                    events.append(event)
                if is_last:
                    yield shard, events
                    events = []
                    self._release_labels()  # Those of the last open batches are only counted.

    def add_result(self, result: StepResult) -> None:
        for prediction in result.predictions:
            self._predictions.update((member.id, member) for member in prediction.objects)
        for rejection in result.rejections:
            if self._predictions.get(rejection.event.id) is None:
                self._predictions.pop(rejection.event.id, None)

    def build_summary(self) -> dict[str, Any]:
        """Return the true rates, over all objects whose label is in the file."""
        trial_count, decided_count = self._trials.total(), self._decided_count
        return {
            "review_rate": self._review_rate,
            "objects": trial_count,
            "reviewed": self._reviewed_count,
            "true_error_rate": self._errors.total() / trial_count if trial_count else None,
            "true_decision_error_rate": self._wrong_count / decided_count
            if decided_count
            else None,
            "true_error_rate_by_label": {
                label: self._errors[label] / count for label, count in sorted(self._trials.items())
            },
        }

    def _release_labels(self) -> list[Event]:
        held, self._labels = self._labels, []
        released: list[Event] = []
        for event in held:
            if event.id not in self._predictions:  # a correction, or that of a rejected object
                released.append(event)
            elif (member := self._predictions[event.id]) is None:
                self._labels.append(event)
            else:
                del self._predictions[event.id]
                self._count_outcome(member, event.label)
                released += [event] if member.review else []
        return released

    def _count_outcome(self, member: ObjectPrediction, label: str) -> None:
        self._trials[label] += 1
        self._errors[label] += label not in member.region
        self._decided_count += member.decision is not None
        self._wrong_count += member.decision not in (None, label)
        self._reviewed_count += bool(member.review)
