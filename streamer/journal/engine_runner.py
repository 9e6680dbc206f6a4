"""Restores, creates and steps one shard's Engine, for replays of the journal and of files."""

import time

from conformal.archive import unpack_state
from streamer.engine.engine import Engine
from streamer.engine.events import Event, Reconfigured, StateImported
from streamer.engine.outputs import StepResult
from streamer.engine.settings import EngineSettings


class EngineRunner:
    """Restores `engine` from `archive`, or else creates it at the first step."""

    def __init__(self, shard: int, archive: bytes | None = None) -> None:
        self.engine = None if archive is None else Engine.from_state(unpack_state(archive))
        self.event_count = 0
        self.engine_seconds = 0.0
        self._shard = shard

    def step(self, events: list[Event], defaults: EngineSettings | None = None) -> StepResult:
        """A new engine gets the state or the settings in `events[0]`, or else `defaults`."""
        first = next(iter(events), None)
        if isinstance(first, StateImported):
            self.engine = Engine.from_state(unpack_state(first.archive))
        if self.engine is None:
            settings = first.settings if isinstance(first, Reconfigured) else defaults
            assert settings is not None
            self.engine = Engine(settings, self._shard)
        started = time.monotonic()
        result = self.engine.step(events)
        self.engine_seconds += time.monotonic() - started
        self.event_count += len(events)
        return result
