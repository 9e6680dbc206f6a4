"""Packs and reads the LABEL_RECORDs that a pending prediction keeps for its evaluation."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from conformal.arrays import Bools, Ints
from streamer.engine.state.schema import LABEL_RECORD, PredictionSnapshot

_INACTIVE_LABEL_RECORD = bytes(LABEL_RECORD.itemsize)


def select_label_records(records: bytes, mask: Bools) -> tuple[bytes, bytes]:
    """Return the `records` of the labels in `mask`, and their indices as uint16."""
    labels = np.flatnonzero(mask)
    return np.frombuffer(records, LABEL_RECORD)[labels].tobytes(), labels.astype("<u2").tobytes()


def read_label_records(snapshots: list[PredictionSnapshot], labels: Ints) -> NDArray[np.void]:
    """Return each snapshot's LABEL_RECORD for its entry in `labels`."""
    return np.frombuffer(b"".join(map(_get_label_record, snapshots, labels.tolist())), LABEL_RECORD)


def _get_label_record(snapshot: PredictionSnapshot, label: int) -> bytes:
    """A label that had no guarantee at the prediction has a record of zeros."""
    index, size = label, LABEL_RECORD.itemsize
    if snapshot.label_indices is not None:
        labels = memoryview(snapshot.label_indices).cast("H")
        index = bisect_left(labels, label)
        if index == len(labels) or labels[index] != label:
            return _INACTIVE_LABEL_RECORD
    return snapshot.label_records[index * size : (index + 1) * size] or _INACTIVE_LABEL_RECORD
