"""Detection of probably mislabeled images."""

import torch
from torch import Tensor

from toughen.datasets.image_set import ImageSet
from toughen.evaluation.image_source import IndexedImages

MAX_LABEL_ISSUES = 200

LabelIssue = dict[str, str]
"""An image's `path`, its current `label` and the `suggested` label."""


def rank_misclassifications(logits: Tensor, labels: Tensor) -> Tensor:
    """Rank the misclassified images by the margin of the top logit over the logit of their label.

    Args:
        logits: Shape (N, classes).
        labels: Class indices, shape (N,).

    Returns:
        The indices of the misclassified images, the largest margin first.
    """
    top_logits, predictions = logits.max(dim=1)
    error_indices = (predictions != labels).nonzero()[:, 0]
    margins = top_logits[error_indices] - logits[error_indices, labels[error_indices]]
    return error_indices[margins.argsort(descending=True, stable=True)]


def find_label_issues(images: IndexedImages, logits: Tensor, labels: Tensor, classes: list[str]) -> list[LabelIssue]:
    """List the images whose label a model contradicts.

    Args:
        images: The source of the paths.
        logits: Shape (N, classes), from a model that was not trained on these images.
        labels: Class indices, shape (N,).
        classes: The class names, in the order of the logits.

    Returns:
        At most MAX_LABEL_ISSUES issues, the most likely first.
    """
    indices = rank_misclassifications(logits, labels)[:MAX_LABEL_ISSUES]
    rows = torch.stack([indices, labels[indices], logits[indices].argmax(dim=1)], dim=1).tolist()
    return [
        {"path": images.get_path(index), "label": classes[label], "suggested": classes[prediction]}
        for index, label, prediction in rows
    ]


def find_dataset_label_issues(images: ImageSet, logits: Tensor) -> list[LabelIssue]:
    """Return `find_label_issues` for `images` and their held-out `logits`, with the set's labels and class names."""
    return find_label_issues(images, logits, images.labels, images.classes)
