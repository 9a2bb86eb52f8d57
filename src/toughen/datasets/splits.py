"""Cross-validation folds and holdout sets that never divide a group of near-duplicates.

Both are ordered by image digest, so they do not depend on the seed and change little when files are added or removed.
"""

import numpy as np

from toughen.datasets.image_set import ImageSet

FOLD_COUNT = 5
# The fold index of images that are always in the training part.
NEVER_SCORED = -1
# Calibrating the threshold needs far fewer images than a useful accuracy estimate does.
CALIBRATION_FRACTION, MAX_CALIBRATION_IMAGES = 0.05, 1000
REPORT_FRACTION, MAX_REPORT_IMAGES = 0.2, 5000
# The default fraction grows, up to REPORT_FRACTION, until the holdout has this many images.
TARGET_HOLDOUT_IMAGES = 100
# With the default fraction, a class with at least this many groups contributes at least one.
MIN_GROUPS_FOR_HOLDOUT = 4


def assign_folds(images: ImageSet, groups: np.ndarray, fold_count: int = FOLD_COUNT) -> np.ndarray:
    """Assign images to stratified, grouped folds.

    Args:
        images: The N images.
        groups: (N,) near-duplicate group indices.
        fold_count: The number of folds.

    Returns:
        (N,) fold indices. The only group of a class, and any group with a render, gets `NEVER_SCORED`.
    """
    eligible_groups, _ = _find_eligible_groups(images, groups)
    fold_by_group = np.full(groups.max() + 1, NEVER_SCORED)
    fold_by_group[eligible_groups] = np.arange(len(eligible_groups)) % fold_count
    return fold_by_group[groups]


def select_holdout(images: ImageSet, groups: np.ndarray, fraction: float | None, for_report: bool) -> np.ndarray:
    """Hold out the same fraction of each class's groups.

    Args:
        images: The N images.
        groups: (N,) near-duplicate group indices.
        fraction: The fraction to hold out, or None for a default that depends on N and `for_report`.
        for_report: Whether the holdout also gives the reported accuracy, and not only the threshold.

    Returns:
        (N,) booleans, true for the held-out images.
    """
    eligible_groups, group_labels = _find_eligible_groups(images, groups)
    group_counts = np.bincount(group_labels)
    effective_fraction = _compute_default_fraction(len(images), for_report) if fraction is None else fraction
    quotas = (group_counts * effective_fraction + 1e-9).astype(int)
    if fraction is None:
        quotas = np.maximum(quotas, group_counts >= MIN_GROUPS_FOR_HOLDOUT)
    ranks_in_class = np.arange(len(eligible_groups)) - np.searchsorted(group_labels, group_labels)
    return np.isin(groups, eligible_groups[ranks_in_class < quotas[group_labels]])


def _compute_default_fraction(image_count: int, for_report: bool) -> float:
    if for_report:
        base_fraction, max_images = REPORT_FRACTION, MAX_REPORT_IMAGES
    else:
        base_fraction, max_images = CALIBRATION_FRACTION, MAX_CALIBRATION_IMAGES
    return min(max(base_fraction, TARGET_HOLDOUT_IMAGES / image_count), REPORT_FRACTION, max_images / image_count)


def _find_eligible_groups(images: ImageSet, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the groups that may be excluded from training, sorted by label and digest, and their labels."""
    labels, digests = images.entries["label"], images.entries["digest"]
    pair_labels, pair_groups = np.unique(np.stack([labels, groups]), axis=1)
    sole_groups = pair_groups[np.bincount(pair_labels)[pair_labels] == 1]
    required_groups = np.union1d(sole_groups, groups[~images.entries["is_real"]])
    # Each group is represented by its image with the lowest digest.
    digest_order = np.lexsort((labels, digests))
    representatives = digest_order[np.unique(groups[digest_order], return_index=True)[1]]
    representatives = representatives[~np.isin(groups[representatives], required_groups)]
    representatives = representatives[np.lexsort((digests[representatives], labels[representatives]))]
    return groups[representatives], labels[representatives]
