"""The series of the automatic model's choice."""

from collections import Counter
from collections.abc import Iterator

from streamer.engine.snapshot import EngineSnapshot
from streamer.monitoring.catalogue import Labels, Sample


def collect_model_samples(snapshot: EngineSnapshot, labels: Labels) -> Iterator[Sample]:
    counts = Counter(selection.model for selection in snapshot.selections.values())
    for model, count in counts.items():
        yield "conformal_selected_models", labels | {"model": model}, count
