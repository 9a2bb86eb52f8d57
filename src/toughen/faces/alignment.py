"""The square crop around a face, computed from its landmarks."""

import math

import numpy as np

from toughen.faces.landmark_indices import (
    LEFT_EYE_INNER,
    LEFT_EYE_OUTER,
    LEFT_MOUTH,
    NOSE_BASE,
    NOSE_TIP,
    RIGHT_EYE_INNER,
    RIGHT_EYE_OUTER,
    RIGHT_MOUTH,
)
from toughen.imaging.crop import Frame

# `--crop face`: the size, and the upward shift that includes the hair, as multiples of the landmarks' extent.
FACE_CROP_SCALE, FACE_CROP_UPWARD_SHIFT = 1.25, 0.05
# `--crop aligned`: the size as a multiple of the spread of `_ALIGNMENT_INDICES`.
ALIGNED_CROP_SCALE = 2.0
_ALIGNMENT_INDICES = [LEFT_EYE_OUTER, LEFT_EYE_INNER, RIGHT_EYE_INNER, RIGHT_EYE_OUTER, NOSE_BASE]
# dlib's positions for those landmarks, as x + iy from the center of a face chip of size 1.
_CHIP_POINTS = np.array([-0.2529 - 0.1909j, -0.1106 - 0.1806j, 0.0974 - 0.1807j, 0.2397 - 0.191j, -0.0066 + 0.0852j])
# `--crop five-point`: ArcFace's positions for the eye centers, the nose tip and the mouth corners, as pixel indices.
FIVE_POINT_SIZE = 112
_FIVE_POINT_PIXELS = np.array([38.29 + 51.7j, 73.53 + 51.5j, 56.03 + 71.74j, 41.55 + 92.37j, 70.73 + 92.2j])
_FIVE_POINT_TEMPLATE = (_FIVE_POINT_PIXELS + (0.5 + 0.5j)) / FIVE_POINT_SIZE - (0.5 + 0.5j)
# Each of the five points is the mean of two landmarks.
_FIVE_POINT_INDICES = [
    [LEFT_EYE_OUTER, RIGHT_EYE_INNER, NOSE_TIP, LEFT_MOUTH, RIGHT_MOUTH],
    [LEFT_EYE_INNER, RIGHT_EYE_OUTER, NOSE_TIP, LEFT_MOUTH, RIGHT_MOUTH],
]


def compute_bounding_square(points: np.ndarray, scale: float, upward_shift: float = 0.0) -> Frame:
    """Compute the square around the landmarks in which the eyes are horizontal.

    Args:
        points: The landmarks (468, 2 or 3) in image pixels.
        scale: The size of the square as a multiple of the landmarks' extent.
        upward_shift: The shift of the center towards the forehead, as a fraction of that extent.

    Returns:
        The square, in image pixels.
    """
    delta_x, delta_y = (points[RIGHT_EYE_OUTER, :2] - points[LEFT_EYE_OUTER, :2]).tolist()
    angle = math.atan2(delta_y, delta_x)
    cos, sin = math.cos(angle), math.sin(angle)
    rotated_points = np.array([[cos, sin], [-sin, cos]]) @ points[:, :2].T
    left, top = rotated_points.min(axis=1).tolist()
    right, bottom = rotated_points.max(axis=1).tolist()
    extent = max(right - left, bottom - top)
    x, y = (left + right) / 2, (top + bottom) / 2 - upward_shift * extent
    return Frame(cos * x - sin * y, sin * x + cos * y, scale * extent, scale * extent, angle)


def compute_face_frame(points: np.ndarray) -> Frame:
    """Return the frame of `--crop face` for the landmarks `points` (468, 2 or 3), of a real or rendered image."""
    return compute_bounding_square(points, FACE_CROP_SCALE, FACE_CROP_UPWARD_SHIFT)


def compute_aligned_frame(points: np.ndarray) -> Frame:
    """Compute the frame of `--crop aligned`: the least-squares fit of dlib's face chip to the eyes and nose.

    dlib's 2D fit zooms in on a face with yaw, and the landmarks' 3D spread does not. The size is the geometric mean
    of the two, which separates identities better than either.

    Args:
        points: The landmarks (468, 3) in image pixels.

    Returns:
        The square, in image pixels.
    """
    keypoints = points[_ALIGNMENT_INDICES]
    chip_points = _CHIP_POINTS - _CHIP_POINTS.mean()
    image_points = keypoints[:, 0] + 1j * keypoints[:, 1]
    # The modulus of this complex number is the scale, and its argument is the rotation.
    similarity = np.vdot(chip_points, image_points) / np.vdot(chip_points, chip_points)
    size = math.sqrt(abs(similarity) * ALIGNED_CROP_SCALE * np.linalg.norm(keypoints - keypoints.mean(axis=0)))
    center = image_points.mean() - size * similarity / abs(similarity) * _CHIP_POINTS.mean()
    return Frame(float(center.real), float(center.imag), size, size, float(np.angle(similarity)))


def compute_five_point_frame(points: np.ndarray) -> Frame:
    """Compute the frame of `--crop five-point`, which ArcFace, AdaFace and SFace were trained with.

    Args:
        points: The landmarks (468, 2 or 3) in image pixels.

    Returns:
        The square, in image pixels, whose similarity transform to the template has the least squared error.
    """
    keypoints = points[np.array(_FIVE_POINT_INDICES)].mean(axis=0)
    image_points = keypoints[:, 0] + 1j * keypoints[:, 1]
    centered_points = image_points - image_points.mean()
    similarity = np.vdot(centered_points, centered_points) / np.vdot(centered_points, _FIVE_POINT_TEMPLATE)
    center = image_points.mean() - similarity * _FIVE_POINT_TEMPLATE.mean()
    size = float(abs(similarity))
    return Frame(float(center.real), float(center.imag), size, size, float(np.angle(similarity)))


FRAME_FUNCTION_BY_CROP = {
    "face": compute_face_frame,
    "aligned": compute_aligned_frame,
    "five-point": compute_five_point_frame,
}
# The crops that are the input of a face recognition network.
RECOGNITION_CROPS = ("aligned", "five-point")
