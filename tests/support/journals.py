"""Writes a journal with JournalWriter but no service, so that a test controls every step."""

from contextlib import contextmanager

from conformal.archive import pack_state
from streamer.engine.engine import Engine
from streamer.engine.events import Reconfigured
from streamer.journal.checkpoints import write_checkpoint
from streamer.journal.schema import Origin, Progress
from streamer.journal.writer import JournalWriter, PendingCommit, fence_shard
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.topics import prepare_topics


class JournalFixture:
    def __init__(self, config, cluster, producer):
        self.cluster = cluster
        self.engine = Engine(config.engine)
        self._writer = JournalWriter(config.kafka, producer, Progress(0))
        self.step([Reconfigured(config.engine)], origin=Origin(0, 1))

    @property
    def progress(self):
        return self._writer.progress

    def step(self, events, **commit_fields):
        self._writer.commit(PendingCommit(events, self.engine.step(events), **commit_fields))

    def write_checkpoint(self, retained=True):
        archive = pack_state(self.engine.get_state())
        return write_checkpoint(self.cluster, self.progress, archive, retained)


@contextmanager
def open_journal_fixture(config):
    with ClusterAdmin(config.kafka) as cluster:
        prepare_topics(cluster, config)
        with fence_shard(cluster, 0) as producer:
            yield JournalFixture(config, cluster, producer)
