import struct
from decimal import Decimal

import numpy as np
import pytest

from conformal.archive import pack_state, unpack_state
from conformal.encoding.base_encoder import BaseEncoder
from conformal.encoding.cells import encode_category, get_codes, parse_cell
from conformal.encoding.encoder import MAX_COLUMN_INDICATORS, FeatureEncoder


def build_rows(*columns):
    cells = [[parse_cell(value) for value in column] for column in columns]
    numbers = [[encode_category(c) if isinstance(c, str) else c for c in each] for each in cells]
    return np.array(numbers, np.float32).T.copy()


@pytest.mark.parametrize(
    ("value", "expected"),
    [(Decimal("12.50"), 12.5), ("1e3", 1000), (np.True_, 1), ("1_000", "1_000"), ("None", "None")],
)
def test_a_cell_is_read_as_meant(value, expected):
    assert parse_cell(value) == expected


def test_a_category_has_a_fixed_code_that_survives_packing():
    packed = struct.pack("<f", encode_category("web"))
    assert packed == build_rows(["web"]).tobytes()
    assert get_codes(np.frombuffer(packed, np.float32)).tolist() == [2858988]


def test_the_base_encoding_of_numbers_is_the_identity():
    rows = build_rows([1, 2], [3, 4])
    assert BaseEncoder(2).transform(rows) is rows


def test_the_base_encoding_separates_categories_and_can_be_inverted():
    rows = build_rows([1, 1, 1, 1, 1], ["a", "a", "b", None, 0])
    encoder = BaseEncoder(2, [1])
    vectors = encoder.transform(rows)
    distances = np.linalg.norm(vectors - vectors[0], axis=1)
    assert distances[1] == 0
    assert (distances[2:] > 0.5).all()
    assert encoder.inverse_transform(vectors).tobytes() == rows.tobytes()


def test_the_base_encoding_is_finite_for_rows_of_any_width():
    rows = build_rows([1, None, "a"], [2, 2, 2], [3, 3, 3])
    for width in (1, 2, 3):
        vectors = BaseEncoder(2).transform(rows[:, :width])
        assert vectors.shape == (3, 2)
        assert np.isfinite(vectors).all()


def test_the_fitted_encoding_standardises_and_marks_categories_and_missing_values():
    encoder = FeatureEncoder.fit(build_rows([1, 3, None] * 4, ["a", "b"] * 6))
    vectors = encoder.transform(build_rows([5, None], ["a", "unseen"]))
    assert encoder.source_columns.tolist() == [0, 0, 1, 1]
    assert vectors[:, :2].tolist() == [[3, 0], [0, 1]]
    assert vectors[:, 2:].sum(axis=1).tolist() == [1, 0]
    assert encoder.transform(build_rows([5])).tolist() == [[3, 0, 0, 0]]


def test_constant_columns_and_identifiers_are_dropped():
    random = np.random.default_rng(0)
    integers = random.integers(10**6, size=200)
    columns = {
        "constant": [1] * 200,
        "country": ["fr"] * 200,
        "row": range(200),
        "customer_id": integers,
        "token": [f"t{each}" for each in integers],
        "cents": integers,
    }
    encoder = FeatureEncoder.fit(build_rows(*columns.values()), names=list(columns))
    assert encoder.source_columns.tolist() == [5]


def test_high_cardinality_is_bounded_and_does_not_leak_a_rows_own_label():
    random = np.random.default_rng(0)
    informative, noise = random.integers(500, size=(2, 4000))
    labels = informative % 2
    rows = build_rows([f"a{each}" for each in informative], [f"b{each}" for each in noise])
    encoder, vectors = FeatureEncoder.fit_transform(rows, labels)
    assert encoder.width == 2 * (MAX_COLUMN_INDICATORS + 2)
    assert abs(np.corrcoef(vectors[:, -3], labels)[0, 1]) > 0.9
    assert abs(np.corrcoef(vectors[:, -1], labels)[0, 1]) < 0.06
    restored = FeatureEncoder.from_state(unpack_state(pack_state(encoder.get_state())))
    assert np.array_equal(restored.transform(rows), encoder.transform(rows))


def test_rows_without_information_encode_to_one_constant():
    rows = build_rows([1, 1], [None, None])
    assert FeatureEncoder.fit_transform(rows, np.array([0, 1]))[1].tolist() == [[0], [0]]
