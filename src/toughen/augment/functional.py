"""Deterministic frequency-domain operations on float images. Their results are not clamped."""

import contextlib
import functools
import math

import torch
from torch import Tensor

from toughen.core.errors import ToughenError

# With more basis vectors per axis than this, the real FFT is faster than matrix products.
MAX_BASIS_VECTORS = 128
# The outer weight of a 3-tap Gaussian kernel with a standard deviation of half a pixel.
NEIGHBOR_WEIGHT = 1 / (2 + math.exp(2))


def swap_bands(x: Tensor, y: Tensor, radius: float | None = None) -> tuple[Tensor, Tensor]:
    """Exchange the high-frequency bands of two images.

    Mukai, Kumano and Yamasaki, "Improving Robustness to Out-of-Distribution Data by Frequency-based Augmentation".

    Args:
        x: Float images (..., H, W), in any range.
        y: Float images of the same shape.
        radius: The low band is every frequency strictly nearer to DC than this, in cycles per image. The default
            is an eighth of the shorter side.

    Returns:
        low(x) + high(y) and low(y) + high(x), with the shape and dtype of `x`, not clamped.

    Raises:
        ToughenError: The shapes differ, an input is not a float image, or `radius` is negative or NaN.
    """
    _check_pair(x, y, min_dimensions=2)
    precise_x, precise_y = to_compute_dtype(x), to_compute_dtype(y)
    low_difference = low_pass(precise_x - precise_y, radius)
    return (precise_y + low_difference).to(x.dtype), (precise_x - low_difference).to(x.dtype)


def low_pass(x: Tensor, radius: float | None = None) -> Tensor:
    """Apply an ideal circular low-pass filter.

    Args:
        x: Float images (..., H, W), in any range.
        radius: Frequencies strictly nearer to DC than this pass, in cycles per image. The default is an eighth of
            the shorter side.

    Returns:
        The low band, with the shape and dtype of `x`, not clamped.

    Raises:
        ToughenError: `x` is not a float image, or `radius` is negative or NaN.
    """
    _check_pair(x, x, min_dimensions=2)
    height, width = x.shape[-2:]
    radius = resolve_radius(radius, height, width)
    check_radius(radius)
    if radius == 0 or x.numel() == 0:
        return torch.zeros_like(x)
    precise_x = to_compute_dtype(x)
    if 2 * radius > min(height, width, MAX_BASIS_VECTORS):
        mask = _build_spectrum_mask(height, width, radius, precise_x.dtype, x.device)
        return torch.fft.irfft2(torch.fft.rfft2(precise_x) * mask, s=(height, width)).to(x.dtype)
    vertical_basis, horizontal_basis, mask = _build_low_band_basis(height, width, radius, precise_x.dtype, x.device)
    basis_size = len(horizontal_basis)
    is_autocast_enabled = torch.is_autocast_enabled(x.device.type)
    with torch.autocast(x.device.type, enabled=False) if is_autocast_enabled else contextlib.nullcontext():
        # With the frequency axes outermost, each step is one large matrix product that needs no copy.
        rows = horizontal_basis @ precise_x.reshape(-1, width).T
        coefficients = (vertical_basis @ rows.view(-1, height).T).view(basis_size, basis_size, -1).mul_(mask)
        rows = (coefficients.view(basis_size, -1).T @ vertical_basis).view(basis_size, -1)
        return (rows.T @ horizontal_basis).view(x.shape).to(x.dtype)


def recombine(x: Tensor, y: Tensor) -> Tensor:
    """Combine the phase of `x` with the amplitude of `y`, in the Fourier transform over (C, H, W).

    Chen et al., "Amplitude-Phase Recombination: Rethinking Robustness of Convolutional Neural Networks in Frequency
    Domain".

    Args:
        x: Float images (..., C, H, W). The phase of a frequency with zero amplitude counts as zero.
        y: Float images of the same shape.

    Returns:
        Images with the shape and dtype of `x`, not clamped.

    Raises:
        ToughenError: The shapes differ or have fewer than three dimensions, or an input is not float.
    """
    _check_pair(x, y, min_dimensions=3)
    if x.numel() == 0:
        return x.clone()
    spectrum, power = _compute_spectrum(x)
    _, target_power = _compute_spectrum(y)
    return _synthesize_with_power(spectrum, power, target_power, x)


def recombine_with_previous(x: Tensor) -> Tensor:
    """Return `recombine(x, x.roll(1, 0))` for a (B, C, H, W) batch `x`, transforming each image only once."""
    spectrum, power = _compute_spectrum(x)
    return _synthesize_with_power(spectrum, power, power.roll(1, 0), x)


