"""Logs on standard error: JSON lines, or plain text on a terminal.

Log with `logging.getLogger(__name__).info("recovered", extra={"shard": 0})`: the extras become
fields. Never log payloads or secrets.
"""

import json
import logging
import sys
from datetime import UTC, datetime

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def configure_logging(level: str = "INFO") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(TerminalFormatter() if sys.stderr.isatty() else JsonFormatter())
    # Libraries stay at WARNING: below it, kafka-python logs whole records.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("streamer").setLevel(level.upper())
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: logging.getLogger("streamer").critical(
        "stopped by an unexpected error", exc_info=error
    )


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_get_extras(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


class TerminalFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value}" for key, value in _get_extras(record).items())
        line = f"{self.formatTime(record, '%X')} {record.levelname:<7} {record.message}{fields}"
        return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def _get_extras(record: logging.LogRecord) -> dict[str, object]:
    return {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
