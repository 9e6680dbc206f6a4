"""Runs the review loop on fully labelled tables: python -m benchmarks.selective --data DIRECTORY

The first rows are learned as history. Of the others, the undecided ones and a share of the decided
ones get labels. Each seed shuffles the table, and draws another review sample.
"""

import argparse
import sys
from itertools import islice, product
from pathlib import Path

import numpy as np

from benchmarks.tables import format_markdown_table
from streamer.config.load import load_config
from streamer.engine.events import EndOfInput, ExampleArrived, LabelArrived, ObjectArrived
from streamer.files.read import FileOptions, FileSource
from streamer.replay.driver import ReplayDriver
from streamer.replay.review_loop import ReviewLoop
from streamer.report.collector import ResultCollector
from streamer.report.summary import build_summary

TABLES = ("adult", "covertype", "letter")


def convert_to_examples(events):
    """`events` alternate between an object and its label."""
    for event, label in zip(events[::2], events[1::2], strict=True):
        assert isinstance(event, ObjectArrived) and isinstance(label, LabelArrived)
        fields = event.id, event.time_ms, event.source, label.label, event.features, event.names
        yield ExampleArrived(*fields)


def run_loop(path, review_rate, seed, arguments, selection="auto"):
    """Return the summary, with the true rates under `review`."""
    overrides = [f"review.sample_rate={review_rate}", f"model.seed={seed}", *arguments.set]
    config = load_config(None, [*overrides, f"labels.selection={selection}"])
    with FileSource([path], config, FileOptions(shuffle=seed)) as source:
        rows = source.read_events()
        history = list(convert_to_examples(list(islice(rows, 2 * arguments.history))))
        events = [*history, *islice(rows, 2 * arguments.objects), EndOfInput()]
    loop, collector = ReviewLoop(review_rate), ResultCollector()
    for result in ReplayDriver(config).run(loop.filter_steps([(0, events)])):
        loop.add_result(result)
        collector.add(result)
    return build_summary(collector) | {"review": loop.build_summary()}


def format_row(summaries):
    truths = np.array([each["review"]["true_error_rate"] for each in summaries])
    estimates = [each["selection"] for each in summaries]
    estimate, coverage, type_coverage = "unknown", "", ""
    if not any(estimates):
        rows = [row for each in summaries for row in each["types"].values()]
        estimate = f"{sum(r['errors'] for r in rows) / sum(r['trials'] for r in rows):.1%}"
    elif all(each and each["interval"] for each in estimates):
        estimate = f"{np.mean([each['estimated_error_rate'] for each in estimates]):.1%}"
        coverage = count_covered(zip(estimates, truths, strict=True))
        type_coverage = count_covered(
            (row, each["review"]["true_error_rate_by_label"][name])
            for each in summaries
            for name, row in each["types"].items()
        )
    automated = np.mean([each["decisions"]["automated_share"] for each in summaries])
    truth = f"{truths.mean():.1%} ({truths.min():.1%} to {truths.max():.1%})"
    return len(summaries), truth, estimate, coverage, type_coverage, f"{automated:.0%}"


def count_covered(pairs):
    covered = [row["interval"][0] <= truth <= row["interval"][1] for row, truth in pairs]
    return f"{sum(covered)} of {len(covered)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has adult.csv.gz and the others")
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--rates", nargs="+", type=float, default=(0.05, 0))
    parser.add_argument("--selections", nargs="+", default=("auto", "complete"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--history", type=int, default=4000)
    parser.add_argument("--objects", type=int, default=16_000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments, rows = parser.parse_args(), []
    for table, rate, selection in product(arguments.tables, arguments.rates, arguments.selections):
        if not (path := arguments.data / f"{table}.csv.gz").exists():
            sys.exit(f"{path} doesn't exist")
        seeds = range(arguments.seeds)
        summaries = [run_loop(path, rate, seed, arguments, selection) for seed in seeds]
        rows.append((table, f"{rate:.0%}", selection, *format_row(summaries)))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = "table", "decided labelled", "labels.selection", "seeds", "true error (range)"
    coverage = "intervals that cover", "by type"
    print(format_markdown_table((*header, "reported", *coverage, "automated"), rows))


if __name__ == "__main__":
    main()
