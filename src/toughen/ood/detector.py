"""One interface to every OOD score, for any model."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from toughen.core.errors import ToughenError, require_choice, require_range
from toughen.ood.activations import Activations, iter_activations
from toughen.ood.calibration import MIN_THRESHOLD_SAMPLES, compute_acceptance_threshold
from toughen.ood.model_adapter import Model, compute_logits, require_batches
from toughen.ood.scores import LOGIT_SCORES, SCORE_NAMES, ScoredLogits
from toughen.ood.statistics import MIN_REFERENCE_IMAGES, ReferenceStatistics

Loader = Iterable[Any]
"""An iterable of image batches or of (images, labels) batches, such as a DataLoader."""

DEFAULT_ACCEPT_RATE = 0.95
ACCEPT_RATE_LIMITS = (0.5, 0.9999)


class FeatureScorer(Protocol):
    """Computes the OOD scores that compare an image with the training images."""

    def compute_scores(self, activations: Activations) -> dict[str, Tensor]:
        """Return the scores (B,) of `activations`, by name."""


class Detector:
    """Scores images with a classifier. A higher score means more likely to belong to no known class.

    Args:
        model: A module or function that maps float images (B, 3, H, W) in 0..1 to logits (B, classes).
        score: `"softmax"`, `"max-logit"`, `"energy"`, `"knn"`, `"mahalanobis"` or `"combined"`. The last three
            require `fit`, and an `nn.Module` that ends in an `nn.Linear`.
        references: Fitted statistics of the training images. `fit` sets them.
        threshold: The score above which an image is unknown. `calibrate` sets it.

    Raises:
        ToughenError: If `model` is not callable, or `score` is not one of these names.
    """

    def __init__(
        self,
        model: Model,
        score: str = "combined",
        references: FeatureScorer | None = None,
        threshold: float | None = None,
    ) -> None:
        if not callable(model):
            raise ToughenError(
                f"Expected a model that maps images to logits, got a {type(model).__name__}. "
                "For a run directory, use toughen.load(RUN).detector()."
            )
        if not isinstance(score, str):
            raise ToughenError(
                f"Expected a score's name, got a {type(score).__name__}. Choose from: {', '.join(SCORE_NAMES)}."
            )
        require_choice("score", score, SCORE_NAMES)
        self.model = model
        self.score = score
        self.references = references
        self.threshold = threshold

    def fit(self, train: Loader, held_out: Loader | None = None) -> Detector:
        """Compute the statistics of the training images. This resets the threshold of a score that depends on them.

        Args:
            train: Batches of (images, labels) without augmentation. A few thousand images suffice.
            held_out: Batches of known images that the model was not trained on. They standardize the components of
                `combined`. With fewer than 20, a subset of `train` is used.

        Returns:
            This detector.

        Raises:
            ToughenError: If `train` has fewer than 50 images or no labels, or the model has no final `nn.Linear`.
        """
        label_batches: list[Tensor] = []
        train_batches = list(iter_activations(self.model, iter_image_batches(train, label_batches)))
        train_activations = Activations.concatenate(train_batches)
        held_out_batches = list(iter_activations(self.model, iter_image_batches(held_out or (), [])))
        held_out_activations = Activations.concatenate(held_out_batches) if held_out_batches else None
        labels = concatenate_labels(label_batches, len(train_activations.logits))
        self.references = ReferenceStatistics.fit(train_activations, labels, held_out_activations)
        if self.score not in LOGIT_SCORES:
            self.threshold = None
        return self

    def calibrate(self, known: Loader, accept: float = DEFAULT_ACCEPT_RATE) -> Detector:
        """Set `threshold` so that the fraction `accept` of new known images scores at or below it.

        Args:
            known: A batch or batches of images of known classes that neither training nor `fit` used.
            accept: The target acceptance rate, from 0.5 to 0.9999.

        Returns:
            This detector.

        Raises:
            ToughenError: If `accept` is out of range, `known` has fewer than 6 images, or the score requires `fit`.
        """
        require_range("accept", accept, *ACCEPT_RATE_LIMITS)
        loader = [known] if isinstance(known, Tensor) else known
        scores = self.score_batches(iter_image_batches(loader, [])).scores[self.score]
        if len(scores) < MIN_THRESHOLD_SAMPLES:
            raise ToughenError(
                f"A threshold needs at least {MIN_THRESHOLD_SAMPLES} known images, got {len(scores)}. Pass more images."
            )
        self.threshold = compute_acceptance_threshold(scores, accept)
        return self

    def is_unknown(self, images: Tensor) -> Tensor:
        """Compare each image's score with `threshold`.

        Args:
            images: Shape (B, 3, H, W), uint8 or floats in 0..1.

        Returns:
            A bool tensor (B,) that is True where the score exceeds `threshold`.

        Raises:
            ToughenError: If `threshold` is None, or the score requires `fit`.
        """
        if self.threshold is None:
            raise ToughenError("This detector has no threshold. Call calibrate with known images first.")
        return self(images) > self.threshold

    def __call__(self, images: Tensor) -> Tensor:
        """Score a batch.

        Args:
            images: Shape (B, 3, H, W), uint8 or floats in 0..1.

        Returns:
            float32 scores (B,) on the CPU.

        Raises:
            ToughenError: If the score requires `fit`, or `images` or the model's output has the wrong shape.
        """
        return self.score_batches(iter_image_batches([images], [])).scores[self.score]

    def score_batches(self, batches: Iterable[Tensor]) -> ScoredLogits:
        """Run the model and compute every available score.

        Args:
            batches: Images (B, 3, H, W), uint8 or floats in 0..1.

        Returns:
            The logits (N, classes) and scores (N,) of all images, on the CPU.

        Raises:
            ToughenError: If `batches` is empty, the score requires `fit`, or the model's output is invalid.
        """
        if self.references is None:
            self.require_fitted()
            return ScoredLogits.from_logits(compute_logits(self.model, batches), {})
        return self.score_activations(iter_activations(self.model, batches))

    def score_activations(self, batches: Iterable[Activations]) -> ScoredLogits:
        """Compute every score from precomputed activations. `references` must be set.

        Args:
            batches: The activations of each batch, on the CPU.

        Returns:
            The logits (N, classes) and scores (N,) of all images.

        Raises:
            ToughenError: If `batches` is empty.
        """
        assert self.references is not None
        logit_batches, score_batches = [], []
        for activations in batches:
            logit_batches.append(activations.logits)
            score_batches.append(self.references.compute_scores(activations))
        logits = torch.cat(require_batches(logit_batches))
        scores = {name: torch.cat([batch[name] for batch in score_batches]) for name in score_batches[0]}
        return ScoredLogits.from_logits(logits, scores)

    def require_fitted(self) -> None:
        """Check that the score can be computed.

        Raises:
            ToughenError: If the score needs `references` and there are none.
        """
        if self.references is None and self.score not in LOGIT_SCORES:
            raise ToughenError(
                f"The {self.score} score must first be fitted to {MIN_REFERENCE_IMAGES} or more training images. "
                f"In Python, call fit, or pass train= to evaluate. Or choose from: {', '.join(LOGIT_SCORES)}."
            )


def iter_image_batches(loader: Loader, label_batches: list[Tensor]) -> Iterator[Tensor]:
    """Separate a loader's images from its labels in a single pass.

    Args:
        loader: Batches of images or of (images, labels).
        label_batches: The list to which each batch's labels, if any, are appended.

    Yields:
        Each batch's images (B, C, H, W).

    Raises:
        ToughenError: If a batch's images are not a 4-dimensional tensor.
    """
    for batch in loader:
        images, *other_fields = (batch,) if isinstance(batch, Tensor) else batch
        if not isinstance(images, Tensor) or images.ndim != 4:
            actual = f"shape {tuple(images.shape)}" if isinstance(images, Tensor) else f"a {type(images).__name__}"
            raise ToughenError(
                f"Expected batches of images, (B, C, H, W), got {actual}. Wrap a data set in a DataLoader."
            )
        if other_fields:
            label_batches.append(torch.as_tensor(other_fields[0]).cpu())
        yield images


def concatenate_labels(label_batches: list[Tensor], image_count: int) -> Tensor:
    """Concatenate the labels that `iter_image_batches` collected.

    Args:
        label_batches: The labels of each batch.
        image_count: The expected number of labels.

    Returns:
        int64 class indices (image_count,).

    Raises:
        ToughenError: If there is not exactly one label per image.
    """
    labels = torch.cat(label_batches) if label_batches else torch.zeros(0)
    if labels.shape != (image_count,):
        raise ToughenError(
            f"Got {image_count} images but labels of shape {tuple(labels.shape)}. "
            "Pass batches of (images, labels), with one class index per image."
        )
    return labels.long()
