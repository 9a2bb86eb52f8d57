"""Scenes as training samples for the detection head."""

import random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from toughen.inference.token_maps import (
    MAX_WINDOW_SIZE,
    PATCH_SIZE,
    TokenFunction,
    extract_token_map,
    list_windows,
)
from toughen.synthesis.detection_scenes import DetectionScene
from toughen.training.detection.loss import CellTargets, assign_cells

SCENE_SIZE = 448
# In bootstrapping, a cell from this quality on is a false box, and gets this weight in the loss.
MIN_FALSE_QUALITY, FALSE_CELL_WEIGHT = 0.3, 3.0


class DetectionSample(NamedTuple):
    """One image of `SCENE_SIZE` pixels. A batch has one more leading dimension.

    Attributes:
        tokens: float16 (rows, columns, token_dim).
        pixels: uint8 RGB (size, size, 3).
        targets: The targets of its cells.
    """

    tokens: Tensor
    pixels: Tensor
    targets: CellTargets


def embed_scene(compute_tokens: TokenFunction, scene: DetectionScene, seed: int) -> DetectionSample:
    """Embed a scene in four windows, so that the head learns to find objects that the windows' edges divide.

    Args:
        compute_tokens: The backbone.
        scene: A scene of `SCENE_SIZE` pixels.
        seed: Determines the edges.

    Returns:
        The sample.
    """
    rng, patch_count = random.Random(seed), SCENE_SIZE // PATCH_SIZE
    edges = [(0, rng.randint(patch_count - MAX_WINDOW_SIZE, MAX_WINDOW_SIZE), patch_count) for _ in range(2)]
    pixels = np.ascontiguousarray(scene.pixels.transpose(1, 2, 0))
    token_map = extract_token_map(compute_tokens, pixels, list_windows(*edges))
    return DetectionSample(
        torch.from_numpy(token_map).half(),
        torch.from_numpy(pixels),
        assign_cells(scene.instance_map, scene.boxes, scene.labels),
    )


def weight_false_cells(sample: DetectionSample, qualities: Tensor) -> DetectionSample | None:
    """Return `sample`, which has no instance, with more weight where `qualities` of its cells is high, or else None."""
    is_false = qualities >= MIN_FALSE_QUALITY
    if not is_false.any():
        return None
    return sample._replace(targets=sample.targets._replace(weights=torch.where(is_false, FALSE_CELL_WEIGHT, 1.0)))
