"""Searching an image for its largest face, or for every face, with landmarks."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from toughen.faces.alignment import FRAME_FUNCTION_BY_CROP, compute_face_frame
from toughen.faces.detector import (
    FULL_RANGE_DETECTOR,
    SHORT_RANGE_DETECTOR,
    Detection,
    FaceDetector,
    are_overlapping,
    detect_boxes,
    merge_duplicates,
    suppress_duplicates,
)
from toughen.faces.landmarks import (
    CERTAIN_PRESENCE,
    CONFIDENT_DETECTION_LOGIT,
    fit_certain_face,
    fit_occluded_face,
    fit_unoccluded_face,
)
from toughen.imaging.crop import Frame, crop_frame, sample_frame, transform_points
from toughen.imaging.decode import ImageSource, open_image

FACE_SEARCH_SIZE = 720
# In a smaller image, a face that only the full-range detector finds is too small to use.
MIN_FULL_RANGE_IMAGE_SIZE = 256
# Detector thresholds. A pass over more regions needs a higher one, or textures would give false positives.
WEAK_DETECTION_LOGIT, DEFAULT_DETECTION_LOGIT = -0.7, 0.0
MAX_CANDIDATES = 4
# The short-range detector is reliable for faces above this fraction of the image's longer side.
MIN_PROMINENT_FACE_FRACTION = 0.2
# The ratio of tile sizes at consecutive pyramid levels, and the stride as a fraction of the tile size.
TILE_SIZE_RATIO, TILE_STRIDE = 2.2, 0.8
# The full-range detector finds faces down to about 1/16 of a tile, so this covers every recognizable face.
MIN_TILE_SIZE = 280


class DetectedFace(NamedTuple):
    """A face and the decoded image that contains it.

    Attributes:
        image: The upright RGB image, which may be downscaled.
        points: The landmarks (468, 3) in the pixels of `image`. A smaller depth is nearer to the camera.
        presence: The landmark model's logit that a face is present.
        face_count: The number of candidates among which this face was the largest, itself included.
    """

    image: Image.Image
    points: np.ndarray
    presence: float
    face_count: int

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The landmarks' bounding box (left, top, right, bottom), clipped to the image."""
        corners = np.array([self.points[:, :2].min(axis=0), self.points[:, :2].max(axis=0)])
        left, top, right, bottom = corners.clip(0, self.image.size).round().astype(int).ravel().tolist()
        return left, top, right, bottom

    @property
    def is_certain(self) -> bool:
        """Whether `presence` exceeds `CERTAIN_PRESENCE`."""
        return self.presence > CERTAIN_PRESENCE

    def crop_image(self, size: int, crop: str = "face") -> np.ndarray:
        """Return the face as a uint8 array (`size`, `size`, 3). `crop` is in `FRAME_FUNCTION_BY_CROP`."""
        return crop_frame(self.image, FRAME_FUNCTION_BY_CROP[crop](self.points), size, size)


class _SearchPass(NamedTuple):
    image: Image.Image
    detectors: list[FaceDetector]
    frames: list[Frame]
    min_logit: float


def find_face(source: ImageSource, size: int, quick: bool = True) -> DetectedFace | None:
    """Find the largest face in an image.

    Args:
        source: Any source that `open_image` accepts. It may be decoded twice.
        size: The size in pixels of the intended crop. The image is not downscaled below what that crop needs.
        quick: Whether to stop after one pass if that finds a single large and certain face. Much smaller faces are
            then not counted.

    Returns:
        The face, or None if there is none.

    Raises:
        UnreadableImageError: If the file cannot be decoded.
        ModelUnavailableError: If the face models or LiteRT are unavailable.
    """
    min_size = max(FACE_SEARCH_SIZE, size)
    image = open_image(source, min_size)
    face = (quick and _search_prominent_face(image)) or _search_largest_face(image)
    if face is None:
        return None
    required_scale = 1.25 * size / compute_face_frame(face.points).width
    if required_scale > 1 and min(image.size) >= min_size:
        larger_image = open_image(source, math.ceil(min(image.size) * required_scale))
        return face._replace(image=larger_image, points=face.points * (larger_image.width / image.width))
    return face


