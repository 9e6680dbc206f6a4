"""Joins the consumer group, and runs a ShardTask for each assigned shard."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

import numpy as np

from conformal import Predictor
from streamer import __version__, failpoints
from streamer.config.load import Config
from streamer.formats.decode import RecordDecoder
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.membership import GroupMembership
from streamer.kafka.topics import prepare_topics
from streamer.kafka.transactions import run_in_background
from streamer.monitoring.metrics import Metrics
from streamer.service.shard_task import ShardTask

log = logging.getLogger(__name__)

# Their sum bounds a shutdown. A step that is unfinished by then is recomputed.
SHARD_STOP_TIMEOUT_SECONDS = 7.0
LEAVE_GROUP_TIMEOUT_SECONDS = 2.0

_POLL_SECONDS = 0.05


class Worker:
    def __init__(self, config: Config, metrics: Metrics) -> None:
        """Raise StreamerError if the decoder, the cluster or the topics are unusable."""
        self._config = config
        self._metrics = metrics
        self._tasks: dict[int, ShardTask] = {}
        self._assigned: frozenset[int] | None = None
        self._warm_up: Future[None] | None = None
        RecordDecoder(config)
        with ClusterAdmin(config.kafka) as cluster:
            prepare_topics(cluster, config)

    @property
    def is_busy(self) -> bool:
        """After `run`: whether a thread is still running."""
        futures = [self._warm_up, *(task.future for task in self._tasks.values())]
        return any(future and not future.done() for future in futures)

    def run(self, should_stop: Callable[[], bool]) -> None:
        log.info("joining the group", extra={"release": __version__})
        self._metrics.health.set_unready("joining the group")
        membership = GroupMembership(self._config.kafka)
        try:
            while not should_stop():
                if membership.future.done():
                    membership.future.result()
                self._apply_assignment(membership)
                if not self._tasks:
                    self._metrics.health.record_heartbeat()
                time.sleep(_POLL_SECONDS)
        finally:
            self._metrics.health.set_unready("stopping")
            for task in self._tasks.values():
                task.stop(write_checkpoint=True)
            timeout = failpoints.transform("stop_timeout_seconds", SHARD_STOP_TIMEOUT_SECONDS)
            wait([task.future for task in self._tasks.values()], timeout)
            membership.leave_group()
            wait([membership.future], LEAVE_GROUP_TIMEOUT_SECONDS)
        for task in self._tasks.values():
            if task.future.done():
                task.future.result()
        log.info("stopped")

    def _apply_assignment(self, membership: GroupMembership) -> None:
        assigned = membership.shards
        if assigned is None:
            return
        for shard, task in list(self._tasks.items()):
            if shard not in assigned:
                task.stop(write_checkpoint=False)
            if task.future.done():
                task.future.result()
                del self._tasks[shard]
                self._metrics.drop_shard(shard)
                log.info("released a shard", extra={"shard": shard})
        for shard in assigned - self._tasks.keys():
            self._tasks[shard] = ShardTask(self._config, shard, membership, self._metrics)
        if assigned != self._assigned:
            self._assigned = assigned
            self._metrics.health.set_ready()
            log.info("assigned" if assigned else "standing by", extra={"shards": sorted(assigned)})
            if not assigned and self._warm_up is None:
                self._warm_up = run_in_background("warm-up", _load_kernels)


def _load_kernels() -> None:
    """Run on a standby, so that a failover does not wait for Numba to compile."""
    Predictor(window=4).run_online(np.arange(16).reshape(8, 2), ["a", "b"] * 4)
    log.info("loaded the kernels")
