import gzip

import pytest

from streamer.errors import StreamerError
from streamer.files.lines import MAX_LINE_LENGTH
from tests.support.files import format_json_lines, read_events, write_file


@pytest.fixture
def read_content(tmp_path):
    return lambda content, **options: read_events(
        write_file(tmp_path, content, "events"), **options
    )


def test_a_label_makes_an_example_and_its_absence_an_object(read_content):
    events = read_content(
        format_json_lines(
            {"id": "a", "features": [1], "label": None},
            {"id": "a", "label": 0},
            {"features": [2], "label": False},
            {"id": "a", "retract": True},
        )
    )
    event_types = [type(event).__name__.removesuffix("Arrived") for event in events]
    assert event_types == ["Object", "Label", "Example", "Retraction"]


def test_any_invalid_line_is_rejected_with_its_line_number(read_content):
    events = read_content(
        b'// note\n{"features": [1]}\n\n{"features": [1\n{"id": "\xff"}\n{"features": [2]}'
    )
    assert [(event.source, getattr(event, "reason", None)) for event in events] == [
        ("events, line 1", "malformed"),
        ("events, line 2", None),
        ("events, line 4", "malformed"),
        ("events, line 5", "malformed"),
        ("events, line 6", None),
    ]


def test_generated_ids_ignore_compression_bom_and_line_endings(read_content):
    clean = format_json_lines({"features": [1]}, {"features": [1]})
    compressed = gzip.compress(("\ufeff" + clean.replace("\n", "\r\n\r\n")).encode())
    ids = [event.id for event in read_content(clean)]
    assert ids == [event.id for event in read_content(compressed)] and len(set(ids)) == 2


@pytest.mark.parametrize(
    "time",
    [
        1_700_000_000_500,
        1_700_000_000.5,
        1_700_000_000_500_000,
        1_700_000_000_500_000_000,
        "1700000000500",
        "2023-11-14T22:13:20.5Z",
        "2023-11-14 22:13:20.500",
        "2023-11-15T03:43:20.5+0530",
    ],
)
def test_a_timestamp_is_parsed_and_inherited_by_the_next_event(read_content, time):
    events = read_content(format_json_lines({"features": [1], "time": time}, {"features": [2]}))
    assert [event.time_ms for event in events] == [1_700_000_000_500] * 2


def test_small_times_are_milliseconds_throughout_the_file(read_content):
    events = read_content(
        format_json_lines(*({"features": [1], "time": time} for time in (0, 5_000, 10**9)))
    )
    assert [event.time_ms for event in events] == [0, 5_000, 10**9]


@pytest.mark.parametrize("time", ["01/02/2024", True, [], -1, 10**400, "nan", "1969-01-01"])
def test_an_ambiguous_or_invalid_timestamp_is_rejected(read_content, time):
    (event,) = read_content(format_json_lines({"features": [1], "time": time}))
    assert event.reason == "bad_field" and "time must" in event.message


def test_decomposed_accents_are_normalized(read_content):
    (event,) = read_content(
        format_json_lines({"features": [1], "label": "e\u0301", "attributes": {"a": "e\u0301"}})
    )
    assert (event.label, event.attributes) == ("é", {"a": "é"})


def test_fields_are_renamed_in_files_too(read_content):
    settings = "fields.features=x.v", "fields.time=at"
    (event,) = read_content(format_json_lines({"x": {"v": [1]}, "at": 7}), settings=settings)
    assert (event.time_ms, len(event.features)) == (7, 4)


@pytest.mark.parametrize("content", ['[{"features": [1]}]', '[\n {"features": [1]}\n]'])
def test_a_json_array_is_refused_with_a_conversion_hint(read_content, content):
    with pytest.raises(StreamerError, match="line 1: JSON must have one event a line"):
        read_content(content)


@pytest.mark.parametrize("options", [{"columns": {"label": "y"}}, {"delay": 3}])
def test_an_inapplicable_option_is_refused(read_content, options):
    with pytest.raises(StreamerError, match=r"no columns|for tables"):
        read_content(format_json_lines({"features": [1], "label": 1}), **options)


def test_a_line_above_the_length_limit_is_refused(read_content):
    with pytest.raises(StreamerError, match=f"line 2: longer than {MAX_LINE_LENGTH:,}"):
        read_content(format_json_lines({"features": [1]}, {"id": "x" * MAX_LINE_LENGTH}))
