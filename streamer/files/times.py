"""Parses the timestamps in a file: ISO 8601 or Unix time."""

from datetime import UTC, datetime, timedelta

from streamer.engine.errors import RecordRejectedError
from streamer.files.cells import is_compact_date

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_MAX_TIMESTAMP_MS = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // _MILLISECOND
_FIRST_SERIAL_DAY, _LAST_SERIAL_DAY = 32_874, 54_789  # 1990 to 2050 as spreadsheet serial dates
_FORMAT_MESSAGE = "time must be ISO 8601, such as 2024-01-31T09:30:00Z, or milliseconds since 1970"


class TimestampParser:
    """An event without a timestamp inherits that of the previous event."""

    def __init__(self) -> None:
        self.last_timestamp_ms = 0
        self._units_per_second: int | None = None

    def begin_file(self) -> None:
        self._units_per_second = None

    def parse_timestamp_ms(self, value: object) -> int:
        if value is None:
            return self.last_timestamp_ms
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise RecordRejectedError("bad_field", _FORMAT_MESSAGE)
        try:
            time_ms = self._convert_to_ms(value)
        except (ValueError, OverflowError):
            raise RecordRejectedError("bad_field", _FORMAT_MESSAGE) from None
        if not 0 <= time_ms <= _MAX_TIMESTAMP_MS:
            raise RecordRejectedError("bad_field", "time must lie between the years 1970 and 9999")
        self.last_timestamp_ms = time_ms
        return time_ms

    def _convert_to_ms(self, value: str | float) -> int:
        if isinstance(value, str):
            if any(mark in value[1:] for mark in "-:T") or is_compact_date(value):
                parsed = datetime.fromisoformat(value.strip())
                return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH) // _MILLISECOND
            value = float(value.replace(",", "."))
            if self._units_per_second is None and _FIRST_SERIAL_DAY <= value <= _LAST_SERIAL_DAY:
                message = f"{_FORMAT_MESSAGE}, and this may be a spreadsheet serial date"
                raise RecordRejectedError("bad_field", message)
        self._units_per_second = self._units_per_second or _infer_time_unit(value)
        return round(value * 1000 / self._units_per_second)


def _infer_time_unit(first: float) -> int:
    """Return units per second: 1000, unless another unit puts `first` between 1985 and 2128."""
    return next((unit for unit in (1, 10**6, 10**9) if 5e8 <= first / unit < 5e9), 1000)
