"""Audits of one served run: unmodified, tampered with, and after retention."""

import json
import os
import subprocess

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer

from streamer.audit.audit import Audit
from streamer.audit.window import TimeWindow
from streamer.config.kafka import parse_timestamp_ms
from streamer.engine.events import Event, LabelArrived
from streamer.journal.reader import format_timestamp
from streamer.journal.schema import Step, compute_digest, decode, encode
from streamer.kafka import chunks
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.records import Record
from tests.support.application import ROOT
from tests.support.audit_helpers import (
    capture_timestamp,
    copy_records,
    invoke_json,
    read_journal_entries,
    rewrite_topic,
    snapshot_cluster_state,
)


def run_audit(app, *arguments, **options):
    return invoke_json(app, "audit", *arguments, **options)


def get_only_difference(app, *arguments):
    status, output = run_audit(app, *arguments)
    assert (status, len(output["differences"])) == (1, 1), output["differences"] or output["doubts"]
    return output["differences"][0]


def make_json_edit(index, change):
    """Return an edit that applies `change` to one record's JSON."""

    def edit_records(records):
        value = json.loads(records[index].value)
        change(value)
        records[index] = records[index]._replace(value=json.dumps(value).encode())
        return records

    return edit_records


def make_removal_edit(index):
    return lambda records: records[:index] + records[index + 1 :]


def test_a_run_with_crashes_and_reconfiguration_passes(served, tmp_path):
    status, output = run_audit(served, "--report", tmp_path / "audit.html")
    assert (status, output["verdict"], output["doubts"]) == (0, "identical", [])
    topics = {name: getattr(served, name) for name in ("predictions", "outcomes", "dead_letters")}
    record_counts = {name: len(served.read(topic)) for name, topic in topics.items()}
    record_counts["inputs"] = len(served.read(served.objects) + served.read(served.examples))
    assert min(record_counts.values()) > 20
    assert output["checked"] == record_counts | {"steps": len(read_journal_entries(served))}
    expected_counts = {"timed_out_batches", "corrections", "retractions", "evicted_examples"}
    assert output["summary"]["counts"].keys() >= expected_counts
    assert len({p["config"] for p in served.read_values(served.predictions)}) == 2
    assert "The audit found no difference" in (tmp_path / "audit.html").read_text()


@pytest.mark.parametrize(
    "environment",
    [
        {"OPENBLAS_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"},
        {"OPENBLAS_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2"},
        {"OPENBLAS_CORETYPE": "Nehalem"},
    ],
    ids=["one thread", "two threads", "another BLAS kernel"],
)
def test_thread_count_and_blas_kernel_do_not_affect_the_audit(served, environment):
    command = served.build_command("audit")
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, cwd=ROOT
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "The audit found no difference" in process.stdout


def test_adjacent_ranges_check_every_record_exactly_once(served):
    middle = len(served.read(served.predictions)) // 2
    mid_step_time = format_timestamp(served.read(served.predictions)[middle].timestamp()[1])
    first, second = sorted([mid_step_time, served.timestamps[1]])
    parts = [("--to", first), ("--from", first, "--to", second), ("--from", second)]
    results = [run_audit(served, *part) for part in parts]
    assert [status for status, _ in results] == [0, 0, 0]
    for name, count in run_audit(served)[1]["checked"].items():
        assert sum(output["checked"][name] for _, output in results) == count


@pytest.mark.parametrize("command", ["audit", "explain o300", "replay", "check", "checkpoint"])
def test_read_only_commands_write_nothing_and_join_no_group(served, command, monkeypatch):
    clients = []
    for client_class in (KafkaAdminClient, KafkaConsumer, KafkaProducer):

        def record_client(client, *arguments, _init=client_class.__init__, **options):
            clients.append(client)
            _init(client, *arguments, **options)

        monkeypatch.setattr(client_class, "__init__", record_client)
    ends, groups = snapshot_cluster_state(served)
    assert served.invoke_command(*command.split()).exit_code == 0
    ends_after, groups_after = snapshot_cluster_state(served)
    assert (ends_after, groups_after.keys()) == (ends, groups.keys())
    assert all(isinstance(client, KafkaAdminClient | KafkaConsumer) for client in clients)
    assert {c.config["group_id"] for c in clients if isinstance(c, KafkaConsumer)} == {None}


def test_a_range_without_steps_is_inconclusive(served):
    status, output = run_audit(served, "--from", capture_timestamp())
    assert (status, output["doubts"]) == (2, ["no step was served in this range"])


def test_an_application_that_never_ran_is_inconclusive(app):
    result = app.invoke_command("audit")
    assert result.exit_code == 2 and "check kafka.application" in result.stdout
    assert snapshot_cluster_state(app) == ({}, {})


