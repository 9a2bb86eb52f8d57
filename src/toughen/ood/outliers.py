"""Finds the few held-out images that probably belong to no class, so that they do not set the threshold."""

import torch
from torch import Tensor

# Each pair is the limit for a misclassified image and for a correctly classified one, in robust standard deviations
# above the median score.
OUTLIER_LIMITS = (2.0, 3.5)
LABEL_ERROR_LIMITS = (3.0, 5.0)
# The spread of n scores is uncertain, so its estimate is multiplied by 1 + this / n.
SMALL_SAMPLE_MARGIN = 4.0
# More groups of near-duplicates than this are the tail of the distribution, and not mistakes.
MAX_OUTLIER_COUNT = 10
MAX_OUTLIER_FRACTION = 0.25
NORMAL_INTERQUARTILE_RANGE = 1.349


def find_outliers(
    scores: Tensor, is_misclassified: Tensor, groups: Tensor, limits: tuple[float, float] = OUTLIER_LIMITS
) -> Tensor:
    """Find the held-out images whose OOD score is far above the others'.

    Args:
        scores: The OOD scores (N,).
        is_misclassified: Whether each image's predicted class differs from its label (N,).
        groups: The near-duplicate group of each image (N,).
        limits: The limits for misclassified and for correctly classified images, in standard deviations.

    Returns:
        A mask (N,).
    """
    z_scores = _compute_robust_z_scores(scores, groups)
    return _keep_highest_groups(z_scores > torch.where(is_misclassified, *limits), scores, groups)


def _compute_robust_z_scores(scores: Tensor, groups: Tensor) -> Tensor:
    # Each group counts once, or else the frames of one misfiled video could determine the quartiles.
    _, group_indices, group_sizes = groups.unique(return_inverse=True, return_counts=True)
    group_scores = torch.bincount(group_indices, weights=scores.double()) / group_sizes
    lower, median, upper = group_scores.quantile(torch.tensor([0.25, 0.5, 0.75], dtype=torch.float64))
    deviation = (upper - lower) / NORMAL_INTERQUARTILE_RANGE * (1 + SMALL_SAMPLE_MARGIN / len(group_sizes))
    return (scores - median) / deviation.clamp(min=1e-9)


def _keep_highest_groups(mask: Tensor, scores: Tensor, groups: Tensor) -> Tensor:
    max_count = min(MAX_OUTLIER_COUNT, int(MAX_OUTLIER_FRACTION * len(groups.unique())))
    ranked_groups = groups[mask][scores[mask].argsort(descending=True, stable=True)].tolist()
    kept_groups = list(dict.fromkeys(ranked_groups))[:max_count]
    return mask & torch.isin(groups, torch.tensor(kept_groups, dtype=groups.dtype))
