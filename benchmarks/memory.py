"""The peak memory of an engine that has reached every limit, and then writes a checkpoint.

    python -m benchmarks.memory --memory-mib 2048 --features 768

The process caps its own data segment (RLIMIT_DATA), so exceeding the limit raises MemoryError.
"""

import json
import resource
from collections.abc import Iterator

import click
import msgspec
import numpy as np

import streamer.service.worker  # noqa: F401  (a worker's libraries count too)
from conformal.archive import pack_state
from streamer.config.load import load_config
from streamer.engine import events as ev
from streamer.engine.engine import Engine
from streamer.engine.settings import EngineSettings
from streamer.files.read import split_into_steps


def generate_events(settings: EngineSettings, feature_count: int) -> Iterator[ev.Event]:
    """Fill the buffers before the window, since a prediction is cheap without examples."""
    rng, limits = np.random.default_rng(0), settings.limits

    def draw_features() -> bytes:
        return rng.random(feature_count, np.float32).tobytes()

    for index in range(limits.remembered_ids):
        yield ev.ObjectArrived(f"pending-{index:028}", 0, "", draw_features())
    for index in range(limits.open_objects):
        id_, batch = f"open-{index:031}", f"batch-{index // 4}"
        yield ev.ObjectArrived(id_, 0, "", draw_features(), batch=batch, batch_size=5)
    for index in range(limits.waiting_labels):
        record = ev.RawRecord(None, rng.bytes(700), [])
        yield ev.LabelArrived(f"label-{index:030}", 0, "", "0", record, 700)
    for index in range(settings.model.window):
        yield ev.ExampleArrived(f"example-{index:028}", 0, "", str(index % 2), draw_features())


@click.command()
@click.option("--memory-mib", default=2048, show_default=True)
@click.option("--features", default=768, show_default=True)
@click.option("--set", "assignments", multiple=True, metavar="TABLE.KEY=VALUE")
def main(memory_mib: int, features: int, assignments: tuple[str, ...]) -> None:
    memory_bytes = memory_mib * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    settings = load_config(None, [f"limits.memory_bytes={memory_bytes}", *assignments]).engine
    engine = Engine(settings)
    for _, events in split_into_steps(generate_events(settings, features)):
        assert isinstance(events, list)
        engine.step(events)
    checkpoint_bytes = len(pack_state(engine.get_state()))
    report = {
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "checkpoint_mib": checkpoint_bytes // 2**20,
        "sizes": msgspec.structs.asdict(engine.get_sizes()),
    }
    click.echo(json.dumps(report))


if __name__ == "__main__":
    main()
