"""Closed-form heads for frozen features. Each also computes scores that compare an image with the training images."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import normalize

from toughen.ood.activations import Activations
from toughen.ood.scores import compute_softmax_score

_KERNEL_SHARPNESS = 2.0
_KERNEL_SCORE_WEIGHT = 0.5
_ASSIGNMENT_TEMPERATURE = 0.05


class HeadOutput(NamedTuple):
    """A head's `logits` (B, class count), and its out-of-distribution `scores` (B,) by name."""

    logits: Tensor
    scores: dict[str, Tensor]


class ClosedFormHead(nn.Module):
    """The base of heads whose whole state is their buffers, so that stored tensors are enough to rebuild them.

    Args:
        tensors: The buffers by name. The names are part of the stored format.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in sorted(tensors.items()):
            self.register_buffer(name, tensor)

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits (B, class count) for `features` (B, feature count)."""
        return self.compute_logits_and_scores(features).logits

    def compute_scores(self, activations: Activations) -> dict[str, Tensor]:
        """Return the scores (B,) by name for the features in `activations`, on the device of those features."""
        scores = self.compute_logits_and_scores(activations.features.to(next(self.buffers()).device)).scores
        return {name: values.to(activations.features.device) for name, values in scores.items()}

    def compute_logits_and_scores(self, features: Tensor) -> HeadOutput:
        """Return the logits and the scores for `features` (B, feature count)."""
        raise NotImplementedError


class PrototypeHead(ClosedFormHead):
    """The cosine to each class mean plus a kernel regression, in a space that whitens the within-class variation.

    A mean needs only one image. The regression fits classes that have several modes.

    Attributes:
        centre: The vector (feature count,) that is subtracted from the features.
        whitening: The matrix that projects centered features into the whitened space.
        means: The class means in the whitened space, one row per class.
        exemplars: The support points of the regression in the whitened space, one per row.
        coefficients: The regression coefficients (exemplar count, class count).
        margin_weight: Optional. The `combined` score falls by this multiple of the top logit's lead, because a
            lookalike tends to resemble several classes.
        score_offsets: Optional. For each class, the value added to the `combined` score of an image assigned to it.
    """

    centre: Tensor
    whitening: Tensor
    means: Tensor
    exemplars: Tensor
    coefficients: Tensor
    margin_weight: Tensor
    score_offsets: Tensor

    @staticmethod
    def average_class_values(prototype_logits: Tensor, class_values: Tensor) -> Tensor:
        """Return `class_values` (class count,) averaged by a sharp softmax of `prototype_logits`, as (B, 1)."""
        return (prototype_logits / _ASSIGNMENT_TEMPERATURE).softmax(dim=1) @ class_values[:, None]

    def compute_logits_and_scores(self, features: Tensor) -> HeadOutput:
        """Return the logits and the `knn`, `mahalanobis` and `combined` scores for `features` (B, feature count)."""
        whitened = normalize((features - self.centre) @ self.whitening)
        mean_cosines = whitened @ self.means.T
        exemplar_cosines = whitened @ self.exemplars.T
        regression = compute_kernel(exemplar_cosines) @ self.coefficients
        mean_distances = 1 - mean_cosines.amax(dim=1)
        exemplar_distances = 1 - exemplar_cosines.amax(dim=1)
        scores = {
            "knn": (2 * exemplar_distances).clamp(min=0).sqrt(),
            "mahalanobis": 2 * mean_distances,
            "combined": mean_distances + exemplar_distances - _KERNEL_SCORE_WEIGHT * regression.amax(dim=1),
        }
        logits = mean_cosines + regression
        if hasattr(self, "margin_weight"):
            top_logits = logits.topk(2, dim=1).values
            scores["combined"] = scores["combined"] - self.margin_weight * (top_logits[:, 0] - top_logits[:, 1])
        if hasattr(self, "score_offsets"):
            scores["combined"] = scores["combined"] + self.average_class_values(logits, self.score_offsets)[:, 0]
        return HeadOutput(logits, scores)


class EnsembleHead(PrototypeHead):
    """A prototype head for an `EnsembleBackbone`. It adds the trained network's logits to the prototype logits.

    Attributes:
        logit_weights: The weights (2,) of the prototype logits and of the network's logits.
        score_weights: The weights (2,) of the prototype `combined` score and of the network's softmax score.
        class_weights: For each class, the network's weight on an image that the prototypes assign to that class.
    """

    logit_weights: Tensor
    score_weights: Tensor
    class_weights: Tensor

    def compute_logits_and_scores(self, features: Tensor) -> HeadOutput:
        """Return the logits and the scores for `features`, whose last columns are the network's logits."""
        frozen_dim = len(self.centre)
        prototype_output = super().compute_logits_and_scores(features[:, :frozen_dim])
        network_logits = features[:, frozen_dim:]
        prototype_score = self.score_weights[0] * prototype_output.scores["combined"]
        combined_score = prototype_score + self.score_weights[1] * compute_softmax_score(network_logits)
        network_weights = self.average_class_values(prototype_output.logits, self.class_weights)
        logits = (
            self.logit_weights[0] * prototype_output.logits + self.logit_weights[1] * network_weights * network_logits
        )
        return HeadOutput(logits, prototype_output.scores | {"combined": combined_score})


def compute_kernel(cosines: Tensor) -> Tensor:
    """Return the regression kernel, exp(_KERNEL_SHARPNESS × (cosine − 1)), of each of `cosines`."""
    return (_KERNEL_SHARPNESS * (cosines - 1)).exp()