def find_faces(source: ImageSource) -> list[DetectedFace]:
    """Find every face in an image, which may be stored sideways or upside down.

    Args:
        source: Any source that `open_image` accepts.

    Returns:
        The faces from left to right, in the upright image at full resolution.

    Raises:
        UnreadableImageError: If the file cannot be decoded.
        ModelUnavailableError: If the face models or LiteRT are unavailable.
    """
    image = open_image(source)
    faces = _search_all_scales(image)
    if 2 * sum(face.is_certain and _is_upright(face) for face in faces) <= len(faces):
        faces = _search_all_rotations(image, faces)
    if len(faces) < 2 and not any(face.is_certain for face in faces):
        # The single-face search also handles dark and tightly cropped images.
        largest_face = _search_largest_face(image)
        if largest_face is not None:
            faces = [largest_face]
    return sorted(faces, key=lambda face: face.box)


def has_distant_face(source: ImageSource) -> bool:
    """Return whether `source` shows a second face that a quick `find_face` does not count."""
    image = open_image(source, FACE_SEARCH_SIZE)
    if max(image.size) < MIN_FULL_RANGE_IMAGE_SIZE:
        return False
    detections = detect_boxes(image, FULL_RANGE_DETECTOR, _compute_enclosing_square(image), DEFAULT_DETECTION_LOGIT)
    return any(not are_overlapping(box, detections[0].box) for _, box in detections)


def _search_all_scales(image: Image.Image) -> list[DetectedFace]:
    """Return the faces that the detectors find in `image` as it is oriented."""
    faces: list[DetectedFace] = []
    face_frames: list[Frame] = []
    for logit, box in suppress_duplicates(_detect_at_all_scales(image)):
        if any(math.dist(box[:2], frame[:2]) < frame.width / 3 for frame in face_frames):
            continue
        fit = fit_unoccluded_face(image, box, logit)
        if fit is None and logit > CONFIDENT_DETECTION_LOGIT / 2:
            fit = fit_occluded_face(image, box)
        # Landmarks can drift from their box to a neighboring face.
        if fit is not None and not any(
            _is_same_position(compute_face_frame(fit.points), frame) for frame in face_frames
        ):
            faces.append(DetectedFace(image, fit.points, fit.presence, face_count=1))
            face_frames.append(compute_face_frame(fit.points))
    return faces


def _search_all_rotations(image: Image.Image, unrotated_faces: list[DetectedFace]) -> list[DetectedFace]:
    """Return the faces of the quarter turn of `image` with the most evidence, and the certain faces of the others."""

    def compute_evidence(faces: list[DetectedFace]) -> float:
        return sum(face.presence for face in faces if _is_upright(face))

    candidates = [(compute_evidence(unrotated_faces), unrotated_faces)]
    for quadrant in (1, 2, 3):
        rotated_image = image.rotate(90 * quadrant, expand=True)
        faces = _search_all_scales(rotated_image)
        # One uncertain face is too weak to outweigh the stored orientation, and is often no face at all.
        if len(faces) > 1 or any(face.is_certain for face in faces):
            frame = Frame(image.width / 2, image.height / 2, *rotated_image.size, quadrant * math.pi / 2)
            matrix = frame.compute_crop_to_image(*rotated_image.size)
            point_sets = (np.column_stack([transform_points(face.points, matrix), face.points[:, 2]]) for face in faces)
            restored = [
                face._replace(image=image, points=points) for face, points in zip(faces, point_sets, strict=True)
            ]
            candidates.append((compute_evidence(faces), restored))
    best_faces, *other_faces = (faces for _, faces in sorted(candidates, key=lambda candidate: -candidate[0]))
    # Where faces overlap, a certain one is preferred, and then one from the best rotation.
    ranked_faces = [*best_faces, *(face for face in itertools.chain(*other_faces) if face.is_certain)]
    face_by_frame: dict[Frame, DetectedFace] = {}
    for face in sorted(ranked_faces, key=lambda face: not face.is_certain):
        face_frame = compute_face_frame(face.points)
        if not any(_is_same_position(face_frame, frame) for frame in face_by_frame):
            face_by_frame[face_frame] = face
    return list(face_by_frame.values())


