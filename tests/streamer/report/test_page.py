import pickle
from html.parser import HTMLParser

import pytest

from streamer.config.load import load_config
from streamer.files.read import split_into_steps
from streamer.replay.driver import ReplayDriver
from streamer.report.collector import ResultCollector
from streamer.report.formatting import format_interval
from tests.support.files import (
    format_json_lines,
    format_table,
    make_blobs,
    read_events,
    run_replay_command,
    write_file,
)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())


def replay_with_report(tmp_path, path, *arguments):
    summary, _ = run_replay_command(
        tmp_path, path, "--report", tmp_path / "report.html", *arguments
    )
    return summary, Page(tmp_path / "report.html")


def test_the_report_has_the_summarys_figures_and_no_external_resources(tmp_path):
    features, labels = make_blobs(600)
    labels[450:] = [""] * 150
    secret = "--set", "input.registry_token=sesame"
    summary, page = replay_with_report(
        tmp_path, write_file(tmp_path, format_table(features, labels)), *secret
    )
    row, index = summary["types"]["dog"], page.texts.index("dog")
    rate = f"{row['errors'] / row['trials']:.2%}"
    expected = [
        str(row["trials"]),
        str(row["errors"]),
        rate,
        format_interval(row["interval"]),
        "5.00%",
        f"{row['tail']:.3f}",
    ]
    assert page.texts[index + 1 : index + 7] == expected
    assert page.texts[page.texts.index("of them labelled") - 1] == "75.00%"
    assert "Every type is within noise of its level, or below it" in page.texts
    assert "model.significance = 0.05" in page.texts
    assert page.tags.count("svg") == 9 + len(summary["types"])
    assert all(
        value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src"))
    )
    assert "sesame" not in "".join(page.texts)


def test_user_text_is_escaped(tmp_path):
    labels = ["<script>alert(1)</script>", "</svg><img src=x onerror=y>", "$\\bad{$ {{ 7*7 }} 猫"]
    path = write_file(
        tmp_path, format_table(*make_blobs(40, labels=labels)) + "<u>,1,1,x\n", "<marquee>.csv"
    )
    _, page = replay_with_report(tmp_path, path)
    assert not {"script", "img", "marquee", "u"} & set(page.tags)
    assert {*labels, "Replay of <marquee>.csv"} <= set(page.texts)


def test_a_run_without_labels_reports_unknown_calibration(tmp_path):
    _, page = replay_with_report(
        tmp_path, write_file(tmp_path, format_json_lines({"features": [1]}), "one.jsonl")
    )
    assert "Calibration is unknown" in page.texts


@pytest.mark.chaos
def test_the_collectors_memory_does_not_grow_with_the_stream(tmp_path):
    def measure_collected_bytes(row_count):
        events = read_events(write_file(tmp_path, format_table(*make_blobs(row_count))))
        collector = ResultCollector(with_charts=True)
        for result in ReplayDriver(load_config()).run(split_into_steps(events)):
            collector.add(result)
        return len(pickle.dumps(collector))

    assert measure_collected_bytes(9_600) < 1.2 * measure_collected_bytes(1_200)