def hybrid(x: Tensor, y: Tensor) -> Tensor:
    """Combine the low-band phase of `x` with the low-band amplitude and the high band of `y`.

    A 3×3 Gaussian separates the bands. Yucel et al., "HybridAugment++: Unified Frequency Spectra Perturbations for
    Model Robustness".

    Args:
        x: Float images (..., C, H, W).
        y: Float images of the same shape.

    Returns:
        Images with the shape and dtype of `x`, not clamped.

    Raises:
        ToughenError: The shapes differ or have fewer than three dimensions, or an input is not float.
    """
    _check_pair(x, y, min_dimensions=3)
    low_x, low_y = _blur_images(to_compute_dtype(x)), _blur_images(to_compute_dtype(y))
    return (recombine(low_x, low_y) + (y - low_y)).to(x.dtype)


def resolve_radius(radius: float | None, height: int, width: int) -> float:
    """Return `radius`, or if that is None the default for images of `height` × `width`."""
    return min(height, width) / 8 if radius is None else radius


def check_radius(radius: float) -> None:
    """Raise a ToughenError if `radius` is negative or NaN."""
    if not radius >= 0:
        raise ToughenError(f"Expected a radius of 0 or more, got {radius}. Omit it to derive it from the image size.")


def cast_like(images: Tensor, mixed: Tensor) -> Tensor:
    """Clamp the float tensor `mixed` in place to the range of `images`, and return it in the dtype of `images`."""
    clamped = mixed.round_().clamp_(0, 255) if images.dtype == torch.uint8 else mixed.clamp_(0, 1)
    return clamped.to(images.dtype)


def to_compute_dtype(x: Tensor) -> Tensor:
    """Return `x` as float32, unless it is float64. Lower precisions are insufficient for the transforms."""
    return x if x.dtype == torch.float64 else x.float()


def _compute_spectrum(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Fourier transform over (C, H, W), and its squared amplitude."""
    spectrum = torch.fft.rfftn(to_compute_dtype(x), dim=(-3, -2, -1))
    return spectrum, (spectrum * spectrum.conj()).real.contiguous()


def _synthesize_with_power(spectrum: Tensor, power: Tensor, target_power: Tensor, reference: Tensor) -> Tensor:
    """Rescale `spectrum` from `power` to `target_power`, and invert it to the shape and dtype of `reference`."""
    min_power = torch.finfo(power.dtype).tiny
    # On a CPU, testing for zero power is faster than an empty masked_fill. On a GPU the test would synchronize.
    if not power.is_cpu or power.min() < min_power:
        is_zero = power < min_power
        spectrum, power = spectrum.masked_fill(is_zero, 1), power.masked_fill(is_zero, 1)
    scaled_spectrum = spectrum * (target_power.sqrt() * power.rsqrt())
    return torch.fft.irfftn(scaled_spectrum, s=reference.shape[-3:], dim=(-3, -2, -1)).to(reference.dtype)


def _blur_images(x: Tensor) -> Tensor:
    """Apply the separable 3×3 Gaussian with reflection padding."""
    for axis in (-2, -1):
        length = x.shape[axis]
        if length > 1:
            padded = torch.cat([x.narrow(axis, 1, 1), x, x.narrow(axis, length - 2, 1)], dim=axis)
            x = x.lerp((padded.narrow(axis, 0, length) + padded.narrow(axis, 2, length)) / 2, 2 * NEIGHBOR_WEIGHT)
    return x


# A tensor that was cached in inference mode would make a later call that needs gradients fail.
@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _build_low_band_basis(
    height: int, width: int, radius: float, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the orthonormal cosines and sines below `radius` along y and x, and a mask of the pairs in the band."""
    basis_indices = torch.arange(2 * math.ceil(radius) - 1, dtype=torch.float64)[:, None]
    frequencies = (basis_indices / 2).ceil()

    def build_basis(length: int) -> Tensor:
        angles = 2 * math.pi / length * frequencies * torch.arange(length)
        sinusoids = torch.where(basis_indices % 2 == 0, angles.cos(), angles.sin())
        return torch.nn.functional.normalize(sinusoids, dim=1).to(device, dtype)

    is_in_band = (frequencies**2 + frequencies.T**2).sqrt() < radius
    return build_basis(height), build_basis(width), is_in_band[..., None].to(device, dtype)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _build_spectrum_mask(height: int, width: int, radius: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    rows = torch.arange(height, dtype=torch.float64)[:, None]
    distances = (torch.minimum(rows, height - rows) ** 2 + torch.arange(width // 2 + 1) ** 2).sqrt()
    return (distances < radius).to(device, dtype)


def _check_pair(x: Tensor, y: Tensor, min_dimensions: int) -> None:
    if x.shape != y.shape or x.ndim < min_dimensions:
        raise ToughenError(
            f"Expected images of one shape, (..., C, H, W), got {tuple(x.shape)} and {tuple(y.shape)}. "
            "Resize them to match."
        )
    if not (x.is_floating_point() and y.is_floating_point()):
        raise ToughenError(f"Expected floats, got {x.dtype} and {y.dtype}. Convert with .float() / 255.")
