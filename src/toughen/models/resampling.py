"""Image resampling in tensor operations that export to ONNX."""

import math

import torch
from torch import Tensor

_LANCZOS_LOBE_COUNT = 3
# Pillow's filter weights are fixed-point numbers, in which this integer represents 1.
_FIXED_POINT_ONE = 2**22
# Each weight is split into a quotient and a remainder by this, so that both sums are exact integers in float32.
_SPLIT_BASE = 2**8


def upscale_lanczos(images: Tensor, size: int) -> Tensor:
    """Upscale with the Lanczos filter. Bilinear and bicubic filters leave a grid that affects a pretrained network.

    Args:
        images: Square float images (B, 3, S, S) in 0..1.
        size: The output side in pixels, larger than S.

    Returns:
        Images (B, 3, size, size) in 0..1.
    """
    source_size = images.shape[-1]
    source_indices = torch.arange(source_size, device=images.device)
    centers = (torch.arange(size, device=images.device)[:, None] + 0.5) * source_size / size - 0.5
    weights = _compute_lanczos_weights((centers - source_indices).abs(), source_indices >= 0).to(images.dtype)
    # After a product in four dimensions, OpenVINO would apply the per-channel normalization to the wrong axis.
    rows = (weights @ images).flatten(0, 2) @ weights.T
    return rows.clamp(0, 1).view(images.shape[0], 3, size, size)


def resize_like_pillow(images: Tensor, size: int, lanczos: bool = False, interpolation: str | None = None) -> Tensor:
    """Reproduce Pillow's resize bit for bit.

    ONNX's Resize differs by one gray level in a few pixels, which a backbone in 8-bit integers amplifies.

    Args:
        images: uint8 images (B, 3, H, W).
        size: The output side in pixels.
        lanczos: Whether an axis that grows uses the Lanczos filter instead of the bilinear one.
        interpolation: "bilinear" or "bicubic" to use that filter on every axis, whatever `lanczos` is.

    Returns:
        Integer-valued floats (B, 3, size, size) in 0..255.
    """
    filter_name = interpolation or ("lanczos" if lanczos else "bilinear")
    resized_in_x = _resize_first_axis(images.permute(3, 0, 1, 2), size, filter_name)
    return _resize_first_axis(resized_in_x.permute(3, 1, 2, 0), size, filter_name).permute(1, 2, 0, 3)


def _compute_lanczos_weights(distances: Tensor, is_inside: Tensor) -> Tensor:
    """Return rows of weights that sum to 1, from each output pixel's `distances` to source pixels, in source pixels."""
    # The ONNX exporter would round a Python float to float32.
    angles = distances.clamp(min=1e-9) * distances.new_tensor(math.pi)
    filter_values = angles.sin() * (angles / _LANCZOS_LOBE_COUNT).sin() / (angles * angles)
    filter_values = filter_values * ((distances < _LANCZOS_LOBE_COUNT) & is_inside)
    return filter_values / filter_values.sum(dim=1, keepdim=True)


def _resize_first_axis(pixels: Tensor, size: int, filter_name: str) -> Tensor:
    if filter_name == "bicubic":
        indices, weights = _compute_bicubic_taps(pixels.shape[0], size)
    else:
        indices, weights = _compute_filter_taps(pixels.shape[0], size, filter_name == "lanczos")
    split_weights = torch.stack([weights // _SPLIT_BASE, weights % _SPLIT_BASE], dim=1).float()
    high, low = (split_weights @ torch.nn.functional.embedding(indices, pixels.flatten(1)).float()).unbind(1)
    high_unit = _FIXED_POINT_ONE // _SPLIT_BASE
    rounded = ((high + (low / _SPLIT_BASE).floor() + high_unit // 2) / high_unit).floor()
    return rounded.clamp(0, 255).unflatten(1, pixels.shape[1:])


def _compute_bicubic_taps(source_size: int, size: int) -> tuple[Tensor, Tensor]:
    """Like `_compute_filter_taps`, for Pillow's bicubic filter, whose support is twice that of the bilinear one."""
    centers: Tensor = (2 * torch.arange(size)[:, None] + 1) * source_size
    unit_distance = torch.zeros_like(centers).add(2 * torch.sym_max(source_size, size))
    first_indices = ((centers + size - 2 * unit_distance) // (2 * size)).clamp(min=0)
    indices = first_indices + torch.arange(4 * (source_size // size) + 5)
    x = (size * (2 * indices + 1) - centers).abs().double() / unit_distance.double()
    is_inside = indices < source_size
    # Keys's cubic convolution kernel with a = -0.5.
    filter_values = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))
    filter_values = filter_values * ((x < 2) & is_inside)
    weights = _FIXED_POINT_ONE * filter_values / filter_values.sum(dim=1, keepdim=True)
    return indices * is_inside, (weights.sign() * (weights.abs() + 0.5).floor()).long()


def _compute_filter_taps(source_size: int, size: int, lanczos: bool) -> tuple[Tensor, Tensor]:
    """Return, for each of `size` output pixels, the source indices under its filter and their fixed-point weights."""
    # Distances are in units of 1 / (2 × size) of a source pixel, which makes them integers.
    centers: Tensor = (2 * torch.arange(size)[:, None] + 1) * source_size
    radius = 2 * torch.sym_max(source_size, size)
    margin = _LANCZOS_LOBE_COUNT - 1 if lanczos else 0
    first_indices = ((centers + size).sub(radius) // (2 * size) - margin).clamp(min=0)
    indices = first_indices + torch.arange(2 * (source_size // size + margin) + 3)
    distances = (size * (2 * indices + 1) - centers).abs()
    is_inside = indices < source_size
    filter_values = distances.neg().add(radius).clamp(min=0) * is_inside
    totals = filter_values.sum(dim=1, keepdim=True)
    # In integers this would overflow in OpenVINO, which computes int64 as int32.
    weights = (_FIXED_POINT_ONE * filter_values.double() / totals.double() + 0.5).floor().long()
    if lanczos:
        lanczos_weights = _compute_lanczos_weights(distances.double() / (2 * size), is_inside)
        weights = torch.where(centers[0] < size, (_FIXED_POINT_ONE * lanczos_weights).round().long(), weights)
    return indices * is_inside, weights
