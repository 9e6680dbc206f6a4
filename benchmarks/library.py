"""Benchmarks of the library against plain matrix products, FAISS and online-cp."""

import copy
import subprocess
import sys
import time

import faiss
import numpy as np

from benchmarks.data import load_usps, shuffle_examples
from benchmarks.timing import BenchmarkRow, build_matmul_setups, make_clusters, measure_best_times
from conformal import Predictor

STORED_COUNT = 100_000


def fit_predictor(objects, labels, **settings):
    model = Predictor(measure="nearest-neighbour", **settings)
    model.learn(objects, labels)
    return model


def build_online_setup(objects, labels, model=None, attributes=None, **settings):
    """Return a setup that runs the on-line protocol on a new model, or on a copy of `model`."""

    def create_workload():
        predictor = (
            Predictor(measure="nearest-neighbour", **settings)
            if model is None
            else copy.deepcopy(model)
        )
        return lambda: predictor.run_online(objects, labels, attributes)

    return create_workload


def _run_faiss(objects, labels):
    indexes = [faiss.IndexFlatL2(objects.shape[1]) for _ in range(labels.max() + 1)]
    for start in range(0, len(objects), 256):
        block, block_labels = objects[start : start + 256], labels[start : start + 256]
        for label, index in enumerate(indexes):
            index.search(block, 1)
            index.add(block[block_labels == label])


def _time_online_cp_trial(objects, labels, stored, trials=3):
    from online_cp import ConformalNearestNeighboursClassifier

    peer, times = ConformalNearestNeighboursClassifier(label_space=np.arange(10)), []
    peer.learn_initial_training_set(objects[:stored], labels[:stored])
    for row in range(stored, stored + trials):
        start = time.perf_counter()
        peer.predict(objects[row], return_p_values=True)
        peer.learn_one(objects[row], labels[row])
        times.append(time.perf_counter() - start)
    return min(times)


def benchmark_digits(directory):
    objects, labels = shuffle_examples(load_usps(directory))
    ours, faiss_time, *products = measure_best_times(
        build_online_setup(objects, labels),
        lambda: lambda: _run_faiss(objects, labels),
        *build_matmul_setups(objects),
        rounds=9,
    )
    yield BenchmarkRow(
        "`run_online`, USPS", ours, "the bare products", min(products), max_ratio=1.5
    )
    yield BenchmarkRow(
        "the same", ours, "FAISS search and add for each label", faiss_time, min_speedup=2
    )
    model = fit_predictor(objects[:4000], labels[:4000])
    (ours,) = measure_best_times(build_online_setup(objects[4000:5000], labels[4000:5000], model))
    reference = _time_online_cp_trial(objects, labels, 4000)
    yield BenchmarkRow(
        "one trial of 1,000, with 4,000 stored",
        ours / 1000,
        "online-cp",
        reference,
        min_speedup=10_000,
    )


def benchmark_large_store(_):
    objects, labels = make_clusters(STORED_COUNT + 12_500, 128)
    stored, queries = objects[:STORED_COUNT], objects[STORED_COUNT:]
    model = fit_predictor(stored, labels[:STORED_COUNT], window=2 * STORED_COUNT)
    ours, *products = measure_best_times(
        lambda: lambda: model.p_values(queries[:2048]),
        *build_matmul_setups(queries[:2048], stored),
    )
    yield BenchmarkRow(
        "`p_values` of 2,048 on 100,000 × 128",
        ours,
        "the bare products",
        min(products),
        max_ratio=1.25,
    )
    ours, baseline = measure_best_times(
        lambda: lambda: [model.p_values(query[None]) for query in queries[:200]],
        lambda: lambda: [stored @ query for query in queries[:200]],
    )
    yield BenchmarkRow(
        "one object on 100,000 × 128", ours / 200, "a matrix-vector product", baseline / 200, 1.5
    )
    full = fit_predictor(stored, labels[:STORED_COUNT], window=STORED_COUNT)
    ours, growing = measure_best_times(
        *(
            build_online_setup(queries, labels[STORED_COUNT:], predictor)
            for predictor in (full, model)
        ),
        rounds=2,
    )
    yield BenchmarkRow(
        "12,500 trials in a full window of 100,000", ours, "not evicting", growing, 2.5
    )


_PEAK_MEMORY_SCRIPT = """
import numpy as np
from conformal import Predictor

def read_megabytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if field in line) / 1024

def run_stream(model, blocks, rng=np.random.default_rng(0)):
    for _ in range(blocks):
        model.run_online(rng.standard_normal((1000, 128), np.float32), rng.integers(10, size=1000))

run_stream(Predictor(measure="nearest-neighbour", window=500), 1)
idle = read_megabytes("VmRSS")
run_stream(Predictor(measure="nearest-neighbour"), 110)
print(read_megabytes("VmHWM") - idle)
"""


def benchmark_memory(_):
    peak = float(subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY_SCRIPT]))
    vectors = STORED_COUNT * 128 * 4 / 2**20
    yield BenchmarkRow(
        "peak memory, a full window of 100,000 × 128", peak, "the vectors", vectors, 2, unit="MiB"
    )


def benchmark_exact_batches(directory):
    objects, labels = shuffle_examples(load_usps(directory))
    for size, taxonomy, target in [
        (5, ["label"], 3),
        (5, [], 3),
        (10, [], 20),
        (10, ["label"], None),
    ]:
        model = fit_predictor(objects[:4000], labels[:4000], taxonomy=taxonomy)
        times, over_budget = {"rankmax": [], "bonferroni": []}, 0
        for start in range(4000, 4000 + 300 * size, size):
            for method, method_times in times.items():
                start_time = time.perf_counter()
                region = model.predict_batch(
                    objects[start : start + size], method, first_trial=start
                )
                method_times.append(time.perf_counter() - start_time)
                over_budget += region.over_budget
        rate = over_budget / 300
        workload = f"median rankmax batch, k = {size}, `{taxonomy}`; {rate:.1%} over budget"
        yield BenchmarkRow(
            workload,
            np.median(times["rankmax"]),
            "Bonferroni",
            np.median(times["bonferroni"]),
            target,
        )