def _is_upright(face: DetectedFace) -> bool:
    return abs(compute_face_frame(face.points).angle) < math.pi / 4


def _is_same_position(first: Frame, second: Frame) -> bool:
    return are_overlapping(first.scale_size(0.5), second.scale_size(0.5))


def _detect_at_all_scales(image: Image.Image) -> list[Detection]:
    full_frame = _compute_enclosing_square(image)
    detections = detect_boxes(image, SHORT_RANGE_DETECTOR, full_frame, DEFAULT_DETECTION_LOGIT)
    detections += detect_boxes(image, FULL_RANGE_DETECTOR, full_frame, DEFAULT_DETECTION_LOGIT)
    tile_size = full_frame.width / TILE_SIZE_RATIO
    while tile_size >= MIN_TILE_SIZE:
        for tile in _make_tiles(image, tile_size):
            detections += detect_boxes(image, FULL_RANGE_DETECTOR, tile, DEFAULT_DETECTION_LOGIT)
        tile_size /= TILE_SIZE_RATIO
    return detections


def _search_prominent_face(image: Image.Image) -> DetectedFace | None:
    """Return the face of a portrait, or None if the short-range detector or the landmarks leave any doubt."""
    frame = _compute_enclosing_square(image)
    detection = merge_duplicates(detect_boxes(image, SHORT_RANGE_DETECTOR, frame, WEAK_DETECTION_LOGIT, sample_frame))
    if detection is None or detection.box.width < MIN_PROMINENT_FACE_FRACTION * frame.width:
        return None
    fit = fit_certain_face(image, detection.box)
    return None if fit is None else DetectedFace(image, fit.points, fit.presence, face_count=1)


def _search_largest_face(image: Image.Image) -> DetectedFace | None:
    """Try the first two passes, then the search for an occluded face, then the remaining passes."""
    search_passes = _iter_search_passes(image)
    face = _run_passes_until_found(itertools.islice(search_passes, 2))
    if face is None:
        face = _search_occluded_face(image)
    if face is None:
        face = _run_passes_until_found(search_passes)
    if face is None:
        return None
    # The pass may have used an equalized copy of the image.
    face = face._replace(image=image)
    return face if face.is_certain else _refine_uncertain_face(face)


def _iter_search_passes(image: Image.Image) -> Iterator[_SearchPass]:
    """Yield the passes of the single-face search, the most common case first."""
    full_frame = _compute_enclosing_square(image)
    both_detectors = [SHORT_RANGE_DETECTOR, FULL_RANGE_DETECTOR]
    detectors = both_detectors if max(image.size) >= MIN_FULL_RANGE_IMAGE_SIZE else [SHORT_RANGE_DETECTOR]
    yield _SearchPass(image, detectors, [full_frame], DEFAULT_DETECTION_LOGIT)
    # An image that is cropped more tightly than the face.
    yield _SearchPass(image, both_detectors, [full_frame.scale_size(1.7)], DEFAULT_DETECTION_LOGIT)
    # A dark image.
    equalized_image = ImageOps.equalize(image.convert("L")).convert("RGB")
    yield _SearchPass(equalized_image, [SHORT_RANGE_DETECTOR], [full_frame.scale_size(1.3)], CONFIDENT_DETECTION_LOGIT)
    # A rotated image.
    rotated_frames = [full_frame.scale_size(1.15)._replace(angle=quadrant * math.pi / 2) for quadrant in (1, 2, 3)]
    yield _SearchPass(image, detectors, rotated_frames, CONFIDENT_DETECTION_LOGIT)
    # A small face.
    for tile_size in (full_frame.width / TILE_SIZE_RATIO, full_frame.width / TILE_SIZE_RATIO**2):
        if tile_size >= MIN_FULL_RANGE_IMAGE_SIZE * 0.7:
            yield _SearchPass(image, [FULL_RANGE_DETECTOR], _make_tiles(image, tile_size), CONFIDENT_DETECTION_LOGIT)


