"""The detector of `train --detect`: a convolutional head on DINOv2's tokens, run over an image pyramid.

It finds candidate boxes. The run's classifier then names each, and `ConfidenceRule` combines the evidence of both.
"""

import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import safetensors.numpy
from PIL import Image

from toughen.core.errors import ToughenError
from toughen.core.threads import get_thread_count, map_in_threads
from toughen.inference.box_voting import Candidate, CellBoxes, vote_boxes
from toughen.inference.token_maps import CELL_SIZE, extract_token_map, resize_to_patches

HEAD_INPUT_NAMES, HEAD_OUTPUT_NAMES = ("tokens", "pixels"), ("quality_logits", "distances", "embeddings")
# A larger image is reduced to this many pixels. A smaller one is enlarged until its longer side has this length.
MAX_PIXEL_COUNT, MIN_IMAGE_LENGTH = 4 * 10**6, 320
# Each level is half as wide as the previous one. Up to this many pixels, where levels are cheap, it is 1/√2 as wide.
MAX_DENSE_PIXEL_COUNT = 450_000
# The last level is the first whose longer side is at most this long, in pixels.
LAST_LEVEL_LENGTH = 170
MIN_CELL_QUALITY = 0.1
MAX_CELL_COUNT_PER_LEVEL = 20_000


@dataclass(frozen=True)
class ConfidenceRule:
    """How the detector's and the classifier's evidence give a box's confidence. A run stores these fields.

    The confidence is the product of three probabilities: that the detector has found an object, that the classifier
    knows it, and that the class is right.

    Attributes:
        quality_weight: The weight of `Candidate.quality` in the logit of the first.
        detector_bias: The constant term of that logit.
        reference_score: The classifier's unknown threshold when the detector was trained.
        score_weight: The logit of the second falls by this multiple of the unknown score above `reference_score`.
        classifier_bias: The constant term of that logit.
        class_logit_weight: The weight of the detection head's class logits beside the classifier's.
        crop_margin: The context around a box that the classifier sees, as a fraction of its width and height.
    """

    quality_weight: float = 8.0
    detector_bias: float = -3.5
    reference_score: float = 0.0
    score_weight: float = 4.0
    classifier_bias: float = 1.0
    class_logit_weight: float = 0.5
    crop_margin: float = 0.1

    def compute_max_confidence(self, candidate: Candidate) -> float:
        """Return the first probability, above which the confidence of `candidate` cannot lie."""
        return float(_compute_sigmoid(self.quality_weight * candidate.quality + self.detector_bias))

    def compute_confidences(self, candidate: Candidate, probabilities: np.ndarray, score: float) -> np.ndarray:
        """Compute the confidence of a box for each class.

        Args:
            candidate: The box.
            probabilities: The classifier's output on its crop, (class count,).
            score: The classifier's unknown score of the crop.

        Returns:
            Values in 0..1, (class count,).
        """
        logits = np.log(np.maximum(probabilities, 1e-30)) + self.class_logit_weight * candidate.class_logits
        class_weights = np.exp(logits - logits.max())
        known_probability = _compute_sigmoid(self.classifier_bias - self.score_weight * (score - self.reference_score))
        return self.compute_max_confidence(candidate) * known_probability * class_weights / class_weights.sum()


