"""The `label_revision` column of a table."""

from streamer.engine.events import LabelArrived, ObjectArrived, UnreadableArrived
from tests.support.files import read_events, run_replay_command, write_file

HEADER = "id,x,label,label_revision\n"


def test_the_column_gives_revisions_and_is_no_feature(tmp_path):
    path = write_file(tmp_path, HEADER + "a,0.5,cat,\nb,1.5,dog,2.0\nc,2.5,cat,NA\nd,3.5,dog,1.5\n")
    events = read_events(path)
    assert {each.names for each in events if isinstance(each, ObjectArrived)} == {("x",)}
    assert [each.label_revision for each in events if isinstance(each, LabelArrived)] == [0, 2, 0]
    (rejected,) = [each for each in events if isinstance(each, UnreadableArrived)]
    assert rejected.reason == "bad_field" and "label_revision" in rejected.message


def test_a_row_returns_to_an_earlier_label_only_with_a_revision(tmp_path):
    path = write_file(tmp_path, HEADER + "a,0.5,cat,\na,0.5,dog,\na,0.5,cat,\na,0.5,cat,1\n")
    summary, _ = run_replay_command(tmp_path, path)
    assert (summary["rejected"], summary["counts"]["corrections"]) == (1, 2)
