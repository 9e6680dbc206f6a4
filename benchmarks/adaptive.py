"""Compares adaptive levels with their peers on real streams: python -m benchmarks.adaptive

Each stream is replayed once for each scenario. Our figures are those of the published regions, and
every peer thresholds the p-values that the same replay published.
"""

import argparse
import sys
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from conformalopt import ConformalPredictor

from benchmarks.tables import format_markdown_table
from streamer.config.load import load_config
from streamer.files.columns import ColumnOptions
from streamer.files.read import FileOptions, FileSource
from streamer.replay.driver import ReplayDriver
from streamer.report.binomial import NOISE_LEVEL, compute_binomial_tail

STREAMS = ("elec2", "weather", "bank_marketing", "rialto", "insects", "flights")
LEVEL, DELAY, WINDOW = 0.05, 500, 500
ACI_STEP_SIZES = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02)
# The rate's schedule, the rate, and the autoregressive order. A fixed rate at order 0 is ACI.
TRACKER_SETTINGS = [
    *product(["decaying"], (0.01, 0.03, 0.1, 0.3), (0, 2)),
    *product(["fixed"], (0.0002, 0.0005, 0.002), (2,)),
]


class Replay(NamedTuple):
    p_values: np.ndarray  # [object, label]; NaN for a label that is unknown or provisional
    members: np.ndarray  # [object, label]
    labels: np.ndarray
    delay: int

    def list_errors(self, members):
        """Return each class's errors in order, without those on labels without a guarantee."""
        truth = np.arange(len(self.labels)), self.labels
        errors, known = ~members[truth], ~np.isnan(self.p_values[truth])
        return [errors[known & (self.labels == label)] for label in range(members.shape[1])]

    def compute_scores(self, members):
        """Return the worst class's error and the worst window's in %, and false labels a region."""
        errors = self.list_errors(members)
        windows = [np.convolve(e, np.ones(WINDOW), "valid") for e in errors if len(e) >= WINDOW]
        true_count = members[np.arange(len(members)), self.labels].sum()
        return (
            100 * max(each.mean() for each in errors),
            100 * max(each.max() for each in windows) / WINDOW,
            (members.sum() - true_count) / len(members),
        )


def replay_stream(path, overrides, delay=0, shuffle=None):
    config = load_config(None, overrides)
    columns = ColumnOptions(ignored=("label_time",) if path.name.startswith("flights") else ())
    objects, label_by_id = [], {}
    with FileSource([path], config, FileOptions(columns, shuffle=shuffle, delay=delay)) as source:
        for result in ReplayDriver(config).run(source.read_steps()):
            if result.rejections:
                sys.exit(f"{path}: {result.rejections[0].message}")
            objects += [each for prediction in result.predictions for each in prediction.objects]
            label_by_id |= {outcome.id: outcome.label for outcome in result.outcomes}
    names, labels = np.unique([label_by_id[each.id] for each in objects], return_inverse=True)
    names = names.tolist()
    p_values = np.array([[each.p_values.get(name, np.nan) for name in names] for each in objects])
    members = np.array([[name in each.region for name in names] for each in objects])
    p_values[np.array([[name in each.provisional for name in names] for each in objects])] = np.nan
    return Replay(p_values, members, labels, delay)


def run_peer(replay, create_tracker):
    """Run a tracker for each class: a generator that is sent (level, p), and yields levels."""
    members = np.zeros_like(replay.members)
    for label, p_values in enumerate(replay.p_values.T):
        rows = np.flatnonzero((replay.labels == label) & ~np.isnan(p_values))
        update_counts = np.searchsorted(rows + replay.delay, np.arange(len(p_values)))
        tracker = create_tracker()
        levels = [next(tracker)]
        for count, p_value in zip(update_counts[rows], p_values[rows], strict=True):
            levels.append(tracker.send((levels[count], p_value)))
        members[:, label] = p_values > np.array(levels)[update_counts]
    return members


def track_aci(step_size):
    """Adaptive conformal inference (Gibbs and Candès 2021). Step size 0 is the fixed level."""
    level = LEVEL
    while True:
        applied_level, p_value = yield level
        level += step_size * (LEVEL - (p_value <= applied_level))


