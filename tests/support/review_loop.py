"""A closed loop around an Engine: a policy decides which objects get labels, and when."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.support.events import make_example, make_label, make_object


class LoopRun(NamedTuple):
    events: list
    results: list
    errors: np.ndarray  # by object, whether labelled or not


def make_overlapping_classes(seed, count, share=0.5):
    rng = np.random.default_rng(seed)
    labels = (rng.random(count) < share).astype(int)
    return rng.normal(size=(count, 2)) + 1.6 * labels[:, None], labels


def label_reviewed(member, label):
    return 0 if member.review else None


def run_loop(engine, points, labels, get_delay=label_reviewed, history=600, round_size=25):
    """`get_delay(prediction, label)` returns the label's delay in rounds, or None for no label."""
    events = [make_example(i, points[i], labels[i]) for i in range(history)]
    results, errors, due = [engine.step(events)], [], defaultdict(list)
    for round_, start in enumerate(range(history, len(labels), round_size)):
        indices = range(start, min(start + round_size, len(labels)))
        step = due.pop(round_, []) + [make_object(i, points[i]) for i in indices]
        events += step
        results.append(engine.step(step))
        for index, prediction in zip(indices, results[-1].predictions, strict=True):
            member = prediction.objects[0]
            errors.append(str(labels[index]) not in member.region)
            if (delay := get_delay(member, labels[index])) is not None:
                due[round_ + 1 + delay].append(make_label(index, labels[index]))
    return LoopRun(events, results, np.array(errors))
