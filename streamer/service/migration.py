"""Starts a new application from checkpoint files: `streamer run --from-checkpoint`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conformal.archive import decode_from_array, pack_state
from streamer.config.load import Config
from streamer.engine.events import Event, Reconfigured, StateImported
from streamer.engine.settings import EngineSettings
from streamer.engine.state.schema import EngineState
from streamer.engine.state_conversion import convert_state
from streamer.errors import ConfigError
from streamer.journal.checkpoint_file import CheckpointFile, locate_bookmarks, read_checkpoint_file
from streamer.journal.engine_runner import EngineRunner
from streamer.journal.input_plan import plan_inputs
from streamer.journal.output_ownership import check_output_ownership
from streamer.journal.reader import JournalReader
from streamer.journal.schema import Note, Progress
from streamer.journal.writer import JournalWriter, PendingCommit, fence_shard
from streamer.kafka.admin import ClusterAdmin
from streamer.service.recovery import Recovery, resolve_start_position

log = logging.getLogger(__name__)


def import_checkpoints(config: Config, settings: EngineSettings, paths: Sequence[Path]) -> None:
    """Journal each file as its shard's first step. A shard that has steps is left as it is."""
    with ClusterAdmin(config.kafka) as cluster:
        journal, shards = JournalReader(cluster), range(config.kafka.shards)
        new_shards = [shard for shard in shards if not _has_steps(journal, shard)]
        if len(new_shards) < len(shards):
            log.info("ignored --from-checkpoint for the shards that have a journal")
        for file in _read_files(paths, config.kafka.shards) if new_shards else ():
            if file.source.shard in new_shards:
                stored = decode_from_array(file.state["engine"], EngineState).settings
                model = config.keep_stored_measure(stored).model
                _import_file(cluster, replace(settings, model=model), file)


def _has_steps(journal: JournalReader, shard: int) -> bool:
    if journal.list_checkpoints(shard):
        return True
    return next(journal.read_entries(Progress(shard)), None) is not None


def _read_files(paths: Sequence[Path], shard_count: int) -> list[CheckpointFile]:
    files = list(map(read_checkpoint_file, paths))
    for file in files:
        if file.source.shard_count != shard_count:
            raise ConfigError(
                f"kafka.shards is {shard_count}, but {file.path} is from an application with "
                f"{file.source.shard_count}: keys would move between shards"
            )
    if (shards := sorted(file.source.shard for file in files)) != list(range(shard_count)):
        message = f"the files are of the shards {shards}"
        raise ConfigError(
            f"give --from-checkpoint once for each of {shard_count} shards: {message}"
        )
    return files


def _import_file(cluster: ClusterAdmin, settings: EngineSettings, file: CheckpointFile) -> None:
    check_output_ownership(cluster, file.source.shard)
    shard, (state, saved_settings) = file.source.shard, convert_state(file.state, settings)
    events: list[Event] = [StateImported(pack_state(state)), Reconfigured(settings)]
    result = EngineRunner(shard).step(events)
    plan = plan_inputs(cluster, Progress(shard))
    resumed = locate_bookmarks(cluster, plan.topics, file.source.bookmarks)
    note = Note("import", f"imported the state of the application {file.source.application}")
    pending = PendingCommit(
        events,
        result,
        plan.start_offsets | resumed,
        topic_ids=plan.topic_ids,
        origin=resolve_start_position(cluster, plan),
        notes=[note],
    )
    with fence_shard(cluster, shard) as producer:
        recovery = Recovery(cluster, shard)
        recovery.resolve_and_replay(producer)
        if recovery.replayer.engine is not None:  # Another worker imported it meanwhile.
            return
        JournalWriter(cluster.settings, producer, recovery.replayer.progress).commit(pending)
    fields = {
        "shard": shard,
        "examples": result.snapshot.sizes.examples,
        "pending_predictions": result.snapshot.sizes.pending_predictions,
        "changed": settings.describe_changes(saved_settings),
        "read_from_start": [
            f"{t}-{p}" for t, p in sorted(plan.start_offsets.keys() - resumed.keys())
        ],
    }
    log.info("imported a checkpoint", extra=fields)
