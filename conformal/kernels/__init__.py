"""Numba kernels. They allocate nothing and release the GIL, so they can run in parallel."""
