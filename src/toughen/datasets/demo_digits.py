"""The dataset of `toughen demo`: one drawing of each digit to train on, and handwritten digits to test on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy.interpolate import make_interp_spline

from toughen.core.atomic_files import write_atomically
from toughen.imaging.decode import encode_png

# The drawings were chosen on this many of scikit-learn's first digits, so those are never test images.
DEVELOPMENT_DIGIT_COUNT = 400
TEST_IMAGES_PER_CLASS = 20
TEST_IMAGE_SIZE = 64
TEMPLATE_SIZE = 256
# Templates and test images have the same framing: each digit fills this fraction of the image's height.
DIGIT_HEIGHT_FRACTION = 0.78
# The pen strokes of each digit in continental European handwriting, with a crossed 7. A stroke is a spline through
# (x, y) points, on a grid that is 100 units high.
STROKES_BY_DIGIT = (
    [[(30, 0), (8, 22), (4, 55), (12, 86), (30, 100), (49, 84), (55, 50), (49, 17), (30, 0)]],
    [[(14, 42), (38, 0)], [(38, 0), (38, 100)]],
    [[(8, 22), (22, 0), (40, 14), (36, 52), (10, 94)], [(10, 94), (36, 94), (62, 100)]],
    [[(6, 12), (28, 0), (44, 16), (26, 44)], [(26, 44), (52, 60), (56, 84), (34, 100), (10, 94)]],
    [[(32, 0), (12, 36), (2, 66)], [(2, 66), (58, 60)], [(50, 30), (40, 64), (34, 100)]],
    [[(56, 0), (10, 6)], [(10, 6), (8, 44)], [(8, 44), (34, 46), (48, 70), (36, 94), (12, 98)]],
    [[(28, 0), (10, 32), (6, 66), (16, 92), (38, 100), (58, 82), (44, 59), (10, 64)]],
    [[(8, 6), (52, 2)], [(52, 2), (38, 52), (20, 100)], [(12, 54), (60, 50)]],
    [[(30, 0), (10, 18), (30, 47), (50, 78), (30, 100), (11, 80), (30, 47), (50, 18), (30, 0)]],
    [[(46, 14), (26, 0), (7, 22), (22, 45), (48, 34)], [(46, 14), (54, 52), (54, 82), (36, 100), (12, 95)]],
)
PEN_RADIUS = 8
POINTS_PER_STROKE = 400
PIXELS_PER_UNIT = 5


class HandwrittenDigit(NamedTuple):
    """One test image.

    Attributes:
        dataset_index: Its index in scikit-learn's dataset.
        label: The digit, from 0 to 9.
        image: Dark on white, TEST_IMAGE_SIZE pixels square.
    """

    dataset_index: int
    label: int
    image: Image.Image


def write_digit_dataset(directory: Path) -> None:
    """Write the `train` and `test` splits into `directory`."""
    for label in range(10):
        _write_image(_draw_template(label), directory / "train" / str(label) / "drawing.png")
    for digit in load_handwritten_digits():
        _write_image(digit.image, directory / "test" / str(digit.label) / f"{digit.dataset_index:04}.png")


def load_handwritten_digits() -> list[HandwrittenDigit]:
    """Return TEST_IMAGES_PER_CLASS of scikit-learn's digits per class, from those after DEVELOPMENT_DIGIT_COUNT."""
    from sklearn.datasets import load_digits

    dataset = load_digits()
    masks = (dataset.images * 255 / dataset.images.max()).round().astype(np.uint8)
    digits = []
    for label in range(10):
        indices = DEVELOPMENT_DIGIT_COUNT + np.flatnonzero(dataset.target[DEVELOPMENT_DIGIT_COUNT:] == label)
        # Even spacing covers the whole dataset, in which consecutive digits have the same writer.
        for index in indices[np.linspace(0, len(indices) - 1, TEST_IMAGES_PER_CLASS, dtype=int)].tolist():
            digits.append(
                HandwrittenDigit(index, label, _draw_centered(Image.fromarray(masks[index]), TEST_IMAGE_SIZE))
            )
    return digits


def _draw_template(label: int) -> Image.Image:
    """Draw the strokes of the digit `label` with a round pen."""
    margin = 2 * PEN_RADIUS
    mask = Image.new("L", (PIXELS_PER_UNIT * (100 + 2 * margin),) * 2)
    draw = ImageDraw.Draw(mask)
    for points in STROKES_BY_DIGIT[label]:
        spline = make_interp_spline(np.linspace(0, 1, len(points)), points, k=min(3, len(points) - 1))
        for center in PIXELS_PER_UNIT * (margin + spline(np.linspace(0, 1, POINTS_PER_STROKE))):
            draw.circle(center.tolist(), PIXELS_PER_UNIT * PEN_RADIUS, 255)
    return _draw_centered(mask.crop(mask.getbbox()), TEMPLATE_SIZE)


def _draw_centered(mask: Image.Image, image_size: int) -> Image.Image:
    """Return a white square image with the light-on-black `mask` drawn in black at its center."""
    digit_size = round(DIGIT_HEIGHT_FRACTION * image_size)
    mask = ImageOps.contain(mask, (digit_size, digit_size), Image.Resampling.BICUBIC)
    image = Image.new("L", (image_size, image_size), "white")
    image.paste(0, ((image_size - mask.width) // 2, (image_size - mask.height) // 2), mask)
    return image


def _write_image(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, encode_png(image), sync=False)
