"""Only streamer/kafka/compat/ may use kafka-python's private API."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
COMPAT_DIRECTORY = ROOT / "streamer" / "kafka" / "compat"
PUBLIC_MODULES = {
    "kafka",
    "kafka.admin",
    "kafka.errors",
    "kafka.net.sasl.oauth",  # the documented base class of token providers
    "kafka.coordinator.assignors.sticky.sticky_assignor",  # a documented consumer setting
}
CLIENT_CLASSES = {"KafkaAdminClient", "KafkaConsumer", "KafkaProducer"}
COMPAT_CLASSES = {"AdminClient", "RecordConsumer", "Producer"}
NAMED_TUPLE_MEMBERS = {"_asdict", "_fields", "_make", "_replace"}


def find_private_uses(source):
    """List internal imports, subclasses of clients, and other objects' private attributes."""
    nodes = list(ast.walk(ast.parse(source)))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    kafka_modules = [module for module in modules if "kafka" in module.split(".")[:2]]
    if not kafka_modules:
        return []
    uses = [each for each in kafka_modules if each.startswith("kafka")]
    uses = [each for each in uses if each not in PUBLIC_MODULES]
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            bases = {ast.unparse(base).split(".")[-1] for base in node.bases}
            uses += bases & (CLIENT_CLASSES | COMPAT_CLASSES)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            is_private = node.attr.startswith("_") and not node.attr.endswith("__")
            if is_private and node.attr not in NAMED_TUPLE_MEMBERS:
                uses.append(node.attr)
    return uses


def test_no_module_outside_compat_uses_the_private_api():
    uses = {
        str(path.relative_to(ROOT)): found
        for package in ("conformal", "deploy", "streamer")
        for path in (ROOT / package).rglob("*.py")
        if COMPAT_DIRECTORY not in path.parents and (found := find_private_uses(path.read_text()))
    }
    assert uses == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from kafka.partitioner.default import murmur2", ["kafka.partitioner.default"]),
        ("import kafka.net.selector", ["kafka.net.selector"]),
        ("import kafka\nclass Patched(kafka.KafkaProducer): ...", ["KafkaProducer"]),
        ("from streamer.kafka import clients\nself._producer._sender.wakeup()", ["_sender"]),
        ("from kafka import KafkaProducer\nself._producer.flush()", []),
    ],
)
def test_each_kind_of_private_use_is_detected(source, expected):
    assert find_private_uses(source) == expected
