import gzip
import re
from collections import Counter

import pytest

from streamer.engine.events import LabelArrived, ObjectArrived, UnreadableArrived
from streamer.errors import StreamerError
from tests.support.files import get_features, read_events, write_file

CLEAN = "width,mass,kind\n1.5,-2,café\n0.25,1000,dog\n3,4.5,café\n"
ROWS = [([-2, 1.5], "café"), ([1000, 0.25], "dog"), ([4.5, 3], "café")]  # names are sorted


def extract_rows(events):
    labels = {event.id: event.label for event in events if isinstance(event, LabelArrived)}
    return [
        (get_features(event), labels.get(event.id))
        if isinstance(event, ObjectArrived)
        else event.message
        for event in events
        if not isinstance(event, LabelArrived)
    ]


@pytest.fixture
def read_content(tmp_path):
    return lambda content, **options: read_events(write_file(tmp_path, content), **options)


SAME_TEXT_VARIANTS = {
    "gzip": gzip.compress(CLEAN.encode()),
    "byte-order mark": f"\ufeff{CLEAN}",
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "empty lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
}
FORMAT_VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "spaces around cells": CLEAN.replace(",", " , "),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": CLEAN.replace("\n", ",\n").replace("kind,", "kind"),
    "rows of separators": CLEAN + ",,\n,,\n",
    "title": f"Animals, 2024\n\n{CLEAN}",
    "padded title": f"Animals,,\n,,\n{CLEAN}",
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "units row": CLEAN.replace("kind\n", "kind\ncm,kg,\n"),
    "NumPy's header": f"# {CLEAN}",
    "data frame's index": ",width,mass,kind\n0,1.5,-2,café\n1,0.25,1000,dog\n2,3,4.5,café\n",
    "other column order": "kind,mass,width\ncafé,-2,1.5\ndog,1e3,.25\ncafé,4.5,+3\n",
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "typographic minus": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("name", SAME_TEXT_VARIANTS)
def test_line_endings_and_compression_change_neither_rows_nor_ids(read_content, name):
    events = read_content(SAME_TEXT_VARIANTS[name])
    assert extract_rows(events) == ROWS
    assert [event.id for event in events] == [event.id for event in read_content(CLEAN)]


@pytest.mark.parametrize("name", FORMAT_VARIANTS)
def test_format_variants_give_the_same_rows(read_content, name):
    events = read_content(FORMAT_VARIANTS[name], columns={"label": "kind"})
    assert extract_rows(events) == ROWS
    assert events[0].names == ("mass", "width")


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("6.0000 -1.0 0.5 \n5.0000 0.2 0.1 \n", ["6", "5"]),
        ("0.7,0,1,0.1,3,\n0.2,1,0,0.2,2,\n", ["3", "2"]),
        ("6.000000000000000000e+00,0.5\n1.200000000000000000e+01,0.1\n", ["6", "12"]),
        ("x,Label,z\n1,007,2\n3,1.10,4\n", ["007", "1.10"]),
        ("x,diagnosis,z\n0.1,M,0.2\n0.3,NA,0.4\n", ["M", None]),
        ("x,class\n1,True\n2,FALSE\n", ["true", "false"]),
        ("0,1,2,3\n0.1,0.2,0.3,1\n0.4,0.5,0.6,0\n", ["1", "0"]),
        ("400,402,target\n0.1,0.2,1\n0.3,0.4,NA\n0.5,0.6,\n", ["1", None, None]),
    ],
)
def test_an_unambiguous_label_column_is_inferred(read_content, content, labels):
    assert [label for _, label in extract_rows(read_content(content))] == labels


def test_columns_are_chosen_by_name_or_index(read_content):
    content = "key,when,site,junk,x,y\nk1,2024-01-01 01:00+01:00,7.0,9,0.5,1\n"
    columns = {"id": "KEY", "time": "1", "attributes": ("place=site",), "ignored": ("junk",)}
    event, label = read_content(content, columns=columns | {"label": "-1"})
    assert (event.id, event.time_ms, event.attributes) == ("k1", 1_704_067_200_000, {"place": "7"})
    assert (event.names, get_features(event), label.label) == (("x",), [0.5], "1")


def test_the_configuration_names_columns_too(read_content):
    content = "z,site,a,extra,y\n1,3,2,9,0\n"
    settings = 'model.taxonomy=["attribute:site"]', 'model.features=["z", "a"]', "fields.label=y"
    event, _ = read_content(content, settings=settings)
    assert (event.attributes, event.names, get_features(event)) == (
        {"site": "3"},
        ("a", "z"),
        [2, 1],
    )


