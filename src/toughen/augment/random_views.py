"""Random views of an image, for the single-image variants of the frequency mixes.

The operations are those of Hendrycks et al., "AugMix", which are disjoint from the standard corruption benchmarks.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as ops


def sample_random_views(images: Tensor) -> Tensor:
    """Apply one random operation to each image. Images that draw the same operation share its level.

    Args:
        images: (B, C, H, W), uint8 or float in 0..1.

    Returns:
        A new tensor of the same shape and dtype.
    """
    views = images.as_subclass(Tensor).clone(memory_format=torch.contiguous_format)
    operation_indices = torch.randint(len(OPERATIONS), (len(images),))
    levels = (2 * torch.rand(len(OPERATIONS)) - 1).tolist()
    for operation_index, (operation, level) in enumerate(zip(OPERATIONS, levels, strict=True)):
        indices = (operation_indices == operation_index).nonzero()[:, 0]
        if len(indices) == 0:
            continue
        # The operations accept no half-precision floats and only one or three channels, so channels become images.
        selected = views[indices] if views.dtype == torch.uint8 else views[indices].float()
        views[indices] = operation(selected.flatten(0, 1)[:, None], level).view(selected.shape).to(views.dtype)
    return views


def _warp_affine(
    images: Tensor, angle: float = 0, shift: tuple[float, float] = (0, 0), shear: tuple[float, float] = (0, 0)
) -> Tensor:
    """Warp by `angle` and `shear` in degrees, and by `shift` as fractions of the width and the height."""
    pixel_shift = [shift[0] * images.shape[-1], shift[1] * images.shape[-2]]
    return ops.affine(images, angle, pixel_shift, 1.0, list(shear), InterpolationMode.BILINEAR)


# Each takes the images and a level in -1..1.
OPERATIONS: tuple[Callable[[Tensor, float], Tensor], ...] = (
    lambda images, _: ops.autocontrast(images),
    lambda images, _: ops.equalize(images),
    lambda images, level: ops.posterize(images, 4 if level < 0.6 else 3),
    lambda images, level: ops.solarize(images, (1 - 0.3 * abs(level)) * (255 if images.dtype == torch.uint8 else 1)),
    lambda images, level: _warp_affine(images, angle=9 * level),
    lambda images, level: _warp_affine(images, shear=(5 * level, 0)),
    lambda images, level: _warp_affine(images, shear=(0, 5 * level)),
    lambda images, level: _warp_affine(images, shift=(level / 10, 0)),
    lambda images, level: _warp_affine(images, shift=(0, level / 10)),
)