def _run_passes_until_found(search_passes: Iterator[_SearchPass]) -> DetectedFace | None:
    for search_pass in search_passes:
        if face := _run_search_pass(search_pass):
            return face
    return None


def _run_search_pass(search_pass: _SearchPass) -> DetectedFace | None:
    """Return the largest detection of the pass to which landmarks can be fitted."""
    image = search_pass.image
    detections = []
    for detector, frame in itertools.product(search_pass.detectors, search_pass.frames):
        detections += detect_boxes(image, detector, frame, search_pass.min_logit)
    candidates = sorted(suppress_duplicates(detections), key=lambda detection: -detection.box.width)
    for index, (logit, box) in enumerate(candidates[:MAX_CANDIDATES]):
        fit = fit_unoccluded_face(image, box, logit)
        # Try a confident box as an occluded face now, or an unoccluded face in the background would be selected.
        if fit is None and logit > CONFIDENT_DETECTION_LOGIT:
            fit = fit_occluded_face(image, box)
        if fit is not None:
            other_face_count = sum(not are_overlapping(box, other.box) for other in candidates[index:])
            return DetectedFace(image, fit.points, fit.presence, face_count=1 + other_face_count)
    return None


def _search_occluded_face(image: Image.Image) -> DetectedFace | None:
    full_frame = _compute_enclosing_square(image)
    padded_frame = full_frame.scale_size(1.7)
    views = (
        (SHORT_RANGE_DETECTOR, full_frame),
        (SHORT_RANGE_DETECTOR, padded_frame),
        (FULL_RANGE_DETECTOR, padded_frame if full_frame.width < MIN_FULL_RANGE_IMAGE_SIZE else full_frame),
    )
    best_detections = []
    for detector, frame in views:
        if detections := detect_boxes(image, detector, frame, WEAK_DETECTION_LOGIT):
            best_detections.append(max(detections))
    for detection in sorted(best_detections, reverse=True):
        if fit := fit_occluded_face(image, detection.box):
            return DetectedFace(image, fit.points, fit.presence, face_count=1)
    return None


def _refine_uncertain_face(face: DetectedFace) -> DetectedFace:
    """Search around `face` at four rotations: an inverted or badly framed face is detected as an uncertain one."""
    face_frame = compute_face_frame(face.points)
    region = face_frame.scale_size(1.6)
    frames = [region._replace(angle=region.angle + quadrant * math.pi / 2) for quadrant in range(4)]
    refined = _run_search_pass(_SearchPass(face.image, [SHORT_RANGE_DETECTOR], frames, CONFIDENT_DETECTION_LOGIT))
    if refined and refined.is_certain and are_overlapping(compute_face_frame(refined.points), face_frame):
        return refined._replace(face_count=face.face_count)
    return face


def _compute_enclosing_square(image: Image.Image) -> Frame:
    return Frame.from_image(image)._replace(width=max(image.size), height=max(image.size))


def _make_tiles(image: Image.Image, tile_size: float) -> list[Frame]:
    def compute_centers(length: int) -> list[float]:
        tile_count = 1 + max(0, math.ceil((length / tile_size - 1) / TILE_STRIDE))
        return np.linspace(tile_size / 2, length - tile_size / 2, tile_count).tolist()

    centers = itertools.product(compute_centers(image.width), compute_centers(image.height))
    return [Frame(x, y, tile_size, tile_size) for x, y in centers]
