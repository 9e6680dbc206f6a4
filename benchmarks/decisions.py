"""Measures the decision rule against its peers and its bound: python -m benchmarks.decisions

`peers` gives every method the same LightGBM probabilities. `tables` and `streams` replay files
through the Engine once, and apply each limit to the proposals that its model made.
"""

import argparse
import warnings
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.tables import format_markdown_table
from conformal import DecisionRule
from conformal.decisions import (
    BIN,
    DECISION,
    RECORD_WIDTH,
    STATUS,
    DecisionFeedback,
    DecisionThresholds,
    Proposals,
    Status,
)
from conformal.settings import ModelSettings
from streamer.config.load import load_config
from streamer.files.columns import ColumnOptions
from streamer.files.read import FileOptions, FileSource
from streamer.replay.driver import ReplayDriver

TABLES = ("adult", "covertype", "letter")
STREAMS = ("elec2", "weather", "bank_marketing", "rialto", "insects", "flights")
LIMITS = (0.01, 0.02, 0.1)
TRAINING_SIZE, CALIBRATION_SIZE, RECALIBRATION_INTERVAL = 6000, 2000, 2000
SAMPLE_RATE, REVIEW_INTERVAL, SEED_COUNT, STREAM_DELAY = 0.05, 100, 5, 500


def compute_probabilities(path):
    """Train on a random TRAINING_SIZE rows, and return the others' probabilities and labels."""
    from lightgbm import LGBMClassifier

    table = pd.read_csv(path).sample(frac=1, random_state=0)
    labels = np.unique(table.pop(table.columns[-1]), return_inverse=True)[1]
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number").columns, "category"))
    model = LGBMClassifier(num_leaves=15, reg_lambda=1, n_jobs=1, random_state=0, verbose=-1)
    model.fit(table[:TRAINING_SIZE], labels[:TRAINING_SIZE])
    return model.predict_proba(table[TRAINING_SIZE:]), labels[TRAINING_SIZE:]


def compute_hindsight_share(confidences, errors, limit):
    """Return the largest share that one threshold accepts within `limit`, given all labels."""
    order = np.argsort(-confidences, kind="stable")
    counts = np.arange(1, len(order) + 1)
    is_threshold = np.append(np.diff(confidences[order]) != 0, True)
    is_valid = is_threshold & (errors[order].cumsum() <= limit * counts)
    return counts[is_valid].max(initial=0) / len(order)


def run_rule(probabilities, labels, limit, is_sampled, seed):
    """Return whether each row after the calibration rows was decided."""
    rule = DecisionRule(range(probabilities.shape[1]), limit, sample_rate=SAMPLE_RATE, seed=seed)
    rule.calibrate(probabilities[:CALIBRATION_SIZE], labels[:CALIBRATION_SIZE])
    is_decided = []
    for start in range(CALIBRATION_SIZE, len(labels), REVIEW_INTERVAL):
        block = slice(start, start + REVIEW_INTERVAL)
        decisions = rule.predict_decisions(probabilities[block])
        is_decided += [label is not None for label in decisions.labels]
        rows = np.flatnonzero([bool(review) or not is_sampled for review in decisions.review])
        weights = decisions.weights[rows] if is_sampled else 1.0
        rule.update_thresholds(decisions.records[rows], labels[block][rows], weights)
    return np.array(is_decided)


def run_learn_then_test(confidences, errors, limit, method, grid_size):
    """Control the precision of "the top label is right", and recalibrate on all labels so far."""
    from mapie.risk_control import BinaryClassificationController, FWERFixedSequenceTesting

    # Evenly spaced shares, as the default grid is too coarse for probabilities near 1.
    grid = np.quantile(confidences[:CALIBRATION_SIZE], np.arange(grid_size) / grid_size)
    is_decided = []
    for start in range(CALIBRATION_SIZE, len(errors), RECALIBRATION_INTERVAL):
        controller = BinaryClassificationController(
            lambda values: np.column_stack([1 - values, values]),
            "precision",
            1 - limit,
            list_predict_params=grid,
            fwer_method=FWERFixedSequenceTesting(method) if isinstance(method, int) else method,
        )
        with warnings.catch_warnings(action="ignore"):
            controller.calibrate(confidences[:start], ~errors[:start] * 1)
        threshold = np.min(controller.valid_predict_params, initial=np.inf)
        is_decided += list(confidences[start : start + RECALIBRATION_INTERVAL] >= threshold)
    return np.array(is_decided)


def format_result(is_decided, errors):
    rate = f"{errors[is_decided].mean():.2%}" if is_decided.any() else "none"
    return f"{is_decided.mean():.1%} ({rate})"