@dataclass(frozen=True, eq=False)
class DetectorNetwork:
    """The trained part of a detector. It runs on the CPU, and can be called from several threads at once.

    Attributes:
        backbone_graph: DINOv2 as a serialized ONNX model, uint8.
        head_graph: The detection head as one, from `HEAD_INPUT_NAMES` to `HEAD_OUTPUT_NAMES`.
        class_weights: With `class_biases`, maps the head's embeddings to class logits. (class count, channels).
        class_biases: (class count,).
    """

    backbone_graph: np.ndarray = field(repr=False)
    head_graph: np.ndarray = field(repr=False)
    class_weights: np.ndarray = field(repr=False)
    class_biases: np.ndarray = field(repr=False)

    def find_candidates(self, image: Image.Image) -> list[Candidate]:
        """Return the candidates in the RGB `image`, in descending order of quality."""
        scales = select_scales(*image.size)
        level_cells = [self._predict_cells(image, scale, level_index) for level_index, scale in enumerate(scales)]
        return vote_boxes(CellBoxes(*map(np.concatenate, zip(*level_cells, strict=True))), scales)

    def compute_tokens(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run the backbone on `images`. It is a `TokenFunction`."""
        backbone, _, semaphore = self._sessions

        def compute_image_tokens(image: np.ndarray) -> np.ndarray:
            # Several images may be in progress, each with its own threads.
            with semaphore:
                return backbone.run(None, {"images": image[None]})[0][0]

        return list(map_in_threads(compute_image_tokens, images))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sessions"}

    @functools.cached_property
    def _sessions(self) -> tuple[Any, Any, threading.Semaphore]:
        from toughen.inference.onnx_sessions import open_session

        try:
            backbone, head = (open_session(graph.tobytes()) for graph in (self.backbone_graph, self.head_graph))
        except Exception as error:  # onnxruntime's exception classes have no other common base class.
            cause = str(error).strip().partition("\n")[0]
            raise ToughenError(f"The model's detector is damaged ({cause}). Restore it from a copy.") from error
        return backbone, head, threading.Semaphore(get_thread_count())

    def _predict_cells(self, image: Image.Image, scale: float, level_index: int) -> CellBoxes:
        pixels = resize_to_patches(image, scale)
        token_map = extract_token_map(self.compute_tokens, pixels)
        inputs = dict(zip(HEAD_INPUT_NAMES, (token_map[None], pixels[None]), strict=True))
        (quality_logits,), (distances,), (embeddings,) = self._sessions[1].run(HEAD_OUTPUT_NAMES, inputs)
        qualities = _compute_sigmoid(quality_logits)
        indices = np.flatnonzero(qualities >= MIN_CELL_QUALITY)
        indices = indices[np.argsort(-qualities.flat[indices], kind="stable")[:MAX_CELL_COUNT_PER_LEVEL]]
        rows, columns = np.unravel_index(indices, qualities.shape)
        centers = CELL_SIZE * (np.column_stack([columns, rows, columns, rows]) + 0.5)
        boxes = (centers + distances[:, rows, columns].T * (-1, -1, 1, 1)) / (2 * pixels.shape[1::-1])
        class_logits = embeddings[:, rows // 2, columns // 2].T @ self.class_weights.T + self.class_biases
        level_indices = np.full(len(indices), level_index)
        return CellBoxes(boxes.clip(0, 1) * (2 * image.size), qualities[rows, columns], class_logits, level_indices)


@dataclass(frozen=True)
class ObjectDetector:
    """A run's detector.

    Attributes:
        network: Finds the candidates.
        rule: Gives their confidences.
        min_confidence: The threshold on boxes. It is stored with the run's calibration, apart from the other fields.
    """

    network: DetectorNetwork
    rule: ConfidenceRule
    min_confidence: float

    @classmethod
    def from_bytes(cls, content: bytes, min_confidence: float, class_count: int) -> ObjectDetector:
        """Restore a detector.

        Args:
            content: The output of `to_bytes`.
            min_confidence: The threshold on boxes.
            class_count: The number of classes of the classifier.

        Returns:
            The detector.

        Raises:
            ValueError: If `content` is damaged, or is for another number of classes.
        """
        try:
            arrays = safetensors.numpy.load(content)
            network = DetectorNetwork(*(arrays[entry.name] for entry in fields(DetectorNetwork)))
            rule = ConfidenceRule(*(arrays[entry.name].item() for entry in fields(ConfidenceRule)))
        except (safetensors.SafetensorError, KeyError) as error:
            raise ValueError(f"invalid detector: {error}") from error
        if len(network.class_biases) != class_count:
            raise ValueError(f"expected a detector of {class_count} classes, got {len(network.class_biases)}")
        return cls(network, rule, float(min_confidence))

    def to_bytes(self) -> bytes:
        """Return the network and the rule in the safetensors format. They hold no image."""
        arrays = {entry.name: getattr(self.network, entry.name) for entry in fields(DetectorNetwork)}
        return safetensors.numpy.save(arrays | {name: np.array([value]) for name, value in asdict(self.rule).items()})


def select_scales(width: int, height: int) -> list[float]:
    """Return the size of each level of the pyramid for an image of `width` by `height` pixels, relative to it."""
    length, pixel_count = max(width, height), width * height
    scales = [min(math.sqrt(MAX_PIXEL_COUNT / pixel_count), max(1, MIN_IMAGE_LENGTH / length))]
    while scales[-1] * length > LAST_LEVEL_LENGTH:
        is_dense = scales[-1] ** 2 * pixel_count <= MAX_DENSE_PIXEL_COUNT
        scales.append(scales[-1] / (math.sqrt(2) if is_dense else 2))
    return scales


def _compute_sigmoid(logits: Any) -> Any:
    return (1 + np.tanh(logits / 2)) / 2
