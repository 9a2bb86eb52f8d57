"""Region proposers, which choose the regions of an image that are classified."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from toughen.core.errors import ToughenError, require_range
from toughen.faces.search import find_faces
from toughen.imaging.decode import ImageSource, open_image
from toughen.inference.backend import Backend
from toughen.inference.box_voting import Candidate
from toughen.inference.object_detector import ObjectDetector
from toughen.inference.prediction import Box
from toughen.preprocessing import NO_FACE, NO_FACE_FRAMED, ArrayPreprocessing, buffer_stream

_NO_FACE_REASON = "no face found"
# Naming a box costs more than finding it, so one that cannot reach this confidence is dropped at any threshold.
MIN_NAMED_CONFIDENCE = 0.15


class Region(NamedTuple):
    """One input for the backend.

    Attributes:
        pixels: uint8 RGB (size, size, 3).
        box: The region's position in the image, if the proposer reports one.
        unknown_reason: The `reason` to report if the prediction is unknown.
        lacks_face: Whether the region is the full image because no face was found.
        candidate: The detector's evidence, if the region is one of its boxes.
    """

    pixels: np.ndarray
    box: Box | None = None
    unknown_reason: str | None = None
    lacks_face: bool = False
    candidate: Candidate | None = None


class Proposal(NamedTuple):
    """The `regions` of one image, of which there is at least one, and any `warning` to log about the image."""

    regions: list[Region]
    warning: str | None = None


class RegionProposer(Protocol):
    """Decodes an image and crops the regions to classify. It is called from several threads at once.

    Attributes:
        preprocessing: The run's preprocessing, which sets the size of each region.
        optional_row_keys: The optional keys of `Prediction.to_row` that this proposer's rows have.
    """

    preprocessing: ArrayPreprocessing
    optional_row_keys: tuple[str, ...]

    def propose(self, source: ImageSource) -> Proposal:
        """Return the regions of the image `source`. Raise `UnreadableImageError` if it cannot be decoded."""
        ...


class FullImageProposer:
    """Proposes the full image.

    Args:
        preprocessing: A preprocessing with `crop="none"`.
    """

    optional_row_keys: tuple[str, ...] = ()

    def __init__(self, preprocessing: ArrayPreprocessing) -> None:
        self.preprocessing = preprocessing

    def propose(self, source: ImageSource) -> Proposal:
        """Return one region: the image `source`, resized."""
        prepared = self.preprocessing.prepare(source)
        return Proposal([Region(prepared.pixels)], prepared.warning)


class LargestFaceProposer:
    """Proposes the largest face.

    An image without a face is marked with `lacks_face`, unless the run has a framing. It is then cropped where the
    training images have their faces.

    Args:
        preprocessing: A preprocessing that crops to faces.
    """

    optional_row_keys: tuple[str, ...] = ("reason",)

    def __init__(self, preprocessing: ArrayPreprocessing) -> None:
        self.preprocessing = preprocessing

    def propose(self, source: ImageSource) -> Proposal:
        """Return one region, without a box, for the image `source`."""
        prepared = self.preprocessing.prepare(source)
        unknown_reason = _NO_FACE_REASON if prepared.warning in (NO_FACE, NO_FACE_FRAMED) else None
        region = Region(prepared.pixels, unknown_reason=unknown_reason, lacks_face=prepared.warning == NO_FACE)
        return Proposal([region], prepared.warning)


class EveryFaceProposer(LargestFaceProposer):
    """Proposes every face, with its box.

    Args:
        preprocessing: A preprocessing that crops to faces.

    Raises:
        ToughenError: If `preprocessing.crop` is "none".
    """

    optional_row_keys: tuple[str, ...] = ("reason", "box")

    def __init__(self, preprocessing: ArrayPreprocessing) -> None:
        if preprocessing.crop == "none":
            raise ToughenError("--every-face needs a run that crops to faces. Train on people, or with --crop face.")
        super().__init__(preprocessing)

    def propose(self, source: ImageSource) -> Proposal:
        """Return a region for each face in the image `source`, or `LargestFaceProposer`'s if there is none."""
        source = buffer_stream(source)
        faces = find_faces(open_image(source, levels=self.preprocessing.levels))
        if not faces:
            return super().propose(source)
        size, crop = self.preprocessing.size, self.preprocessing.crop
        return Proposal([Region(face.crop_image(size, crop), face.box) for face in faces])


class EveryObjectProposer:
    """Proposes the detector's candidates that can reach the threshold on boxes, or the full image if there is none.

    Args:
        preprocessing: The run's preprocessing.
        detector: The run's detector, with the threshold to apply.
    """

    optional_row_keys: tuple[str, ...] = ("reason", "box")

    def __init__(self, preprocessing: ArrayPreprocessing, detector: ObjectDetector) -> None:
        self.preprocessing = preprocessing
        self.detector = detector

    def propose(self, source: ImageSource) -> Proposal:
        """Return a region for each candidate in the image `source`, in descending order of quality."""
        image, rule = open_image(source, levels=self.preprocessing.levels), self.detector.rule
        min_confidence = max(self.detector.min_confidence, MIN_NAMED_CONFIDENCE)
        regions = []
        for candidate in self.detector.network.find_candidates(image):
            box = _round_box(candidate.box, image.size)
            if rule.compute_max_confidence(candidate) >= min_confidence and min(np.subtract(box[2:], box[:2])) > 1:
                margins = rule.crop_margin * (candidate.box[2:] - candidate.box[:2])
                crop = image.crop(_round_box(candidate.box + np.concatenate([-margins, margins]), image.size))
                regions.append(Region(self.preprocessing.prepare(crop).pixels, box, candidate=candidate))
        return Proposal(regions or [Region(self.preprocessing.prepare(image).pixels)])


def _round_box(box: np.ndarray, image_size: tuple[int, int]) -> Box:
    left, top, right, bottom = box.round().clip(0, 2 * image_size).astype(int).tolist()
    return left, top, right, bottom


def select_region_proposer(
    backend: Backend, every_face: bool = False, every_object: bool = False, min_confidence: float | None = None
) -> RegionProposer:
    """Select the proposer for a model.

    Args:
        backend: The model.
        every_face: Whether to propose every face instead of the largest.
        every_object: Whether to propose every object.
        min_confidence: With `every_object`, the threshold on boxes, or None for the model's own.

    Returns:
        The proposer.

    Raises:
        ToughenError: If the model does not support an option, or `min_confidence` is invalid.
    """
    preprocessing, detector = backend.preprocessing, backend.object_detector
    if every_face and every_object:
        raise ToughenError("Give only one of --every-face and --every-object.")
    if min_confidence is not None:
        require_range("--min-confidence", min_confidence, 0, 1)
        if not every_object:
            raise ToughenError("--min-confidence is the threshold on boxes, so it needs --every-object.")
    if every_object:
        if detector is None:
            raise ToughenError(
                "This model has no object detector, which --every-object needs. Add --detect to its `toughen train` "
                "command, and run that again."
            )
        if min_confidence is not None:
            detector = replace(detector, min_confidence=min_confidence)
        return EveryObjectProposer(preprocessing, detector)
    if every_face:
        return EveryFaceProposer(preprocessing)
    if preprocessing.crop == "none":
        return FullImageProposer(preprocessing)
    return LargestFaceProposer(preprocessing)
