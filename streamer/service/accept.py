"""Records an operator's decision to resume a stopped shard after a loss."""

from streamer.config.kafka import KafkaSettings
from streamer.errors import ConfigError, StreamerError
from streamer.journal.input_plan import plan_inputs
from streamer.journal.schema import Note, NoteKind
from streamer.journal.writer import JournalWriter, PendingCommit, fence_shard
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.topics import check_shard_count
from streamer.service.recovery import Recovery


def accept_loss(settings: KafkaSettings, shard: int, kind: NoteKind) -> str:
    """Return a description of the accepted loss."""
    if shard >= settings.shards:
        raise ConfigError(f"--shard is {shard}, but must be below kafka.shards ({settings.shards})")
    with ClusterAdmin(settings) as cluster:
        check_shard_count(cluster)
        recovery = Recovery(cluster, shard)
        # Check first, so that a healthy shard's owner is not fenced.
        recovery.replay_journal(recovery.journal.get_last_stable_offset(shard))
        _build_acceptance(cluster, recovery, kind)
        with fence_shard(cluster, shard) as producer:
            recovery.resolve_and_replay(producer)
            pending = _build_acceptance(cluster, recovery, kind)
            JournalWriter(settings, producer, recovery.replayer.progress).commit(pending)
    return pending.notes[0].message


def _build_acceptance(cluster: ClusterAdmin, recovery: Recovery, kind: NoteKind) -> PendingCommit:
    replayer = recovery.replayer
    if replayer.engine is not None:
        result = replayer.engine.step([])
        if kind == "divergence" and replayer.divergence:
            return PendingCommit([], result, notes=[Note(kind, replayer.divergence)])
        if kind == "expired-input" and (plan := plan_inputs(cluster, replayer.progress)).data_loss:
            notes = [Note(kind, plan.data_loss)]
            return PendingCommit([], result, plan.start_offsets, (), plan.topic_ids, notes=notes)
    raise StreamerError(f"shard {replayer.progress.shard} has no {kind} to accept")
