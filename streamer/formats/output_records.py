"""Builds the records of a step's predictions and outcomes, for the service and for audits alike."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from streamer.engine.events import Envelope
from streamer.engine.outputs import ObjectPrediction, Prediction, StepResult
from streamer.formats.encode import encode_prediction

APPLICATION_HEADER = "streamer.application"
SCHEMA_VERSION_HEADER = "streamer.schema_version"
# Raise it when a field is removed or changes its type. New fields keep the version.
SCHEMA_VERSION = 1

OutputHeaders = tuple[tuple[str, bytes], ...]
OutputRecord = tuple[bytes, bytes, OutputHeaders]  # key, value and headers

_encode_json = msgspec.json.Encoder().encode


class _WithPassthrough(ObjectPrediction, kw_only=True, gc=False):
    passthrough: msgspec.Raw


def build_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of a prediction record."""
    (_,), definitions = msgspec.json.schema_components([Prediction])
    member = definitions["ObjectPrediction"]
    member["required"].remove("p_values")  # absent under output.p_values = "none"
    member["properties"]["passthrough"] = {"type": "object"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$comment": f"{SCHEMA_VERSION_HEADER} {SCHEMA_VERSION}",
        **definitions.pop("Prediction"),
        "$defs": definitions,
    }


def build_prediction_records(result: StepResult, application: str) -> Iterator[list[OutputRecord]]:
    """Yield each prediction's records. A batch takes its first object's key and headers."""
    own_headers = _build_headers(result, application)
    mode = result.snapshot.settings.output.p_values
    for index, prediction in enumerate(result.predictions):
        key, headers, envelopes = (
            prediction.batch.encode(),
            own_headers,
            result.envelopes.get(index),
        )
        if envelopes and (first := envelopes[0]):
            key, headers = key if first.key is None else first.key, (*first.headers, *headers)
        if envelopes or mode != "all":
            prediction = _apply_output_settings(prediction, envelopes, mode)
        yield [(key, value, headers) for value in encode_prediction(prediction)]


def build_outcome_records(result: StepResult, application: str) -> list[OutputRecord]:
    headers = _build_headers(result, application)
    return [(outcome.id.encode(), _encode_json(outcome), headers) for outcome in result.outcomes]


def _build_headers(result: StepResult, application: str) -> OutputHeaders:
    if result.snapshot.settings.semantics < 2:
        return ()
    return (APPLICATION_HEADER, application.encode()), (
        SCHEMA_VERSION_HEADER,
        b"%d" % SCHEMA_VERSION,
    )


def _apply_output_settings(
    prediction: Prediction, envelopes: Sequence[Envelope | None] | None, mode: str
) -> Prediction:
    objects: list[ObjectPrediction] = []
    for index, member in enumerate(prediction.objects):
        changes: dict[str, Any] = {}
        if mode == "region":
            changes["p_values"] = {label: member.p_values[label] for label in member.region}
        elif mode == "none":
            changes["p_values"] = msgspec.UNSET
        if envelopes and (envelope := envelopes[index]) and envelope.passthrough:
            member = _WithPassthrough(
                **asdict(member), passthrough=msgspec.Raw(envelope.passthrough)
            )
        objects.append(replace(member, **changes))
    return replace(prediction, objects=objects)
