"""The fixed face position in a data set of pre-cropped images, for images that are too dark for detection."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from toughen.faces.alignment import FRAME_FUNCTION_BY_CROP, compute_aligned_frame
from toughen.faces.search import DetectedFace
from toughen.imaging.crop import Frame

MIN_IMAGE_COUNT, MIN_SAME_SIZE_FRACTION = 3, 0.8
# The size of an aligned face, as a fraction of the image's shorter side, in cropped and in tightly cropped images.
MIN_CROPPED_FACE_FRACTION, MIN_TIGHT_FACE_FRACTION = 0.6, 0.95
# The standard deviation of the face's center, as a fraction of its size.
MAX_CROPPED_CENTER_DEVIATION, MAX_TIGHT_CENTER_DEVIATION = 0.1, 0.03


class Framing(NamedTuple):
    """The square that contains the face in every image of one size. Runs store it as a list, in this order.

    Attributes:
        width: The width in pixels of the images to which it applies.
        height: The height in pixels of those images.
        x: The x coordinate of the square's center.
        y: The y coordinate of the square's center.
        size: The square's width and height.
        angle: The square's clockwise rotation in radians.
        is_tight: Whether the face position varies so little that the square is better than uncertain landmarks.
    """

    width: int
    height: int
    x: float
    y: float
    size: float
    angle: float
    is_tight: bool

    def select_frame(self, image: Image.Image, face: DetectedFace | None) -> Frame | None:
        """Return the fixed frame, or None if `image` has another size or the landmarks of `face` are better."""
        if image.size != (self.width, self.height):
            return None
        if face is not None and (face.is_certain or not self.is_tight):
            return None
        return Frame(self.x, self.y, self.size, self.size, self.angle)


def estimate_framing(faces: Sequence[DetectedFace], crop: str) -> Framing | None:
    """Estimate the face position that a data set's images share.

    Args:
        faces: One face from each of a sample of the images.
        crop: A key of `FRAME_FUNCTION_BY_CROP`.

    Returns:
        The median frame, or None if the images are too few, differ in size, or are not cropped to the face.
    """
    if len(faces) < MIN_IMAGE_COUNT:
        return None
    image_size, image_count = Counter(face.image.size for face in faces).most_common(1)[0]
    landmark_sets = [face.points for face in faces if face.image.size == image_size]
    aligned_frames = np.array([compute_aligned_frame(points) for points in landmark_sets])
    face_size = np.median(aligned_frames[:, 2])
    center_deviation = aligned_frames[:, :2].std(axis=0).max()

    def is_cropped(min_face_fraction: float, max_deviation: float) -> bool:
        return bool(face_size > min_face_fraction * min(image_size) and center_deviation < max_deviation * face_size)

    if image_count < MIN_SAME_SIZE_FRACTION * len(faces):
        return None
    if not is_cropped(MIN_CROPPED_FACE_FRACTION, MAX_CROPPED_CENTER_DEVIATION):
        return None
    frames = [FRAME_FUNCTION_BY_CROP[crop](points) for points in landmark_sets]
    x, y, size, _, angle = np.median(frames, axis=0).round(3).tolist()
    return Framing(*image_size, x, y, size, angle, is_cropped(MIN_TIGHT_FACE_FRACTION, MAX_TIGHT_CENTER_DEVIATION))
