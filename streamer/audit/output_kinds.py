"""The three kinds of output record, and the content of each that an audit compares."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from msgspec.json import encode

from streamer.audit.record_diff import Content
from streamer.config.kafka import KafkaSettings
from streamer.engine.events import Position
from streamer.engine.outputs import StepResult
from streamer.formats.output_records import (
    APPLICATION_HEADER,
    build_outcome_records,
    build_prediction_records,
)
from streamer.kafka.records import Record


def _get_content(record: Record, input_topics: set[str]) -> Content | None:
    return record.key, record.value, tuple(record.headers)


def is_foreign(record: Record, settings: KafkaSettings) -> bool:
    """Whether the record is another application's, in a topic that may be shared."""
    own = settings.application.encode()
    return (
        settings.allow_shared_outputs and dict(record.headers).get(APPLICATION_HEADER, own) != own
    )


@dataclass(frozen=True)
class OutputKind:
    name: str
    noun: str
    topic_key: str  # an attribute of both the Kafka settings and a journal step
    get_expected: Callable[[StepResult, str], Iterable[Content]]  # takes the application
    # Returns None for another application's record.
    get_actual: Callable[[Record, set[str]], Content | None] = _get_content
    required: bool = False  # whether an audit must compare these records to pass


def _encode_predictions(result: StepResult, application: str) -> Iterator[Content]:
    return chain.from_iterable(build_prediction_records(result, application))


def _encode_rejections(result: StepResult, application: str) -> Iterator[Content]:
    for rejection in result.rejections:
        source = rejection.event.source
        assert isinstance(source, Position)
        yield _encode_rejection(source.topic, source.partition, source.offset, rejection.reason)


def _parse_dead_letter(record: Record, input_topics: set[str]) -> Content | None:
    # The service's headers come last, so they override the rejected record's own.
    headers = {name: (data or b"").decode(errors="replace") for name, data in record.headers}
    topic, *rest = (
        headers.get(f"streamer.{name}", "") for name in ("topic", "partition", "offset", "reason")
    )
    return None if topic and topic not in input_topics else _encode_rejection(topic, *rest)


def _encode_rejection(topic: str, partition: int | str, offset: int | str, reason: str) -> Content:
    """The journal stores a rejected record's position and reason, but not its bytes."""
    return f"{topic}-{partition}-{offset}".encode(), encode({"streamer.reason": reason}), ()


OUTPUT_KINDS = (
    OutputKind(
        "predictions", "prediction", "predictions_topic", _encode_predictions, required=True
    ),
    OutputKind("outcomes", "outcome", "outcomes_topic", build_outcome_records),
    OutputKind(
        "dead_letters", "dead letter", "dead_letter_topic", _encode_rejections, _parse_dead_letter
    ),
)
