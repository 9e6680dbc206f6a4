"""The stored schema of a journal export: a header line, then one ExportLine per line.

Fields are stored by name, as are those of Position and EngineSettings. Rename one only with
`field(name=...)`, and give a new one a default, so that older versions remain readable.
"""

from msgspec import Struct, field

from streamer.engine.events import Envelope, Position
from streamer.engine.settings import EngineSettings

FORMAT_VERSION = 2


class ExportHeader(Struct):
    format_version: int = field(name="streamer_journal")
    release: str
    semantics: int


class ExportLine(Struct, omit_defaults=True, kw_only=True, gc=False):
    """An input record with its time and source, or a tick, settings, a fit, a state or the end."""

    id: str | None = None
    label: str | None = None
    label_revision: int = 0
    calibrate: bool = True
    size_bytes: int = 0
    retract: bool = False
    skipped: bool = False
    features: tuple[float, ...] | dict[str, float | str | None] | None = None
    attributes: dict[str, str] | None = None
    batch: str | None = None
    batch_size: int | None = None
    learn_only: bool = field(default=False, name="quiet")
    rejection_reason: str | None = field(default=None, name="unreadable")
    message: str = ""
    time_ms: int | None = field(default=None, name="time")
    source: Position | str | None = None
    tick_ms: int | None = field(default=None, name="tick")
    settings: EngineSettings | None = None
    end_of_input: bool = False
    fit_name: str | None = field(default=None, name="fit")
    request_id: str | None = field(default=None, name="activated")
    failed_request_id: str | None = field(default=None, name="training_failed")
    is_state: bool = field(default=False, name="state")
    has_next_chunk: bool = field(default=False, name="more")
    archive: bytes = b""
    envelope: Envelope | None = None
    shard: int
