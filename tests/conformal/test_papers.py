"""The papers' results, and the examples in the docs."""

import doctest
import re
import runpy

import numpy as np
import pytest

from benchmarks.data import load_thyroid, load_usps
from benchmarks.papers import mondrian
from conformal import general, predictor, text
from tests.support.samples import is_within_noise

# Errors in percent at 5% with one type, from a separate float64 computation.
EXPECTED_ERROR_PERCENT = {
    load_usps: [1.1, 0.7, 7.1, 5.8, 9.3, 10.0, 3.0, 3.9, 10.7, 4.9],
    load_thyroid: [31, 63, 1.0],
}


@pytest.mark.parametrize("load_data", EXPECTED_ERROR_PERCENT)
def test_most_classes_are_miscalibrated_with_one_type_and_none_with_label_types(
    load_data, data_directory
):
    data, class_count, failure_count = (
        load_data(data_directory),
        len(EXPECTED_ERROR_PERCENT[load_data]),
        0,
    )
    one_type, by_label = (mondrian.run_shuffles(data, taxonomy) for taxonomy in ([], ["label"]))
    for label, percent in enumerate(EXPECTED_ERROR_PERCENT[load_data]):
        (error_count, trial_count), by_label_counts = (
            mondrian.count_errors(runs, lambda run, label=label: run.labels == label)
            for runs in (one_type, by_label)
        )
        assert is_within_noise(error_count, trial_count, percent / 100, class_count)
        assert is_within_noise(*by_label_counts, 0.05, class_count)
        failure_count += not is_within_noise(error_count, trial_count, 0.05, class_count)
    assert failure_count >= 0.6 * class_count
    overall = np.concatenate([run.get_errors(0.01) for run in one_type])
    assert is_within_noise(overall.sum(), len(overall), 0.01)


def test_coxs_instruments_keep_their_levels_only_as_types():
    cox = runpy.run_path("docs/examples/cox.py")
    for taxonomy, calibrated in [([], False), (["attribute:instrument"], True)]:
        for name, rate in cox["compute_error_rates"](taxonomy).items():
            assert is_within_noise(rate * 20_000, 20_000, cox["LEVELS"][name], 2) == calibrated


def test_the_slow_teacher_keeps_its_level(capsys):
    runpy.run_path("docs/examples/slow_teacher.py")
    assert is_within_noise(*re.findall(r"\d+", capsys.readouterr().out)[:2], 0.05)


@pytest.mark.parametrize("module", [general, predictor, text])
def test_the_doctests_pass(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > failed == 0
