"""Geometry of boxes, which are rows of left, top, right and bottom."""

import numpy as np


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the area of each of `boxes` (..., 4)."""
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(axis=-1)


def compute_intersections(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the areas that `boxes` (..., 4) share with `others` (..., 4). The leading dimensions broadcast."""
    sizes = np.minimum(boxes[..., 2:], others[..., 2:]) - np.maximum(boxes[..., :2], others[..., :2])
    return sizes.clip(min=0).prod(axis=-1)


def compute_ious(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection over union of `boxes` (..., 4) and `others` (..., 4). Leading dimensions broadcast."""
    intersections = compute_intersections(boxes, others)
    return intersections / np.maximum(compute_areas(boxes) + compute_areas(others) - intersections, 1e-9)
