"""Faces of strangers, on which the scale of any face network's distances can be measured."""

import functools
import itertools

import numpy as np
from PIL import Image

from toughen.faces.search import DetectedFace, find_face

REFERENCE_FACE_COUNT = 48
# The first images of scikit-image's sample are faces. They are 25 px, and are upscaled for the face detector.
_SAMPLE_FACE_COUNT, _UPSCALED_SIZE = 100, 100
_MIN_PRESENCE = 10.0


@functools.cache
def load_reference_faces() -> tuple[DetectedFace, ...]:
    """Return `REFERENCE_FACE_COUNT` faces from the sample of Labeled Faces in the Wild that scikit-image installs.

    They are gray and blurred. Their distances to a sharp face still have nearly the mean and the spread of those
    between sharp faces, so they serve for these two statistics and for nothing else.

    Raises:
        ModelUnavailableError: If the face models or LiteRT are unavailable.
    """
    from skimage.data import lfw_subset

    images = (
        Image.fromarray((255 * values).round().astype(np.uint8))
        .resize((_UPSCALED_SIZE, _UPSCALED_SIZE), Image.Resampling.LANCZOS)
        .convert("RGB")
        for values in lfw_subset()[:_SAMPLE_FACE_COUNT]
    )
    faces = (find_face(image, _UPSCALED_SIZE, quick=False) for image in images)
    return tuple(
        itertools.islice((face for face in faces if face and face.presence > _MIN_PRESENCE), REFERENCE_FACE_COUNT)
    )
