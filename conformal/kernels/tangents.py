"""An image's tangent plane (Simard, LeCun and Denker 1993), bit-identical on every CPU."""

import math

from conformal.arrays import Floats, Vectors
from conformal.kernels.compiler import inlined, inner, kernel
from conformal.kernels.distances import TANGENT_COUNT

# A Gaussian of 0.75 pixels, written out because exp() differs between C libraries.
_BLUR = (0.0152, 0.2188, 0.532, 0.2188, 0.0152)


@inlined
def _get_pixel(image: Floats, y: int, x: int, background: float) -> float:
    inside = 0 <= y < image.shape[0] and 0 <= x < image.shape[1]
    return float(image[y, x]) if inside else background


@inner
def _blur_axis(image: Floats, vertical: int, background: float, out: Floats) -> None:
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            out[y, x] = 0
            for tap in range(len(_BLUR)):
                dy, dx = (tap - 2) * vertical, (tap - 2) * (1 - vertical)
                out[y, x] += _BLUR[tap] * _get_pixel(image, y + dy, x + dx, background)


@inner
def _compute_dot(a: Floats, b: Floats) -> float:
    product = 0.0
    for y in range(a.shape[0]):
        for x in range(a.shape[1]):
            product += a[y, x] * b[y, x]
    return product


@inner
def _orthonormalise_planes(planes: Floats) -> None:
    """Gram-Schmidt. A tangent that adds no direction becomes zero."""
    height, width = planes.shape[1:]
    for plane in range(len(planes)):
        tangent = planes[plane]
        before = _compute_dot(tangent, tangent)
        for earlier in planes[:plane]:
            component = _compute_dot(tangent, earlier)
            for y in range(height):
                for x in range(width):
                    tangent[y, x] -= component * earlier[y, x]
        after = _compute_dot(tangent, tangent)
        scale = 1 / math.sqrt(after) if after > 1e-10 * before else 0.0
        for y in range(height):
            for x in range(width):
                tangent[y, x] *= scale


@kernel
def add_tangents(images: Vectors, planes: Floats, out: Vectors) -> None:
    """Write each blurred image and then its tangents to `out`. `planes` is scratch space.

    The tangents span both shifts, the four linear maps (rotation, scaling and both shears) and
    stroke thickness.
    """
    height, width = planes.shape[1:]
    for index in range(len(images)):
        image, background = planes[0], math.inf
        for y in range(height):
            for x in range(width):
                image[y, x] = images[index, y, x]
                background = min(background, image[y, x])
        _blur_axis(image, 0, background, planes[1])
        _blur_axis(planes[1], 1, background, image)
        for y in range(height):
            for x in range(width):
                dx = _get_pixel(image, y, x + 1, background) - _get_pixel(
                    image, y, x - 1, background
                )
                dy = _get_pixel(image, y + 1, x, background) - _get_pixel(
                    image, y - 1, x, background
                )
                u, v = x - (width - 1) / 2, y - (height - 1) / 2
                tangents = (dx, dy, u * dx, v * dx, u * dy, v * dy, dx * dx + dy * dy)
                for plane in range(TANGENT_COUNT):
                    planes[plane + 1, y, x] = tangents[plane]
        _orthonormalise_planes(planes[1:])
        for plane in range(TANGENT_COUNT + 1):
            for y in range(height):
                for x in range(width):
                    out[index, plane, y, x] = planes[plane, y, x]
