"""The number of images for each probe of an audit.

The budget is in floating-point operations (FLOPs), not seconds, so that the results do not depend on machine load.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from toughen.evaluation.robustness import attacks, probes
from toughen.evaluation.robustness.corruptions import CORRUPTIONS, SEVERITIES
from toughen.ood.model_adapter import Model

# Images per grid cell at 32 px. The count falls with the image size, down to MIN_SCALED_IMAGES_PER_CELL.
IMAGES_PER_CELL = 400
MIN_SCALED_IMAGES_PER_CELL = 60
# Fewer images give uninformative intervals, so a very large model exceeds the budget instead.
MIN_IMAGES_PER_CELL = 8
# About seven minutes on two cores.
CPU_FLOP_BUDGET = 9e13
GPU_SPEEDUP = 50
# The cost of a pass with gradients, relative to one without. The default backbone cannot use int8 with gradients.
GRADIENT_COST = 4.5
MAX_FACE_COUNT = 60
# The total number of cells in the pose, light and occlusion grids.
FACE_CELL_COUNT = 87


class SampleCounts(NamedTuple):
    """The number of images per grid cell.

    Attributes:
        default: For the corruptions and the frequency bands.
        waves: For Fourier sensitivity.
        attacks: For the attacks, and also the number of Grad-CAM maps.
        faces: For pose, light and occlusion.
    """

    default: int
    waves: int
    attacks: int
    faces: int


def compute_sample_counts(
    image_shape: torch.Size, flops_per_image: float, on_gpu: bool, with_faces: bool
) -> SampleCounts:
    """Scale the sample counts down until the audit fits the FLOP budget.

    Args:
        image_shape: A shape that ends in (H, W).
        flops_per_image: The cost of one forward pass of one image.
        on_gpu: Whether the budget is multiplied by GPU_SPEEDUP.
        with_faces: Whether the audit includes the face probes.

    Returns:
        The number of images per cell for each probe.
    """
    base_count = max(MIN_SCALED_IMAGES_PER_CELL, IMAGES_PER_CELL * 32 // max(32, *image_shape[-2:]))
    # Each corruption uses different images, which also get one uncorrupted pass.
    default_passes = base_count * (len(CORRUPTIONS) * (len(SEVERITIES) + 1) + 2 * len(probes.BAND_RADII))
    wave_passes = base_count / 2 * (probes.WAVE_STEPS + 1) * (2 * probes.WAVE_STEPS + 1)
    attack_passes = base_count / 2 * len(probes.EPSILONS) * ((attacks.PGD_STEPS + 1) * GRADIENT_COST + 2)
    face_passes = MAX_FACE_COUNT * FACE_CELL_COUNT if with_faces else 0
    total_passes = default_passes + wave_passes + attack_passes + face_passes
    flop_budget = CPU_FLOP_BUDGET * GPU_SPEEDUP if on_gpu else CPU_FLOP_BUDGET
    scale = min(1, flop_budget / max(1, flops_per_image) / total_passes)
    full_counts = base_count, base_count // 2, base_count // 2, MAX_FACE_COUNT
    return SampleCounts(*(max(min(MIN_IMAGES_PER_CELL, count), int(scale * count)) for count in full_counts))


def count_flops(model: Model, image: Tensor, has_gradients: bool) -> int:
    """Count the FLOPs of one forward pass.

    Args:
        model: A function from float images to logits.
        image: Values in 0..255, shape (1, 3, H, W).
        has_gradients: Whether `model` is differentiable.

    Returns:
        The FLOPs of torch's operators. Computation outside torch is not counted.
    """
    # With gradients enabled, the default backbone runs in torch, where its operations can be counted.
    with torch.set_grad_enabled(has_gradients), FlopCounterMode(display=False) as counter:
        model((image / 255).requires_grad_(has_gradients))
    return counter.get_total_flops()
