from __future__ import annotations

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamer.cli.options import pass_config

if TYPE_CHECKING:
    from streamer.config.load import Config


@click.command()
@click.option(
    "--from-checkpoint",
    "checkpoint_paths",
    multiple=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Start a new application from this file of `checkpoint --out`. Give one for each shard.",
)
@pass_config
def run(config: Config, checkpoint_paths: tuple[Path, ...]) -> None:
    """Serve predictions from Kafka, exactly once.

    Creates missing topics. Additional workers act as standbys, or share the shards.
    SIGTERM or Ctrl-C finishes the current step, and writes a checkpoint.
    """
    _set_stop_handler(lambda *_: sys.exit(0))  # No step is in progress yet.

    from streamer.monitoring.logs import configure_logging
    from streamer.monitoring.metrics import Metrics
    from streamer.monitoring.server import serve_metrics
    from streamer.service.migration import import_checkpoints
    from streamer.service.trainer import build_service_settings
    from streamer.service.worker import Worker

    # Otherwise a full collection during a step would traverse the libraries' objects.
    gc.freeze()
    configure_logging()
    metrics = Metrics(config.metrics, shard_count=config.kafka.shards)
    with serve_metrics(metrics) as port:
        worker = Worker(config, metrics)
        logging.getLogger(__name__).info("serving metrics", extra={"port": port})
        if checkpoint_paths:
            with metrics.health.extend_timeout():
                import_checkpoints(config, build_service_settings(config), checkpoint_paths)
        signals: list[object] = []
        _set_stop_handler(lambda signum, _: signals.append(signum))
        worker.run(should_stop=lambda: bool(signals))
    if worker.is_busy:
        os._exit(0)  # Interpreter shutdown could crash a running kernel.


def _set_stop_handler(handler: Callable[[int, object], None]) -> None:
    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, handler)
