"""Tables with text, missing cells, ids and times, in CSV, Parquet and Arrow."""

import datetime
import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamer.engine.events import ObjectArrived, UnreadableArrived
from streamer.errors import StreamerError
from tests.support.files import (
    format_json_lines,
    get_features,
    read_events,
    run_cli,
    run_replay_command,
    write_file,
)

FRAME = pd.DataFrame(
    {
        "time": pd.date_range("2026-01-01", periods=3, tz="Europe/Oslo"),
        "amount": np.array([0.1, np.nan, 7], np.float32),
        "first": [True, False, True],
        "channel": pd.Categorical(["web", None, "shop"]),
        "label": [1, 0, 1],
    },
    index=[5, 3, 8],
)


def write_ipc(path, open_writer):
    table = pa.Table.from_pandas(FRAME)
    with open_writer(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def read_objects(path, **options):
    return [event for event in read_events(path, **options) if isinstance(event, ObjectArrived)]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: FRAME.to_parquet(path, row_group_size=2),
        lambda path: path.write_bytes(gzip.compress(FRAME.to_parquet())),
        lambda path: write_ipc(path, pa.ipc.new_file),
        lambda path: write_ipc(path, pa.ipc.new_stream),
    ],
)
def test_parquet_and_arrow_give_the_events_of_the_same_csv(tmp_path, write):
    write(tmp_path / "table")
    events, expected = (
        read_events(tmp_path / "table"),
        read_events(write_file(tmp_path, FRAME.to_csv())),
    )
    assert events[0].source == "table, row 1"
    for event in (*events, *expected):
        event.source = ""
    assert events == expected
    assert (events[0].names, events[0].categories) == (
        ("amount", "channel", "first"),
        {"channel": "web"},
    )


def test_a_parquet_list_or_struct_named_features_is_read_as_in_an_event(tmp_path):
    path = tmp_path / "table.parquet"
    pq.write_table(pa.table({"features": [[2.0, 1.0], [3.0]], "raw": [b"\xff", b""]}), path)
    first, second = read_events(path, columns={"no_labels": True})
    assert (first.names, get_features(first)) == (None, [2, 1])
    assert isinstance(second, UnreadableArrived)
    pq.write_table(pa.table({"features": [{"b": 2, "a": "x"}], "label": ["y"]}), path)
    assert read_objects(path)[0].names == ("a", "b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FRAME.to_parquet()[:-20], "can't be read as Parquet"),
        (FRAME[:0].to_parquet(), "has no rows"),
        (
            b"% sensors\r\n\r\n@RELATION s\r\n@data\r\n1,2,a\r\n",
            "Weka ARFF file, which is unsupported",
        ),
        (b"PK\x03\x04\0\0", "Excel workbook, which is unsupported"),
        ("a,is_fraud,shop\n" + "0.5,0,x\n0.7,1,y\n" * 9, "column 'is_fraud' or column 'shop'"),
        (
            "a,shop,b\n" + "0.5,x,0.1\n0.7,y,0.2\n" * 9,
            "could be column 'shop': give --label-column",
        ),
        ("Time,a,label\n0,1,x\n3,2,y\n9,2,y\n", "--feature-column, --time-column or"),
        ('a,b,label\n5.5,1,x\n"2,999.33",1,y\n"1,000.10",2,x\n', "such as '2,999.33'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_unsupported_or_ambiguous_file_gets_a_message(tmp_path, content, message):
    with pytest.raises(StreamerError, match=message):
        read_events(write_file(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "options", "names"),
    [
        ("Time,a,label\n14,1,x\n3,2,y\n", {}, ("Time", "a")),
        ("Time,a,label\n3,1,x\n14,2,y\n", {"columns": {"features": ("Time",)}}, ("Time", "a")),
        ("time,a,label\n1700000009,1,x\n1700000000,2,y\n", {}, ("a",)),
        ("label_time,day,a,label\n5,2026-01-01,1,x\n", {}, ("a",)),
        ("new,shop,is_fraud\n0,x,1\n1,y,0\n", {}, ("new", "shop")),
        ("cap,odour,class\nflat,none,e\nbell,foul,p\n", {}, ("cap", "odour")),
        ("cap,odour,y\nflat,none,e\nbell,foul,p\n", {}, ("cap", "odour")),
        ("a,deck,label\n" + "1,1st,x\n2,2nd,y\n" * 20, {}, ("a", "deck")),
        ("a,mail,label\n" + "".join(f"0.5,u{i}@x,y\n" for i in range(100)), {}, ("a",)),
        ("a,shop\n0.5,x\n0.7,y\n", {"role": "objects"}, ("a", "shop")),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_the_features_are_chosen(tmp_path, content, options, names):
    assert read_objects(write_file(tmp_path, content), **options)[0].names == names


def test_a_row_and_an_event_with_the_same_values_are_alike(tmp_path):
    cells = ["", "n/a", "1_2", "TRUE", "007", "A/5 21171", str(datetime.time(9))]
    table = "a,b,label\n" + "".join(f"1,{cell},x\n" for cell in cells)
    lines = format_json_lines(*({"features": {"a": 1, "b": cell}} for cell in cells))
    rows, events = (
        read_objects(write_file(tmp_path, table)),
        read_objects(write_file(tmp_path, lines)),
    )
    assert [row.features for row in rows] == [event.features for event in events] != []


def test_an_id_column_changes_no_prediction_and_the_features_are_listed(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"customer_id": rng.integers(10**7, size=150), "a": rng.normal(size=150)})
    frame["label"] = frame["a"] > 0
    path = write_file(tmp_path, frame.to_csv(index=False))
    with_id, without_id = (
        [each["objects"][0]["p_values"] for each in run_replay_command(tmp_path, path, *options)[1]]
        for options in ((), ("--ignore-column", "customer_id"))
    )
    assert with_id == without_id
    assert "2 features: 'customer_id', 'a'" in run_cli("replay", path).stderr


def test_the_summary_has_missing_shares_and_names_text_among_numbers(tmp_path):
    path = write_file(tmp_path, "a,b,label\n" + "1,,x\n2,5,y\n3,6,x\n4,oops,y\n" * 5)
    summary, _ = run_replay_command(tmp_path, path, "--report", tmp_path / "report.html")
    assert summary["features"]["b"] == {
        "missing_share": 0.25,
        "category_share": 0.25,
        "number_share": 0.5,
        "status": "used",
    }
    assert "Missing values: 'b' 25%." in summary["advice"]
    assert "'b' are text among numbers" in summary["advice"][0]
    assert "2 named features" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("labels", "has_hint"), [("[0,1]", True), ("[1,0]", False)])
def test_probabilities_in_another_order_get_a_hint(tmp_path, labels, has_hint):
    examples = [{"features": [0.9, 0.1], "label": 1}, {"features": [0.2, 0.8], "label": 0}] * 20
    path = write_file(tmp_path, format_json_lines(*examples))
    settings = "--set", "model.measure=lac", "--set", f"model.labels={labels}"
    advice = " ".join(run_replay_command(tmp_path, path, *settings)[0]["advice"])
    assert ("best as ['1', '0']" in advice) == has_hint


def test_a_later_table_must_have_the_first_tables_features(tmp_path):
    first = write_file(tmp_path, "a,shop,label\n-,-,\n1,x,y\n", "first.csv")
    assert len(read_objects(first)) == 1
    with pytest.raises(StreamerError, match="no column 'shop', which is a feature of the first"):
        read_events(write_file(tmp_path, "a,Shop,label\n1,x,y\n"), learn=[first])
