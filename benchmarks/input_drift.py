"""Seeded measurements of outlier p-values and the input drift alarm, through the Engine.

    python -m benchmarks.input_drift --data DIRECTORY [--measure MEASURE] [PART...]

Exits 1 if a target is missed.
"""

from pathlib import Path

import click
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks.data import load_usps, shuffle_examples
from tests.support.events import make_engine, make_example, make_label, make_object

RUN_COUNT = 10
MAX_DELAY, MIN_AUROC = 100, 0.99
NULL_RUN_COUNT, NULL_RUN_LENGTH, STEP_SIZE = 4, 250_000, 2_000
# The share of objects that get a label, and the label's delay in objects.
NULL_STREAMS = {"unlabelled": (0, 0), "late_labels": (0.1, 10_000), "prompt_labels": (1, 0)}


def build_engine(objects, labels, /, **settings):
    engine = make_engine(**settings)
    engine.step(make_example(f"e{i}", objects[i], label) for i, label in enumerate(labels))
    return engine


def count_alarms(result):
    return sum(each.kind == "input_drift" and each.firing for each in result.alarm_changes)


def predict_objects(engine, objects, prefix):
    """Return the outlier p-values, and the object count at the first alarm, or infinity."""
    p_values, delay = [], np.inf
    for start in range(0, len(objects), 4):
        rows = enumerate(objects[start : start + 4], start)
        result = engine.step([make_object(f"{prefix}{index}", row) for index, row in rows])
        p_values += [each.objects[0].outlier_p_value for each in result.predictions]
        delay = min(delay, len(p_values)) if count_alarms(result) else delay
    return p_values, delay


def measure_change(engine, unchanged, changed):
    """Return whether `unchanged` raised an alarm, the delay on `changed`, and the AUROC."""
    before, false_delay = predict_objects(engine, unchanged, "before")
    after, delay = predict_objects(engine, changed, "after")
    auroc = roc_auc_score([1] * len(before) + [0] * len(after), before + after)
    return false_delay < np.inf, delay, auroc


def print_runs(name, runs):
    false_alarms, delays, aurocs = np.array(runs).T
    print(
        f"{name}: alarm in {np.isfinite(delays).sum()} of {len(runs)} runs, after a median of "
        f"{np.median(delays):.0f} and at most {delays.max():.0f} objects; "
        f"AUROC {aurocs.mean():.4f} (lowest {aurocs.min():.4f}); "
        f"{false_alarms.sum():.0f} alarms before the change",
        flush=True,
    )
    return delays, aurocs


def measure_permuted_pixels(directory, measure):
    usps, runs = load_usps(directory), []
    for seed in range(RUN_COUNT):
        objects, labels = shuffle_examples(usps, seed)
        engine = build_engine(objects[:7000], labels[:7000], seed=seed, measure=measure)
        permuted = objects[8000:9000, np.random.default_rng(seed).permutation(256)]
        runs.append(measure_change(engine, objects[7000:8000], permuted))
    delays, aurocs = print_runs("Permuted pixels", runs)
    return delays.max() <= MAX_DELAY and aurocs.mean() >= MIN_AUROC


def measure_retrained_classifier(directory, _):
    """The original has 2,000 training images. The target applies to the weaker replacements."""
    usps, runs = load_usps(directory), {}
    for seed in range(RUN_COUNT):
        objects, labels = shuffle_examples(usps, seed)

        def fit_classifier(rows, regularisation, objects=objects, labels=labels):
            classifier = LogisticRegression(C=1 / regularisation, max_iter=500)
            return classifier.fit(objects[rows], labels[rows]).predict_proba(objects)

        original = fit_classifier(slice(2000), 1)
        replacements = {
            "on 200 other images": fit_classifier(slice(2000, 2200), 1),
            "with 100 times the regularisation": fit_classifier(slice(2000), 100),
            "on 2,000 other images": fit_classifier(slice(2000, 4000), 1),
        }
        settings = {"measure": "lac", "labels": tuple(map(str, range(10))), "seed": seed}
        for name, retrained in replacements.items():
            engine = build_engine(original[4000:7000], labels[4000:7000], **settings)
            run = measure_change(engine, original[7000:8000], retrained[8000:9000])
            runs.setdefault(name, []).append(run)
    delays = [print_runs(f"Retrained {name}", each)[0] for name, each in runs.items()]
    return bool(np.isfinite(delays[:2]).all())


def count_false_alarms(seed, object_count, label_share, label_delay, measure):
    """Three Gaussian classes in eight dimensions, after 2,000 examples."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=object_count + 2000)
    objects = rng.normal(size=(len(labels), 8)) + 2 * np.eye(8)[labels]
    has_label = rng.random(object_count) < label_share
    engine = build_engine(objects[-2000:], labels[-2000:], seed=seed, window=2000, measure=measure)
    alarm_count = 0
    for start in range(0, object_count, STEP_SIZE):
        events = []
        for index in range(start, start + STEP_SIZE):
            events.append(make_object(index, objects[index]))
            if (labelled := index - label_delay) >= 0 and has_label[labelled]:
                events.append(make_label(labelled, labels[labelled]))
        alarm_count += count_alarms(engine.step(events))
    return alarm_count


def measure_false_alarms(_, measure):
    totals = []
    for index, (name, stream) in enumerate(NULL_STREAMS.items()):
        seeds = range(index * NULL_RUN_COUNT, (index + 1) * NULL_RUN_COUNT)
        totals.append(sum(count_false_alarms(s, NULL_RUN_LENGTH, *stream, measure) for s in seeds))
        print(f"False alarms in a million objects, {name}: {totals[-1]}", flush=True)
    return np.mean(totals) <= 1


PARTS = {
    "pixels": measure_permuted_pixels,
    "classifier": measure_retrained_classifier,
    "false_alarms": measure_false_alarms,
}


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--measure", type=click.Choice(["auto", "nearest-neighbour"]), default="auto")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(data, measure, parts):
    if missed := [part for part in parts or PARTS if not PARTS[part](data, measure)]:
        raise click.ClickException(f"targets missed in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
