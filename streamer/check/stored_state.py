"""Checks that the service can resume from its stored state under the configuration."""

from collections.abc import Iterator
from dataclasses import replace

from streamer.check.finding import Finding
from streamer.config.load import Config
from streamer.engine.engine import Engine
from streamer.engine.events import Reconfigured
from streamer.errors import StreamerError
from streamer.formats.display import format_count
from streamer.journal.input_plan import plan_inputs
from streamer.journal.reader import JournalNotFoundError, JournalReader
from streamer.journal.replayer import JournalReplayer
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.topics import check_shard_count


def check_stored_state(
    admin: ClusterAdmin, config: Config, engines: dict[int, Engine]
) -> Iterator[Finding]:
    """Add to `engines` each shard that can resume, restored and reconfigured with `config`."""
    check_shard_count(admin)
    try:
        journal = JournalReader(admin)
    except JournalNotFoundError:
        yield Finding("ok", "state", f"none yet: {config.kafka.application} is a new application")
        return

    def check_shard(shard: int, subject: str) -> Iterator[Finding]:
        start = journal.find_restore_point(shard)
        for skipped in start.skipped_checkpoints:
            yield Finding("warning", subject, f"recovery would skip {skipped}")
        replayer = JournalReplayer(start)
        for entry in journal.read_entries(start.progress):
            replayer.apply_entry(entry)
        if (engine := replayer.engine) is None:
            yield Finding("ok", subject, "has served nothing yet")
            return
        data_loss = plan_inputs(admin, replayer.progress).data_loss
        for cause in filter(None, [replayer.divergence, data_loss]):
            yield Finding("problem", subject, f"{cause}: the shard stops until `streamer accept`")
        settings = config.keep_stored_measure(engine.settings).engine
        engine.check_settings(settings)
        keys = settings.describe_changes(engine.settings)
        changes = f"a restart would change {', '.join(keys)}" if keys else "same settings"
        examples = format_count(engine.get_sizes().examples, "example")
        yield Finding("ok", subject, f"stores {examples}; {changes}")
        engine.step([Reconfigured(replace(settings, deferred_training=True))])
        engines[shard] = engine

    for shard in range(journal.shard_count):
        try:
            yield from check_shard(shard, f"shard {shard}")
        except StreamerError as error:
            yield Finding("problem", f"shard {shard}", str(error))
