"""The inductive estimator on a million examples, compared with a full scan by FAISS.

python -m benchmarks.large_store [--examples N]
"""

import argparse
import resource
import time

import faiss
import numpy as np

from benchmarks.tables import format_markdown_table
from conformal import Predictor

FEATURE_COUNT, LABEL_COUNT, CHUNK_SIZE = 128, 10, 10_000
CLUSTER_COUNT, LATENT_SIZE, SPREAD, NOISE = 1000, 24, 0.75, 0.2
LEVEL = 0.01


def generate_examples(chunk_index, size=CHUNK_SIZE):
    """Return overlapping single-label clusters in a subspace, with noise in every feature."""
    cluster_rng = np.random.default_rng(0)
    centres = cluster_rng.standard_normal((CLUSTER_COUNT, LATENT_SIZE), np.float32)
    axes = np.linalg.qr(cluster_rng.standard_normal((FEATURE_COUNT, LATENT_SIZE), np.float32))[0]
    rng = np.random.default_rng([1, chunk_index])
    clusters = rng.integers(CLUSTER_COUNT, size=size)
    latent = centres[clusters] + SPREAD * rng.standard_normal((size, LATENT_SIZE), np.float32)
    noise = NOISE * rng.standard_normal((size, FEATURE_COUNT), np.float32)
    return np.einsum("ik,jk->ij", latent, axes) + noise, clusters % LABEL_COUNT


def get_peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def time_call(workload):
    """Return wall-clock seconds and CPU seconds."""
    start = time.perf_counter(), time.process_time()
    workload()
    return time.perf_counter() - start[0], time.process_time() - start[1]


def learn_chunks(chunk_count):
    """Return the model, each chunk's seconds, and the peak bytes before learning."""
    warm = Predictor(labels=range(LABEL_COUNT), mode="inductive")
    warm.learn(*generate_examples(0, 500))
    idle = get_peak_bytes()
    model, seconds = (
        Predictor(labels=range(LABEL_COUNT), mode="inductive", window=chunk_count * CHUNK_SIZE),
        [],
    )
    for chunk_index in range(1, chunk_count + 1):
        examples = generate_examples(chunk_index)
        seconds.append(time_call(lambda examples=examples: model.learn(*examples))[0])
    return model, seconds, idle


def measure_speed(model, stored, objects):
    flat, rows = faiss.IndexFlatL2(FEATURE_COUNT), []
    flat.add(stored)
    for size, calls in ((1000, 1), (1, 20)):
        batches = objects[: size * calls].reshape(calls, size, FEATURE_COUNT)
        ours, reference = (
            min(
                time_call(lambda search=search, all_=batches: list(map(search, all_)))
                for _ in range(3)
            )
            for search in (model.p_values, lambda batch: flat.search(batch, 1))
        )
        per_object = [f"{1e6 * seconds[0] / size / calls:,.0f} µs" for seconds in (ours, reference)]
        rows.append(
            [
                f"{size:,}",
                *per_object,
                *(f"{a / b:.1f}" for a, b in zip(reference, ours, strict=True)),
            ]
        )
    return rows


def find_nearest_by_label(stored, labels, objects):
    columns = []
    for label in range(LABEL_COUNT):
        index = faiss.IndexFlatL2(FEATURE_COUNT)
        index.add(stored[labels == label])
        columns.append(index.search(objects, 1)[0][:, 0])
    return np.column_stack(columns)


def compute_ratio_scores(nearest):
    first, second = np.sort(nearest, axis=1)[:, :2].T[:, :, None]
    return nearest / np.where(nearest == first, second, first)


def count_false_labels(scores, labels):
    """Return the mean per region, with thresholds set for an error rate of LEVEL on `scores`."""
    is_true_label = labels[:, None] == np.arange(LABEL_COUNT)
    limits = [
        np.quantile(scores[labels == label, label], 1 - LEVEL) for label in range(LABEL_COUNT)
    ]
    return ((scores <= limits) & ~is_true_label).sum() / len(labels)


def measure_efficiency(model, stored, stored_labels, objects, labels):
    is_reference = np.zeros(len(stored), bool)
    is_reference[model._model.estimators[0].get_reference_members().example_ids] = True
    reference, rest = (
        find_nearest_by_label(stored[part], stored_labels[part], objects)
        for part in (is_reference, ~is_reference)
    )
    p_values, overall = model.p_values(objects), np.minimum(reference, rest)
    ours = count_false_labels(-p_values, labels)
    rows = [["inductive, approximate", f"{ours:.3f}", ""]]
    for name, nearest in ((f"its {is_reference.sum():,} reference", reference), ("all", overall)):
        exact = count_false_labels(compute_ratio_scores(nearest), labels)
        rows.append(
            [f"exact search of {name} examples", f"{exact:.3f}", f"{ours / exact - 1:+.1%}"]
        )
    errors = np.mean(p_values[np.arange(len(labels)), labels] <= LEVEL)
    overlap = np.mean(overall.argmin(axis=1) != labels)
    return (
        rows,
        f"Error rate: {errors:.2%}. The nearest example has another label for {overlap:.0%}.",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not used: the examples are generated")
    parser.add_argument("--examples", type=int, default=1_000_000)
    parser.add_argument("--objects", type=int, default=10_000)
    options = parser.parse_args()
    chunk_count = options.examples // CHUNK_SIZE
    objects, labels = generate_examples(0, options.objects)

    model, seconds, idle = learn_chunks(chunk_count)
    model.p_values(objects[:1000])
    memory = (get_peak_bytes() - idle) / (4 * FEATURE_COUNT * chunk_count * CHUNK_SIZE)
    print(f"## {chunk_count * CHUNK_SIZE:,} examples of {FEATURE_COUNT} features\n")
    header = [
        "learning",
        f"slowest {CHUNK_SIZE:,}, with its renewal",
        "peak memory over the vectors'",
    ]
    row = [f"{sum(seconds):.0f} s", f"{max(seconds):.1f} s", f"{memory:.2f}"]
    print(format_markdown_table(header, [row]), end="\n\n", flush=True)

    stored = [
        np.concatenate(part)
        for part in zip(*map(generate_examples, range(1, chunk_count + 1)), strict=True)
    ]
    header = [
        "objects a call",
        "`p_values`",
        "`IndexFlatL2.search`",
        "times as fast",
        "by CPU time",
    ]
    print(
        format_markdown_table(header, measure_speed(model, stored[0], objects)),
        end="\n\n",
        flush=True,
    )
    rows, note = measure_efficiency(model, *stored, objects, labels)
    header = ["search", f"false labels per region at {LEVEL:.0%}", "approximate against it"]
    print(format_markdown_table(header, rows), note, sep="\n\n")


if __name__ == "__main__":
    main()
