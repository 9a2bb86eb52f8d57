"""The classifier: a backbone and a head, with class names, preprocessing, temperature and unknown threshold."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toughen.core.errors import ToughenError
from toughen.imaging.decode import ImageSource
from toughen.inference.backend import BackendOutput
from toughen.inference.keypoints import KeypointVerifier
from toughen.inference.object_detector import ObjectDetector
from toughen.inference.pipeline import PredictionPipeline
from toughen.models.backbones.backbone import Backbone, EnsembleBackbone
from toughen.models.heads.prototype_head import ClosedFormHead
from toughen.ood.activations import Activations
from toughen.ood.detector import Detector, FeatureScorer
from toughen.ood.model_adapter import require_batches
from toughen.ood.scores import ScoredLogits
from toughen.ood.statistics import ReferenceStatistics
from toughen.runtime.image_tensors import Preprocessing

# Test-time views: whether the image is mirrored, and its shift in pixels along both x and y.
_TEST_TIME_VIEWS = ((False, 0), (True, 0), (False, 1), (True, 1), (False, -1), (True, -1))


class Classifier(nn.Module):
    """A module that maps preprocessed images to logits. `toughen.train` and `toughen.load` return one.

    It implements the `Backend` protocol of `toughen.inference`.

    Args:
        backbone: Maps images to features.
        head: Maps features to logits.
        classes: The class names in the order of the logits.
        preprocessing: Converts an image to the input, uint8 (3, size, size).

    Attributes:
        threshold: The score above which an image is unknown. With None, as in some runs of format 1, no image is.
        references: The training statistics from which a trained network's scores are computed. A closed-form head
            holds its own.
        keypoints: Matches images with the templates of a run of the objects task. `predict` and `detector` apply it,
            and `forward` does not.
        object_detector: Finds the boxes for `every_object`, if the run was trained with `detect`.
        views: The number of test-time views, from 1 to 6, over which the features are averaged in eval mode.
        temperature: The divisor of the logits in eval mode.
    """

    def __init__(
        self, backbone: Backbone | EnsembleBackbone, head: nn.Module, classes: list[str], preprocessing: Preprocessing
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.classes = classes
        self.preprocessing = preprocessing
        self.threshold: float | None = None
        self.references: ReferenceStatistics | None = None
        self.keypoints: KeypointVerifier | None = None
        self.object_detector: ObjectDetector | None = None
        self.views = 1
        self.temperature = 1.0

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return next(self.buffers()).device

    @property
    def scorer(self) -> FeatureScorer | None:
        """The object that computes scores from features, or None if only the scores of logits are available."""
        return self.head if isinstance(self.head, ClosedFormHead) else self.references

    @property
    def score(self) -> str:
        """The name of the score to which `threshold` applies."""
        return "combined" if self.scorer else "softmax"

    def forward(self, images: Tensor) -> Tensor:
        """Compute logits. In eval mode they are averaged over `views` and divided by `temperature`.

        Args:
            images: (B, 3, size, size), uint8 or floats in 0..1, on the classifier's device.

        Returns:
            Logits (B, len(classes)).

        Raises:
            ToughenError: If `images` has another shape.
        """
        images = self.validate_images(images)
        if self.training:
            return self.head(self.backbone.extract_features(images))
        features = [
            self.backbone.extract_features(_make_view(images, is_mirrored, shift))
            for is_mirrored, shift in _TEST_TIME_VIEWS[: self.views]
        ]
        return self.classify_features(torch.stack(features).mean(dim=0)).logits

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        every_face: bool = False,
        *,
        every_object: bool = False,
        min_confidence: float | None = None,
    ) -> list[dict[str, Any]]:
        """Decode, preprocess and classify images.

        Args:
            images: One image or an iterable of images. An image is a path, a PIL image, a tensor, an array, bytes or
                an open file. A directory stands for the image files under it.
            every_face: Whether each face gets a row, instead of only the largest. The run must crop to faces.
            every_object: Whether each object gets a row. The run must have been trained with `detect`.
            min_confidence: With `every_object`, the threshold on boxes in 0..1, instead of the run's own.

        Returns:
            A row for each image, in order. An unreadable path is logged and skipped. A row has `path` (None for an
            image without one), `label`, `confidence` in 0..1, `unknown`, the `score` that decides `unknown`, and the
            `top` five classes, each with `label` and `confidence`. A run that crops to faces adds `reason`, which is
            "no face found" or None. `every_face` and `every_object` add `reason` and `box`: [left, top, right, bottom]
            in pixels, or None for an image in which nothing is found.

        Raises:
            UnreadableImageError: If no image is readable, or an image without a path is unreadable.
            ToughenError: If a directory contains no images, or the run does not support an option.
        """
        pipeline = PredictionPipeline.from_backend(self, every_face, every_object, min_confidence)
        return pipeline.to_rows(pipeline.predict(images))

    def classify_batches(self, batches: Iterable[np.ndarray]) -> BackendOutput:
        """Classify preprocessed NumPy images in eval mode.

        Args:
            batches: One or more uint8 RGB arrays (B, size, size, 3).

        Returns:
            The probabilities, scores and unknown flags of all the images, in order.

        Raises:
            ToughenError: If there is no batch, or a batch has another shape.
        """
        # The permuted view stays channels-last in memory, which is the faster layout for convolutions.
        scored = self.detector().score_batches(torch.from_numpy(batch).permute(0, 3, 1, 2) for batch in batches)
        return BackendOutput(
            probabilities=scored.logits.softmax(dim=1).numpy(),
            scores=scored.scores[self.score].numpy(),
            is_unknown=self.is_unknown(scored).numpy(),
        )

    def compute_activations(self, images: Tensor) -> Activations:
        """Compute the inputs of the out-of-distribution scores, averaged over `views`.

        Args:
            images: (B, 3, size, size), uint8 or floats in 0..1, on the classifier's device.

        Returns:
            The logits, features and style statistics, each with B rows.

        Raises:
            ToughenError: If `images` has another shape.
        """
        images = self.validate_images(images)
        view_outputs = [
            self.backbone.extract_features_and_style(_make_view(images, is_mirrored, shift))
            for is_mirrored, shift in _TEST_TIME_VIEWS[: self.views]
        ]
        features, style = (torch.stack(values).mean(dim=0) for values in zip(*view_outputs, strict=True))
        return self.classify_features(features)._replace(style=style)

    def classify_features(self, features: Tensor) -> Activations:
        """Apply the head and the temperature to precomputed features.

        Args:
            features: The backbone's features (B, feature count).

        Returns:
            The logits (B, len(classes)), `features`, and style statistics with no columns.
        """
        return Activations(self.head(features) / self.temperature, features, features[:, :0])

    def detector(self, score: str | None = None) -> Detector:
        """Create an out-of-distribution detector for this classifier.

        Args:
            score: The name of a score. None selects the classifier's own `score`.

        Returns:
            The detector. It has the classifier's `threshold` only if it uses the classifier's own score.

        Raises:
            ToughenError: If `score` is not the name of a score.
        """
        threshold = self.threshold if score in (None, self.score) else None
        detector_class = _KeypointDetector if self.keypoints else Detector
        return detector_class(self, score or self.score, self.scorer, threshold)

    def verify_keypoints(self, scored: ScoredLogits, batches: Iterable[Tensor]) -> ScoredLogits:
        """Apply `keypoints`, if there are any.

        Args:
            scored: The logits and scores of N images from the backbone and the head, on the CPU.
            batches: Those images in order, as (B, 3, size, size), uint8 or floats in 0..1.

        Returns:
            `scored`, with the adjusted logits and `score`.
        """
        if self.keypoints is None:
            return scored
        logits, scores, start = scored.logits.numpy().copy(), scored.scores[self.score].numpy().copy(), 0
        for images in batches:
            rows = slice(start, start + len(images))
            pixels = (255 * self.validate_images(images.detach())).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
            logits[rows], scores[rows] = self.keypoints.verify(
                pixels.cpu().numpy(), logits[rows], scores[rows], self.temperature
            )
            start = rows.stop
        verified_scores = scored.scores | {self.score: torch.from_numpy(scores)}
        return ScoredLogits.from_logits(torch.from_numpy(logits), verified_scores)

    def is_unknown(self, scored: ScoredLogits) -> Tensor:
        """Apply the threshold.

        Args:
            scored: The logits and scores of N images.

        Returns:
            Booleans (N,). If `threshold` is None, only the images in `scored.is_rejected` are unknown.
        """
        return scored.find_unknown(self.score, self.threshold)

    def find_rejected(self, logits: Tensor, lacks_face: np.ndarray) -> Tensor:
        """Return `preprocessing.find_rejected` (N,) for the images with `logits` (N, classes) and `lacks_face` (N,)."""
        predicted_labels = logits.argmax(dim=1).numpy()
        return torch.from_numpy(self.preprocessing.find_rejected(lacks_face, predicted_labels, self.classes))

    def set_temperature(self, temperature: float) -> None:
        """Set `temperature`, and rescale `references` so that the combined score does not change.

        Args:
            temperature: The new positive divisor of the logits.
        """
        if self.references:
            self.references = self.references.with_logit_scale(self.temperature / temperature)
        self.temperature = temperature

    def validate_images(self, images: Tensor) -> Tensor:
        """Check the shape of a batch, and convert it to floats.

        Args:
            images: (B, 3, size, size), uint8 or floats in 0..1.

        Returns:
            `images` as floats in 0..1.

        Raises:
            ToughenError: If `images` has another shape.
        """
        size = self.preprocessing.size
        if images.shape[1:] != (3, size, size):
            raise ToughenError(
                f"Expected images of shape (B, 3, {size}, {size}), got {tuple(images.shape)}. "
                "Pass each through classifier.preprocessing, or call classifier.predict."
            )
        return images / 255 if images.dtype == torch.uint8 else images


class _KeypointDetector(Detector):
    """The detector of a classifier that has `keypoints`."""

    model: Classifier

    def score_batches(self, batches: Iterable[Tensor]) -> ScoredLogits:
        score_batches = super().score_batches
        outputs = require_batches([self.model.verify_keypoints(score_batches([batch]), [batch]) for batch in batches])
        scores = {name: torch.cat([output.scores[name] for output in outputs]) for name in outputs[0].scores}
        return ScoredLogits(torch.cat([output.logits for output in outputs]), scores)


def _make_view(images: Tensor, is_mirrored: bool, shift: int) -> Tensor:
    if shift:
        images = nn.functional.pad(images, [shift, -shift, shift, -shift], mode="replicate")
    return images.flip(3) if is_mirrored else images