def test_a_changed_prediction_is_reported_with_its_offset_and_field(served):
    def perturb_p_value(prediction):
        prediction["objects"][0]["p_values"]["bee"] *= 1 + 2**-52

    with rewrite_topic(served, served.predictions, make_json_edit(150, perturb_p_value)):
        difference = get_only_difference(served)
        assert (difference["kind"], difference["field"]) == ("changed", "objects[0].p_values.bee")
        assert difference["position"] == {
            "topic": served.predictions,
            "partition": 0,
            "offset": 150,
        }
        assert f"offset 150 of {served.predictions}-0" in served.invoke_command("audit").stdout


def test_a_missing_prediction_is_found(served):
    with rewrite_topic(served, served.predictions, make_removal_edit(30)) as original:
        difference = get_only_difference(served)
    assert difference["kind"] == "missing" and original[30].key.decode() in difference["message"]


def test_a_repeated_prediction_is_distinguished_from_its_original(served):
    with rewrite_topic(served, served.predictions, lambda rs: [*rs[:90], rs[7], *rs[90:]]):
        difference = get_only_difference(served)
    assert (difference["kind"], difference["position"]["offset"]) == ("repeated", 90)
    assert "repeats offset 7 of" in difference["message"]


@pytest.mark.parametrize("backdated", [False, True])
def test_a_forged_prediction_after_the_last_step_is_found(served, backdated):
    def append_forged_record(records):
        value = records[-1].value.replace(b'"o5', b'"x5')
        timestamp_ms = 1 if backdated else records[-1].timestamp + 600_000
        return [
            *records,
            records[-1]._replace(key=b"\x1b[2J<b>", value=value, timestamp=timestamp_ms),
        ]

    with rewrite_topic(served, served.predictions, append_forged_record) as original:
        difference = get_only_difference(served, "--from", served.timestamps[1])
        assert (difference["kind"], difference["position"]["offset"]) == ("forged", len(original))
        assert "\x1b" not in served.invoke_command("audit").stdout


def test_a_record_from_before_the_first_step_is_inconclusive(served):
    def prepend_old_record(records):
        return [records[0]._replace(timestamp=1, value=b"{}"), *records]

    with rewrite_topic(served, served.predictions, prepend_old_record):
        status, output = run_audit(served)
        assert status == 2 and "from before the first step" in output["doubts"][0]
        assert run_audit(served, "--from", output["checkable_from"])[0] == 0


def test_comparison_stops_at_max_unmatched_bytes(served):
    def overwrite_values(records):
        return [record._replace(value=b"?") for record in records]

    config = served.load_config()
    with (
        rewrite_topic(served, served.predictions, overwrite_values),
        ClusterAdmin(config.kafka) as admin,
    ):
        audit = Audit(admin, config, TimeWindow(0, None), max_unmatched_bytes=20_000)
        list(audit.verify_steps())
    assert (audit.findings.verdict, audit.findings.differences[0].field) == ("different", "value")
    (reason,) = audit.findings.inconclusive_reasons.values()
    assert "over 20,000 bytes of it differ" in reason


def test_outcomes_and_dead_letters_are_compared_too(served):
    invert_error = make_json_edit(60, lambda outcome: outcome.update(error=not outcome["error"]))
    with (
        rewrite_topic(served, served.outcomes, invert_error),
        rewrite_topic(served, served.dead_letters, make_removal_edit(12)),
    ):
        status, output = run_audit(served)
    assert (status, output["difference_counts"]) == (1, {"changed": 1, "missing": 1})
    assert "error" in [d.get("field") for d in output["differences"]]


def test_an_input_that_differs_from_the_journal_is_found(served):
    def shift_feature(event):
        event["features"][0] += 1

    with rewrite_topic(served, served.objects, make_json_edit(5, shift_feature)):
        difference = get_only_difference(served)
        assert (difference["kind"], difference["field"]) == ("input", "features")
        assert difference["position"] == {"topic": served.objects, "partition": 0, "offset": 5}
        assert run_audit(served, "--skip-inputs")[0] == 0


def test_a_label_that_differs_only_in_its_raw_record_is_found(served):
    with rewrite_topic(served, served.examples, make_json_edit(0, lambda label: label.update(x=1))):
        difference = get_only_difference(served)
    assert (difference["kind"], difference["field"]) == ("input", "bytes")


def test_changed_field_settings_are_inconclusive(served):
    status, output = run_audit(served, settings={"fields.label": "verdict"})
    assert status == 2 and "another [fields]" in output["doubts"][0]


