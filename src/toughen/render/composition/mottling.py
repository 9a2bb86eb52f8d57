"""Perlin noise over a render, which imitates the uneven shading of cloth."""

import functools

import numpy as np
from PIL import Image

NOISE_TEXTURE_SIZE = 512
# The number of lattice cells along the noise texture in each octave.
OCTAVE_CELL_COUNTS = (8, 16, 32, 64, 128)
OCTAVE_PERSISTENCE = 0.6


def apply_mottling(image: np.ndarray, opacity: float, seed: int) -> None:
    """Blend a patch of noise into an image in place.

    Args:
        image: uint8 (3, size, size).
        opacity: The weight of the noise, from 0 to 1.
        seed: Selects the patch.
    """
    rng = np.random.default_rng([seed, 1])
    size = image.shape[1]
    # The noise is on the object, so it is lit like it.
    brightness = np.float32(image[:, size // 4 : size - size // 4, size // 4 : size - size // 4].mean())
    patch_size = rng.uniform(0.1, 0.4) * NOISE_TEXTURE_SIZE
    left, top = rng.uniform(0, NOISE_TEXTURE_SIZE - patch_size, 2)
    box = left, top, left + patch_size, top + patch_size
    noise = np.asarray(_get_perlin_noise().resize((size, size), Image.Resampling.BILINEAR, box))
    image[:] = (image + opacity * (2 * brightness * noise - image) + 0.5).clip(0, 255)


@functools.cache
def _get_perlin_noise() -> Image.Image:
    """Return fractal gradient noise as a float32 image from 0 to 1."""
    rng = np.random.default_rng(0)
    total = np.zeros((NOISE_TEXTURE_SIZE, NOISE_TEXTURE_SIZE))
    for octave, cell_count in enumerate(OCTAVE_CELL_COUNTS):
        angles = rng.uniform(0, 2 * np.pi, (cell_count + 1, cell_count + 1))
        offsets, cells = np.modf((np.arange(NOISE_TEXTURE_SIZE) + 0.5) * cell_count / NOISE_TEXTURE_SIZE)
        fade = offsets**3 * (offsets * (6 * offsets - 15) + 10)
        weights = 1 - fade, fade
        for row, column in np.ndindex(2, 2):
            indices = np.ix_(cells.astype(int) + row, cells.astype(int) + column)
            ramp = np.cos(angles)[indices] * (offsets - column) + np.sin(angles)[indices] * (offsets - row)[:, None]
            total += OCTAVE_PERSISTENCE**octave * np.outer(weights[row], weights[column]) * ramp
    return Image.fromarray((0.5 + total / (4 * total.std())).clip(0, 1).astype(np.float32))