def print_peers(paths, _overrides):
    rows = []
    for path in paths:
        probabilities, labels = compute_probabilities(path)
        orders = [np.random.default_rng(s).permutation(len(labels)) for s in range(SEED_COUNT)]
        runs = [(probabilities[order], labels[order]) for order in orders]
        pairs = [(p.max(axis=1), p.argmax(axis=1) != y) for p, y in runs]
        errors = np.array([each[CALIBRATION_SIZE:] for _, each in pairs])
        for limit in LIMITS:
            tested = [(c[CALIBRATION_SIZE:], e[CALIBRATION_SIZE:]) for c, e in pairs]
            hindsight = np.mean([compute_hindsight_share(*each, limit) for each in tested])
            complete, sampled = (
                np.array([run_rule(*run, limit, flag, seed) for seed, run in enumerate(runs)])
                for flag in (False, True)
            )
            settings = product(("bonferroni_holm", 1, 3, 10), (20, 50, 100))
            peers = (
                np.array([run_learn_then_test(*p, limit, *s) for p in pairs]) for s in settings
            )
            cells = [
                format_result(each, errors) for each in (complete, max(peers, key=np.mean), sampled)
            ]
            ratio = f"{complete.mean() / hindsight:.1%}"
            rows.append([get_name(path), f"{limit:.0%}", f"{hindsight:.1%}", ratio, *cells])
    header = ["data", "limit", "hindsight", "ours ÷ hindsight", "ours", "Learn-then-Test"]
    print(format_markdown_table([*header, "ours, 5% labelled"], rows))


def record_proposals(path, overrides, **options):
    """Return the proposals of a replay's objects, and their labels' indices."""
    config, parts, ids, label_by_id = load_config(None, overrides), [], [], {}
    process_events = DecisionThresholds.process_events

    def record_events(self, proposals, *arguments):
        parts.append([column[proposals.is_published] for column in proposals])
        return process_events(self, proposals, *arguments)

    columns = ColumnOptions(ignored=("label_time",) if get_name(path) == "flights" else ())
    with (
        mock.patch.object(DecisionThresholds, "process_events", record_events),
        FileSource([path], config, FileOptions(columns, **options)) as source,
    ):
        for result in ReplayDriver(config).run(source.read_steps()):
            ids += [each.id for prediction in result.predictions for each in prediction.objects]
            label_by_id |= {outcome.id: outcome.label for outcome in result.outcomes}
    labels = np.array([result.snapshot.labels.index(label_by_id[id_]) for id_ in ids])
    return Proposals._make(map(np.concatenate, zip(*parts, strict=True))), labels


def apply_limit(proposals, labels, limit, delay):
    rows, limits = np.arange(len(labels)), np.zeros(labels.max() + 2)
    limits[0], positions = limit, np.minimum(rows + 1 + delay, len(rows))
    records = np.zeros((len(rows), RECORD_WIDTH), np.int64)
    feedback = DecisionFeedback(positions, rows, records, labels, np.ones(len(rows)))
    return DecisionThresholds(ModelSettings.error_budget).process_events(
        proposals, feedback, limits
    )


def print_tables(paths, overrides):
    rows = []
    for path in paths:
        proposals, labels = record_proposals(path, overrides, shuffle=0)
        errors, versions = proposals.labels != labels, proposals.score_versions
        for limit in LIMITS:
            records = apply_limit(proposals, labels, limit, 0)
            is_decided = records[:, DECISION] >= 0
            # One threshold on raw scores is arbitrary across fits: take the better of two scales.
            scales, ratios = (proposals.confidences, records[:, BIN]), []
            for part in (slice(None), slice(len(labels) // 2, None)):
                best = max(compute_hindsight_share(s[part], errors[part], limit) for s in scales)
                ratios.append(f"{is_decided[part].mean() / best:.1%}")
            cells = f"{limit:.0%}", format_result(is_decided, errors), *ratios
            rows.append([get_name(path), len(set(versions)) - 1, *cells])
    header = ["data", "fits", "limit", "ours", "ours ÷ hindsight", "the same, in the second half"]
    print(format_markdown_table(header, rows))


def print_streams(paths, overrides):
    rows, budget = [], ModelSettings.error_budget
    for path in paths:
        proposals, labels = record_proposals(path, overrides, delay=STREAM_DELAY)
        errors, cells = proposals.labels != labels, []
        for limit in LIMITS:
            records = apply_limit(proposals, labels, limit, STREAM_DELAY)
            is_decided = records[:, DECISION] >= 0
            is_judged = is_decided | (records[:, STATUS] == Status.WITHHELD)
            walk = np.cumsum(np.append(0, (errors & is_decided) - limit * is_judged))
            excess = (walk - np.minimum.accumulate(walk)).max()
            pending = np.convolve(errors & is_decided, np.ones(STREAM_DELAY)).max()
            cells.append(
                f"{format_result(is_decided, errors)}; {excess:.0f} < {budget + 1 + pending:.0f}"
            )
            if excess >= budget + 1 + pending:
                raise SystemExit(f"{path} exceeds the bound at {limit}: {cells[-1]}")
        rows.append([get_name(path), *cells])
    print(format_markdown_table(["stream", *(f"limit {limit:.0%}" for limit in LIMITS)], rows))


def get_name(path):
    return path.name.partition(".")[0]


SECTIONS = {
    "peers": (print_peers, "tables", TABLES),
    "tables": (print_tables, "tables", TABLES),
    "streams": (print_streams, "streams", STREAMS),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds tables/ and streams/")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for section in arguments.sections:
        print_section, directory, names = SECTIONS[section]
        paths = [arguments.data / directory / f"{name}.csv.gz" for name in names]
        if missing := [str(path) for path in paths if not path.exists()]:
            parser.error(f"{', '.join(missing)} not found: see docs/decisions.md")
        print(f"\n### {section}\n", flush=True)
        print_section(paths, arguments.set)


if __name__ == "__main__":
    main()
