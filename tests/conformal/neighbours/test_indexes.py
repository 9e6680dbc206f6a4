"""The approximate indexes compute exact distances, and miss few neighbours."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from conformal.kernels.distances import EUCLIDEAN, Space
from conformal.kernels.inductive.probing import IndexMembers
from conformal.limits import DEFAULT_LIMITS, Limits
from conformal.neighbours.probing import ListSearcher, build_lists
from conformal.storage.vector_store import PagedVectorStore
from tests.support.estimators import (
    compute_mean_false_labels,
    get_estimator_state,
    make_model,
    run_online,
    to_label_indices,
)
from tests.support.samples import KINDS, make_blobs, make_edge_cases


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_search_finds_the_nearest_remaining_members_of_the_probed_lists(kind, k):
    (points, names), rng = make_edge_cases(kind, 0, 240, features=35), np.random.default_rng(0)
    labels, width, ids = to_label_indices(names[:200]), points.shape[1], np.arange(200) * 2
    clusters, probes = rng.integers(0, 6, 200), rng.integers(0, 3, (40, 2))
    probes[:, 1] += 4  # list 6 is empty
    store = PagedVectorStore(width)
    members = IndexMembers(ids, labels, store.add(points[:200]))
    searcher = ListSearcher(Space(EUCLIDEAN, width, width), members, ids, DEFAULT_LIMITS)
    searcher.remove_examples(np.arange(0, 500, 7))
    nearest = searcher.search_lists(build_lists(clusters, 7), probes, points[200:], 4, k)
    squared = cdist(np.float64(points[200:]), np.float64(points[:200]), "sqeuclidean")
    probed = (clusters == probes[:, :, None]).any(axis=1) & (ids % 7 > 0)
    for label, nearest_ids in enumerate(nearest.example_ids):
        expected = np.sort(np.where(probed & (labels == label), squared, np.inf))[:, :k]
        np.testing.assert_allclose(nearest.distances[label], expected, rtol=1e-14)
        distances = np.take_along_axis(squared, nearest_ids // 2, axis=1)
        assert np.array_equal(np.where(nearest_ids >= 0, distances, np.inf), expected)


@pytest.mark.parametrize("offset", [0, 1e5])
@pytest.mark.parametrize("index", ["auto", "IVF16,Flat", "HNSW16"])
def test_regions_are_about_as_small_as_with_exact_search(index, offset):
    limits = Limits(max_exact_search_size=500, landmark_count=30)
    points, labels = make_blobs(1, 3000, features=8, shares=(0.6, 0.37, 0.03))
    models = [make_model(limits, mode="inductive", index=name) for name in (index, "Flat")]
    approximate, exact = (
        compute_mean_false_labels(run_online(model, points + offset, labels)[2000:], labels[2000:])
        for model in models
    )
    assert {"reference/centroids", "reference/index"} & set(get_estimator_state(models[0]))
    assert approximate < 1.1 * exact


def test_centroids_are_refitted_as_the_window_is_replaced_but_not_at_each_renewal():
    model = make_model(Limits(max_exact_search_size=100), mode="inductive", window=800)
    run_online(model, *make_blobs(2, 800))
    model.take_fits()
    initial_renewal_count = get_estimator_state(model)["clock"][1]
    run_online(model, *make_blobs(2, 4000))
    renewal_count = get_estimator_state(model)["clock"][1] - initial_renewal_count
    assert 5 <= len(model.take_fits()) <= renewal_count / 2


def test_memory_stops_growing_once_the_window_is_full():
    model, sizes = make_model(mode="inductive", window=500), []
    for _ in range(2):
        run_online(model, *make_blobs(3, 3000, features=64))
        sizes.append(model.estimators[0].nbytes)
    assert sizes[1] < 1.1 * sizes[0]
