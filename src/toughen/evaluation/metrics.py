"""Metrics for out-of-distribution (OOD) scores. A higher score always means more likely unknown."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from toughen.core.errors import ToughenError

Scores = ArrayLike | torch.Tensor
FPR_ACCEPTANCE_RATE = 0.95


def auroc(known_scores: Scores, unknown_scores: Scores) -> float:
    """Compute the area under the ROC curve for separating unknown images from known ones.

    Args:
        known_scores: OOD scores of images of known classes, shape (N,). Higher means more likely unknown.
        unknown_scores: OOD scores of unknown images, shape (M,).

    Returns:
        The probability, in 0..1, that an unknown image scores above a known one. Ties count as half, so chance is 0.5.

    Raises:
        ToughenError: If either argument is empty, holds NaN, or has more than one score per image.
    """
    return float(compute_fraction_below(*_to_score_arrays(known_scores, unknown_scores)).mean())


def fpr95(known_scores: Scores, unknown_scores: Scores) -> float:
    """Compute the false positive rate at a true positive rate of 95%, with known images as the positives.

    Args:
        known_scores: OOD scores of images of known classes, shape (N,). Higher means more likely unknown.
        unknown_scores: OOD scores of unknown images, shape (M,).

    Returns:
        The fraction, in 0..1, of unknown images that pass the lowest threshold that accepts 95% of the known ones.

    Raises:
        ToughenError: If either argument is empty, holds NaN, or has more than one score per image.
    """
    known, unknown = _to_score_arrays(known_scores, unknown_scores)
    return float((unknown <= compute_fpr95_threshold(known)).mean())


def roc_curve(known_scores: Scores, unknown_scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Compute the ROC curve, with known images as the positives.

    Args:
        known_scores: OOD scores of images of known classes, shape (N,). Higher means more likely unknown.
        unknown_scores: OOD scores of unknown images, shape (M,).

    Returns:
        The accepted fraction of unknown images and that of known images, as two arrays that rise from 0 to 1. After the
        leading 0, each has one element per distinct score, used as the threshold in ascending order.

    Raises:
        ToughenError: If either argument is empty, holds NaN, or has more than one score per image.
    """
    known, unknown = _to_score_arrays(known_scores, unknown_scores)
    thresholds = np.unique(np.concatenate([known, unknown]))

    def compute_acceptance_rates(scores: np.ndarray) -> np.ndarray:
        return np.append(0, np.searchsorted(np.sort(scores), thresholds, side="right") / len(scores))

    return compute_acceptance_rates(unknown), compute_acceptance_rates(known)


def compute_fpr95_threshold(known_scores: np.ndarray) -> float:
    """Return the lowest threshold that accepts FPR_ACCEPTANCE_RATE of `known_scores`."""
    return float(np.quantile(known_scores, FPR_ACCEPTANCE_RATE, method="inverted_cdf"))


def compute_fraction_below(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return, for each of `thresholds`, the fraction of `scores` below it, with ties counted as half."""
    sorted_scores = np.sort(scores)
    below_counts = np.searchsorted(sorted_scores, thresholds)
    below_or_equal_counts = np.searchsorted(sorted_scores, thresholds, side="right")
    return (below_counts + below_or_equal_counts) / (2 * len(scores))


def _to_score_arrays(known_scores: Scores, unknown_scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    return _to_score_array(known_scores, "known_scores"), _to_score_array(unknown_scores, "unknown_scores")


def _to_score_array(scores: Scores, parameter_name: str) -> np.ndarray:
    array = np.asarray(scores.detach().cpu().double() if isinstance(scores, torch.Tensor) else scores, np.float64)
    if array.size == 0 or array.shape[:1] != (array.size,):
        raise ToughenError(
            f"Expected {parameter_name} of shape (N,) with N >= 1, got shape {array.shape}. Pass one score per image."
        )
    if np.isnan(array).any():
        raise ToughenError(f"Expected numbers in {parameter_name}, got NaN. Check the model's output.")
    return array.ravel()
