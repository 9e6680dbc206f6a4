"""Refuses output topics that another application publishes to, which would repeat predictions."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from streamer.errors import StateMismatchError, StreamerError
from streamer.formats.output_records import APPLICATION_HEADER
from streamer.journal.schema import Step, decode
from streamer.kafka.admin import ClusterAdmin, Topic, TopicPartition
from streamer.kafka.chunks import CorruptDataError, ValueKind, reassemble_chunks
from streamer.kafka.errors import KafkaRefusedError

_JOURNAL_SUFFIX = "-journal"
_FOREIGN_TIMEOUT_SECONDS = 1.0  # Another application's outage must not delay this one.
_MAX_FOREIGN_RECORDS = 50  # read in search of another journal's last step


def check_output_ownership(cluster: ClusterAdmin, shard: int = 0) -> None:
    """Raise StateMismatchError unless the application may publish to its output topics.

    An application keeps the topic that its journal names. `shard`'s journal is read first.
    """
    settings = cluster.settings
    if settings.allow_shared_outputs:
        return
    topic, has_steps, has_claim = settings.predictions_topic, False, False
    journals = cluster.describe_topics([settings.journal_topic]).values()
    partitions = [partition for journal in journals for partition in journal.get_partitions()]
    for partition in sorted(partitions, key=lambda each: each.partition != shard):
        if step := _find_last_step(cluster, partition):
            has_steps = True
            if step.predictions_topic == topic:
                if step.sequence > 0:
                    return
                has_claim = True  # Step 0 only journals the settings.
        elif cluster.get_start_offsets([partition])[partition] > 0:
            return  # Every step of an idle application has expired.
    for application in _find_other_publishers(cluster):
        raise _build_error("predictions_topic", topic, f"the application {application}")
    if not has_claim:
        for key in ("predictions_topic", "outcomes_topic"):
            if name := getattr(settings, key):
                _check_last_records(cluster, key, name, has_steps)


def _find_last_step(
    cluster: ClusterAdmin, partition: TopicPartition, max_records: int | None = None
) -> Step | None:
    """An aborted step also counts: its writer has passed this check."""
    for record in islice(cluster.read_records_backwards(partition), max_records):
        with suppress(CorruptDataError):  # such as a chunk of a longer value
            for value in reassemble_chunks([record]):
                if value.kind == ValueKind.STEP:
                    return decode(value.data, Step)
    return None


def _find_other_publishers(cluster: ClusterAdmin) -> Iterator[str]:
    """Yield the applications whose journals are readable and name our predictions topic."""
    settings, topics = cluster.settings, cluster.list_topic_names()
    foreign = cluster.with_timeout(_FOREIGN_TIMEOUT_SECONDS)
    for name in sorted(topics - {settings.journal_topic}):
        application = name.removesuffix(_JOURNAL_SUFFIX)
        if application != name and f"{application}-manifests" in topics:
            with suppress(StreamerError):
                step = _find_last_step(foreign, TopicPartition(name, 0), _MAX_FOREIGN_RECORDS)
                if step and step.predictions_topic == settings.predictions_topic:
                    yield application


def _check_last_records(cluster: ClusterAdmin, key: str, name: str, has_steps: bool) -> None:
    """This finds a publisher whose journal is unreadable or deleted. It needs Read on `name`."""
    topic = cluster.describe_topics([name]).get(name, Topic(name, "", 0))
    for partition in topic.get_partitions():
        with suppress(KafkaRefusedError):
            for record in islice(cluster.read_records_backwards(partition), 1):
                header = dict(record.headers).get(APPLICATION_HEADER) or b""
                application = header.decode(errors="replace")[:220]
                if application != cluster.settings.application:
                    publisher = f"the application {application!r}" if header else None
                    raise _build_error(key, name, publisher or "another application")
                if not has_steps:
                    raise _build_error(key, name, "this application, before its journal was lost")


def _build_error(key: str, topic: str, publisher: str) -> StateMismatchError:
    return StateMismatchError(
        f"{topic} is already used by {publisher}, so objects could be predicted twice there: set "
        f"kafka.{key} to another topic. To take the topic over, stop its publisher, and set "
        'kafka.allow_shared_outputs = true and kafka.predict_from = "latest"'
    )
