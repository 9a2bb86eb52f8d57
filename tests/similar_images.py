"""Generators of classes whose images are almost equal, although none is a copy or a burst frame of another."""

import numpy as np
import skimage.data
from PIL import Image, ImageDraw

IMAGE_SIZE = 128
SUPERSAMPLING = 4


def add_sensor_noise(pixels, rng):
    noisy = rng.normal(np.asarray(pixels, float) * rng.uniform(0.96, 1.0), 3)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).convert("RGB")


def draw_defect(label, rng, scene="camera"):
    """A fixed camera. Class 1 has a small spot at a random position."""
    pixels = getattr(skimage.data, scene)()[::4, ::4].astype(float)
    if label:
        x, y = rng.integers(10, 110, 2)
        pixels[y : y + 6, x : x + 6] += 90 * np.sign(127.5 - pixels[y : y + 6, x : x + 6].mean())
    return add_sensor_noise(pixels, rng)


def draw_defect_with_two_cameras(label, rng):
    return draw_defect(label, rng, rng.choice(["camera", "brick"]))


def draw_foreign_object(label, rng):
    """A fixed camera. Class 1 has a large object at a random position."""
    pixels = skimage.data.gravel()[::4, ::4].astype(float)
    if label:
        x, y = rng.integers(10, 80, 2)
        pixels[y : y + 36, x : x + 36] = 255
    return add_sensor_noise(pixels, rng)


def draw_washer(label, rng, size_ratio=1.15, max_shift=4):
    """The classes differ only in size."""
    image = Image.new("L", (IMAGE_SIZE * SUPERSAMPLING,) * 2, 225)
    center = (IMAGE_SIZE / 2 + rng.uniform(-max_shift, max_shift, 2)) * SUPERSAMPLING
    radius = 18 * size_ratio**label * SUPERSAMPLING
    ImageDraw.Draw(image).circle(center.tolist(), radius, outline=70, width=round(radius / 2))
    return add_sensor_noise(image.reduce(SUPERSAMPLING), rng)


def draw_scattered_washer(label, rng):
    return draw_washer(label, rng, size_ratio=1.8, max_shift=25)


def draw_indicator(label, rng):
    """The classes differ only in color."""
    image = Image.fromarray(skimage.data.camera()[::4, ::4]).convert("RGB")
    ImageDraw.Draw(image).circle((90, 40), 30, [(230, 40, 40), (20, 150, 30)][label])
    return add_sensor_noise(image, rng)


def draw_card(label, rng):
    """The 10 of clubs or of spades."""
    image = Image.new("L", (IMAGE_SIZE * SUPERSAMPLING,) * 2, 90)
    canvas = ImageDraw.Draw(image)
    canvas.rounded_rectangle((110, 40, 402, 472), 20, 245)
    canvas.text((120, 50), "10", 0, font_size=36)
    for x, y in [(x, y) for x in (195, 317) for y in (115, 209, 303, 397)] + [(256, 162), (256, 350)]:
        canvas.polygon([(x, y), (x - 8, y + 28), (x + 8, y + 28)], 0)
        for lobe_x in x - 12, x + 12:
            canvas.circle((lobe_x, y + 6), 11, 0)
        if label:
            canvas.polygon([(x, y - 26), (x - 21, y), (x + 21, y)], 0)
        else:
            canvas.circle((x, y - 13), 11, 0)
    shift = rng.uniform(-12, 12, 2).tolist()
    moved = image.rotate(rng.uniform(-2, 2), Image.Resampling.BILINEAR, translate=shift, fillcolor=90)
    return add_sensor_noise(moved.reduce(SUPERSAMPLING), rng)


GENERATORS = [
    draw_defect,
    draw_defect_with_two_cameras,
    draw_foreign_object,
    draw_washer,
    draw_scattered_washer,
    draw_indicator,
    draw_card,
]