def test_expired_inputs_and_dead_letters_are_counted_and_pass(served):
    with rewrite_topic(served, served.objects), rewrite_topic(served, served.dead_letters):
        served.delete_records_before(served.objects, 25, partition=1)
        served.delete_records_before(served.dead_letters, 10)
        status, output = run_audit(served)
    assert (status, output["no_longer_held"]["inputs"]) == (0, 25)
    assert 10 <= output["no_longer_held"]["dead_letters"] < 22


def reassemble_values(records):
    """Return the journal's values. In these tests, each is a single chunk."""
    return list(
        chunks.reassemble_chunks(Record("", 0, r.offset, 0, None, r.value, [], 0) for r in records)
    )


def make_journal_edit(change):
    """Return an edit that calls `change(step, events)` on each step, and recomputes the digests."""

    def edit_records(records):
        stored, link = reassemble_values(records), b""
        for first in range(0, len(stored), 2):
            events, step = (
                decode(stored[first].data, list[Event]),
                decode(stored[first + 1].data, Step),
            )
            change(step, events)
            unchanged = events == decode(stored[first].data, list[Event])
            data = stored[first].data if unchanged else encode(events)
            step.events, step.previous = compute_digest(data), link
            link = compute_digest(encode(step))
            for index, value in ((first, data), (first + 1, encode(step))):
                (chunk,) = chunks.split_into_chunks(stored[index].kind, value)
                records[index] = records[index]._replace(value=chunk)
        return records

    return edit_records


@pytest.mark.parametrize(
    "edit",
    [
        lambda records: records[:10] + records[12:],
        lambda records: [*records[:10], records[10]._replace(value=b"x" * 40), *records[11:]],
        lambda records: [*records, *records[-2:]],
        make_journal_edit(lambda step, events: setattr(step, "release", "other")),
    ],
    ids=["a step removed", "a record overwritten", "a step repeated", "the chain recomputed"],
)
def test_a_broken_chain_fails(served, edit):
    with rewrite_topic(served, served.journal, edit):
        assert get_only_difference(served)["kind"] == "broken-chain"


def test_predictions_beyond_a_truncated_journal_are_reported_as_forged(served):
    with rewrite_topic(served, served.journal, lambda records: records[:-8]):
        status, output = run_audit(served)
    assert (status, list(output["difference_counts"])) == (1, ["forged"])


def test_a_label_rewritten_in_the_journal_shows_in_inputs_and_outputs(served):
    last_checkpoint_ms = parse_timestamp_ms(served.timestamps[1], 0)

    def change_label(step, events):
        for event in events if step.written_ms > last_checkpoint_ms else ():
            if type(event) is LabelArrived and event.id == "o450":
                event.label = "ant" if event.label != "ant" else "bee"

    with rewrite_topic(served, served.journal, make_journal_edit(change_label)):
        status, output = run_audit(served)
    assert (status, output["difference_counts"].keys()) == (1, {"input", "recomputed", "changed"})


def test_steps_of_other_semantics_name_their_release(served):
    def change_semantics(step, events):
        if step.written_ms > parse_timestamp_ms(served.timestamps[1], 0):
            step.semantics, step.release = 999, "9.9.9"

    with rewrite_topic(served, served.journal, make_journal_edit(change_semantics)):
        status, output = run_audit(served)
        assert (status, output["differences"]) == (2, [])
        assert "check them with release 9.9.9" in output["doubts"][0]
        assert run_audit(served, "--to", served.timestamps[1])[0] == 0
        assert "release 9.9.9" in served.invoke_command("explain", "o500").stderr


def test_an_expired_journal_reports_the_first_checkable_time(served):
    first_retained = next(
        e
        for e in read_journal_entries(served)
        if e.step.written_ms > parse_timestamp_ms(served.timestamps[0], 0)
    )
    with rewrite_topic(served, served.journal):
        served.delete_records_before(served.journal, first_retained.offset - 1)
        status, output = run_audit(served)
        assert (status, output["differences"]) == (2, [])
        assert output["checked"]["predictions"] > 0
        assert run_audit(served, "--from", output["checkable_from"])[0] == 0
        assert run_audit(served, "--to", served.timestamps[0])[0] == 2
        assert "which begins at" in served.invoke_command("explain", "o5").stderr
        served.delete_records_before(
            served.journal, copy_records(served, served.journal)[-3].offset
        )
        status, output = run_audit(served)
        assert status == 2 and "no checkpoint makes up for it" in output["doubts"][0]


def test_compacted_predictions_are_inconclusive(served):
    with rewrite_topic(
        served, served.predictions, make_removal_edit(30), {"cleanup.policy": "compact"}
    ):
        status, output = run_audit(served)
    assert status == 2 and "compaction" in output["doubts"][0]
