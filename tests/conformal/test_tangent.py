import numpy as np
import pytest
from scipy import ndimage

from benchmarks.data import load_usps_split
from conformal import Predictor
from conformal.neighbours.spaces import embed_objects
from tests.support.papers import ReferencePredictor
from tests.support.samples import make_blobs

SHAPE = (5, 7)


def compute_tangent_distances(points):
    """By least squares: each image's squared distance to the other's tangent plane."""
    taps, (y, x), planes = [0.0152, 0.2188, 0.532, 0.2188, 0.0152], np.indices(SHAPE), []
    for image in points.reshape(-1, *SHAPE):
        blurred = ndimage.convolve(image - image.min(), np.outer(taps, taps), mode="constant")
        dy, dx = (part[1:-1, 1:-1] for part in np.gradient(np.pad(blurred, 1)))
        tangents = np.reshape([dx, dy, x * dx, y * dx, x * dy, y * dy, dx**2 + dy**2], (7, -1)).T
        planes.append((blurred.ravel() + image.min(), tangents))
    images = np.array([image for image, _ in planes])
    one_sided = []
    for image, tangents in planes:
        differences = (images - image).T
        one_sided.append(
            ((differences - tangents @ np.linalg.lstsq(tangents, differences)[0]) ** 2).sum(axis=0)
        )
    return np.minimum(one_sided, np.transpose(one_sided))


@pytest.mark.parametrize("offset", [0, 100])
def test_p_values_equal_those_of_a_least_squares_tangent_distance(offset):
    points, labels = make_blobs(0, 70, features=35, spread=2)
    points += offset
    model = Predictor(labels=[0, 1, 2], distance="tangent", image_shape=SHAPE, smoothed=False)
    reference = ReferencePredictor([0, 1, 2], metric=compute_tangent_distances)
    model.learn(points[:60], labels[:60])
    for point, label in zip(points[:60], labels[:60], strict=True):
        reference.learn(point, label)
    assert model.p_values(points[60:]).tolist() == [
        reference.compute_p_values(x) for x in points[60:]
    ]


def test_the_screen_loses_no_neighbour():
    points, labels = make_blobs(1, 600, features=35, spread=3)
    points[::7], points[3::50] = points[0], 4
    direct, screened = (
        Predictor(labels=[0, 1, 2], distance="tangent", image_shape=SHAPE, window=400) for _ in "ab"
    )
    expected = [direct.run_online(points[i : i + 4], labels[i : i + 4]) for i in range(0, 600, 4)]
    assert np.array_equal(screened.run_online(points, labels), np.concatenate(expected))


def test_a_blank_image_has_no_tangents():
    settings = Predictor(distance="tangent", image_shape=SHAPE).settings
    assert not embed_objects(settings, np.zeros((1, 35), np.float32)).any()


@pytest.mark.chaos
def test_the_nearest_neighbour_error_on_usps_is_at_most_3_7_percent(data_directory):
    from benchmarks.papers.transduction import measure_nearest_neighbour_error

    assert measure_nearest_neighbour_error(*load_usps_split(data_directory), tangent=True) <= 0.037
