"""Drives deferred fits by hand, and provides training functions that another process can import."""

import os
import signal

from conformal.archive import pack_state
from conformal.training.requests import train_model
from streamer.engine.events import ModelActivated


def train_pending_fits(engine):
    """Return the events that activate the pending fits, trained on the examples stored now."""
    return [
        ModelActivated(id_, pack_state(train_model(engine.build_training_request(id_))))
        for id_ in engine.list_pending_fits()
    ]


def force_rank_metric(monkeypatch):
    """Skip the selection, and fit the metric that keeps exact values of its training examples."""
    from conformal.training import metric_selection  # The training process doesn't need it.

    def fit_ranks(objects, labels, *_):
        return metric_selection.fit_candidate_metrics(objects, labels, 0, 5)["ranks, power 1"]

    monkeypatch.setattr(metric_selection, "choose_metric", fit_ranks)


def return_arguments(arguments):
    print("text on standard output")
    return arguments


def raise_error(arguments):
    raise ValueError("no fit")


def kill_process(arguments):
    os.kill(os.getpid(), signal.SIGKILL)
