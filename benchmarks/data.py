"""Loads the papers' data sets from a directory that the user provides."""

import argparse
from pathlib import Path

import numpy as np

FILES = ("zip.train.gz", "zip.test.gz", "ann-train.data", "ann-test.data")


def parse_data_directory(argument):
    """An argparse type: a directory that contains all of FILES."""
    missing = [name for name in FILES if not (Path(argument) / name).exists()]
    if missing:
        raise argparse.ArgumentTypeError(
            f"{argument} does not contain {', '.join(missing)}: see docs/papers.md"
        )
    return Path(argument)


def load_usps_split(directory):
    """Return the training objects and labels, then the test objects and labels."""
    train, test = (np.loadtxt(directory / name, np.float32) for name in FILES[:2])
    return train[:, 1:], train[:, 0].astype(int), test[:, 1:], test[:, 0].astype(int)


def load_usps(directory):
    train, train_labels, test, test_labels = load_usps_split(directory)
    return np.concatenate([train, test]), np.concatenate([train_labels, test_labels])


def load_thyroid(directory):
    """The classes are numbered from 0, as in the paper."""
    parts = [
        np.loadtxt(directory / name, np.float32, delimiter=",", usecols=range(22))
        for name in FILES[2:]
    ]
    table = np.concatenate(parts)
    return table[:, :21], table[:, 21].astype(int) - 1


def shuffle_examples(data, seed=0):
    order = np.random.default_rng(seed).permutation(len(data[0]))
    return data[0][order], data[1][order]
