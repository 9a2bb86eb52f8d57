"""Conventional 2D augmentations, built on torchvision and Pillow.

Every transform in `BASE_TRANSFORMS` takes uint8 (B, 3, H, W) `images` and a `mirror` flag that allows horizontal flips.
It draws parameters per image, and returns the transformed batch and those parameters.
"""

import functools
import io
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from toughen.runtime import seeds
from toughen.runtime.transfer import copy_to_device

TransformParameters = list[dict[str, Any]]
"""The drawn parameters of each image. Manifests store the keys."""

# The fraction of each side that the camera's crop keeps.
CAMERA_CROP_RANGE = (0.55, 0.95)
MAX_CAMERA_ROLL_RADIANS = 0.2
# The probability of each artifact: saturation change, glare, low resolution, noise and JPEG compression.
CAMERA_ARTIFACT_PROBABILITY = 0.4
# In pixels. An image is not downsampled below this size, because it has no detail left to lose.
MIN_DOWNSAMPLED_SIZE = 24


def apply_identity(images: Tensor, mirror: bool = False) -> tuple[Tensor, TransformParameters]:
    """Return `images` itself and empty parameters. `mirror` is ignored."""
    return images, [{} for _ in images]


def apply_flip(images: Tensor, mirror: bool = True) -> tuple[Tensor, TransformParameters]:
    """Flip each image horizontally with probability 0.5.

    Args:
        images: uint8 (B, 3, H, W).
        mirror: If false, no image is flipped.

    Returns:
        A new batch, and the parameter "flip" of each image.
    """
    flip_probability = 0.5 if mirror else 0.0
    is_flipped = torch.rand(len(images)) < flip_probability
    # Flipping and padding are several times slower on channels-last uint8.
    output = images.clone(memory_format=torch.contiguous_format)
    flipped_indices = copy_to_device(is_flipped.nonzero()[:, 0], images.device)
    output[flipped_indices] = v2.functional.horizontal_flip(output[flipped_indices])
    return output, [{"flip": flag} for flag in is_flipped.tolist()]


def apply_standard(images: Tensor, mirror: bool = True) -> tuple[Tensor, TransformParameters]:
    """Apply a random flip, and a reflection-padded shift of up to an eighth of the shorter side (4 px at 32).

    Args:
        images: uint8 (B, 3, H, W).
        mirror: Whether flips are allowed.

    Returns:
        A new batch, and the parameters "flip" and "shift" (x and y in pixels) of each image.
    """
    height, width = images.shape[-2:]
    max_shift = min(height, width) // 8
    output, parameters = apply_flip(images, mirror)
    padded = v2.functional.pad(output, [max_shift], padding_mode="reflect")
    shifts = torch.randint(-max_shift, max_shift + 1, (len(images), 2))
    lefts, tops = copy_to_device(max_shift - shifts, images.device).T
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    output = windows[torch.arange(len(images), device=images.device), :, tops, lefts].contiguous()
    return output, [flip | {"shift": shift} for flip, shift in zip(parameters, shifts.tolist(), strict=True)]


def apply_strong2d(images: Tensor, mirror: bool = True) -> tuple[Tensor, TransformParameters]:
    """Apply a random flip, color jitter, blur, noise, warps and erasing.

    Args:
        images: uint8 (B, 3, H, W).
        mirror: Whether flips are allowed.

    Returns:
        A new batch, and the parameters "flip" and "strong2d_seed" of each image.
    """
    transform = _build_strong_transform(images.shape[-1])
    output, parameters = apply_flip(images, mirror)
    for index in range(len(images)):
        seed = seeds.draw_seed()
        parameters[index]["strong2d_seed"] = seed
        with seeds.seed_torch(seed):
            output[index] = transform(output[index])
    return output, parameters


def apply_camera(images: Tensor, mirror: bool = False) -> tuple[Tensor, TransformParameters]:
    """Simulate another camera: a different crop, exposure and white balance, and random low-quality artifacts.

    Args:
        images: uint8 (B, 3, H, W).
        mirror: Ignored. This transform never flips.

    Returns:
        A new batch, and the parameter "camera_seed" of each image.
    """
    camera_seeds = [seeds.draw_seed() for _ in images]
    outputs = []
    for image, seed in zip(images, camera_seeds, strict=True):
        simulated = _simulate_camera(v2.functional.to_pil_image(image), random.Random(seed))
        outputs.append(v2.functional.pil_to_tensor(simulated))
    return torch.stack(outputs), [{"camera_seed": seed} for seed in camera_seeds]


BASE_TRANSFORMS: dict[str, Callable[..., tuple[Tensor, TransformParameters]]] = {
    "none": apply_identity,
    "flip": apply_flip,
    "standard": apply_standard,
    "strong2d": apply_strong2d,
    "camera": apply_camera,
}


