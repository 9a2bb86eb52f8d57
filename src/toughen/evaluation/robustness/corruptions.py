"""Fifteen common corruptions at five severities, applied to batches.

The types, and approximately their strengths, follow Hendrycks and Dietterich, "Benchmarking Neural Network Robustness
to Common Corruptions and Perturbations". The implementations differ, so results are not comparable with CIFAR-10-C.
"""

import io
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, pad

from toughen.core.errors import ToughenError, require_choice
from toughen.runtime import seeds

SEVERITIES = (1, 2, 3, 4, 5)
SMALL_IMAGE_SIZE, LARGE_IMAGE_SIZE = 32, 224


class Corruption(NamedTuple):
    """One type of corruption.

    Attributes:
        apply: Takes float images (B, 3, H, W) in 0..1, which it may modify in place, and a strength.
        small_image_strengths: The strength at each severity for SMALL_IMAGE_SIZE. Lengths are in pixels.
        large_image_strengths: The same for LARGE_IMAGE_SIZE.
    """

    apply: Callable[[Tensor, float], Tensor]
    small_image_strengths: tuple[float, ...]
    large_image_strengths: tuple[float, ...]

    def interpolate_strength(self, severity: int, image_size: int) -> float:
        """Return the strength at `severity` (1 to 5), interpolated geometrically to `image_size` in pixels."""
        weight = math.log(image_size / SMALL_IMAGE_SIZE) / math.log(LARGE_IMAGE_SIZE / SMALL_IMAGE_SIZE)
        # Lengths are extrapolated beyond the two sizes. Dimensionless strengths, which are all below 2, are not.
        is_length = self.large_image_strengths[-1] > 2
        if not is_length:
            weight = min(max(weight, 0), 1)
        small, large = self.small_image_strengths[severity - 1], self.large_image_strengths[severity - 1]
        return float(small ** (1 - weight) * large**weight)


def corrupt_images(images: Tensor, name: str, severity: int, seed: int | None = None) -> Tensor:
    """Apply one corruption to a batch.

    Args:
        images: uint8 (B, 3, H, W). It is not modified.
        name: A key of CORRUPTIONS.
        severity: From 1 to 5.
        seed: The random seed. If None, it is drawn from torch's global generator.

    Returns:
        The corrupted images, with the shape, dtype and device of `images`.

    Raises:
        ToughenError: If `name` or `severity` is invalid, or `images` is not a uint8 batch.
    """
    require_choice("corruption", name, CORRUPTIONS)
    if severity not in SEVERITIES or images.dtype != torch.uint8 or images.ndim != 4:
        raise ToughenError(
            f"Expected uint8 images (B, 3, H, W) and a severity from 1 to 5, got {images.dtype} "
            f"{tuple(images.shape)} and {severity}."
        )
    corruption = CORRUPTIONS[name]
    with seeds.seed_torch(seeds.draw_seed() if seed is None else seed):
        float_images = images.cpu().contiguous() / 255
        corrupted = corruption.apply(float_images, corruption.interpolate_strength(severity, min(images.shape[2:])))
    return corrupted.clamp_(0, 1).mul_(255).add_(0.5).to(images.device, torch.uint8)


def _apply_gaussian_noise(images: Tensor, sigma: float) -> Tensor:
    return images.add_(torch.randn_like(images), alpha=sigma)


def _apply_shot_noise(images: Tensor, intensity_per_photon: float) -> Tensor:
    """Sample Poisson counts by the Cornish-Fisher expansion, which is accurate for means of about 1 and above."""
    means, normal = images.div_(intensity_per_photon), torch.randn_like(images)
    counts = means.sqrt().mul_(normal).add_(means)
    counts.addcmul_(normal.square_().sub_(1), means.clamp_(max=1), value=1 / 6)
    return counts.round_().mul_(intensity_per_photon)


def _apply_impulse_noise(images: Tensor, probability: float) -> Tensor:
    uniform = torch.rand_like(images)
    return images.mul_(uniform.clone().ge_(probability / 2)).add_(uniform.gt_(1 - probability / 2)).clamp_(max=1)


def _apply_defocus_blur(images: Tensor, radius: float) -> Tensor:
    y, x = _make_kernel_offsets(radius + 0.5)
    return _convolve_fft(images, (radius + 0.5 - y.hypot(x)).clamp(0, 1))


def _apply_glass_blur(images: Tensor, displacement_sigma: float) -> Tensor:
    blurred = _apply_gaussian_blur(images, displacement_sigma / 3)
    displacements = displacement_sigma * torch.randn(len(images), 2, *images.shape[2:])
    return _apply_gaussian_blur(_warp_images(blurred, displacements, "nearest"), displacement_sigma / 3)


def _apply_motion_blur(images: Tensor, length: float) -> Tensor:
    return _convolve_fft(images, _make_line_kernels(length, math.pi * torch.rand(len(images), 1, 1, 1)))


