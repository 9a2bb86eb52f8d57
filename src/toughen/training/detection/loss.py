"""The targets of each cell of a scene, and the detection head's loss."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from toughen.inference.token_maps import CELL_SIZE
from toughen.models.heads.detection_head import DetectionHead, DetectionMaps

# Cells within this fraction of a box's width and height around its center belong to it even where the mask has a hole.
CENTER_FRACTION = 0.4
# An instance of n cells weighs n to this power, so that large instances do not outweigh small ones.
INSTANCE_WEIGHT_EXPONENT = 0.3
# An instance of this many cells has cells of weight 1.
REFERENCE_CELL_COUNT = 30
BOX_LOSS_WEIGHT, CLASS_LOSS_WEIGHT = 2.0, 0.3
LABEL_SMOOTHING = 0.05


class CellTargets(NamedTuple):
    """The targets of a scene's cells. A batch has one more leading dimension.

    Attributes:
        labels: (rows, columns): the class index of the instance that each cell belongs to, or -1.
        distances: (rows, columns, 4): pixels from the cell's center to the left, top, right and bottom of its box.
        weights: (rows, columns): the weight of each cell in the loss.
    """

    labels: Tensor
    distances: Tensor
    weights: Tensor


def assign_cells(instance_map: np.ndarray, boxes: np.ndarray, labels: np.ndarray) -> CellTargets:
    """Assign each cell to the instance that is visible at its center. Every instance gets a cell, if one is free.

    Args:
        instance_map: The fields of a `DetectionScene` whose size is a multiple of `CELL_SIZE`.
        boxes: Its visible boxes.
        labels: Its class indices.

    Returns:
        The targets.
    """
    instance_numbers = instance_map[CELL_SIZE // 2 :: CELL_SIZE, CELL_SIZE // 2 :: CELL_SIZE].astype(np.int64)
    centers = (np.indices(instance_numbers.shape)[::-1].transpose(1, 2, 0) + 0.5) * CELL_SIZE
    for number, box in enumerate(boxes, 1):
        radii = np.maximum(CENTER_FRACTION * (box[2:] - box[:2]), CELL_SIZE) / 2
        is_central = (np.abs(centers - (box[:2] + box[2:]) / 2) <= radii).all(axis=2)
        instance_numbers[is_central & (instance_numbers == 0)] = number
    cell_boxes = np.concatenate([np.zeros((1, 4)), boxes])[instance_numbers]
    distances = np.concatenate([centers - cell_boxes[..., :2], cell_boxes[..., 2:] - centers], axis=2).clip(min=0.5)
    relative_sizes = np.bincount(instance_numbers.ravel())[instance_numbers] / REFERENCE_CELL_COUNT
    weights = np.where(instance_numbers > 0, relative_sizes ** (INSTANCE_WEIGHT_EXPONENT - 1), 1)
    cell_labels = np.concatenate([[-1], labels]).astype(np.int64)[instance_numbers]
    return CellTargets(*map(torch.from_numpy, (cell_labels, distances.astype(np.float32), weights.astype(np.float32))))


def compute_detection_loss(head: DetectionHead, maps: DetectionMaps, targets: CellTargets) -> Tensor:
    """Return the sum of the quality focal loss, the generalized IoU loss and the cross-entropy of the classes.

    Args:
        head: The head, whose class layer is applied only to the cells of instances.
        maps: Its output for a batch.
        targets: The batch's targets.

    Returns:
        A scalar.
    """
    images, rows, columns = cells = (targets.labels >= 0).nonzero(as_tuple=True)
    weights = targets.weights[cells]
    predicted, expected = maps.distances[images, :, rows, columns], targets.distances[cells]
    intersection = _compute_area(torch.minimum(predicted, expected))
    union = _compute_area(predicted) + _compute_area(expected) - intersection
    iou = intersection / union
    box_losses = 2 - iou - union / _compute_area(torch.maximum(predicted, expected))
    class_logits = head.class_layer(maps.embeddings[images, :, rows // 2, columns // 2])
    class_losses = functional.cross_entropy(
        class_logits, targets.labels[cells], reduction="none", label_smoothing=LABEL_SMOOTHING
    )
    qualities = torch.zeros_like(maps.quality_logits).index_put_(cells, iou.detach())
    quality_losses = functional.binary_cross_entropy_with_logits(maps.quality_logits, qualities, reduction="none")
    focal_weights = targets.weights * (maps.quality_logits.sigmoid() - qualities).square()
    instance_loss = weights @ (BOX_LOSS_WEIGHT * box_losses + CLASS_LOSS_WEIGHT * class_losses)
    return ((focal_weights * quality_losses).sum() + instance_loss) / (weights.sum() + REFERENCE_CELL_COUNT)


def _compute_area(distances: Tensor) -> Tensor:
    return (distances[:, :2] + distances[:, 2:]).prod(dim=1)
