from collections.abc import Callable, Iterator

import numpy as np

from conformal.arrays import Ints
from conformal.estimators.base import OperationBatch
from conformal.kernels.tables import NO_INDEX


def split_operations(
    batch: OperationBatch, counts: Ints, get_limit: Callable[[], int]
) -> Iterator[tuple[OperationBatch, Ints]]:
    """Yield parts with counts to fill. Each ends once it has learned `get_limit()` examples.

    An estimator can then fit at an exact operation, whatever the batch boundaries.
    """
    learning, start = np.flatnonzero(batch.labels != NO_INDEX), 0
    while start < len(batch.rows):
        last = np.searchsorted(learning, start) + get_limit() - 1
        stop = int(learning[last]) + 1 if last < len(learning) else len(batch.rows)
        if stop - start == len(batch.rows):
            yield batch, counts
        else:
            part_counts = np.empty_like(counts[:, start:stop])
            yield batch.select_operations(slice(start, stop)).drop_unused_objects(), part_counts
            counts[:, start:stop] = part_counts
        start = stop
