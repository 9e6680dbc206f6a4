import numpy as np

from streamer.report.sketches import MAX_POINTS, CumulativeCurve, PeakSampler, PValueHistogram


def test_a_curve_keeps_a_bounded_number_of_exact_totals_for_any_step_size():
    rows = np.random.default_rng(0).integers(3, size=(10_001, 2)).astype(float)
    totals = np.vstack([[0, 0], rows.cumsum(axis=0)])
    positions = []
    for size in (7, 20_000):
        curve = CumulativeCurve(2)
        for start in range(0, len(rows), size):
            curve.add(rows[start : start + size])
        x, values = curve.get_points()
        assert MAX_POINTS / 2 <= len(x) <= MAX_POINTS + 2 and x[-1] == len(rows)
        assert np.array_equal(values, totals[x.astype(int)])
        positions.append(x.tolist())
    assert positions[0] == positions[1]


def test_downsampling_keeps_a_brief_peak():
    peaks = PeakSampler()
    for x in range(5_000):
        peaks.add(x, [9.0 if x == 1_234 else 0.0])
    x, values = peaks.get_points()
    assert len(x) <= MAX_POINTS
    assert values.max() == 9 and abs(x[values.argmax()] - 1_234) <= 16


def test_a_p_value_is_an_error_at_every_level_that_it_does_not_exceed():
    p_values = np.append(np.random.default_rng(0).random(500), [0, 0.05, 0.5, 1])
    counts = PValueHistogram()
    counts.add(p_values)
    assert counts.compute_error_rates().tolist() == [np.mean(p_values <= x) for x in counts.levels]
