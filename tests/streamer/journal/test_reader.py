import json
import time

import msgspec
import pytest

from streamer.journal.checkpoints import delete_expired_records
from streamer.journal.partitions import get_journal_partition
from streamer.journal.reader import (
    JournalExpiredError,
    JournalNotFoundError,
    JournalReader,
    format_timestamp,
    parse_entries,
)
from streamer.journal.replayer import JournalReplayer
from streamer.journal.schema import (
    Progress,
    Step,
    compute_digest,
    decode,
    encode,
)
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.chunks import CorruptDataError, reassemble_chunks
from streamer.kafka.reader import read_partition
from tests.support.events import generate_mixed_events
from tests.support.journals import open_journal_fixture

EVENTS = generate_mixed_events(seed=0, objects=120)
TIERS = [True, False, True, False, False, True, False]  # whether each checkpoint is retained


@pytest.fixture
def history(app):
    with open_journal_fixture(app.load_config()) as history:
        yield history


def write_steps(history, tiers=TIERS):
    """Write a step before each checkpoint, and one after the last."""
    written = []
    for index, retained in enumerate([*tiers, None]):
        history.step(EVENTS[25 * index : 25 * (index + 1)])
        if retained is not None:
            written.append(history.write_checkpoint(retained))
            time.sleep(0.002)  # No two steps share a millisecond.
    return written


def test_every_restore_point_replays_to_the_same_outputs_and_progress(history):
    first, second, _ = write_steps(history, TIERS[:3])
    journal = JournalReader(history.cluster)
    starts = [
        (journal.find_earliest_restore_point(0), None),
        (journal.find_restore_point(0, before_ms=first.progress.written_ms), None),
        (journal.find_restore_point(0, before_ms=first.progress.written_ms + 1), first),
        (journal.find_restore_point(0, before_offset=second.progress.offset), second),
        (journal.find_restore_point(0, before_offset=second.progress.offset - 1), first),
    ]
    for start, checkpoint in starts:
        replayer = JournalReplayer(start)
        for entry in journal.read_entries(start.progress):
            replayer.apply_entry(entry)
        assert start.checkpoint == checkpoint
        assert (replayer.progress, replayer.divergence) == (history.progress, None)
        assert replayer.engine.counters.build_summary() == history.engine.counters.build_summary()


def test_retention_keeps_a_base_checkpoint_and_reports_the_earliest_replayable_time(app, history):
    written = write_steps(history)
    journal = JournalReader(history.cluster)
    kept = delete_expired_records(history.cluster, written, cutoff_ms=0)
    assert kept == journal.list_checkpoints(0) == [written[n] for n in (0, 2, 4, 5, 6)]
    assert journal.find_earliest_restore_point(0).checkpoint is None

    kept = delete_expired_records(history.cluster, kept, written[4].progress.written_ms)
    assert kept == journal.list_checkpoints(0) == [written[n] for n in (2, 4, 5, 6)]
    assert journal.find_earliest_restore_point(0).checkpoint == written[2]
    assert len(list(journal.read_entries(written[2].progress))) == 5
    with pytest.raises(JournalExpiredError) as raised:
        journal.find_restore_point(0, before_ms=written[1].progress.written_ms)
    assert format_timestamp(written[2].progress.written_ms + 1) in str(raised.value)
    with pytest.raises(JournalExpiredError):
        list(journal.read_entries(written[0].progress))

    assert delete_expired_records(history.cluster, kept, cutoff_ms=2**62) == written[5:]
    export = app.directory / "journal.jsonl"
    assert app.invoke_command("journal", "--out", export).exit_code == 0
    replayed = app.invoke_command("replay", export, "--out", "-").stdout_bytes.splitlines()
    assert replayed
    assert replayed == [message.value() for message in app.read(app.predictions)][-len(replayed) :]


def test_an_export_covers_the_requested_time_range(app, history):
    first, second, _ = write_steps(history, TIERS[:3])
    times = [format_timestamp(each.progress.written_ms + 1) for each in (first, second)]
    exported = app.invoke_command("journal", "--out", "-", "--from", times[0], "--to", times[1])
    header, state, *events = map(json.loads, exported.stdout.splitlines())
    assert "streamer_journal" in header and state["state"]
    assert [event.get("id") for event in events] == [getattr(e, "id", None) for e in EVENTS[25:50]]
    assert "ISO 8601" in app.invoke_command("journal", "--out", "-", "--from", "lately").stderr


def test_a_step_that_is_missing_repeated_or_rewritten_breaks_the_chain(history):
    write_steps(history, [True])
    settings = history.cluster.settings
    partition = get_journal_partition(settings, 0)
    values = list(
        reassemble_chunks(read_partition(settings, partition, 0, history.progress.offset))
    )
    assert len(list(parse_entries(Progress(0), values))) == 3
    events = values[2]._replace(data=encode(EVENTS[:24]))
    step = msgspec.structs.replace(decode(values[3].data, Step), events=compute_digest(events.data))
    tampered = {
        "expected step 1, found 2": values[:2] + values[4:],
        "expected step 2, found 1": values[:4] + values[2:],
        "the events don't match step 1": [*values[:2], events, *values[3:]],
        "step 2 breaks the hash chain": [
            *values[:2],
            events,
            values[3]._replace(data=encode(step)),
            *values[4:],
        ],
    }
    for expected, each in tampered.items():
        with pytest.raises(CorruptDataError, match=expected):
            list(parse_entries(Progress(0), each))


def test_a_foreign_record_breaks_the_journal_but_not_the_list_of_checkpoints(app, history):
    written = write_steps(history, [True])
    for topic in (app.journal, app.manifests):
        app.send_values(topic, [b"a foreign record"], partition=0)
    journal = JournalReader(history.cluster)
    assert journal.list_checkpoints(0) == written
    with pytest.raises(CorruptDataError, match=app.journal):
        list(journal.read_entries(Progress(0)))


def test_an_application_that_never_ran_has_no_journal(app):
    with (
        ClusterAdmin(app.load_config().kafka) as cluster,
        pytest.raises(JournalNotFoundError, match=app.name),
    ):
        JournalReader(cluster)
