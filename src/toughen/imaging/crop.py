"""Rotated rectangles in an image, and cropping them. Coordinates are in pixels, with x to the right and y down."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

PADDING_GRID_SIZE = 12
# Bilinear sampling has no low-pass filter, so above this downscale factor the image is resized first.
ANTIALIAS_THRESHOLD = 1.3


class Frame(NamedTuple):
    """A rotated rectangle.

    Attributes:
        x: The x coordinate of the center.
        y: The y coordinate of the center.
        width: The width before rotation.
        height: The height before rotation.
        angle: The clockwise rotation in radians.
    """

    x: float
    y: float
    width: float
    height: float
    angle: float = 0.0

    @classmethod
    def from_image(cls, image: Image.Image) -> Frame:
        """Return the frame that covers exactly `image`."""
        return cls(image.width / 2, image.height / 2, image.width, image.height)

    def scale_size(self, factor: float) -> Frame:
        """Return a frame with the same center and angle, and its size multiplied by `factor`."""
        return self._replace(width=self.width * factor, height=self.height * factor)

    def compute_crop_to_image(self, width: float = 1, height: float = 1) -> np.ndarray:
        """Return the affine matrix (2, 3) from a crop of this frame, `width` by `height` pixels, to the image."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        scale_x, scale_y = self.width / width, self.height / height
        left = self.x - (cos * self.width - sin * self.height) / 2
        top = self.y - (sin * self.width + cos * self.height) / 2
        return np.array([[cos * scale_x, -sin * scale_y, left], [sin * scale_x, cos * scale_y, top]])

    def compute_image_to_crop(self, width: float = 1, height: float = 1) -> np.ndarray:
        """Return the affine matrix (2, 3) from the image to a crop of this frame, `width` by `height` pixels."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        scale_x, scale_y = width / self.width, height / self.height
        left = width / 2 - scale_x * (cos * self.x + sin * self.y)
        top = height / 2 - scale_y * (cos * self.y - sin * self.x)
        return np.array([[cos * scale_x, sin * scale_x, left], [-sin * scale_y, cos * scale_y, top]])


# `crop_frame` or `sample_frame`.
type CropFunction = Callable[[Image.Image, Frame, int, int], np.ndarray]


def transform_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the x and y of `points` (..., 2 or more) mapped by the affine `matrix` (2, 3), as (..., 2)."""
    return points[..., :2] @ matrix[:, :2].T + matrix[:, 2]


def crop_frame(image: Image.Image, frame: Frame, width: int, height: int) -> np.ndarray:
    """Resample the content of a frame.

    Args:
        image: An RGB image.
        frame: The region to crop. Any area outside `image` is padded with a blur of the nearest edge.
        width: The output width in pixels.
        height: The output height in pixels.

    Returns:
        A uint8 array (height, width, 3).
    """
    matrix = frame.compute_crop_to_image(width, height)
    corners = np.array([[0, 0], [width, 0], [0, height], [width, height]])
    corner_xs, corner_ys = transform_points(corners, matrix).T.tolist()
    downscale_factor = min(frame.width / width, frame.height / height)
    left, right = _compute_bounds(corner_xs, downscale_factor + 1, image.width)
    top, bottom = _compute_bounds(corner_ys, downscale_factor + 1, image.height)
    box = left, top, right, bottom
    box_size = np.array([right - left, bottom - top])
    if downscale_factor > ANTIALIAS_THRESHOLD:
        reduced_size = np.ceil(box_size / downscale_factor * 1.15).astype(int).tolist()
        region = image.resize(reduced_size, Image.Resampling.HAMMING, box, reducing_gap=2)
    else:
        region = image.crop(box)
    # From here on, the matrix maps to the pixels of `region`.
    matrix[:, 2] -= left, top
    matrix *= (region.size / box_size)[:, None]
    transform_arguments = (width, height), Image.Transform.AFFINE, matrix.ravel().tolist()
    crop = region.transform(*transform_arguments, Image.Resampling.BILINEAR)
    if min(*corner_xs, *corner_ys) < 0 or max(corner_xs) > image.width or max(corner_ys) > image.height:
        inside_mask = Image.new("L", region.size, 255).transform(*transform_arguments)
        crop = Image.composite(crop, _make_padding(region, matrix, width, height), inside_mask)
    return np.array(crop)


def sample_frame(image: Image.Image, frame: Frame, width: int, height: int) -> np.ndarray:
    """Approximate `crop_frame` several times faster, with a coarser low-pass filter and edge pixels as the padding."""
    import cv2

    # The box filter leaves a downscale factor below 2 to the bilinear sampling.
    factor = max(1, int(min(frame.width / width, frame.height / height)))
    cos, sin = abs(math.cos(frame.angle)), abs(math.sin(frame.angle))
    x_extent, y_extent = cos * frame.width + sin * frame.height, sin * frame.width + cos * frame.height
    left, right = _compute_bounds([frame.x], x_extent / 2 + factor, image.width)
    top, bottom = _compute_bounds([frame.y], y_extent / 2 + factor, image.height)
    region = np.asarray(image.reduce(factor, (left, top, right, bottom)))
    matrix = frame.compute_crop_to_image(width, height) / factor
    # OpenCV's pixel centers are at whole coordinates.
    matrix[:, 2] += (matrix[:, 0] + matrix[:, 1] - 1) / 2 - (left / factor, top / factor)
    # With fixed-point maps, `remap` runs on the calling thread. `warpAffine` would start a pool, which outlives it.
    columns, rows = np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)[:, None]
    xs, ys = (columns * x_step + (rows * y_step + start) for x_step, y_step, start in matrix.tolist())
    coordinates, fractions = cv2.convertMaps(xs, ys, cv2.CV_16SC2)
    return cv2.remap(region, coordinates, fractions, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _compute_bounds(coordinates: list[float], margin: float, length: int) -> tuple[int, int]:
    """Return a non-empty pixel interval around `coordinates`, extended by `margin` and clipped to 0..`length`."""
    start = min(max(math.floor(min(coordinates) - margin), 0), length - 1)
    stop = min(max(math.ceil(max(coordinates) + margin), start + 1), length)
    return start, stop


def _make_padding(region: Image.Image, crop_to_region: np.ndarray, width: int, height: int) -> Image.Image:
    """Return a blur that fills the crop, from the nearest cells of a low-resolution copy of `region`."""
    cells = np.asarray(region.resize((PADDING_GRID_SIZE, PADDING_GRID_SIZE), Image.Resampling.BOX))
    centers = (np.indices(cells.shape[:2]).T + 0.5) * (width, height) / PADDING_GRID_SIZE
    cell_coordinates = transform_points(centers, crop_to_region) / region.size * PADDING_GRID_SIZE
    cell_indices = cell_coordinates.clip(0, PADDING_GRID_SIZE - 1).astype(int)
    padding = Image.fromarray(cells[cell_indices[..., 1], cell_indices[..., 0]])
    return padding.resize((width, height), Image.Resampling.BILINEAR)