def track_conformalopt(schedule, rate, order):
    """Its quantile tracker on the score 1 − p. Like the others, it starts at the fixed level."""
    hypers = {"lr": rate, "p_order_qt": order, "bias": 1}
    tracker = ConformalPredictor(LEVEL, schedule, "linear", hypers=hypers)
    tracker.init_active_fields()
    tracker.quantile_tracker_parameter[:] = [*[0] * order, 1 - LEVEL]
    tracker.past_test_scores += [0.5] * order
    while True:
        applied_level, p_value = yield 1 - tracker.predict()
        tracker.step(1 - applied_level, 1 - p_value)


def score_peer(replays, tracker, *arguments):
    create_tracker = partial(tracker, *arguments)
    return np.array([each.compute_scores(run_peer(each, create_tracker)) for each in replays])


def print_comparison(names, replays):
    def select_best(scores_by_name):
        return min(scores_by_name, key=lambda name: scores_by_name[name][:, 1].mean())

    aci = {f"ACI, γ = {size}": score_peer(replays, track_aci, size) for size in ACI_STEP_SIZES}
    trackers = {
        "`conformalopt`, {} rate {}, order {}".format(*each): score_peer(
            replays, track_conformalopt, *each
        )
        for each in TRACKER_SETTINGS
    }
    ours = np.array([each.compute_scores(each.members) for each in replays])
    best_tracker = select_best(trackers)
    methods = {"Fixed level": score_peer(replays, track_aci, 0), **aci}
    methods |= {best_tracker: trackers[best_tracker], "**Adaptive levels**": ours}
    rows = [
        [
            name,
            *(f"{error:.1f} ({window:.0f})" for error, window, _ in scores),
            f"{scores[:, 1].mean():.1f}",
            f"{scores[:, 2].mean():.2f}",
        ]
        for name, scores in methods.items()
    ]
    print(format_markdown_table(["method", *names, "mean worst window", "false labels"], rows))
    _, window_ratio, size_ratio = ours.mean(axis=0) / aci[select_best(aci)].mean(axis=0)
    print(
        f"\nAgainst {select_best(aci)}: {window_ratio:.2f} times the mean worst window, "
        f"and {size_ratio:.3f} times the false labels."
    )
    for name, each in zip(names, replays, strict=True):
        errors = ~each.members[np.arange(len(each.labels)), each.labels]
        worst = (np.bincount(each.labels, errors) / np.bincount(each.labels)).max()
        print(f"Counting labels that were not yet known, the worst class of {name}: {worst:.2%}")


def print_exchangeable_cost(names, replays):
    rows = []
    for name, replay in zip(names, replays, strict=True):
        fixed = replay.p_values > LEVEL
        errors = replay.list_errors(replay.members)
        is_on_target = all(
            compute_binomial_tail(each.sum(), len(each), LEVEL) >= NOISE_LEVEL / 2 / len(errors)
            or LEVEL - 0.007 < each.mean() <= LEVEL
            for each in errors
        )
        rates = [np.concatenate(each).mean() for each in (replay.list_errors(fixed), errors)]
        growth = replay.members.sum() / fixed.sum() - 1
        rows.append([name, *(f"{rate:.2%}" for rate in rates), f"{growth:.1%}", is_on_target])
    header = ["stream", "fixed level", "adaptive levels", "growth of regions"]
    print(format_markdown_table([*header, "each class within noise or 0.7 points"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds streams/NAME.csv.gz")
    parser.add_argument("--model", metavar="MEASURE", help="model.measure; default: the product's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=STREAMS)
    arguments = parser.parse_args()
    paths = [arguments.data / "streams" / f"{name}.csv.gz" for name in arguments.streams]
    if missing := [str(path) for path in paths if not path.exists()]:
        parser.error(f"{', '.join(missing)} not found: see docs/adaptive.md")
    overrides = arguments.set + [f"model.measure={arguments.model}"] * bool(arguments.model)
    model = load_config(None, overrides).model
    print(f"model.measure = {model.measure}, model.distance = {model.distance}")
    for title, print_table, options in (
        (f"Labels {DELAY} rows late", print_comparison, {"delay": DELAY}),
        ("Prompt labels", print_comparison, {}),
        ("Shuffled", print_exchangeable_cost, {"shuffle": 0}),
    ):
        print(f"\n### {title}\n", flush=True)
        print_table(arguments.streams, [replay_stream(p, overrides, **options) for p in paths])


if __name__ == "__main__":
    main()
