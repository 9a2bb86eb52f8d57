"""Image fingerprints: a luma thumbnail stretched to the 8-bit range, its original range, and a chroma thumbnail.

Runs store fingerprints, so the byte layout is part of the run format.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

LUMA_SIZE, CHROMA_SIZE = 30, 7
_CHROMA_OFFSET = LUMA_SIZE**2 + 2
FINGERPRINT_LENGTH = _CHROMA_OFFSET + 2 * CHROMA_SIZE**2


def encode_fingerprints(images: Tensor) -> np.ndarray:
    """Return the uint8 (B, FINGERPRINT_LENGTH) fingerprints of uint8 (B, 3, H, W) `images`."""
    red, green, blue = _resize_images(images.float(), LUMA_SIZE).unbind(1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    chroma = _resize_images(torch.stack([blue - luma, red - luma], dim=1), CHROMA_SIZE).flatten(1) / 2 + 128
    luma = luma.flatten(1)
    min_luma, max_luma = (luma.amin(1, keepdim=True) + 0.01).floor(), (luma.amax(1, keepdim=True) - 0.01).ceil()
    stretched_luma = (luma - min_luma) * 255 / (max_luma - min_luma).clamp(min=1)
    return torch.cat([stretched_luma, min_luma, max_luma, chroma], dim=1).round().clamp(0, 255).byte().numpy()


def decode_luma(fingerprints: np.ndarray) -> Tensor:
    """Return the luma of B `fingerprints` as float32 (B, LUMA_SIZE, LUMA_SIZE) in 0..255."""
    values = torch.from_numpy(fingerprints[:, :_CHROMA_OFFSET].astype(np.float32))
    min_luma, max_luma = values[:, -2:-1], values[:, -1:]
    return torch.addcmul(min_luma, values[:, :-2], (max_luma - min_luma) / 255).view(-1, LUMA_SIZE, LUMA_SIZE)


def decode_chroma(fingerprints: np.ndarray) -> Tensor:
    """Return the chroma of B `fingerprints` as float32 (B, 2, CHROMA_SIZE, CHROMA_SIZE), where gray is zero."""
    values = torch.from_numpy(fingerprints[:, _CHROMA_OFFSET:].astype(np.float32) - 128)
    return values.view(-1, 2, CHROMA_SIZE, CHROMA_SIZE)


def blur_gaussian(images: Tensor, sigma: float) -> Tensor:
    """Return square (..., S, S) `images` blurred with a standard deviation of `sigma` pixels."""
    matrix = _build_gaussian_matrix(images.shape[-1], sigma)
    return matrix @ images @ matrix.T


def normalize_items(batch: Tensor) -> Tensor:
    """Return a (B, ...) `batch` with each item scaled to unit L2 norm."""
    return normalize(batch.flatten(1)).view(batch.shape)


@functools.cache
def _build_gaussian_matrix(size: int, sigma: float) -> Tensor:
    offsets = (torch.arange(size)[:, None] - torch.arange(size)) / sigma
    # The tail is truncated at 5 sigma, because denormal numbers are slow to multiply.
    weights = (-(offsets**2) / 2).exp() * (offsets.abs() < 5)
    return weights / weights.sum(dim=1, keepdim=True)


def _resize_images(images: Tensor, size: int) -> Tensor:
    return interpolate(images, (size, size), mode="bilinear", antialias=True)
