"""Sharp backgrounds for scenes with many objects, from the sample photos of scikit-image and scikit-learn.

A detector sees the whole frame at full resolution. On a blurred background it would learn that any sharp edge is an
object.
"""

import functools
import math
import random

import numpy as np
from PIL import Image
from skimage import data

from toughen.render.composition.backgrounds import COLLAGE_COUNT, get_collage

# A rectangle is split in two with a probability of its longer side divided by this length, in pixels.
SPLIT_LENGTH = 520
MIN_SPLIT_LENGTH = 64
# The range of the magnification of a photo.
SCALE_RANGE = (0.45, 1.5)
COLLAGE_PROBABILITY = 0.2
HUE_ROTATION_PROBABILITY = 0.6


def build_photo_mosaic(width: int, height: int, rng: random.Random) -> Image.Image:
    """Tile an image with crops of the built-in photos, each in a random scale, orientation and hue.

    Args:
        width: The width in pixels.
        height: The height in pixels.
        rng: Draws the layout and the crops.

    Returns:
        An RGB image.
    """
    length = max(width, height)
    if length < MIN_SPLIT_LENGTH or rng.random() > length / SPLIT_LENGTH:
        return sample_photo_crop(width, height, rng)
    split = round(length * rng.uniform(0.3, 0.7))
    mosaic = Image.new("RGB", (width, height))
    if width >= height:
        mosaic.paste(build_photo_mosaic(split, height, rng))
        mosaic.paste(build_photo_mosaic(width - split, height, rng), (split, 0))
    else:
        mosaic.paste(build_photo_mosaic(width, split, rng))
        mosaic.paste(build_photo_mosaic(width, height - split, rng), (0, split))
    return mosaic


def sample_photo_crop(width: int, height: int, rng: random.Random) -> Image.Image:
    """Return an RGB crop of `width` by `height` pixels from a built-in photo or collage, drawn with `rng`."""
    if rng.random() < COLLAGE_PROBABILITY:
        photo = get_collage(rng.randrange(COLLAGE_COUNT)).image.convert("RGB")
    else:
        photo = rng.choices(*_load_photos())[0]
    if rng.random() < 0.6:
        photo = photo.transpose(rng.choice((Image.Transpose.FLIP_LEFT_RIGHT, *Image.Transpose)))
    scale = max(math.exp(rng.uniform(*map(math.log, SCALE_RANGE))), width / photo.width, height / photo.height)
    crop_width, crop_height = min(photo.width, width / scale), min(photo.height, height / scale)
    left, top = rng.uniform(0, photo.width - crop_width), rng.uniform(0, photo.height - crop_height)
    box = left, top, min(photo.width, left + crop_width), min(photo.height, top + crop_height)
    crop = photo.resize((width, height), Image.Resampling.BICUBIC, box)
    return crop.convert("RGB", _sample_color_matrix(rng))


def _sample_color_matrix(rng: random.Random) -> tuple[float, ...]:
    """Return the matrix, for `Image.convert`, of a hue rotation with a change of saturation and a color cast."""
    angle = rng.uniform(0, math.tau) if rng.random() < HUE_ROTATION_PROBABILITY else 0.0
    gray = np.full((3, 3), 1 / 3)
    cross_product = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    chroma = math.cos(angle) * (np.eye(3) - gray) + math.sin(angle) * cross_product
    gains = np.array([[rng.uniform(0.85, 1.15)] for _ in range(3)])
    matrix = gains * (gray + rng.uniform(0.5, 1.3) * chroma)
    return tuple(np.pad(matrix, ((0, 0), (0, 1))).ravel().tolist())


@functools.cache
def _load_photos() -> tuple[list[Image.Image], list[float]]:
    """Return the photos and their sampling weights. Those that show many things weigh more than textures."""
    # Importing scikit-learn's data sets takes a second.
    from sklearn.datasets import load_sample_images

    temple, flower = load_sample_images().images
    weighted_arrays = [
        (data.stereo_motorcycle()[0], 6.0),
        (temple, 4.0),
        (data.astronaut(), 2.5),
        (data.coffee(), 2.0),
        (data.rocket(), 1.5),
        (data.camera(), 1.0),
        (flower, 1.0),
        (data.chelsea(), 0.5),
        (data.immunohistochemistry(), 0.3),
        (data.brick(), 0.5),
        (data.grass(), 0.5),
        (data.gravel(), 0.5),
        (data.page(), 0.7),
    ]
    photos = [Image.fromarray(array).convert("RGB") for array, _ in weighted_arrays]
    return photos, [weight for _, weight in weighted_arrays]
