"""Times each feature and its baseline, and prints Markdown tables: `make bench`."""

import argparse
import importlib
import os
import sys

import numpy as np
from numba import config
from threadpoolctl import threadpool_info

from benchmarks.data import parse_data_directory
from benchmarks.timing import format_rows

# The section's name on the command line, and the module that defines `benchmark_<name>`.
SECTIONS = {
    "digits": "library",
    "large_store": "library",
    "memory": "library",
    "exact_batches": "library",
    "replay": "commands",
    "start_up": "commands",
    "throughput": "service",
    "latency": "service",
    "fit_latency": "training",
    "wide": "wide",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=parse_data_directory, required=True)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        if name in os.environ:
            sys.exit(f"Unset {name} (now {os.environ[name]!r}): it can slow the BLAS baseline.")
    blas = threadpool_info()[0]
    print(
        f"NumPy {np.__version__}; BLAS kernel {blas.get('architecture')} on "
        f"{blas['num_threads']} threads; our scan on {config.NUMBA_NUM_THREADS}"
    )
    for section in arguments.sections or SECTIONS:
        module = importlib.import_module(f"benchmarks.{SECTIONS[section]}")
        rows = list(getattr(module, f"benchmark_{section}")(arguments.data))
        print(f"\n### {section}\n\n{format_rows(rows)}", flush=True)


main()
