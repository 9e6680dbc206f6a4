"""Helpers that send records to a small application, and read its outputs and journal."""

import random

from streamer.journal.reader import JournalReader
from streamer.kafka.admin import ClusterAdmin


def start_recovered_worker(app, settings=None, fault=None):
    """Fork a worker, and wait until it has recovered a shard."""
    worker = app.fork_worker(settings, fault)
    worker.wait_for_log('"recovered"')
    return worker


def make_objects(indices, **fields):
    return [{"id": f"o{n}", "features": _make_features(n), **fields} for n in indices]


def make_labels(indices):
    return [{"id": f"o{n}", "label": n % 2} for n in indices]


def make_examples(indices):
    return [{"id": f"e{n}", "features": _make_features(n), "label": n % 2} for n in indices]


def _make_features(index):
    rng = random.Random(index)
    return [round(rng.gauss(3 * (index % 2), 1), 3) for _ in range(2)]


def predict_objects(app, indices):
    """Send objects, and wait for their predictions."""
    initial_count = len(app.read(app.predictions))
    app.send_values(app.objects, make_objects(indices))
    app.wait_for_records(app.predictions, initial_count + len(indices))
    return app.read_values(app.predictions)[initial_count:]


def learn_examples(app, indices):
    initial_count = app.get_committed_count()
    app.send_values(app.examples, make_examples(indices))
    app.wait_for_committed(initial_count + len(indices))


def read_published_ids(app):
    return [each["id"] for value in app.read_values(app.predictions) for each in value["objects"]]


def read_journal_entries(app, shard=0):
    with ClusterAdmin(app.load_config().kafka) as cluster:
        journal = JournalReader(cluster)
        return list(journal.read_entries(journal.find_earliest_restore_point(shard).progress))


def read_checkpoints(app, shard=0):
    with ClusterAdmin(app.load_config().kafka) as cluster:
        return JournalReader(cluster).list_checkpoints(shard)


def read_notes(app, shard=0):
    return [note for entry in read_journal_entries(app, shard) for note in entry.step.notes]


def wait_for_error_line(worker):
    """Wait until `worker` exits with an error and no traceback. Return its last line."""
    assert worker.wait() == 1, worker.read_output()
    assert "Traceback" not in worker.read_output()
    return worker.read_output().splitlines()[-1]
