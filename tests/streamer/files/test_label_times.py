"""--label-time-column delivers each label at the time that its row gives."""

import pytest

from streamer.errors import StreamerError
from tests.support.files import get_features, read_events, run_replay_command, write_file

COLUMNS = {"label_time": "known"}


def format_timed_table(*rows):
    """Each row has an id, the day of its object, the day of its label, and the label."""
    lines = (
        f"{id_},2024-01-{day:02},{f'2024-01-{label_day:02}' if label_day else ''},0.5,{label}\n"
        for id_, day, label_day, label in rows
    )
    return "id,time,known,x,label\n" + "".join(lines)


def read_timed_events(directory, *rows, **options):
    return read_events(write_file(directory, format_timed_table(*rows)), columns=COLUMNS, **options)


def format_order(events):
    return " ".join(f"{type(event).__name__[0]}{event.id}" for event in events)


def test_labels_arrive_in_time_order_after_the_objects_up_to_their_time(tmp_path):
    rows = ("a", 1, 9, "y"), ("b", 2, 3, "y"), ("c", 3, 7, "n"), ("d", 4, None, "")
    events = read_timed_events(tmp_path, *rows, ("e", 5, 1, "y"))
    assert format_order(events) == "Oa Ob Oc Lb Od Oe Le Lc La"
    days = [1 + (event.time_ms - events[0].time_ms) // 86_400_000 for event in events]
    assert days == [1, 2, 3, 3, 4, 5, 5, 7, 9]


def test_a_labelled_row_without_a_label_time_is_rejected(tmp_path):
    events = read_timed_events(tmp_path, ("a", 1, 2, "y"), ("b", 1, None, "y"))
    assert [type(event).__name__[0] for event in events] == ["O", "U", "L"]
    assert "column 'known' holds nothing" in events[1].message


def test_a_numeric_label_time_has_its_own_unit_and_is_no_feature(tmp_path):
    path = write_file(tmp_path, "time,known,x,label\n1700000000000,1700000060,0.5,y\n")
    object_event, label = read_events(path, columns=COLUMNS)
    assert get_features(object_event) == [0.5]
    assert label.time_ms - object_event.time_ms == 60_000


def test_a_training_file_needs_no_label_times(tmp_path):
    history = write_file(tmp_path, "id,x,label\nh,0.5,y\n", "history.csv")
    events = read_timed_events(tmp_path, ("a", 1, 2, "y"), learn=[history])
    assert format_order(events) == "Eh Oa La"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("known,x,label\n2024-01-01,0.5,y\n", {}, "give --time-column"),
        ("time,x,label\n2024-01-01,0.5,y\n", {}, "--label-time-column names 'known'"),
        ("time,known,x,label\n2024-01-01,soon,0.5,y\n", {}, "column 'known' holds 'soon'"),
        (format_timed_table(("a", 1, 2, "y")), {"delay": 1}, "excludes --delay"),
        (format_timed_table(("a", 1, 2, "y")), {"shuffle": 0}, "--shuffle"),
    ],
)
def test_an_unusable_label_time_column_is_refused(tmp_path, content, options, message):
    with pytest.raises(StreamerError, match=message):
        read_events(write_file(tmp_path, content), columns=COLUMNS, **options)


def test_replay_predicts_from_the_labels_known_at_each_time(tmp_path):
    rows = [(f"r{day}", day, day + 2, "yn"[day % 2]) for day in range(1, 7)]
    path = write_file(tmp_path, format_timed_table(*rows))
    summary, predictions = run_replay_command(tmp_path, path, "--label-time-column", "known")
    assert [each["examples_seen"] for each in predictions] == [0, 0, 0, 1, 2, 3]
    assert sum(each["trials"] for each in summary["examples"].values()) == 6
