"""Finds training images that belong to no class, so that a head does not learn to accept images like them."""

import numpy as np
import torch
from torch import Tensor

from toughen.datasets.image_set import ImageSet
from toughen.datasets.splits import NEVER_SCORED
from toughen.ood.outliers import LABEL_ERROR_LIMITS, find_outliers
from toughen.training.head_fitting import HeadConfig
from toughen.training.model_selection import CrossValidator, HeadFitter

# In a larger data set a few wrong images barely change the head, and another cross-validation is expensive.
MAX_IMAGE_COUNT = 2000
# In a smaller class, a dissimilar image is as likely to be correct as the others.
MIN_CLASS_GROUP_COUNT = 4
MAX_CLASS_FRACTION = 1 / 3
# The limits of the first pass, in the form of LABEL_ERROR_LIMITS.
CANDIDATE_LIMITS = (0.0, 3.0)


def find_misfiled_images(
    validator: CrossValidator, fit: HeadFitter, head_config: HeadConfig, is_eligible: Tensor
) -> Tensor:
    """Find the training images that are far from every class.

    Similar wrong images mask each other in cross-validation. So all candidates are removed from the training folds
    first, and only those that are outliers to the resulting heads are reported.

    Args:
        validator: The features and folds.
        fit: Fits a head.
        head_config: The selected head.
        is_eligible: Which images may be reported, as a mask over the images of `validator`.

    Returns:
        A mask over the images of `validator`.
    """
    table = validator.table
    is_misfiled = torch.zeros_like(is_eligible)
    if len(is_eligible) > MAX_IMAGE_COUNT:
        return is_misfiled
    is_scored = ~table.is_view & (validator.folds[table.image_indices] != NEVER_SCORED)
    for limits in (CANDIDATE_LIMITS, LABEL_ERROR_LIMITS):
        predictions = validator.predict(exclude_images(fit, is_misfiled), head_config, is_scored)
        if predictions is None:
            break
        indices, (logits, scores) = predictions
        labels, groups = table.labels[indices], table.groups[indices]
        is_found = find_outliers(scores["combined"], logits.argmax(dim=1) != labels, groups, limits)
        is_found = _extend_to_groups(is_found, groups) & is_eligible[indices]
        is_found &= _is_small_minority_of_class(is_found, labels, groups)
        is_misfiled = torch.zeros_like(is_eligible).index_fill_(0, indices[is_found], True)
        if not is_found.any():
            break
        is_eligible = is_misfiled
    return is_misfiled


def find_faceless_images(images: ImageSet, mask_length: int) -> Tensor:
    """Find the training images without a face in classes whose other images have one.

    Args:
        images: The training images.
        mask_length: The number of training and val images.

    Returns:
        A mask over the training images followed by the val images, which are all False.
    """
    labels, lacks_face = images.entries["label"], images.entries["lacks_face"]
    requires_face = images.preprocessing.find_rejected(lacks_face, labels, images.classes)
    is_faceless = torch.zeros(mask_length, dtype=torch.bool)
    is_faceless[: len(images)] = torch.from_numpy(requires_face & np.isin(labels, labels[~lacks_face]))
    return is_faceless


def exclude_images(fit: HeadFitter, is_excluded: Tensor) -> HeadFitter:
    """Return a version of `fit` that ignores the images in the mask `is_excluded`, and their views."""
    if not is_excluded.any():
        return fit
    return lambda table, head_config: fit(table.select_images(~is_excluded), head_config)


def _extend_to_groups(mask: Tensor, groups: Tensor) -> Tensor:
    """Add to `mask` each group that is mostly in it, so that no frame of a misfiled video is trained on."""
    is_majority = 2 * torch.bincount(groups, weights=mask.double()) > torch.bincount(groups)
    return mask | is_majority[groups]


def _is_small_minority_of_class(mask: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """Return, for each image, whether its class is large enough to lose its images in `mask`."""
    is_allowed = torch.zeros_like(mask)
    for label in labels[mask].unique().tolist():
        is_member = labels == label
        group_count, masked_count = len(groups[is_member].unique()), len(groups[is_member & mask].unique())
        if group_count >= MIN_CLASS_GROUP_COUNT and masked_count <= MAX_CLASS_FRACTION * group_count:
            is_allowed |= is_member
    return is_allowed
