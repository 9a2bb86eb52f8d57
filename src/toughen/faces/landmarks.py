"""Fitting landmarks to a detector's box, and verifying that it contains a face, which may be occluded."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from toughen.faces.alignment import compute_bounding_square
from toughen.faces.detector import (
    FULL_RANGE_DETECTOR,
    SHORT_RANGE_DETECTOR,
    FaceDetector,
    are_overlapping,
    detect_boxes,
)
from toughen.faces.litert_models import LANDMARK_MODEL, run_model
from toughen.imaging.crop import CropFunction, Frame, crop_frame, sample_frame, transform_points

# The landmark model's input: its size in pixels, and its extent as a multiple of the landmarks' extent.
INPUT_SIZE, INPUT_SCALE = 192, 1.5
# The detector logit above which a detection is confident.
CONFIDENT_DETECTION_LOGIT = 1.0

# Thresholds on the landmark model's presence logit.
MIN_PRESENCE = 2.0
MIN_PRESENCE_FOR_WEAK_DETECTION = 7.5
MIN_PRESENCE_WITHOUT_SKIN_COLOR = 10.0
CERTAIN_PRESENCE = 14.5

MAX_ITERATIONS, MAX_QUICK_ITERATIONS = 5, 2
# The landmarks' bounding square is typically this factor larger than a detector's box, and this fraction higher.
BOX_SCALE, BOX_UPWARD_SHIFT = 1.07, 0.027
# The fit has converged when an iteration moves the frame by less than this fraction of its size.
TOLERANCE, TOLERANCE_IF_CERTAIN = 0.04, 0.08

# Half a face is weak evidence, so an occluded face must be nearly upright (radians) and this wide (pixels).
MAX_OCCLUDED_ROLL, MIN_OCCLUDED_WIDTH = 0.7, 36
# Selected on 1,300 images of groceries, signs, animals and textures, as the score that about one of them exceeds.
MIN_OCCLUDED_SCORE = 0.0
_NO_DETECTION_LOGIT = -3.0

MAX_SKIN_SATURATION = 0.7
# If a tenth of the upper face exceeds `COLOR_IMAGE_SATURATION`, skin has at least this ratio of red to blue.
COLOR_IMAGE_SATURATION, MIN_RED_TO_BLUE_RATIO = 0.45, 1.07
# Gray levels added before computing saturation, so that noise does not dominate it on dark skin.
_BLACK_OFFSET = 20

# The coordinates of each input pixel, from -0.5 to 0.5, and regions and masks of the input.
_Y, _X = (np.indices((INPUT_SIZE, INPUT_SIZE, 1), np.float32)[:2] + 0.5) / INPUT_SIZE - 0.5
_GLABELLA_REGION, _UPPER_FACE_REGION = np.s_[45:92:2, 70:122:2], np.s_[32:96:4, 32:160:4]
_LOWER_FACE_MASK = ((_Y + 0.02) / 0.05).clip(0, 1) * (8 - 8 * np.hypot(_X / 0.29, _Y / 0.35)).clip(0, 1)
_MOUTH_AND_NOSE_SHADING = (
    1
    - 0.45 * np.exp(-((_X / 0.09) ** 4) - ((_Y - 0.165) / 0.015) ** 2)
    - 0.35 * np.exp(-((_X / 0.055) ** 4) - ((_Y - 0.07) / 0.014) ** 2)
)


class LandmarkFit(NamedTuple):
    """The landmarks of one face.

    Attributes:
        points: The landmarks (468, 3) in image pixels. A smaller depth is nearer to the camera.
        presence: The landmark model's logit that a face is present.
    """

    points: np.ndarray
    presence: float


def fit_certain_face(image: Image.Image, box: Frame) -> LandmarkFit | None:
    """Fit landmarks to `box` in the RGB `image` with `sample_frame`. Return None unless the face is certain."""
    for fit, movement in itertools.islice(_iter_fits(image, box, sample_frame), MAX_QUICK_ITERATIONS):
        if fit.presence > CERTAIN_PRESENCE and movement < TOLERANCE_IF_CERTAIN:
            return fit
        if fit.presence < MIN_PRESENCE:
            break
    return None


def fit_unoccluded_face(image: Image.Image, box: Frame, detection_logit: float) -> LandmarkFit | None:
    """Fit landmarks to a fully visible face.

    Args:
        image: An RGB image.
        box: A detector's box.
        detection_logit: The detector's logit for `box`. A weak detection needs a higher presence logit.

    Returns:
        The fit, or None if the box does not contain a face.
    """
    fit = _refine_landmarks(image, box, should_inpaint=False)
    if fit.presence > MIN_PRESENCE_WITHOUT_SKIN_COLOR:
        return fit
    min_presence = MIN_PRESENCE if detection_logit > CONFIDENT_DETECTION_LOGIT else MIN_PRESENCE_FOR_WEAK_DETECTION
    if fit.presence > min_presence and _has_skin_color(image, fit.points):
        return fit
    return None


def fit_occluded_face(image: Image.Image, box: Frame) -> LandmarkFit | None:
    """Fit landmarks to a face in a mask or scarf.

    The landmark model rejects such a face, so its lower half is inpainted with the skin color.

    Args:
        image: An RGB image.
        box: A detector's box.

    Returns:
        The fit, with a presence of `MIN_PRESENCE`, or None if the box does not contain a face.
    """
    if abs(box.angle) > MAX_OCCLUDED_ROLL or box.width < MIN_OCCLUDED_WIDTH:
        return None
    # Landmarks from the unmodified image are more accurate, if they converge on the face.
    for should_inpaint in (False, True):
        fit = _refine_landmarks(image, box, should_inpaint)
        if _has_skin_color(image, fit.points) and _score_occluded_face(image, fit.points) > MIN_OCCLUDED_SCORE:
            return fit._replace(presence=MIN_PRESENCE)
    return None


def _score_occluded_face(image: Image.Image, points: np.ndarray) -> float:
    """Return a weighted sum of the three models' logits that `points` lie on a face."""
    frame = compute_bounding_square(points, 1)
    # With a shaded mouth, any round object would score as a face.
    pixels = _inpaint_lower_face(crop_frame(image, frame.scale_size(INPUT_SCALE), INPUT_SIZE, INPUT_SIZE), shading=1)
    _, presence = _run_landmark_model(pixels)
    _, mirrored_presence = _run_landmark_model(pixels[:, ::-1])
    mean_presence = (presence + mirrored_presence) / 2

    def compute_max_logit(detector: FaceDetector, scale: float) -> float:
        detections = detect_boxes(image, detector, frame.scale_size(scale), _NO_DETECTION_LOGIT)
        return max((logit for logit, box in detections if are_overlapping(box, frame)), default=_NO_DETECTION_LOGIT)

    full_range_logit = compute_max_logit(FULL_RANGE_DETECTOR, 3.2)
    short_range_logit = compute_max_logit(SHORT_RANGE_DETECTOR, 1.9)
    return mean_presence / 2 + full_range_logit + short_range_logit