def _apply_zoom_blur(images: Tensor, zoom: float) -> Tensor:
    # Each iteration doubles the number of zoomed copies in the mean.
    for fraction in (1 / 2, 1 / 4, 1 / 8, 1 / 16):
        grid = _make_identity_grid(images).expand(len(images), -1, -1, -1) / (1 + zoom * fraction)
        images = images.lerp_(grid_sample(images, grid, align_corners=False, padding_mode="border"), 0.5)
    return images


def _apply_snow(images: Tensor, strength: float) -> Tensor:
    image_size = min(images.shape[2:])
    flakes = (_generate_fractal_noise(images, 0.3) - (0.85 - 0.25 * strength)).clamp_(min=0) * 9
    angles = math.pi * (0.3 + 0.4 * torch.rand(len(images), 1, 1, 1))
    blurred_flakes = _convolve_fft(flakes, _make_line_kernels(image_size / 14 + 2, angles))
    whitened = images.maximum(images.mean(dim=1, keepdim=True) * 1.5 + 0.5)
    return images.lerp_(whitened, 0.5 * strength).add_(blurred_flakes)


def _apply_frost(images: Tensor, strength: float) -> Tensor:
    ridges = (1 - 4 * (_generate_fractal_noise(images, 1.1) - 0.5).abs_()).clamp_(min=0) ** 3
    tint = torch.tensor([0.85, 0.95, 1.0]).view(3, 1, 1)
    frost = (0.35 + 0.35 * _generate_fractal_noise(images, 1.5) + 0.4 * ridges) * tint
    return images.mul_(1 - 0.55 * strength).add_(frost, alpha=strength)


def _apply_fog(images: Tensor, opacity: float) -> Tensor:
    return images.lerp_(_generate_fractal_noise(images, 1.8).expand_as(images), opacity)


def _apply_brightness(images: Tensor, offset: float) -> Tensor:
    hsv_value = images.add_(1e-4).amax(dim=1, keepdim=True)
    return images.mul_((hsv_value + offset).clamp_(max=1) / hsv_value)


def _apply_contrast(images: Tensor, reduction: float) -> Tensor:
    return images.lerp_(images.mean(dim=(2, 3), keepdim=True).expand_as(images), reduction)


def _apply_elastic(images: Tensor, displacement_sigma: float) -> Tensor:
    coarse_displacements = displacement_sigma * torch.randn(len(images), 2, 10, 10)
    return _warp_images(images, interpolate(coarse_displacements, images.shape[2:], mode="bicubic"), "bilinear")


def _apply_pixelate(images: Tensor, reduction: float) -> Tensor:
    reduced_size = [max(1, round(length * (1 - reduction))) for length in images.shape[2:]]
    downscaled = interpolate(images, reduced_size, mode="bilinear", antialias=True)
    return interpolate(downscaled, images.shape[2:], mode="nearest-exact")


def _apply_jpeg(images: Tensor, quality_reduction: float) -> Tensor:
    def compress_image(pixels: np.ndarray) -> np.ndarray:
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=round(100 * (1 - quality_reduction)))
        return np.asarray(Image.open(buffer, formats=["JPEG"]))

    originals = images.mul_(255).round_().byte().permute(0, 2, 3, 1).contiguous().numpy()
    return torch.from_numpy(np.stack([compress_image(pixels) for pixels in originals])).permute(0, 3, 1, 2) / 255


def _make_kernel_offsets(radius: float) -> tuple[Tensor, Tensor]:
    """Return the integer offsets within `radius`: y as (K, 1) and x as (1, K)."""
    offsets = torch.arange(-math.floor(radius), math.floor(radius) + 1.0)
    return offsets[:, None], offsets[None]


def _make_line_kernels(length: float, angles: Tensor) -> Tensor:
    """Return an antialiased line of `length` pixels for each of `angles`, which are in radians."""
    y, x = _make_kernel_offsets(length / 2 + 0.5)
    parallel, perpendicular = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    return (length / 2 + 0.5 - parallel.abs()).clamp(0, 1) * (1 - perpendicular.abs()).clamp(min=0)


