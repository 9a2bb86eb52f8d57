"""Solid objects of no class in a class's own colors, so that a detector cannot find the class by color alone."""

import math
import random
import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from toughen.render.composition.photo_mosaics import sample_photo_crop
from toughen.render.composition.scene_object import SceneObject
from toughen.render.composition.sprites import Pose, render_sprite
from toughen.render.cutouts.cutout import Cutout
from toughen.render.lighting import Lighting
from toughen.render.meshes.random_solids import build_random_solid

TEXTURE_SIZE = 128
PALETTE_SPRITE_SIZE = 32
# An object whose colors deviate less than this, in gray levels, has no print.
MAX_PLAIN_DEVIATION = 35
MAX_MARK_COUNT = 12
SOLID_PROBABILITY_BY_SHAPE = {"scan": 0.75, "round": 0.4}


def build_distractor(source: SceneObject, seed: int) -> SceneObject:
    """Build a random solid with the colors of an object, and none of its shape or print.

    Args:
        source: The object whose colors are sampled in proportion to their area.
        seed: Determines the result.

    Returns:
        A mesh of primitives, a box or an inflated union. The last two have marks and letters if `source` has print.
    """
    rng = random.Random(seed)
    sprite = render_sprite(source, Pose(PALETTE_SPRITE_SIZE), Lighting(), 0.0, rng)
    palette = np.full((1, 3), 128.0)
    if sprite:
        palette = (sprite.colors[:, sprite.mask] / sprite.coverage[sprite.mask]).T.clip(0, 255)

    def sample_color() -> tuple[int, ...]:
        return tuple(palette[rng.randrange(len(palette))].astype(int).tolist())

    is_printed = palette.std(axis=0).max() > MAX_PLAIN_DEVIATION
    if rng.random() < SOLID_PROBABILITY_BY_SHAPE.get(source.shape, 0.1):
        return build_random_solid(sample_color, rng)
    is_box = rng.random() < (0.75 if source.shape in ("boxy", "card") else 0.25)
    # A plain class may itself be a simple solid, so its distractors always have several parts.
    part_count = rng.randint(1, 2) if is_printed else rng.randint(2, 4)
    mask = _draw_box_outline(rng) if is_box and is_printed else _draw_union_outline(part_count, rng)
    image = Image.new("RGB", mask.size, sample_color())
    draw = ImageDraw.Draw(image)
    for mark_index in range(rng.randint(3, MAX_MARK_COUNT) if is_printed else rng.randint(0, 3)):
        x, y = rng.uniform(0.1, 0.9) * mask.width, rng.uniform(0.1, 0.9) * mask.height
        radius = TEXTURE_SIZE * rng.uniform(0.2, 0.45) / math.sqrt(1 + mark_index)
        match rng.randrange(4 if is_printed else 3):
            case 0:
                draw.rectangle((0, y, mask.width, y + radius), sample_color())
            case 1:
                draw.ellipse((x - radius, y - radius / 2, x + radius, y + radius / 2), sample_color())
            case 2:
                draw.regular_polygon((x, y, radius), rng.randint(3, 6), rng.uniform(0, 360), sample_color())
            case _:
                word = "".join(rng.choices(string.ascii_letters, k=rng.randint(4, 8)))
                draw.text((x, y), word, sample_color(), ImageFont.load_default(8 + radius / 2), anchor="mm")
    image.putalpha(mask)
    return Cutout(image.crop(mask.getbbox()), "boxy" if is_box else "round")


def build_photo_distractor(seed: int) -> Cutout:
    """Build a random solid, determined by `seed`, whose texture is from a built-in photo."""
    rng = random.Random(seed)
    is_box = rng.random() < 0.3
    mask = _draw_box_outline(rng) if is_box else _draw_union_outline(rng.randint(1, 4), rng)
    image = sample_photo_crop(*mask.size, rng)
    image.putalpha(mask)
    return Cutout(image.crop(mask.getbbox()), "boxy" if is_box else "round")


def _draw_box_outline(rng: random.Random) -> Image.Image:
    shorter_side = round(TEXTURE_SIZE * rng.uniform(0.4, 1))
    return Image.new("L", (shorter_side, TEXTURE_SIZE) if rng.random() < 0.75 else (TEXTURE_SIZE, shorter_side), 255)


def _draw_union_outline(part_count: int, rng: random.Random) -> Image.Image:
    mask = Image.new("L", (TEXTURE_SIZE, TEXTURE_SIZE))
    draw = ImageDraw.Draw(mask)
    for part_index in range(part_count):
        radius, angle = TEXTURE_SIZE * rng.uniform(0.24, 0.32), rng.uniform(0, math.tau)
        # Each further part overlaps the first one.
        offset = 0.2 * TEXTURE_SIZE * (part_index > 0)
        x, y = TEXTURE_SIZE / 2 + offset * math.cos(angle), TEXTURE_SIZE / 2 + offset * math.sin(angle)
        x_radius, y_radius = rng.sample((radius, radius * rng.uniform(0.3, 0.9)), 2)
        box = x - x_radius, y - y_radius, x + x_radius, y + y_radius
        if rng.random() < 0.6:
            draw.ellipse(box, 255)
        else:
            draw.rounded_rectangle(box, rng.uniform(0, 0.8) * min(x_radius, y_radius), 255)
    return mask
