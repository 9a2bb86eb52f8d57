"""Augmentation of small renders of drawings, which makes each reuse of a render differ.

A real symbol comes from another maker than its template, so its strokes, inks and orientation differ. It is often
small, unevenly lit and sharpened by the camera. All randomness comes from torch's generator.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

TURN_PROBABILITY, RECOLOR_PROBABILITY, LOW_RESOLUTION_PROBABILITY, STROKE_PROBABILITY = 0.25, 0.5, 0.4, 0.4
# In radians. A rectangular object lies upside down more often than on either side.
_TURNS = (math.pi / 2, math.pi, math.pi, -math.pi / 2)
# The logarithm of the visible fraction of the side.
_LOG_CROP_RANGE = (-0.22, 0.1)
# The limit of the roll in radians, of the logarithm of each axis's stretch, and of the shift in half sides.
_MAX_JITTER = 0.08
# The largest standard deviation of the elastic displacement, in half sides.
_MAX_ELASTIC_STD = 0.04
# The standard deviations of the entries of the chroma matrix, and of the chroma that dark strokes gain.
_CHROMA_MATRIX_STD, _INK_CHROMA_STD = 0.7, 0.25
# The side of a low-resolution image, as a fraction of the full side.
_RESOLUTION_RANGE = (0.375, 0.75)
_MAX_SHARPENING = 1.5
# The largest standard deviations: of the logarithm of the light, and of noise as a fraction of the image's own.
_MAX_LIGHT_STD, _MAX_SENSOR_NOISE, _MAX_DIRT = 0.4, 0.08, 0.15


def augment_drawings(images: Tensor, can_turn: Tensor, can_recolor: Tensor) -> Tensor:
    """Apply a separate random warp, ink, stroke weight, resolution and light to each image.

    Args:
        images: uint8 (B, 3, S, S), with B of at least 1.
        can_turn: Whether each image may be rotated by a multiple of 90 degrees, bool (B,).
        can_recolor: Whether the colors of each image may change, bool (B,).

    Returns:
        New uint8 images of the same shape.
    """
    values = _warp(images / 255, can_turn)
    _apply_to_random_rows(values, _recolor, RECOLOR_PROBABILITY * can_recolor)
    _apply_to_random_rows(values, _reduce_resolution, LOW_RESOLUTION_PROBABILITY)
    _apply_to_random_rows(values, _change_stroke_weight, STROKE_PROBABILITY)
    values = (values * (_sample_smooth_noise(values, 4) * _sample_per_image(values, _MAX_LIGHT_STD)).exp()).clamp(0, 1)
    dirt = sum(_sample_smooth_noise(values, cell_count) for cell_count in (8, 16, 24))
    values += dirt * _sample_per_image(values, _MAX_DIRT) * values.std(dim=(1, 2, 3), keepdim=True)
    return (255 * values.clamp(0, 1)).round().byte()


def _apply_to_random_rows(images: Tensor, transform: Callable[[Tensor], Tensor], probability: Tensor | float) -> None:
    is_selected = torch.rand(len(images)) < probability
    if is_selected.any():
        images[is_selected] = transform(images[is_selected]).clamp(0, 1)


def _sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def _sample_per_image(images: Tensor, high: float, low: float = 0.0) -> Tensor:
    return _sample_uniform(low, high, len(images), 1, 1, 1)


def _sample_smooth_noise(images: Tensor, cell_count: int, channel_count: int = 1) -> Tensor:
    """Return normal noise on a grid of `cell_count` × `cell_count`, interpolated to the size of `images`."""
    noise = torch.randn(len(images), channel_count, cell_count, cell_count)
    return functional.interpolate(noise, images.shape[2:], mode="bilinear")


def _warp(images: Tensor, can_turn: Tensor) -> Tensor:
    count = len(images)
    is_turned = can_turn & (torch.rand(count) < TURN_PROBABILITY)
    angles = _sample_uniform(-_MAX_JITTER, _MAX_JITTER, count)
    angles += is_turned * torch.tensor(_TURNS)[torch.randint(len(_TURNS), (count,))]
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=1).view(count, 2, 2)
    log_scales = _sample_uniform(*_LOG_CROP_RANGE, count, 1, 1) + _sample_uniform(
        -_MAX_JITTER, _MAX_JITTER, count, 1, 2
    )
    shifts = _sample_uniform(-_MAX_JITTER, _MAX_JITTER, count, 2, 1)
    matrices = torch.cat([rotations * log_scales.exp(), shifts], dim=2)
    displacements = _sample_smooth_noise(images, 8, channel_count=2) * _sample_per_image(images, _MAX_ELASTIC_STD)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False) + displacements.permute(0, 2, 3, 1)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _recolor(images: Tensor) -> Tensor:
    """Map the chroma by a random matrix, which changes two inks independently, and tint black. Brightness is kept."""
    gray = images.mean(dim=1, keepdim=True)
    color_cast = (images - gray).mean(dim=(2, 3), keepdim=True)
    matrices = _CHROMA_MATRIX_STD * torch.randn(len(images), 3, 3)
    chroma = torch.einsum("bij,bjhw->bihw", matrices, images - gray - color_cast)
    chroma += _INK_CHROMA_STD * torch.randn(len(images), 3, 1, 1) * (gray.amax(dim=(2, 3), keepdim=True) - gray)
    return gray + color_cast + chroma - chroma.mean(dim=1, keepdim=True)


def _reduce_resolution(images: Tensor) -> Tensor:
    """Downscale with or without aliasing, sharpen, add noise, and upscale."""
    size = images.shape[2]
    small_size = max(3, round(size * float(_sample_uniform(*_RESOLUTION_RANGE, 1))))
    small = functional.interpolate(images, small_size, mode="bilinear", antialias=bool(torch.randint(2, (1,))))
    details = small - functional.avg_pool2d(small, 3, stride=1, padding=1, count_include_pad=False)
    small = small + _sample_per_image(images, _MAX_SHARPENING) * details
    noise_std = _sample_per_image(images, _MAX_SENSOR_NOISE) * small.std(dim=(1, 2, 3), keepdim=True)
    return functional.interpolate(small + noise_std * torch.randn_like(small), size, mode="bicubic")


def _change_stroke_weight(images: Tensor) -> Tensor:
    """Dilate the light or the dark areas by up to one pixel."""
    signs = torch.where(_sample_per_image(images, 1) < 0.6, 1.0, -1.0)
    dilated = signs * functional.max_pool2d(functional.pad(signs * images, [0, 1, 0, 1], mode="replicate"), 2, stride=1)
    return images.lerp(dilated, _sample_per_image(images, 1, low=0.3))