def _apply_gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """Blur by summing shifted copies, which is faster than an FFT for a short, separable kernel."""
    weights = (_make_kernel_offsets(2.5 * sigma)[1][0].square() / (-2 * sigma**2)).softmax(dim=0).tolist()
    blurred = pad(images, [len(weights) // 2] * 4, mode="replicate")
    for axis in (2, 3):
        first_copy, *other_copies = blurred.unfold(axis, len(weights), 1).unbind(-1)
        blurred = first_copy * weights[0]
        for shifted_copy, weight in zip(other_copies, weights[1:], strict=True):
            blurred.add_(shifted_copy, alpha=weight)
    return blurred


def _convolve_fft(images: Tensor, kernel: Tensor) -> Tensor:
    """Convolve with an odd square `kernel`, or one per image, normalized to sum to 1. Edges are replicated."""
    margin, (height, width) = kernel.shape[-1] // 2, images.shape[2:]
    if margin == 0:
        return images
    # Pad to a multiple of 8, because FFTs are fastest at lengths with small prime factors.
    extra_rows, extra_columns = (-(length + 2 * margin) % 8 for length in (height, width))
    padded = pad(images, [margin, margin + extra_columns, margin, margin + extra_rows], mode="replicate")
    response = torch.fft.rfft2(kernel / kernel.sum(dim=(-2, -1), keepdim=True), s=padded.shape[2:])
    convolved = torch.fft.irfft2(torch.fft.rfft2(padded).mul_(response), s=padded.shape[2:])
    return convolved[..., 2 * margin : 2 * margin + height, 2 * margin : 2 * margin + width]


def _generate_fractal_noise(images: Tensor, exponent: float) -> Tensor:
    """Return noise (B, 1, H, W) in 0..1 whose amplitude spectrum is proportional to frequency ** -exponent."""
    height, width = images.shape[2:]
    frequency = torch.fft.fftfreq(height)[:, None].hypot(torch.fft.rfftfreq(width)).clamp(min=1 / max(height, width))
    spectrum = torch.randn(len(images), 1, *frequency.shape, dtype=torch.complex64) * frequency**-exponent
    noise = torch.fft.irfft2(spectrum, s=(height, width))
    low, high = noise.amin(dim=(2, 3), keepdim=True), noise.amax(dim=(2, 3), keepdim=True)
    return noise.sub_(low).div_(high - low + 1e-9)


def _make_identity_grid(images: Tensor) -> Tensor:
    y, x = ((2 * torch.arange(length) + 1) / length - 1 for length in images.shape[2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)


def _warp_images(images: Tensor, displacements: Tensor, mode: str) -> Tensor:
    """Resample `images` at the (x, y) offsets in `displacements`, which is (B, 2, H, W) in pixels."""
    grid = _make_identity_grid(images) + displacements.permute(0, 2, 3, 1) * (2 / torch.tensor(images.shape[:1:-1]))
    return grid_sample(images, grid, mode, "reflection", align_corners=False)


CORRUPTIONS = {
    "gaussian noise": Corruption(_apply_gaussian_noise, (0.04, 0.06, 0.08, 0.09, 0.1), (0.08, 0.12, 0.18, 0.26, 0.38)),
    "shot noise": Corruption(_apply_shot_noise, (0.002, 0.004, 0.01, 0.013, 0.02), (0.017, 0.04, 0.083, 0.2, 0.33)),
    "impulse noise": Corruption(_apply_impulse_noise, (0.01, 0.02, 0.03, 0.05, 0.07), (0.03, 0.06, 0.09, 0.17, 0.27)),
    "defocus blur": Corruption(_apply_defocus_blur, (0.6, 0.75, 1, 1.25, 1.7), (3, 4, 6, 8, 10)),
    "glass blur": Corruption(_apply_glass_blur, (0.35, 0.45, 0.55, 0.7, 0.85), (1.5, 2, 3, 3.5, 4.5)),
    "motion blur": Corruption(_apply_motion_blur, (2.2, 3, 3.8, 4.4, 5.2), (7, 11, 17, 24, 30)),
    "zoom blur": Corruption(_apply_zoom_blur, (0.06, 0.11, 0.16, 0.21, 0.26), (0.11, 0.16, 0.21, 0.26, 0.31)),
    "snow": Corruption(_apply_snow, (0.15, 0.3, 0.4, 0.5, 0.6), (0.4, 0.6, 0.7, 0.8, 0.9)),
    "frost": Corruption(_apply_frost, (0.2, 0.3, 0.4, 0.45, 0.55), (0.4, 0.6, 0.7, 0.75, 0.8)),
    "fog": Corruption(_apply_fog, (0.17, 0.33, 0.43, 0.5, 0.6), (0.6, 0.67, 0.7, 0.72, 0.75)),
    "brightness": Corruption(_apply_brightness, (0.05, 0.1, 0.15, 0.2, 0.3), (0.1, 0.2, 0.3, 0.4, 0.5)),
    "contrast": Corruption(_apply_contrast, (0.25, 0.5, 0.6, 0.7, 0.85), (0.6, 0.7, 0.8, 0.9, 0.95)),
    "elastic": Corruption(_apply_elastic, (0.3, 0.45, 0.6, 0.8, 1), (2, 3, 4, 5, 6.5)),
    "pixelate": Corruption(_apply_pixelate, (0.05, 0.1, 0.15, 0.25, 0.35), (0.4, 0.5, 0.6, 0.7, 0.75)),
    "jpeg": Corruption(_apply_jpeg, (0.2, 0.35, 0.42, 0.5, 0.6), (0.75, 0.82, 0.85, 0.9, 0.93)),
}
