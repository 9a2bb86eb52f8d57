"""Procedural objects that belong to no class. They teach a network to give unknown objects a low confidence."""

import functools
import math
import random

from PIL import Image, ImageDraw

from toughen.render.composition.backgrounds import COLLAGE_COUNT, get_collage, sample_square_crop
from toughen.render.cutouts.cutout import Cutout

NEGATIVE_OBJECT_COUNT = 60
TEXTURE_SIZE = 96
SHAPES = ("flat", "boxy", "round")


@functools.cache
def get_negative_object(index: int) -> Cutout:
    """Return a cached random polygon that is textured with a crop of a built-in background.

    Args:
        index: Identifies and seeds the object. It is below `NEGATIVE_OBJECT_COUNT`.

    Returns:
        The object as a cut-out. Consecutive indices cycle through `SHAPES`.
    """
    rng = random.Random(index)
    shape = SHAPES[index % len(SHAPES)]
    if shape == "boxy":
        vertex_count, roughness = 4, 0.0
    else:
        vertex_count, roughness = rng.choice((3, 5, 8, 24, 24)), rng.uniform(0, 0.3)
    aspect_ratio = rng.uniform(0.5, 1)
    center = TEXTURE_SIZE / 2
    polygon = []
    for vertex_index in range(vertex_count):
        angle = math.tau * (vertex_index + 0.5) / vertex_count
        radius = TEXTURE_SIZE / 2 * rng.uniform(0.95 - roughness, 0.95)
        polygon.append((center + aspect_ratio * radius * math.sin(angle), center + radius * math.cos(angle)))
    mask = Image.new("L", (TEXTURE_SIZE, TEXTURE_SIZE))
    ImageDraw.Draw(mask).polygon(polygon, 255)
    collage = get_collage(rng.randrange(COLLAGE_COUNT))
    image = sample_square_crop(collage.image, 2 * TEXTURE_SIZE, rng).crop((0, 0, TEXTURE_SIZE, TEXTURE_SIZE))
    image.putalpha(mask)
    return Cutout(image.crop(mask.getbbox()), shape)
