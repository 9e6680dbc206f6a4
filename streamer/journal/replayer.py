"""Replays journal entries, and detects where the Engine's outputs diverge from them."""

from conformal.archive import ArchiveError
from streamer.engine import KNOWN_SEMANTICS
from streamer.engine.events import Reconfigured, StateImported
from streamer.engine.outputs import StepResult
from streamer.journal.engine_runner import EngineRunner
from streamer.journal.reader import JournalEntry, RestorePoint
from streamer.journal.schema import OutputDigests
from streamer.kafka.chunks import CorruptDataError, NewerFormatError


class JournalReplayer(EngineRunner):
    def __init__(self, start: RestorePoint) -> None:
        try:
            super().__init__(start.progress.shard, start.archive)
        except ArchiveError as error:
            raise NewerFormatError(f"the checkpoint can't be opened: {error}") from None
        self.progress = start.progress
        self.divergence: str | None = None  # the first one that no operator has accepted

    def apply_entry(self, entry: JournalEntry) -> StepResult:
        first = next(iter(entry.events), None)
        if self.engine is None and not isinstance(first, Reconfigured | StateImported):
            raise CorruptDataError(f"shard {entry.step.shard}'s first step has no settings")
        result = self.step(entry.events)
        self.progress = entry.progress
        if any(note.kind == "divergence" for note in entry.step.notes):
            self.divergence = None
        self.divergence = self.divergence or find_divergence(entry, result)
        return result


def find_divergence(entry: JournalEntry, result: StepResult) -> str | None:
    """Describe how `result` differs from the entry's recorded outputs, if it does.

    Other semantics may change values, but not which objects are predicted: some would be
    published twice or never.
    """
    step, outputs = entry.step, OutputDigests.from_result(result)
    if outputs.identities != step.outputs.identities:
        difference = "answers or rejects other records"
    elif outputs.values != step.outputs.values and step.semantics in KNOWN_SEMANTICS:
        difference = "gives other values"
    else:
        return None
    return (
        f"step {step.sequence} (journal offset {entry.offset}) now {difference} than when "
        f"release {step.release} served it"
    )
