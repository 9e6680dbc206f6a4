"""The compiled outlier score against plain NumPy."""

import numpy as np
import pytest

from conformal.encoding.cells import encode_category
from conformal.outliers.reference import compute_scores, fit_reference


def compute_plain_distances(reference_rows, rows, signs):
    """Standardise, clip and fold to 128 coordinates. Return distances by `[row, reference row]`."""

    def fold_rows(values):
        values = (values - reference_rows.mean(axis=0)) / reference_rows.std(axis=0)
        padded = np.pad(signs * values.clip(-12, 12), [(0, 0), (0, -len(signs) % 128)])
        return padded.reshape(len(values), -1, 128).sum(axis=1)

    return ((fold_rows(rows)[:, None] - fold_rows(reference_rows)) ** 2).sum(axis=2)


@pytest.mark.parametrize("column_count", [1, 32, 33, 65, 128, 300])
@pytest.mark.parametrize("reference_size", [4, 65, 128])
def test_the_score_is_the_squared_distance_to_the_nearest_row(reference_size, column_count):
    rng = np.random.default_rng(0)
    scales = 10 ** rng.uniform(-3, 3, column_count)
    reference_rows = (rng.normal(size=(reference_size, column_count)) * scales).astype(np.float32)
    rows = (rng.standard_cauchy((50, column_count)) * scales).astype(np.float32)
    reference = fit_reference(reference_rows)
    signs, exact_rows = np.sign(reference.scales), reference_rows.astype(float)
    expected = compute_plain_distances(exact_rows, rows, signs).min(axis=1)
    assert compute_scores(reference, rows) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    distances = compute_plain_distances(exact_rows, exact_rows, signs)
    np.fill_diagonal(distances, np.inf)
    actual = compute_scores(reference, reference_rows, leave_one_out=True)
    assert actual == pytest.approx(distances.min(axis=1), rel=1e-4, abs=1e-6)


def test_categories_and_missing_values_match_only_themselves():
    web, shop, app = map(encode_category, ("web", "shop", "app"))
    reference = fit_reference(np.array([[web, 1], [shop, np.nan]] * 2, np.float32))
    rows = [[web, 1], [shop, np.nan], [app, 1], [np.nan, 1], [web, np.nan], [web, 2]]
    scores = compute_scores(reference, np.array(rows, np.float32))
    assert np.isfinite(scores).all()
    assert (scores > 0).tolist() == [False, False, True, True, True, True]
