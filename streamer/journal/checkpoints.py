"""Writes checkpoints, and deletes what `audit.keep_days` no longer covers."""

from streamer import failpoints
from streamer.journal.partitions import get_checkpoint_partitions, get_journal_partition
from streamer.journal.reader import Checkpoint
from streamer.journal.schema import Manifest, Progress, encode
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.chunks import ValueKind, commit_leading_chunks, send_chunks, split_into_chunks
from streamer.kafka.inputs import get_current_time_ms
from streamer.kafka.transactions import Transaction, TransactionalProducer


def write_checkpoint(
    cluster: ClusterAdmin, progress: Progress, archive: bytes, retained: bool
) -> Checkpoint:
    """Store the state after a committed step, which is valid even if the shard has a new owner.

    It uses its own producer, so the shard's steps continue meanwhile.
    """
    states, manifests = get_checkpoint_partitions(cluster.settings, progress.shard, retained)
    transactional_id = f"{cluster.settings.application}-checkpoints-{progress.shard}"
    with TransactionalProducer(cluster, transactional_id) as producer:
        first, remaining = commit_leading_chunks(producer, states, ValueKind.STATE, archive)

        def send_records(transaction: Transaction) -> Checkpoint:
            send_chunks(transaction, states, remaining)
            written = transaction.flush()
            failpoints.trigger("writing_manifest")
            offsets = written[0].offset if first is None else first, written[-1].offset + 1
            manifest = Manifest(progress, retained, get_current_time_ms(), len(archive), *offsets)
            chunks = split_into_chunks(ValueKind.MANIFEST, encode(manifest))
            send_chunks(transaction, manifests, chunks)
            return Checkpoint(manifest, transaction.flush()[0].offset)

        return producer.commit(send_records)


def find_base_checkpoint(checkpoints: list[Checkpoint], cutoff_ms: int) -> Checkpoint | None:
    """Return the last retained checkpoint before `cutoff_ms`, but never the newest checkpoint,
    so that a fallback always exists."""
    retained = [each for each in checkpoints[:-1] if each.manifest.retained]
    return next((each for each in retained[::-1] if each.progress.written_ms < cutoff_ms), None)


def delete_expired_records(
    cluster: ClusterAdmin, checkpoints: list[Checkpoint], cutoff_ms: int
) -> list[Checkpoint]:
    """Delete what precedes the base checkpoint, and all but two unretained checkpoints.

    `checkpoints` are one shard's, oldest first. Return those that remain.
    """
    settings, delete_before = cluster.settings, cluster.delete_records_before
    base = find_base_checkpoint(checkpoints, cutoff_ms)
    since_base = checkpoints[checkpoints.index(base) :] if base else checkpoints
    unretained = [each for each in since_base if not each.manifest.retained][-2:]
    kept = [each for each in since_base if each.manifest.retained or each in unretained]
    for retained in (True, False):
        tier = [each for each in checkpoints if each.manifest.retained == retained]
        remaining = [each for each in kept if each.manifest.retained == retained]
        if len(remaining) == len(tier):
            continue
        states, manifests = get_checkpoint_partitions(settings, tier[0].progress.shard, retained)
        # Manifests are deleted first, so none is left without its state.
        if remaining:
            delete_before(manifests, min(each.offset for each in remaining))
            delete_before(states, min(each.manifest.first_offset for each in remaining))
        else:
            delete_before(manifests, max(each.offset for each in tier) + 1)
            delete_before(states, max(each.manifest.end_offset for each in tier))
    if base:
        delete_before(get_journal_partition(settings, base.progress.shard), base.progress.offset)
    return kept
