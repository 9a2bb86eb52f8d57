"""Candidate face boxes from the MediaPipe detectors, and a coarse pre-check that needs no download."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from toughen.faces.litert_models import FULL_RANGE_MODEL, SHORT_RANGE_MODEL, run_model
from toughen.imaging.crop import CropFunction, Frame, crop_frame, transform_points

# Boxes whose sizes differ by more than this factor are different objects, even if one contains the other.
MAX_DUPLICATE_SIZE_RATIO = 2.5
CASCADE_IMAGE_SIZE, CASCADE_MIN_FACE_SIZE, CASCADE_MIN_NEIGHBORS = 224, 24, 4


class FaceDetector(NamedTuple):
    """A single-shot detection model.

    Attributes:
        model_name: The file name of the model.
        input_size: The width and height of its input in pixels.
        anchors: The anchor centers (N, 2) in input pixels.
    """

    model_name: str
    input_size: int
    anchors: np.ndarray


class Detection(NamedTuple):
    """A candidate face. Detections sort by logit.

    Attributes:
        logit: The detector's confidence.
        box: A square in image pixels, rotated to the line between the eyes.
    """

    logit: float
    box: Frame


def _make_anchors(input_size: int, *grids: tuple[int, int]) -> np.ndarray:
    anchors = []
    for grid_size, anchors_per_cell in grids:
        centers = (np.arange(grid_size) + 0.5) * input_size / grid_size
        grid = np.stack(np.meshgrid(centers, centers), axis=-1).reshape(-1, 2)
        anchors.append(grid.repeat(anchors_per_cell, axis=0))
    return np.concatenate(anchors)


SHORT_RANGE_DETECTOR = FaceDetector(SHORT_RANGE_MODEL, 128, _make_anchors(128, (16, 2), (8, 6)))
FULL_RANGE_DETECTOR = FaceDetector(FULL_RANGE_MODEL, 192, _make_anchors(192, (48, 1)))


def detect_boxes(
    image: Image.Image, detector: FaceDetector, frame: Frame, min_logit: float, crop: CropFunction = crop_frame
) -> list[Detection]:
    """Run a detector on one region of an image.

    Args:
        image: An RGB image.
        detector: The model.
        frame: The square region to search.
        min_logit: The exclusive lower bound on a detection's logit.
        crop: Resamples the region.

    Returns:
        The detections, including duplicates.

    Raises:
        ModelUnavailableError: If the face models or LiteRT are unavailable.
    """
    input_size = detector.input_size
    pixels = crop(image, frame, input_size, input_size)
    regressions, logits = run_model(detector.model_name, pixels * np.float32(1 / 127.5) - 1)
    indices = np.flatnonzero(logits.ravel() > min_logit)
    offsets, extents, left_eyes, right_eyes = regressions[0, indices, :8].reshape(-1, 4, 2).swapaxes(0, 1)
    centers = transform_points(offsets + detector.anchors[indices], frame.compute_crop_to_image(input_size, input_size))
    sizes = extents.max(axis=1) * frame.width / input_size
    eye_vectors = right_eyes - left_eyes
    angles = frame.angle + np.arctan2(eye_vectors[:, 1], eye_vectors[:, 0])
    rows = np.column_stack([logits[0, indices, 0], centers, sizes, angles]).tolist()
    return [Detection(logit, Frame(x, y, size, size, angle)) for logit, x, y, size, angle in rows if size > 1]


def are_overlapping(first: Frame, second: Frame) -> bool:
    """Return whether the centers of `first` and `second` are closer than half of the larger width."""
    return math.dist(first[:2], second[:2]) < max(first.width, second.width) / 2


def suppress_duplicates(detections: list[Detection]) -> list[Detection]:
    """Return `detections` after non-maximum suppression, by descending logit."""
    selected: list[Detection] = []
    for detection in sorted(detections, reverse=True):
        if not any(_is_same_face(detection.box, other.box) for other in selected):
            selected.append(detection)
    return selected


def merge_duplicates(detections: list[Detection]) -> Detection | None:
    """Return the mean box of `detections` with their best logit, or None unless all of them show one face."""
    best = max(detections, default=None)
    if best is None or not all(_is_same_face(box, best.box) for _, box in detections):
        return None
    boxes = (box for _, box in detections)
    return Detection(best.logit, Frame(*(sum(values) / len(detections) for values in zip(*boxes, strict=True))))


def has_face_candidate(image: Image.Image) -> bool:
    """Test for a face with scikit-image's LBP cascade, so that data sets without faces never download the models.

    Args:
        image: The image to test.

    Returns:
        True for about 80% of portraits and 10% of other images.
    """
    thumbnail = image.convert("L")
    thumbnail.thumbnail((CASCADE_IMAGE_SIZE, CASCADE_IMAGE_SIZE))
    # The cascade needs a margin around a face.
    pixels = np.pad(np.asarray(thumbnail), min(thumbnail.size) // 6, "edge")
    min_size = CASCADE_MIN_FACE_SIZE, CASCADE_MIN_FACE_SIZE
    return bool(_load_cascade().detect_multi_scale(pixels, 1.25, 1, min_size, pixels.shape, CASCADE_MIN_NEIGHBORS))


def _is_same_face(first: Frame, second: Frame) -> bool:
    return (
        are_overlapping(first, second)
        and 1 / MAX_DUPLICATE_SIZE_RATIO < first.width / second.width < MAX_DUPLICATE_SIZE_RATIO
    )


@functools.cache
def _load_cascade() -> Any:
    from skimage.data import lbp_frontal_face_cascade_filename
    from skimage.feature import Cascade

    return Cascade(lbp_frontal_face_cascade_filename())
