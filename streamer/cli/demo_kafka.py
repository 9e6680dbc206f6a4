"""`streamer demo --kafka`. Its output comes from the service's topic and metrics."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from streamer.cli import terminal
from streamer.cli.demo_offline import print_sample_regions
from streamer.cli.notes import print_note
from streamer.cli.progress import show_progress
from streamer.engine.events import LabelArrived
from streamer.errors import StreamerError
from streamer.replay.demo_service import DemoService
from streamer.replay.digits import load_digit_events
from streamer.replay.sender import send_events
from streamer.report.collector import TrialCounts
from streamer.report.summary import evaluate_types

_COUNTERS = ("trials", "errors", "multiple", "empty", "expected_errors")


def run_on_kafka(config_file: Path | None, assignments: Sequence[str]) -> None:
    with DemoService(config_file, assignments) as service:
        kafka, events = service.config.kafka, load_digit_events(service.config)
        label_count = sum(isinstance(event, LabelArrived) for event in events)
        service.connect()
        print_note(f"Sending the digits to {kafka.application}-* at {kafka.bootstrap_servers}.")
        with show_progress("Sending", "records") as update:
            send_events(service.config, events, on_progress=lambda n: update(n, n / len(events)))
        print_note("Starting the service. On its first start it compiles kernels for this machine.")
        service.start()
        with show_progress("Predicting", "digits") as update:

            def is_finished() -> bool:
                count = int(sum(c.trials for c in _scrape_counts(service).values()))
                update(count, count / label_count)
                return count == label_count

            service.wait_until(is_finished, "evaluate every digit")
        types = evaluate_types(_scrape_counts(service), set())
        predictions = service.read_predictions()
    console = terminal.create_console()
    print_sample_regions(console, events, [member for p in predictions for member in p.objects])
    console.print(f"{len(predictions):,} predictions came back from Kafka. From /metrics:")
    terminal.print_types(console, types)
    console.print("The service has stopped, and its topics are deleted.")


def _scrape_counts(service: DemoService) -> dict[str, TrialCounts]:
    samples = service.scrape_metrics()
    if any(value for _, value in samples["streamer_dead_letters_total"]):
        raise StreamerError("the service rejects the digits under these settings")
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(_COUNTERS))
    for index, counter in enumerate(_COUNTERS):
        for labels, value in samples[f"conformal_{counter}_total"]:
            if labels["source"] == "prediction":
                sums[labels["type"]][index] += value
    return {name: TrialCounts(*row) for name, row in sums.items() if row[0]}
