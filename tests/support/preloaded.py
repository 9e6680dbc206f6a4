"""Imports and kernels that the fork server loads once for all forked workers."""

from threadpoolctl import threadpool_limits

import streamer.monitoring.server  # noqa: F401
import tests.support.application  # noqa: F401
from tests.support.events import generate_mixed_events, make_engine

# Numba loads a kernel at its first call. OpenMP's threads wouldn't survive a fork.
with threadpool_limits(1):
    make_engine(window=20).step(generate_mixed_events(0, 100))
