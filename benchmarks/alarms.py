"""Seeded simulations of the alarms: their false alarm rates and detection delays.

    python -m benchmarks.alarms --data DIRECTORY [PART...]

Exits 1 if a target is missed. The `peers` part takes longest, about a quarter of an hour.
"""

import copy
import itertools
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from benchmarks.data import load_usps
from conformal import Predictor
from streamer.engine import SEMANTICS
from streamer.engine.alarm_monitor import ALARM_KINDS, AlarmMonitor
from streamer.engine.engine import Engine
from streamer.engine.events import LabelArrived, ObjectArrived
from streamer.engine.settings import BatchSettings, EngineSettings
from tests.support.simulated_trials import NO_TRIALS, make_trials, simulate_trials

MILLION = 1_000_000
NULL_COUNT, LEARNED_COUNT, HORIZON = 100_000, 7_500, 600

# online-cp's martingales, with default settings, and how many uniform p-values each sees first.
PEERS = {
    "SimpleJumper": NULL_COUNT,
    "CompositeJumper": NULL_COUNT,
    "SimpleLegendreJumper": NULL_COUNT,
    "ProductLegendreJumper": NULL_COUNT,
    "VariationalLegendreJumper": NULL_COUNT,
    "CompositeLegendreJumper": NULL_COUNT,
    "OptimisticFTRLBarrierLegendreMartingale": NULL_COUNT,
    "SimpleMixtureMartingale": NULL_COUNT,
    "SleeperStayer": NULL_COUNT,
    # The cost per p-value of these two grows with the history, so they see none.
    "PluginMartingale": 0,
    "SleeperDrifter": 0,
}
# One false alarm in a million: twice what our two drift alarms are allowed together.
PEER_THRESHOLD = MILLION


