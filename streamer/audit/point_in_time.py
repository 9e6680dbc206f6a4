from streamer.engine.engine import Engine
from streamer.errors import StreamerError
from streamer.journal.reader import JournalReader
from streamer.journal.replayer import JournalReplayer
from streamer.journal.schema import Progress


def restore_engine_at(
    journal: JournalReader, shard: int, time_ms: int | None
) -> tuple[Engine, Progress]:
    """Return `shard`'s engine after the steps served before `time_ms`, or after all if None."""
    start = journal.find_restore_point(shard, before_ms=time_ms)
    replayer = JournalReplayer(start)
    for entry in journal.read_entries(start.progress):
        if time_ms is not None and entry.step.written_ms >= time_ms:
            break
        replayer.apply_entry(entry)
    if replayer.divergence:
        raise StreamerError(f"{replayer.divergence}: run `streamer audit`")
    if replayer.engine is None:
        raise StreamerError(f"shard {shard} has no step{' before --at' if time_ms else ''}")
    return replayer.engine, replayer.progress
