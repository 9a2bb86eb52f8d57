"""The unlabeled structures of scenes with many objects: shelf boards and table tops."""

import colorsys
import random

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from toughen.render.composition.backgrounds import COLLAGE_COUNT, get_collage, sample_square_crop
from toughen.render.composition.sprites import Sprite


def build_shelf_board(width: int, height: int, slope: float, color: tuple[int, ...], rng: random.Random) -> Sprite:
    """Draw the front edge of a shelf, with price tags.

    Args:
        width: Its length in pixels.
        height: Its thickness in pixels.
        slope: The number of rows that it descends in each column.
        color: Its RGB color.
        rng: Draws the tags.

    Returns:
        A sprite whose top left corner is that of the sloped board's bounding box.
    """
    image = Image.new("RGBA", (width, height), color)
    draw = ImageDraw.Draw(image)
    draw.line((0, height - 1, width, height - 1), tuple(channel // 2 for channel in color), 2)
    font = ImageFont.load_default(max(4, round(0.6 * height)))
    left = rng.uniform(0, 4 * height)
    while left < width:
        tag_width = height * rng.uniform(1.8, 3)
        draw.rectangle((left, 1, left + tag_width, height - 1), rng.choice(("#eee", "#eee", "#ed4", "#e73")))
        draw.text((left + 0.1 * height, height / 2), f"{rng.uniform(0.5, 9.9):.2f}", "#222", font, anchor="lm")
        for x in range(round(left + 1.5 * height), round(left + tag_width) - 1):
            if rng.random() < 0.5:
                draw.line((x, 0.3 * height, x, 0.7 * height), "#444")
        left += tag_width + height * rng.uniform(1, 9)
    rise = abs(slope) * width
    coefficients = 1, 0, 0, -slope, 1, -rise * (slope < 0)
    return _convert_to_sprite(
        image.transform((width, height + round(rise)), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)
    )


def build_table_top(size: int, horizon: float, rng: random.Random) -> Sprite:
    """Draw a table in perspective, with wood grain, a plain color or a printed cloth.

    Args:
        size: The width and height of the scene, in pixels.
        horizon: The row of the table's far edge, as a fraction of `size`.
        rng: Draws the material and the outline.

    Returns:
        A sprite of the scene's size.
    """
    collage = get_collage(rng.randrange(COLLAGE_COUNT)).image
    is_wood = rng.random() < 0.4
    hsv = (rng.uniform(0.05, 0.11), rng.uniform(0.3, 0.7)) if is_wood else (rng.random(), 0.4 * rng.random() ** 2)
    base = Image.new("RGB", (size, size), sample_furniture_color(rng, *hsv))
    if is_wood:
        grain = np.frombuffer(rng.randbytes(6 * 96), np.uint8).reshape(96, 6)
        pattern = Image.fromarray(grain).resize((size, size), Image.Resampling.BILINEAR).convert("RGB")
    else:
        pattern = sample_square_crop(collage, size, rng)
    image = Image.blend(base, pattern, rng.uniform(0.05, 0.25) if is_wood else 0.8 * rng.random() ** 2)
    far_left, far_right = rng.uniform(-0.3, 0.2), rng.uniform(0.8, 1.3)
    tilt = rng.uniform(-0.08, 0.08)
    corners = (far_left, horizon - tilt), (far_right, horizon + tilt), (far_right + 0.4, 1.1), (far_left - 0.4, 1.1)
    mask = Image.new("L", (size, size))
    ImageDraw.Draw(mask).polygon([(size * x, size * y) for x, y in corners], 255)
    image.putalpha(mask)
    return _convert_to_sprite(image)


def sample_furniture_color(rng: random.Random, hue: float, saturation: float) -> tuple[int, ...]:
    """Return an RGB color, from 0 to 255, of `hue` and `saturation` with a random brightness."""
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, rng.uniform(0.25, 0.9)))


def _convert_to_sprite(image: Image.Image) -> Sprite:
    channels = np.array(image.split(), np.float32)
    coverage = channels[3] / 255
    return Sprite(channels[:3] * coverage, coverage, coverage > 0.5)
