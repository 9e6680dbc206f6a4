"""Decodes Avro with a record's writer schema."""

import io
import json
from collections.abc import Callable
from typing import Any

import fastavro
from fastavro.schema import SchemaParseException


def compile_avro(schemas: list[tuple[str, str]]) -> Callable[[bytes], Any]:
    """`schemas` are reference names and definitions, with the record's own schema last."""
    *references, root = (json.loads(text, object_hook=_simplify_node) for _, text in schemas)
    # fastavro keeps referenced types only on a record, so a top-level union is wrapped in one.
    wrapper = {"type": "record", "name": "__Root", "fields": [{"name": "value", "type": root}]}
    named_types: dict[str, Any] = {}
    try:
        *_, parsed = [fastavro.parse_schema(each, named_types) for each in (*references, wrapper)]
    except (SchemaParseException, TypeError, AttributeError) as error:
        raise ValueError from error

    def decode_record(payload: bytes) -> Any:
        body = io.BytesIO(payload)
        decoded: Any = fastavro.schemaless_reader(body, parsed)
        if body.read(1):
            raise ValueError("bytes follow the record")
        return decoded["value"]

    return decode_record


def read_varint(body: io.BytesIO) -> int:
    """Read a zigzag-encoded integer."""
    value: Any = fastavro.schemaless_reader(body, "long")
    return int(value)


def _simplify_node(node: dict[str, Any]) -> dict[str, Any]:
    """Drop logical types but decimal, so that a UUID decodes as text and a timestamp as a number.

    Drop defaults too: a writer's are never used, and Java's client allows ill-typed ones.
    """
    node.pop("default", None)
    return {k: v for k, v in node.items() if k != "logicalType" or v == "decimal"}