def test_a_declared_count_keeps_features_in_the_order_of_the_columns(read_content):
    event, _ = read_content("z,a,label\n1,2,x\n", settings=["model.features=2"])
    assert (event.names, get_features(event)) == (None, [1, 2])


def test_booleans_are_features(read_content):
    assert extract_rows(read_content("a,b,label\nTrue,2,x\nFalse,3,y\n")) == [
        ([1, 2], "x"),
        ([0, 3], "y"),
    ]


def test_a_later_table_may_lack_the_label(tmp_path):
    training_path = write_file(tmp_path, "0.5,1,a\n0.25,2,b\n", "training.csv")
    events = read_events(write_file(tmp_path, "0.5,1\n0.25,2\n"), learn=[training_path])
    assert extract_rows(events[2:]) == [([0.5, 1], None), ([0.25, 2], None)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,inf,dog", "feature 'mass' is infinite"),
        ("width,mass,kind", "repeats the header"),
        ("Source: the zoo,,", "only a remark"),
        ("1,1e39,dog", "float32"),
        ('1,"1,234",dog', "holds '1,234'"),
        ("1,dog", "the row has 2 cells, expected 3"),
        ("1,2,dog,4", "the row has 4 cells, expected 3"),
        ("Total,1002.5,", "totals"),
    ],
)
def test_an_invalid_row_is_rejected_with_its_line_and_the_rest_is_read(read_content, row, cause):
    events = read_content(CLEAN.replace("\n0.25", f"\n\n{row}\n0.25"), columns={"label": "kind"})
    (rejected,) = [event for event in events if isinstance(event, UnreadableArrived)]
    assert rejected.source == "data.csv, line 4" and cause in rejected.message
    assert [row for row in extract_rows(events) if row != rejected.message] == ROWS


def test_an_invalid_first_row_is_not_parsed_as_a_header(read_content):
    rows = extract_rows(read_content("oops,0.2,0.1,1\n0.5,0.2,0.1,2\n0.5,0.2,0.1,1\n"))
    assert "'oops'" in rows[0] and len(rows) == 3


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("", {}, "data.csv is empty"),
        ("a,b,label\n", {}, "no rows of plain numbers"),
        ("1,0.5,0\n0,0.7,1\n", {}, "could be column 0 or column 2: give --label-column"),
        ("0.1,0.5\n0.2,0.7\n", {}, "can't infer the label"),
        (CLEAN, {"label": "sort"}, "the header has 'width', 'mass', 'kind'"),
        (CLEAN, {"label": "3"}, "the columns are 0 to 2"),
        (CLEAN, {"label": "kind", "id": "kind"}, "already assigned"),
        ("a,a,label\n1,2,x\n", {}, "2 columns are named 'a'"),
        ("a,b,label\n1,$5,x\n2,$6,y\n", {}, "column 'b' has values such as '\\$5'"),
        ("a;b;label\n1;1,234;x\n2;5,678;y\n", {}, "such as '1,234'"),
        ("a,b,label\n1,0.5,0.1,x\n2,0.6,0.2,y\n", {}, "line 1: the header names 3 columns"),
        ('a,label\n1,x\n2,"y\n3,z\n', {}, "line 3: unbalanced quote"),
        ("time,a,label\n01/02/2024,1,x\n", {}, "holds '01/02/2024', but time must be ISO"),
        ("time,a,label\n45365.5,1,x\n", {}, "spreadsheet serial date"),
        (CLEAN.encode("cp1252"), {}, "line 2: not utf-8 text"),
        (CLEAN.encode("utf-16"), {}, "line 1: not utf-8 text"),
        (gzip.compress(CLEAN.encode())[:-9], {}, "can't be read"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_ambiguous_or_corrupt_table_is_refused_with_the_cause(
    read_content, content, columns, message
):
    with pytest.raises(StreamerError, match=message):
        read_content(content, columns=columns)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_encoding_option_is_applied(read_content, encoding):
    assert extract_rows(read_content(CLEAN.encode(encoding), encoding=encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "row_count", "feature_count", "labels"),
    [
        ("zip.train.gz", 7_291, 256, "0123456789"),
        ("zip.test.gz", 2_007, 256, "0123456789"),
        ("ann-train.data", 3_772, 21, "123"),
        ("ann-test.data", 3_428, 21, "123"),
    ],
)
def test_the_papers_data_sets_are_read_unmodified(
    data_directory, name, row_count, feature_count, labels
):
    rows = extract_rows(read_events(data_directory / name))
    assert Counter(len(row) for row, _ in rows) == {feature_count: row_count}
    assert {label for _, label in rows} == set(labels)
