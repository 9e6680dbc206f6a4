"""Reports input records whose Kafka timestamps aren't the time in milliseconds."""

from collections import Counter
from collections.abc import Iterator, Sequence

from streamer.check.finding import Finding
from streamer.engine.timers import MIN_CALENDAR_TIME_MS
from streamer.formats.display import format_count
from streamer.kafka.records import Record

_MAX_LEAD_MS = 600_000
_SECONDS_RANGE = range(5 * 10**8, 5 * 10**9)  # 1985 to 2128


def check_timestamps(records: Sequence[Record], now_ms: int) -> Iterator[Finding]:
    totals = Counter(record.topic for record in records)
    faults = Counter((each.topic, _describe_fault(each.timestamp_ms, now_ms)) for each in records)
    for (topic, fault), count in faults.items():
        if fault is not None:
            message = (
                f"{count:,} of {format_count(totals[topic], 'sampled record')} have {fault}. "
                "Kafka timestamps are milliseconds since 1970, and set the order of the inputs"
            )
            yield Finding("warning", topic, message)


def _describe_fault(timestamp_ms: int, now_ms: int) -> str | None:
    if timestamp_ms in _SECONDS_RANGE:
        return "a timestamp in seconds"
    if timestamp_ms < MIN_CALENDAR_TIME_MS:
        return "no timestamp, or one before 1973"
    return "a timestamp in the future" if timestamp_ms > now_ms + _MAX_LEAD_MS else None
