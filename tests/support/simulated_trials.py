"""Simulated trials of a Mondrian predictor with given scores, at about a million events a second.

Ranks of independent scores have the same distribution as those of any exchangeable stream, so for
a fixed measure, delayed labels, batches and the window have exactly their effect in the Engine.
"""

from dataclasses import fields, replace

import numba
import numpy as np

from streamer.engine.outputs import Trials


def make_trials(types, smoothed_p_values, level=0.05, **columns):
    """Build trials with immediate labels. `columns` overrides the defaults."""
    types, smoothed_p_values = np.asarray(types, np.int64), np.asarray(smoothed_p_values, float)
    indices = np.arange(len(types))
    defaults = Trials(
        types=types,
        labels=types,
        errors=smoothed_p_values <= level,
        region_sizes=(smoothed_p_values > level).astype(np.int64),
        levels=np.full(len(types), level),
        bounded=np.zeros(len(types), bool),
        active=np.ones(len(types), bool),
        p_values=smoothed_p_values,
        smoothed_p_values=smoothed_p_values,
        type_sizes=indices,
        examples_seen=indices,
        examples_at_label=indices,
        times_ms=indices,
        delays_ms=np.zeros_like(indices),
        weights=np.ones(len(types)),
        calibrates=np.ones(len(types), bool),
    )
    return replace(defaults, **{name: np.asarray(column) for name, column in columns.items()})


NO_TRIALS = make_trials([], [])


def select_trials(trials, selection):
    return Trials(
        **{field.name: getattr(trials, field.name)[selection] for field in fields(Trials)}
    )


def simulate_trials(
    rng, types, *, delay=0, batch_size=1, level=0.05, window=100_000, smoothed=True, scores=None
):
    """Return prediction and example trials, in label order.

    A label arrives `delay` objects (a scalar, or one per object) after its batch's last object.
    """
    count = len(types)
    scores = rng.random(count) if scores is None else scores
    label_times = (np.arange(count) // batch_size + 1) * batch_size - 1 + delay
    order = np.argsort(label_times, kind="stable")
    seen = np.searchsorted(label_times[order], np.arange(count))
    by_type = np.argsort(types, kind="stable")
    starts = np.searchsorted(types[by_type], np.arange(types.max() + 2))
    score_ranks = np.argsort(np.lexsort((-scores, types)))
    at_prediction, at_label = _rank_scores(types, score_ranks, starts, order, seen, window)

    def build_trials(ranks, level, **columns):
        higher, sizes = ranks[order].T
        smoothed_p_values = (higher + rng.random(count)) / (sizes + 1)
        published = smoothed_p_values if smoothed else (higher + 1) / (sizes + 1)
        columns |= {"p_values": published, "errors": published <= level, "type_sizes": sizes}
        return make_trials(types[order], smoothed_p_values, level, **columns)

    return (
        build_trials(at_prediction, level / batch_size, examples_seen=seen[order]),
        build_trials(at_label, level),
    )


@numba.njit(cache=True)
def _rank_scores(types, score_ranks, starts, order, seen, window):
    """Count each object's higher scores and stored examples in its type, with a Fenwick tree."""
    count = len(types)
    tree = np.zeros(count + 1, np.int64)
    at_prediction, at_label = np.empty((count, 2), np.int64), np.empty((count, 2), np.int64)
    queues, oldest, sizes = np.empty(count, np.int64), starts[:-1].copy(), np.zeros_like(starts[1:])

    def update_tree(row, delta):
        sizes[types[row]] += delta
        node = score_ranks[row] + 1
        while node <= count:
            tree[node] += delta
            node += node & -node

    def sum_prefix(node):
        total = 0
        while node:
            total += tree[node]
            node -= node & -node
        return total

    def write_rank(row, out):
        out[row, 0] = sum_prefix(score_ranks[row]) - sum_prefix(starts[types[row]])
        out[row, 1] = sizes[types[row]]

    predicted = 0
    for learned, row in enumerate(order):
        while predicted < count and seen[predicted] == learned:
            write_rank(predicted, at_prediction)
            predicted += 1
        write_rank(row, at_label)
        queues[oldest[types[row]] + sizes[types[row]]] = row
        update_tree(row, 1)
        if learned >= window:
            largest = sizes.argmax()
            update_tree(queues[oldest[largest]], -1)
            oldest[largest] += 1
    return at_prediction, at_label
