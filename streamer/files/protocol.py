"""Orders a file's events: by the papers' on-line protocol, as examples only, or as objects only."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

from msgspec import Struct

from streamer.engine.events import (
    ExampleArrived,
    LabelArrived,
    ObjectArrived,
    RecordEvent,
    UnreadableArrived,
)
from streamer.engine.settings import EngineSettings

Role = Literal["online", "examples", "objects"]


class Row(Struct, array_like=True, gc=False, tag="row"):
    """An object and its label. The protocol decides when the label is emitted."""

    object: ObjectArrived
    label: str | None
    label_revision: int = 0
    calibrate: bool = True
    label_time_ms: int | None = None  # not before the object's time


Item: TypeAlias = Row | RecordEvent


def generate_online_events(
    items: Iterable[Item], settings: EngineSettings, delay: int | None = None
) -> Iterator[RecordEvent]:
    """A row's label follows the last object of its batch, or the object `delay` rows later."""
    delayed: deque[Row] = deque()
    batches: OrderedDict[str | None, list[Row]] = OrderedDict()
    time_ms = 0
    for item in items:
        if not isinstance(item, Row):
            yield item
            continue
        event, time_ms = item.object, item.object.time_ms
        yield event
        if delay is not None:
            delayed.append(item)
            if len(delayed) > delay:
                yield from _build_labels([delayed.popleft()], time_ms)
            continue
        members = batches.setdefault(event.batch, [])
        members.append(item)
        if len(members) >= ((event.batch and event.batch_size) or settings.batch.size):
            yield from _build_labels(batches.pop(event.batch), time_ms)
        elif len(batches) > settings.limits.open_batches:  # The Engine also closes the oldest.
            yield from _build_labels(batches.popitem(last=False)[1], time_ms)
    for rows in (delayed, *batches.values()):
        yield from _build_labels(rows, time_ms)


def generate_timed_events(items: Iterable[Item]) -> Iterator[RecordEvent]:
    """A row's label precedes the first object whose time is after its `label_time_ms`."""
    heap: list[tuple[int, int, LabelArrived]] = []
    for position, item in enumerate(items):
        event = item.object if isinstance(item, Row) else item
        while heap and heap[0][0] < event.time_ms:
            yield heapq.heappop(heap)[2]
        yield event
        if isinstance(item, Row):
            for label in _build_labels([item], item.label_time_ms or event.time_ms):
                heapq.heappush(heap, (label.time_ms, position, label))
    yield from (label for _, _, label in sorted(heap))


def generate_examples(items: Iterable[Item], settings: EngineSettings) -> Iterator[RecordEvent]:
    """Join objects with their labels into examples. Objects without a label are omitted."""
    unlabelled: OrderedDict[str, ObjectArrived] = OrderedDict()
    early_labels: OrderedDict[str, LabelArrived] = OrderedDict()
    for item in items:
        if isinstance(item, Row):
            if item.label is not None:
                yield _build_example(item.object, item, item.object.time_ms)
        elif isinstance(item, ObjectArrived):
            if label := early_labels.pop(item.id, None):
                yield _build_example(item, label, item.time_ms)
            else:
                unlabelled[item.id] = item
            if len(unlabelled) > settings.limits.pending_predictions:
                yield _reject_unlabelled(unlabelled.popitem(last=False)[1])
        elif isinstance(item, LabelArrived):
            if event := unlabelled.pop(item.id, None):
                yield _build_example(event, item, item.time_ms)
                continue
            if earlier := early_labels.pop(item.id, None):
                yield earlier
            early_labels[item.id] = item
            if len(early_labels) > settings.limits.waiting_labels:
                yield early_labels.popitem(last=False)[1]
        else:
            if earlier := early_labels.pop(item.id, None):
                yield earlier
            yield item
    yield from early_labels.values()  # corrections, and labels of objects that were sent before


def generate_objects(items: Iterable[Item]) -> Iterator[RecordEvent]:
    for item in convert_examples_to_rows(items):
        if isinstance(item, Row):
            yield item.object
        elif isinstance(item, ObjectArrived | UnreadableArrived):
            yield item


def convert_examples_to_rows(items: Iterable[Item]) -> Iterator[Item]:
    """Convert examples to rows, so that they are predicted before they are learned."""
    for item in items:
        if isinstance(item, ExampleArrived):
            fields = item.id, item.time_ms, item.source, item.features, item.names, item.attributes
            yield Row(
                ObjectArrived(*fields, categories=item.categories),
                item.label,
                item.label_revision,
                item.calibrate,
            )
        else:
            yield item


def _build_labels(rows: Iterable[Row], time_ms: int) -> list[LabelArrived]:
    return [
        LabelArrived(
            row.object.id,
            time_ms,
            row.object.source,
            row.label,
            label_revision=row.label_revision,
            calibrate=row.calibrate,
        )
        for row in rows
        if row.label is not None
    ]


def _build_example(event: ObjectArrived, item: Row | LabelArrived, time_ms: int) -> ExampleArrived:
    assert item.label is not None
    return ExampleArrived(
        event.id,
        time_ms,
        event.source,
        item.label,
        event.features,
        event.names,
        event.attributes,
        categories=event.categories,
        label_revision=item.label_revision,
        calibrate=item.calibrate,
    )


def _reject_unlabelled(event: ObjectArrived) -> UnreadableArrived:
    message = "no label arrived within limits.pending_predictions further objects"
    return UnreadableArrived(event.id, event.time_ms, event.source, "too_large", message)
