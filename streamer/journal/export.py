"""Copies the journal to a file for `streamer replay`."""

from collections.abc import Iterator

from streamer.files.export import ExportWriter
from streamer.journal.reader import JournalEntry, JournalReader


def export_shard(
    journal: JournalReader, shard: int, writer: ExportWriter, from_ms: int | None, to_ms: int | None
) -> Iterator[JournalEntry]:
    """Write and yield each entry, starting at the last checkpoint before `from_ms`."""
    if from_ms is None:
        start = journal.find_earliest_restore_point(shard)
    else:
        start = journal.find_restore_point(shard, before_ms=from_ms)
    if start.archive is not None:
        writer.write_state(shard, start.archive)
    for entry in journal.read_entries(start.progress):
        if to_ms is not None and entry.step.written_ms >= to_ms:
            return
        writer.write(shard, entry.events)
        yield entry