def _has_skin_color(image: Image.Image, points: np.ndarray) -> bool:
    """Return whether the color between the eyebrows can be skin of any tone.

    Skin is less saturated than a tomato and, in a color image, redder than the white area of a traffic sign.
    """
    pixels = crop_frame(image, compute_bounding_square(points, INPUT_SCALE), INPUT_SIZE, INPUT_SIZE)
    color = _estimate_skin_color(pixels) + _BLACK_OFFSET
    upper_face = pixels[_UPPER_FACE_REGION] + np.float32(_BLACK_OFFSET)
    is_too_blue = (
        color[0] < MIN_RED_TO_BLUE_RATIO * color[2]
        and np.percentile(_compute_saturation(upper_face), 90) > COLOR_IMAGE_SATURATION
    )
    return bool(_compute_saturation(color) < MAX_SKIN_SATURATION and not is_too_blue)


def _compute_saturation(colors: np.ndarray) -> np.ndarray:
    return 1 - colors.min(axis=-1) / colors.max(axis=-1)


def _estimate_skin_color(pixels: np.ndarray) -> np.ndarray:
    return np.median(pixels[_GLABELLA_REGION], axis=(0, 1)).astype(np.float32)


def _inpaint_lower_face(pixels: np.ndarray, shading: np.ndarray | float) -> np.ndarray:
    return pixels + _LOWER_FACE_MASK * (_estimate_skin_color(pixels) * shading - pixels)


def _run_landmark_model(pixels: np.ndarray) -> tuple[np.ndarray, float]:
    coordinates, presence = run_model(LANDMARK_MODEL, pixels * np.float32(1 / 255))
    return coordinates.reshape(-1, 3), presence.item()


def _refine_landmarks(image: Image.Image, box: Frame, should_inpaint: bool) -> LandmarkFit:
    """Return the first of `_iter_fits` that has converged."""
    fits = _iter_fits(image, box, _crop_and_inpaint if should_inpaint else crop_frame)
    for iteration, (fit, movement) in enumerate(itertools.islice(fits, MAX_ITERATIONS)):
        if fit.presence > CERTAIN_PRESENCE and movement < TOLERANCE_IF_CERTAIN:
            break
        if iteration > 0 and (movement < TOLERANCE or fit.presence < MIN_PRESENCE):
            break
    return fit


def _crop_and_inpaint(image: Image.Image, frame: Frame, width: int, height: int) -> np.ndarray:
    return _inpaint_lower_face(crop_frame(image, frame, width, height), _MOUTH_AND_NOSE_SHADING)


def _iter_fits(image: Image.Image, box: Frame, crop: CropFunction) -> Iterator[tuple[LandmarkFit, float]]:
    """Run the landmark model on the frame around its previous output, from `box`. Yield each fit and frame movement."""
    frame = box.scale_size(INPUT_SCALE * BOX_SCALE)
    shift = BOX_UPWARD_SHIFT * frame.width
    frame = frame._replace(x=frame.x + shift * math.sin(frame.angle), y=frame.y - shift * math.cos(frame.angle))
    while True:
        crop_points, presence = _run_landmark_model(crop(image, frame, INPUT_SIZE, INPUT_SIZE))
        image_xy = transform_points(crop_points, frame.compute_crop_to_image(INPUT_SIZE, INPUT_SIZE))
        points = np.column_stack([image_xy, crop_points[:, 2] * frame.width / INPUT_SIZE])
        previous_frame, frame = frame, compute_bounding_square(points, INPUT_SCALE)
        movement = max(
            math.dist(previous_frame[:3], frame[:3]) / frame.width, abs(previous_frame.angle - frame.angle) / 1.5
        )
        yield LandmarkFit(points, presence), movement
