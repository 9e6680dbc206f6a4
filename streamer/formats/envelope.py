"""Copies from an object's record what `[output]` passes on to its prediction."""

import codecs
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from streamer.engine.errors import RecordRejectedError
from streamer.engine.events import Envelope
from streamer.engine.settings import OutputSettings
from streamer.formats.record import replace_python_constants

MAX_ENVELOPE_BYTES = 64 * 2**10

# W3C Trace Context, Zipkin, Jaeger, Datadog and X-Ray. `baggage` is left out: it holds user data.
TRACE_HEADERS = frozenset(
    {"traceparent", "tracestate", "b3", "uber-trace-id", "x-amzn-trace-id"}
    | {f"x-b3-{name}" for name in ("traceid", "spanid", "parentspanid", "sampled", "flags")}
    | {f"x-datadog-{name}" for name in ("trace-id", "parent-id", "sampling-priority", "tags")}
)

_decode_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode_json = msgspec.json.Encoder(decimal_format="number", enc_hook=lambda x: x.tolist()).encode


def decode_raw_json(value: bytes) -> Mapping[str, Any]:
    """Keep each field's JSON text, so that no number is rounded or respelled."""
    return _decode_raw_fields(replace_python_constants(value.removeprefix(codecs.BOM_UTF8)))


class EnvelopeBuilder:
    def __init__(self, settings: OutputSettings) -> None:
        self._paths, self._keeps_key = settings.passthrough, settings.key == "input"
        self._header_names = TRACE_HEADERS | {name.lower() for name in settings.headers}
        self.is_configured = bool(self._paths or self._keeps_key)  # or else it needs headers

    def build_envelope(
        self,
        key: bytes | None,
        headers: Sequence[tuple[str, bytes | None]],
        decode_fields: Callable[[], Mapping[str, Any]],
    ) -> Envelope | None:
        kept = [(name, data or b"") for name, data in headers if name.lower() in self._header_names]
        key, passthrough = key if self._keeps_key else None, None
        if self._paths:
            fields = decode_fields()
            found = {path: _find_field(fields, path) for path in self._paths}
            passthrough = _encode_json({k: v for k, v in found.items() if v is not msgspec.UNSET})
        size = len(key or b"") + len(passthrough or b"") + sum(len(n) + len(d) for n, d in kept)
        if size > MAX_ENVELOPE_BYTES:
            message = f"the key, headers and fields that [output] copies have {size:,} bytes"
            raise RecordRejectedError(
                "too_large", f"{message}; the limit is {MAX_ENVELOPE_BYTES:,}"
            )
        return Envelope(key, kept, passthrough) if size else None


def _find_field(fields: Any, path: str) -> Any:
    """As in `[fields]`, a dot steps into a nested object. Return UNSET for an absent field."""
    if isinstance(fields, msgspec.Raw):
        with suppress(msgspec.DecodeError):
            fields = _decode_raw_fields(fields)
    if not isinstance(fields, Mapping):
        return msgspec.UNSET
    if path in fields:
        return fields[path]
    head, dot, rest = path.partition(".")
    return _find_field(fields.get(head), rest) if dot else msgspec.UNSET
