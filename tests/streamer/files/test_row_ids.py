import pytest

from tests.support.files import (
    format_json_lines,
    format_table,
    make_blobs,
    read_events,
    run_replay_command,
    write_file,
)

HEADER, *ROWS = format_table(*make_blobs(401)).splitlines()


def write_rows(directory, name, rows):
    return write_file(directory, "\n".join([HEADER, *rows]), name)


def read_ids(directory, content, name="data.csv", role="examples"):
    return [event.id for event in read_events(write_file(directory, content, name), role=role)]


@pytest.mark.parametrize(
    "rows",
    [ROWS, ROWS[-1:] + ROWS[:-1], ROWS[::-1], ROWS[150:]],
    ids=["appended", "prepended", "reordered", "overlapping"],
)
def test_a_second_version_of_a_file_teaches_each_row_once(tmp_path, rows):
    first, second = write_rows(tmp_path, "1.csv", ROWS[:400]), write_rows(tmp_path, "2.csv", rows)
    objects = write_file(tmp_path, format_table(*make_blobs(200, seed=1)), "objects.csv")
    summary, predictions = run_replay_command(
        tmp_path, "--learn", first, "--learn", second, objects
    )
    assert predictions[0]["examples_seen"] == 401
    assert summary["rejected"] == 0 and summary["batches"]["errors"] <= 20


def test_identical_rows_in_a_file_are_separate_examples(tmp_path):
    two = read_ids(tmp_path, "0.5,a\n0.5,a\n")
    four = read_ids(tmp_path, "0.5,b\n0.5,a\n0.5,a\n0.5,a\n")
    assert len(set(four)) == 4 and four[1:3] == two


def test_an_id_ignores_column_order_notation_and_file_format(tmp_path):
    expected = read_ids(tmp_path, "a,b,label\n1.50,2,x\n")
    assert read_ids(tmp_path, "label;b;a\nx;2,0;1,5\n") == expected
    line = format_json_lines({"features": {"b": 2, "a": 1.5}, "label": "x"})
    assert read_ids(tmp_path, line, "data.jsonl") == expected


def test_a_time_distinguishes_rows_of_two_files(tmp_path):
    ids = [read_ids(tmp_path, f"time,a,label\n2024-01-0{day},1.5,x\n") for day in (1, 2)]
    assert ids[0] != ids[1]


def test_an_unlabelled_row_is_predicted_even_if_another_file_has_it(tmp_path):
    lines = [format_json_lines(*[{"features": [1]}] * count) for count in (1, 2)]
    one, two = (read_ids(tmp_path, each, "data.jsonl", "objects") for each in lines)
    assert len({*one, *two}) == 3
