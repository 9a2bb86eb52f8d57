"""Merging the boxes that the cells of an image pyramid predict into one box per object.

Each level is trusted in proportion to how near a box's size is to the size that the detection head sees best. A part
of a large object looks like an object only at a fine level, so the coarser levels lower its quality.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from toughen.inference.boxes import compute_areas, compute_intersections, compute_ious

# The geometric mean of width and height, in a level's pixels, that is trusted most, and the deviation of its logarithm.
BEST_SIZE, LOG_SIZE_DEVIATION = 50.0, 0.8
# A cell votes on the box of the best cell from this IoU on, and can no longer start a box of its own.
VOTING_IOU = 0.42
# A level supports a box with its best cell of at least this IoU.
SUPPORTING_IOU = 0.6
# A box is dropped if it has this IoU with a better one, or this fraction of it lies in a better one of its class.
DUPLICATE_IOU, DUPLICATE_FRACTION = 0.5, 0.7
MIN_SEED_QUALITY = 0.25
MAX_BOX_COUNT = 600


class CellBoxes(NamedTuple):
    """The predictions of N cells.

    Attributes:
        boxes: (N, 4) in the pixels of the image.
        qualities: (N,) the predicted IoU with an object of a class.
        class_logits: (N, class count).
        level_indices: (N,) the level of the pyramid.
    """

    boxes: np.ndarray
    qualities: np.ndarray
    class_logits: np.ndarray
    level_indices: np.ndarray


class Candidate(NamedTuple):
    """A box that may show an object of a class.

    Attributes:
        box: Its left, top, right and bottom in the pixels of the image, as floats.
        quality: The predicted IoU with such an object.
        class_logits: The detection head's logits, (class count,).
    """

    box: np.ndarray
    quality: float
    class_logits: np.ndarray


def vote_boxes(cells: CellBoxes, scales: Sequence[float]) -> list[Candidate]:
    """Group cells greedily around the best one, and average each group.

    Args:
        cells: The predictions of all levels.
        scales: The size of each level, relative to the image.

    Returns:
        Up to `MAX_BOX_COUNT` boxes, in descending order of quality.
    """
    sizes = np.sqrt(np.maximum(compute_areas(cells.boxes), 1))
    exponents = -((np.log(sizes[:, None] * np.array(scales) / BEST_SIZE) / LOG_SIZE_DEVIATION) ** 2) / 2
    level_weights = np.exp(exponents - exponents.max(axis=1, keepdims=True, initial=-np.inf))
    own_weights = np.take_along_axis(level_weights, cells.level_indices[:, None], axis=1)[:, 0] + 1e-9
    priorities = np.where(cells.qualities >= MIN_SEED_QUALITY, cells.qualities * own_weights**0.25, 0)
    candidates: list[Candidate] = []
    while len(candidates) < MAX_BOX_COUNT and priorities.any():
        seed = int(priorities.argmax())
        is_voter = compute_ious(cells.boxes[seed], cells.boxes) > VOTING_IOU
        is_voter[seed] = True
        votes = cells.qualities[is_voter] ** 2 * own_weights[is_voter]
        box = np.average(cells.boxes[is_voter], axis=0, weights=votes)
        ious = compute_ious(box, cells.boxes)
        is_supporter = ious > SUPPORTING_IOU
        is_supporter[seed] = True
        level_qualities = np.zeros(len(scales))
        np.maximum.at(level_qualities, cells.level_indices[is_supporter], cells.qualities[is_supporter])
        support = np.average(level_qualities, weights=level_weights[seed]) / level_qualities.max()
        class_logits = np.average(cells.class_logits[is_voter], axis=0, weights=votes)
        quality = float(cells.qualities[seed] * support)
        candidates.append(Candidate(box, quality, class_logits))
        priorities[is_voter | (ious > VOTING_IOU)] = 0
    candidates.sort(key=lambda candidate: -candidate.quality)
    boxes = np.array([candidate.box for candidate in candidates])
    labels = np.array([candidate.class_logits.argmax() for candidate in candidates])
    return [candidates[index] for index in find_distinct_boxes(boxes, labels)]


def find_distinct_boxes(boxes: np.ndarray, labels: np.ndarray) -> list[int]:
    """Return the indices of the `boxes` (N, 4) that duplicate no earlier one. `labels` (N,) are their classes."""
    kept_indices: list[int] = []
    for index, (box, label) in enumerate(zip(boxes, labels, strict=True)):
        kept_boxes = boxes[kept_indices]
        is_inside = compute_intersections(box, kept_boxes) > DUPLICATE_FRACTION * compute_areas(box)
        if not ((compute_ious(box, kept_boxes) > DUPLICATE_IOU) | (is_inside & (labels[kept_indices] == label))).any():
            kept_indices.append(index)
    return kept_indices
