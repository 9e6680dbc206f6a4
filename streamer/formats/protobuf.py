"""Decodes Protobuf with descriptors from the Schema Registry. It needs the `protobuf` extra."""

import base64
import importlib
import io
import re
from collections.abc import Callable
from typing import Any

from google.protobuf import json_format, message_factory, text_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from streamer.formats.avro import read_varint
from streamer.formats.connect import build_decimal

_DECIMAL = "confluent.type.Decimal"

# The registry lists no reference for Confluent's own files. meta.proto declares only options.
_CONFLUENT_FILES = {
    "confluent/meta.proto": "",
    "confluent/type/decimal.proto": """
        package: "confluent.type" syntax: "proto3"
        message_type {
            name: "Decimal"
            field { name: "value" number: 1 type: TYPE_BYTES }
            field { name: "scale" number: 3 type: TYPE_INT32 }
        }""",
}


def compile_protobuf(schemas: list[tuple[str, str]]) -> Callable[[bytes], Any]:
    """`schemas` are import names and base64 descriptors, with the record's own schema last."""
    pool = DescriptorPool()
    try:
        for name, schema in schemas:
            file = FileDescriptorProto.FromString(base64.b64decode(schema, validate=True))
            file.name = name
            _add_file(pool, file)
    except (DecodeError, TypeError, ImportError) as error:
        raise ValueError from error
    root = pool.FindFileByName(file.name)

    def decode_message(payload: bytes) -> Any:
        body = io.BytesIO(payload)
        indexes = [read_varint(body) for _ in range(read_varint(body))] or [0]
        if min(indexes) < 0:
            raise ValueError("a message index is negative")
        descriptor = root.message_types_by_name[file.message_type[indexes[0]].name]
        for index in indexes[1:]:
            descriptor = descriptor.nested_types[index]
        try:
            message = message_factory.GetMessageClass(descriptor).FromString(body.read())
        except DecodeError as error:
            raise ValueError from error
        if _is_union(descriptor) and (branch := message.WhichOneof(descriptor.oneofs[0].name)):
            message = getattr(message, branch)
        return _convert_message(message)

    return decode_message


def _add_file(pool: DescriptorPool, file: FileDescriptorProto) -> None:
    for name in file.dependency:
        try:
            pool.FindFileByName(name)
        except KeyError:
            _add_file(pool, _load_builtin_file(name))
    pool.Add(file)


def _load_builtin_file(name: str) -> FileDescriptorProto:
    if name in _CONFLUENT_FILES:
        return text_format.Parse(_CONFLUENT_FILES[name], FileDescriptorProto(name=name))
    if not (match := re.fullmatch(r"google/(protobuf|type)/(\w+)\.proto", name)):
        raise ValueError("an import has no reference")
    module = importlib.import_module(f"google.{match[1]}.{match[2]}_pb2")
    return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)


def _is_union(descriptor: Descriptor) -> bool:
    """Several event types share a topic through a message that is one `oneof` of messages."""
    fields = descriptor.fields
    return (
        len(descriptor.oneofs) == 1
        and len(fields) > 1
        and all(field.containing_oneof and field.message_type for field in fields)
    )


def _convert_message(message: Any) -> Any:
    descriptor = message.DESCRIPTOR
    if descriptor.full_name == _DECIMAL:
        return build_decimal(message.value, message.scale)
    if descriptor.full_name in ("google.protobuf.Timestamp", "google.protobuf.Duration"):
        return message.seconds * 1000 + message.nanos // 1_000_000
    if descriptor.file.name == "google/protobuf/wrappers.proto":
        return message.value
    if descriptor.file.name == "google/protobuf/struct.proto":
        return json_format.MessageToDict(message)
    return {field.name: _convert_field(message, field) for field in descriptor.fields}


def _convert_field(message: Any, field: FieldDescriptor) -> Any:
    """Protobuf can't tell an empty string or list from an absent one, so both are None."""
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        item_field = field.message_type.fields_by_name["value"]
        return {str(key): _convert_value(value[key], item_field) for key in sorted(value)} or None
    if field.is_repeated:
        is_scalar = not (field.message_type or field.enum_type)
        return (list(value) if is_scalar else [_convert_value(v, field) for v in value]) or None
    is_absent = not message.HasField(field.name) if field.has_presence else value in ("", b"")
    return None if is_absent else _convert_value(value, field)


def _convert_value(value: Any, field: FieldDescriptor) -> Any:
    if field.message_type:
        return _convert_message(value)
    if field.enum_type and (symbol := field.enum_type.values_by_number.get(value)):
        return None if value == 0 and symbol.name.endswith("UNSPECIFIED") else symbol.name
    return value
