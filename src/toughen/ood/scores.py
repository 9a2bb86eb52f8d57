"""OOD scores that are functions of the logits. A higher score always means more likely out of distribution."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from toughen.core.unknowns import decide_unknown


def compute_softmax_score(logits: Tensor) -> Tensor:
    """Compute log((1 − p) / p) of the maximum softmax probability p (Hendrycks and Gimpel, 2017).

    It ranks images like −p, without the ties that occur when p rounds to 1.

    Args:
        logits: Shape (B, classes).

    Returns:
        Scores (B,).
    """
    max_logits, max_indices = logits.max(dim=1, keepdim=True)
    return (logits - max_logits).scatter(1, max_indices, float("-inf")).logsumexp(dim=1)


def compute_max_logit_score(logits: Tensor) -> Tensor:
    """Return −max(logits), of shape (B,), for `logits` (B, classes) (Hendrycks et al., 2022)."""
    return -logits.amax(dim=1)


def compute_energy_score(logits: Tensor) -> Tensor:
    """Return −log Σ exp(logits), of shape (B,), for `logits` (B, classes) (Liu et al., 2020)."""
    return -logits.logsumexp(dim=1)


LOGIT_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": compute_softmax_score,
    "max-logit": compute_max_logit_score,
    "energy": compute_energy_score,
}
SCORE_NAMES = (*LOGIT_SCORES, "knn", "mahalanobis", "combined")


class ScoredLogits(NamedTuple):
    """Logits with their OOD scores.

    Attributes:
        logits: Shape (N, classes).
        scores: Every available score (N,), by name.
        is_rejected: Booleans (N,): the images that are unknown whatever their score. None stands for all False.
    """

    logits: Tensor
    scores: dict[str, Tensor]
    is_rejected: Tensor | None = None

    @classmethod
    def from_logits(cls, logits: Tensor, scores: dict[str, Tensor]) -> ScoredLogits:
        """Return `logits` with all `LOGIT_SCORES` recomputed, and the other entries of `scores` unchanged."""
        logit_scores = {name: compute_score(logits) for name, compute_score in LOGIT_SCORES.items()}
        feature_scores = {name: values for name, values in scores.items() if name not in LOGIT_SCORES}
        return cls(logits, logit_scores | feature_scores)

    def find_unknown(self, score_name: str, threshold: float | None) -> Tensor:
        """Return whether each image is unknown (N,), if `threshold` applies to the score `score_name`."""
        return decide_unknown(self.scores[score_name], threshold, self.is_rejected)

    def get_ranking_scores(self, score_name: str) -> Tensor:
        """Return the scores `score_name` (N,), with infinity for the images that no threshold accepts."""
        scores = self.scores[score_name]
        return scores if self.is_rejected is None else scores.masked_fill(self.is_rejected, math.inf)
