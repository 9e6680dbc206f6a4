"""Inputs that the code was not tuned for, each against plain matrix products of its shape."""

import subprocess
import sys

import numpy as np

from benchmarks.library import build_online_setup
from benchmarks.timing import BenchmarkRow, build_matmul_setups, make_clusters, measure_best_times
from conformal.settings import ModelSettings
from streamer.engine import SEMANTICS
from streamer.engine.engine import Engine
from streamer.engine.events import LabelArrived, ObjectArrived
from streamer.engine.settings import BatchSettings, EngineSettings

ROW_COUNT, FEATURE_COUNT = 20_000, 128


def _generate_cases():
    objects, labels = default_data = make_clusters(ROW_COUNT, FEATURE_COUNT)
    rng = np.random.default_rng(1)
    yield "128 features, 10 labels", default_data, {}
    yield "a tenth of the rows", (objects[: ROW_COUNT // 10], labels[: ROW_COUNT // 10]), {}
    for features in (2, 21, 1536):
        yield f"{features:,} features", make_clusters(ROW_COUNT, features), {}
    for count in (2, 1000):
        yield f"{count:,} labels", make_clusters(ROW_COUNT, FEATURE_COUNT, count), {}
    sites = {"site": rng.integers(200, size=ROW_COUNT)}
    yield "200 attribute types", default_data, {"taxonomy": ["attribute:site"], "attributes": sites}
    yield (
        "200 attributes × 10 labels",
        default_data,
        {"taxonomy": ["attribute:site", "label"], "attributes": sites},
    )
    yield "one type", default_data, {"taxonomy": []}
    yield "imbalance of 1:1,000", make_clusters(ROW_COUNT, FEATURE_COUNT, 2, [0.999, 0.001]), {}
    yield "12 binary features", ((objects[:, :12] > 0).astype(np.float32), labels), {}
    yield "offset by 1,000", (objects + 1000, labels), {}
    yield (
        "one outlier at 10³⁰",
        (np.vstack([np.full((1, FEATURE_COUNT), 1e30, "f"), objects[1:]]), labels),
        {},
    )
    yield "cosine distance", default_data, {"distance": "cosine"}
    yield "5 neighbours", default_data, {"neighbours": 5}
    yield "5 neighbours, one type", default_data, {"neighbours": 5, "taxonomy": []}
    yield "a window of 2,000", default_data, {"window": 2000}
    yield "`delay:100`", default_data, {"taxonomy": ["delay:100"]}


def _compare_with_matmul(name, setup, objects):
    ours, *products = measure_best_times(setup, *build_matmul_setups(objects), rounds=2)
    return BenchmarkRow(name, ours, "the bare products", min(products))


def _build_engine_setup(objects, labels, delay, batch_size):
    events = []
    for row in range(len(objects) + delay):
        if row < len(objects):
            events.append(ObjectArrived(str(row), 0, "", objects[row].tobytes()))
        if row >= delay:
            events.append(LabelArrived(str(row - delay), 0, "", str(labels[row - delay])))

    def create_workload():
        engine = Engine(
            EngineSettings(
                ModelSettings(measure="nearest-neighbour"),
                BatchSettings(size=batch_size),
                semantics=SEMANTICS,
            )
        )
        return lambda: [
            len(engine.step(events[start : start + 2000]).predictions)
            for start in range(0, len(events), 2000)
        ]

    return create_workload


def benchmark_wide(_):
    for name, (objects, labels), settings in _generate_cases():
        yield _compare_with_matmul(name, build_online_setup(objects, labels, **settings), objects)
    objects, labels = make_clusters(ROW_COUNT, FEATURE_COUNT)
    for name, delay, batch_size in [
        ("prompt labels", 0, 1),
        ("labels 10,000 late", 10_000, 1),
        ("batches of 100", 0, 100),
    ]:
        yield _compare_with_matmul(
            f"the Engine, {name}", _build_engine_setup(objects, labels, delay, batch_size), objects
        )
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            yield _compare_with_matmul(
                "a busy second core", build_online_setup(objects, labels), objects
            )
        finally:
            busy_process.kill()