def print_row(name, *cells):
    print(f"{name:<44}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def benchmark_false_alarms(_directory, seed_count=20):
    def draw_uniform_types(rng, type_count=10):
        return rng.integers(type_count, size=MILLION)

    def draw_rare_types(rng):
        return rng.geometric(0.5, MILLION).clip(max=10) - 1

    def simulate_out_of_order(rng):
        return simulate_trials(
            rng, draw_uniform_types(rng), delay=rng.integers(20_000, size=MILLION)
        )

    scenarios = {
        "prompt labels": lambda rng: simulate_trials(rng, draw_uniform_types(rng)),
        "labels 10,000 late": lambda rng: simulate_trials(
            rng, draw_uniform_types(rng), delay=10_000
        ),
        "labels 0 to 20,000 late, out of order": simulate_out_of_order,
        "batches of 10": lambda rng: simulate_trials(rng, draw_uniform_types(rng), batch_size=10),
        "batches of 100, 10,000 late": lambda rng: simulate_trials(
            rng, draw_uniform_types(rng), batch_size=100, delay=10_000
        ),
        "unsmoothed": lambda rng: simulate_trials(rng, draw_uniform_types(rng), smoothed=False),
        "types of 1:2 to 1:512, 10,000 late": lambda rng: simulate_trials(
            rng, draw_rare_types(rng), delay=10_000
        ),
        "window of 500": lambda rng: simulate_trials(rng, draw_uniform_types(rng), window=500),
        "window of 500, 10,000 late": lambda rng: simulate_trials(
            rng, draw_uniform_types(rng), window=500, delay=10_000
        ),
        "1,000 types, 100,000 late, no window": lambda rng: simulate_trials(
            rng, draw_uniform_types(rng, 1_000), delay=100_000, window=MILLION
        ),
        "100,000 types, no window": lambda rng: simulate_trials(
            rng, draw_uniform_types(rng, 100_000), window=MILLION
        ),
    }
    print_row(
        f"False alarms in a million, mean of {seed_count} runs", *ALARM_KINDS, "all", "no allowance"
    )
    totals = []
    for index, (name, scenario) in enumerate(scenarios.items()):
        counts = []
        for seed in range(seed_count):
            predictions, examples = scenario(np.random.default_rng([index, seed]))
            ours, ignoring_lag = AlarmMonitor(), AlarmMonitor()
            ours.observe_trials(predictions, examples)
            ignoring_lag.observe_trials(
                replace(predictions, examples_at_label=np.full(MILLION, -1)), NO_TRIALS
            )
            raised = list(ours.raised_counts.values())
            counts.append([*raised, sum(raised), ignoring_lag.raised_counts["calibration"]])
        means = np.mean(counts, axis=0)
        print_row(name, *(f"{mean:.2f}" for mean in means))
        totals.append(means[-2])
    return max(totals) <= 1


def benchmark_engine(_directory):
    """Check the simulation against the real Engine and measure, with one run per scenario."""
    print_row("The Engine, a million objects", *ALARM_KINDS, "error rate")
    scenarios = {
        "prompt labels": (0, BatchSettings()),
        "labels 10,000 late": (10_000, BatchSettings()),
        "Bonferroni batches of 10": (0, BatchSettings(size=10)),
    }
    raised = []
    for seed, (name, (delay, batch)) in enumerate(scenarios.items()):
        engine, error_masks = Engine(EngineSettings(batch=batch, semantics=SEMANTICS)), []
        events = generate_gaussian_events(np.random.default_rng(seed), delay, batch.size)
        while step := list(itertools.islice(events, 4_000)):
            trials = engine.step(step).prediction_trials
            error_masks.append(trials.errors[trials.active])
        print_row(
            name,
            *engine.take_snapshot().alarms.raised_counts.values(),
            f"{np.concatenate(error_masks).mean():.5f}",
        )
        raised.append(sum(engine.take_snapshot().alarms.raised_counts.values()))
    return np.mean(raised) <= 1


def generate_gaussian_events(rng, delay, batch_size):
    labels = rng.integers(10, size=MILLION)
    vectors = rng.normal(rng.normal(0, 2, (10, 4))[labels]).astype("<f4")
    for start in range(0, MILLION + delay, batch_size):
        for index in range(start, min(start + batch_size, MILLION)):
            yield ObjectArrived(str(index), start, "", vectors[index].tobytes())
        for index in range(max(start - delay, 0), start - delay + batch_size):
            yield LabelArrived(str(index), start, "", str(labels[index]))


def benchmark_errors(_directory, seed_count=200):
    print_row("Trials until a type's 15% is detected", "median", "90th centile")
    medians = []
    for delay, before in [(0, 2_000), (0, 50_000), (1_000, 50_000), (10_000, 50_000)]:
        detection_delays = []
        for seed in range(seed_count):
            rng, count = np.random.default_rng([delay, before, seed]), before + 20_000
            trials, _ = simulate_trials(rng, rng.integers(10, size=count), delay=delay)
            failing = (np.arange(count) >= before) & (trials.types == 0)
            injected = failing & (rng.random(count) < (0.15 - 0.05) / (1 - 0.05))
            monitors = AlarmMonitor()
            monitors.observe_trials(replace(trials, errors=trials.errors | injected), NO_TRIALS)
            detections = [
                x.examples
                for x in get_raised_alarms(monitors)
                if x.type == 0 and x.examples >= before
            ]
            detection_delays.append(failing[: detections[0] + 1].sum() if detections else np.inf)
        median, high = np.quantile(detection_delays, [0.5, 0.9], method="higher")
        print_row(f"after {before:,} events, labels {delay:,} late", f"{median:.0f}", f"{high:.0f}")
        medians += [median] if delay == 0 else []
    return max(medians) <= 200


def get_raised_alarms(monitors):
    return [change for change in monitors.get_history() if change.firing]


def generate_swap_streams(directory, shuffles, pairs):
    """Yield each USPS shuffle's (label, p-value) stream before a swap, and after each swap."""
    objects, labels = load_usps(directory)
    for seed in range(shuffles):
        rng = np.random.default_rng(seed)
        learned, swapped = np.split(
            rng.permutation(len(labels))[: LEARNED_COUNT + HORIZON], [LEARNED_COUNT]
        )
        model, swap_streams = (
            Predictor(labels=range(10), measure="nearest-neighbour", seed=seed),
            [],
        )
        before = compute_true_p_values(model, objects[learned], labels[learned])
        for _ in range(pairs):
            mapping, pair = np.arange(10), rng.choice(10, 2, replace=False)
            mapping[pair] = pair[::-1]
            new_labels = mapping[labels[swapped]]
            swap_streams.append(
                compute_true_p_values(copy.deepcopy(model), objects[swapped], new_labels)
            )
        yield before, swap_streams


def compute_true_p_values(model, vectors, labels):
    p_values = model.run_online(vectors, labels)[np.arange(len(labels)), labels]
    return list(zip(labels.tolist(), p_values.tolist(), strict=True))


class MonitorsDetector:
    def __init__(self, kinds=("drift", "pooled_drift")):
        self.monitors, self.kinds = AlarmMonitor(), kinds

    def observe_stream(self, stream):
        return self.monitors.observe_trials(NO_TRIALS, make_trials(*zip(*stream, strict=True)))

    def measure_delay(self, stream):
        changes = self.observe_stream(stream)
        delays = [x.examples + 1 for x in changes if x.firing and x.kind in self.kinds]
        return min(delays, default=np.inf)


class PeerDetector:
    """An online-cp martingale in its Shiryaev-Roberts wrapper: pooled, or one per type."""

    def __init__(self, name, wrapper_count):
        from online_cp import martingale

        martingale_class = getattr(martingale, name)
        self.wrappers = [
            martingale.ShiryaevRobertsWrapper(martingale_class()) for _ in range(wrapper_count)
        ]

    def update(self, label, p_value):
        wrapper = self.wrappers[label % len(self.wrappers)]
        wrapper.update(p_value)
        return wrapper.alarm(PEER_THRESHOLD)

    def observe_stream(self, stream):
        for label, p_value in stream:
            self.update(label, p_value)

    def measure_delay(self, stream):
        return next((n for n, pair in enumerate(stream, 1) if self.update(*pair)), np.inf)


def measure_median_delay(detector, streams, null_count=NULL_COUNT):
    rng, detection_delays = np.random.default_rng(0), []
    detector.observe_stream(
        list(zip(rng.integers(10, size=null_count), rng.random(null_count), strict=True))
    )
    for before, swap_streams in streams:
        learned = copy.deepcopy(detector)
        learned.observe_stream(before)
        detection_delays += [copy.deepcopy(learned).measure_delay(after) for after in swap_streams]
    return np.median(detection_delays)


def format_delay(delay):
    return f"{delay:g}" if np.isfinite(delay) else f"over {HORIZON}"


def benchmark_swap(directory):
    streams = list(generate_swap_streams(directory, shuffles=20, pairs=10))
    print_row("Events until swapped labels are detected", "median of 200")
    print_row(
        "each type's alarm",
        format_delay(measure_median_delay(MonitorsDetector(["drift"]), streams)),
    )
    print_row(
        "the pooled alarm",
        format_delay(measure_median_delay(MonitorsDetector(["pooled_drift"]), streams)),
    )
    print_row("either", format_delay(either := measure_median_delay(MonitorsDetector(), streams)))
    return either <= 75


def benchmark_peers(directory):
    streams = list(generate_swap_streams(directory, shuffles=3, pairs=11))
    print_row("The same, median of 33", "per type", "pooled")
    ours = measure_median_delay(MonitorsDetector(), streams)
    kinds = ("drift", "pooled_drift")
    print_row(
        f"ours (either: {ours:g})",
        *(format_delay(measure_median_delay(MonitorsDetector([x]), streams)) for x in kinds),
    )
    best = {}
    for name, null_count in PEERS.items():
        detection_delays = [
            measure_median_delay(PeerDetector(name, wrapper_count), streams, null_count)
            for wrapper_count in (10, 1)
        ]
        print_row(name, *map(format_delay, detection_delays))
        best[name] = min(detection_delays)
    return ours <= min(best["SimpleJumper"] / 2, *best.values())


PARTS = {
    "false_alarms": benchmark_false_alarms,
    "errors": benchmark_errors,
    "swap": benchmark_swap,
    "peers": benchmark_peers,
    "engine": benchmark_engine,
}


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), required=True)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(data, parts):
    missed = [name for name in parts or PARTS if not PARTS[name](data)]
    if missed:
        raise SystemExit(f"Targets missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
