import pytest

from streamer.engine.events import Position
from streamer.files.export_schema import ExportHeader, ExportLine

STORED_FIELD_NAMES = {
    ExportHeader: "streamer_journal release semantics",
    ExportLine: "id label size_bytes retract features attributes batch batch_size quiet unreadable "
    "message time source tick settings end_of_input fit activated training_failed state "
    "more archive shard skipped calibrate label_revision envelope",
    Position: "topic partition offset",
}


@pytest.mark.parametrize("struct", STORED_FIELD_NAMES)
def test_stored_field_names_are_unchanged(struct):
    assert set(struct.__struct_encode_fields__) == set(STORED_FIELD_NAMES[struct].split())
