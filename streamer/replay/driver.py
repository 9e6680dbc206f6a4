"""Feeds steps from any source to one Engine for each shard."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from conformal.archive import ArchiveError
from streamer.config.load import Config
from streamer.engine.engine import Engine
from streamer.engine.events import Event, FitSupplied, Reconfigured
from streamer.engine.outputs import StepResult
from streamer.engine.settings import EngineSettings
from streamer.errors import ConfigError, StreamerError
from streamer.files.export import ShardStep, StoredState
from streamer.journal.engine_runner import EngineRunner

_LEVEL_KEYS = "model.significance", "model.adaptive", "model.error_budget"
_MIN_STEP_SIZE = 100
_MAX_STEP_P_VALUES = 400_000  # bounds a step's memory when there are thousands of labels


class ReplayDriver:
    """Settings in the stream override `config`, except for keys that the user set explicitly."""

    def __init__(self, config: Config, small_steps: bool = False) -> None:
        self.overridden_keys: set[str] = set()  # where the user's value replaced the stream's
        self.event_count = 0
        self._config = config
        self._small_steps = small_steps
        self._runners: dict[int, EngineRunner] = {}

    def run(self, steps: Iterable[ShardStep]) -> Iterator[StepResult]:
        for shard, payload in steps:
            if isinstance(payload, StoredState):
                recorded = self._restore_engine(shard, payload.archive).settings
                if self._merge_settings(recorded) == recorded:
                    continue
                payload = [Reconfigured(recorded)]
            runner = self._runners.setdefault(shard, EngineRunner(shard))
            for events in self._split_events(runner, payload):
                yield runner.step(self._apply_overrides(runner, events), self._config.engine)

    def _restore_engine(self, shard: int, archive: bytes) -> Engine:
        try:
            runner = self._runners[shard] = EngineRunner(shard, archive)
        except ArchiveError as error:
            raise StreamerError(f"shard {shard}'s initial state is damaged: {error}") from None
        assert runner.engine is not None
        return runner.engine

    def _apply_overrides(self, runner: EngineRunner, events: list[Event]) -> list[Event]:
        if type(events[0]) is Reconfigured:
            settings = self._merge_settings(events[0].settings)
            events = [Reconfigured(settings), *events[1:]]
            if runner.engine is not None:
                runner.engine.check_settings(settings)
        if self._must_train_again:
            return [event for event in events if type(event) is not FitSupplied]
        return events

    @property
    def _must_train_again(self) -> bool:
        """Under other settings, the examples that a recorded fit was trained on could calibrate."""
        return any(not key.startswith(_LEVEL_KEYS) for key in self.overridden_keys)

    def _split_events(self, runner: EngineRunner, events: list[Event]) -> Iterator[list[Event]]:
        """Each Reconfigured event starts a new step."""
        ends = [index for index, event in enumerate(events) if type(event) is Reconfigured]
        start = 0
        for end in (*ends, len(events)):
            while start < end:
                step = events[start : min(start + self._get_step_size(runner.engine), end)]
                start, self.event_count = start + len(step), self.event_count + len(step)
                yield step

    def _get_step_size(self, engine: Engine | None) -> int:
        if engine is None:
            return _MIN_STEP_SIZE
        size = _MAX_STEP_P_VALUES // max(len(engine.labels), _MIN_STEP_SIZE)
        if self._small_steps:  # so that a report can sample the alarms often
            size = min(size, self.event_count // 100)
        return max(size, _MIN_STEP_SIZE)

    def _merge_settings(self, recorded: EngineSettings) -> EngineSettings:
        tables: dict[str, Any] = {}
        for name, table in recorded.get_tables().items():
            configured = getattr(self._config, name)
            values = {key: getattr(configured, key) for key in self._config.get_explicit_keys(name)}
            changed = [key for key in values if values[key] != getattr(table, key)]
            self.overridden_keys.update(f"{name}.{key}" for key in changed)
            try:
                tables[name] = dataclasses.replace(table, **values)
            except ValueError as error:
                raise ConfigError(f"with the journal's other settings, {name}: {error}") from None
        is_deferred = recorded.deferred_training and not self._must_train_again
        return dataclasses.replace(recorded, **tables, deferred_training=is_deferred)
