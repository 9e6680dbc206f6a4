from types import SimpleNamespace

import numpy as np
import pytest

from streamer.audit.findings import Findings
from streamer.audit.input_verifier import InputVerifier
from streamer.config.load import load_config
from streamer.engine.events import ObjectArrived, Position
from streamer.kafka.inputs import compute_decoding_hash
from streamer.kafka.records import Record


@pytest.mark.parametrize(
    ("semantics", "journaled_id", "is_equal"),
    [(1, '"a"', True), (1, '"b"', False), (2, "a", True), (2, '"a"', False)],
)
def test_a_key_is_compared_as_the_steps_semantics_read_it(semantics, journaled_id, is_equal):
    config, findings = load_config(None, ["fields.id=@key"]), Findings()
    verifier = InputVerifier(SimpleNamespace(settings=config.kafka), config, None, findings)
    record = Record("objects", 0, 0, 0, b'"a"', b'{"features": [1]}', [], 0)
    journaled = ObjectArrived(journaled_id, 0, Position("objects", 0, 0), np.float32(1).tobytes())
    step = SimpleNamespace(
        semantics=semantics, decoding=compute_decoding_hash(config), written_ms=0
    )
    verifier._verify_record(record, journaled, step)
    assert (findings.checked_counts["inputs"], bool(findings.differences)) == (
        is_equal,
        not is_equal,
    )
