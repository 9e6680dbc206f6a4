"""Logs each decision of the automatic model."""

import logging

from streamer.engine.snapshot import EngineSnapshot
from streamer.report.models import convert_selection

log = logging.getLogger(__name__)


class SelectionLog:
    def __init__(self) -> None:
        self._logged_fits: dict[int, int] = {}  # by residue

    def record_snapshot(self, snapshot: EngineSnapshot) -> None:
        for residue, selection in snapshot.selections.items():
            if selection.fit != self._logged_fits.get(residue, 0):
                self._logged_fits[residue] = selection.fit
                fields = {"shard": snapshot.shard, "residue": residue}
                log.info("chose a model", extra=fields | convert_selection(selection))