def apply_label_mix(name: str, images: Tensor) -> tuple[Tensor, Tensor]:
    """Apply MixUp or CutMix.

    Args:
        name: "mixup" or "cutmix".
        images: uint8 (B, 3, H, W).

    Returns:
        The mixed uint8 batch, and (B, B) weights: row i has the weight of each input in output i.
    """
    transform = {"mixup": v2.MixUp, "cutmix": v2.CutMix}[name](alpha=1.0, num_classes=len(images))
    mixed, weights = transform(images.float(), torch.arange(len(images)))
    return mixed.round().byte(), weights


@functools.cache
def _build_strong_transform(size: int) -> v2.Compose:
    return v2.Compose(
        [
            v2.ToDtype(torch.float32, scale=True),
            v2.RandomApply([v2.ColorJitter(brightness=(0.35, 1.5), contrast=0.4, saturation=0.4)], p=0.8),
            v2.RandomGrayscale(p=0.1),
            v2.RandomApply([v2.GaussianBlur(2 * (size // 48) + 3, sigma=(0.1, 0.3 + size / 100))], p=0.2),
            v2.RandomApply([v2.GaussianNoise(sigma=0.03)], p=0.15),
            v2.ToDtype(torch.uint8, scale=True),
            v2.RandomAffine(12, (0.08, 0.08), (0.88, 1.15), (-6, 6), InterpolationMode.BILINEAR, fill=114),
            v2.RandomPerspective(distortion_scale=0.3, p=0.3, fill=114),
            v2.RandomErasing(p=0.3, scale=(0.02, 0.2), value=114),
        ]
    )


def _simulate_camera(image: Image.Image, rng: random.Random) -> Image.Image:
    size = image.size
    image = _crop_randomly(image, rng)
    if rng.random() < CAMERA_ARTIFACT_PROBABILITY:
        image = ImageEnhance.Color(image).enhance(rng.uniform(0.6, 1.3))
    image = image.point(_sample_tone_curves(rng))
    if rng.random() < CAMERA_ARTIFACT_PROBABILITY and min(size) > MIN_DOWNSAMPLED_SIZE:
        scale = rng.uniform(max(0.3, MIN_DOWNSAMPLED_SIZE / min(size)), 1)
        image = image.resize((round(scale * size[0]), round(scale * size[1])), Image.Resampling.BILINEAR)
    if rng.random() < CAMERA_ARTIFACT_PROBABILITY:
        noisy_pixels = np.random.default_rng(rng.getrandbits(31)).normal(np.asarray(image), rng.uniform(2, 8))
        image = Image.fromarray(noisy_pixels.round().clip(0, 255).astype(np.uint8))
    if rng.random() < CAMERA_ARTIFACT_PROBABILITY and min(size) > 2 * MIN_DOWNSAMPLED_SIZE:
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=rng.randint(35, 85))
        image = Image.open(buffer)
    # Lanczos matches the upsampling of small images for a frozen backbone, which keeps their noise sharp.
    return image.resize(size, Image.Resampling.LANCZOS)


def _sample_tone_curves(rng: random.Random) -> list[int]:
    """Return a 3 × 256 lookup table with a random exposure, white balance, veiling glare and gamma."""
    exposure, temperature, tint = rng.gauss(0, 0.15), rng.gauss(0, 0.08), rng.gauss(0, 0.025)
    gains = np.exp(exposure + np.array([1, 0, -1]) * temperature + [0, tint, 0])
    glare = rng.uniform(0, 0.15)
    if rng.random() >= CAMERA_ARTIFACT_PROBABILITY:
        glare = 0.0
    gamma = math.exp(rng.gauss(0, 0.15))
    curves = glare + (1 - glare) * (np.linspace(0, 1, 256) * gains[:, None]).clip(0, 1) ** gamma
    return (255 * curves).round().ravel().astype(int).tolist()


def _crop_randomly(image: Image.Image, rng: random.Random) -> Image.Image:
    """Resample a rotated rectangle that lies entirely inside `image` to the size of `image`."""
    scale, stretch = rng.uniform(*CAMERA_CROP_RANGE), math.exp(rng.uniform(-0.15, 0.15))
    roll = rng.uniform(-MAX_CAMERA_ROLL_RADIANS, MAX_CAMERA_ROLL_RADIANS)
    cos, sin = math.cos(roll), math.sin(roll)
    matrix = np.array([[cos, -sin], [sin, cos]]) * [scale * stretch, scale / stretch]
    matrix /= max(1, np.abs(matrix).sum(axis=1).max())
    margins = 1 - np.abs(matrix).sum(axis=1)
    origin = (1 + margins * [rng.uniform(-1, 1), rng.uniform(-1, 1)] - matrix.sum(axis=1)) / 2
    size = np.array(image.size)
    affine = np.column_stack([matrix * size[:, None] / size, origin * size])
    return image.transform(image.size, Image.Transform.AFFINE, affine.ravel().tolist(), Image.Resampling.BICUBIC)
