"""Logos printed on a surface, in their own colors or in one ink, which may be lighter than the surface."""

import colorsys
import random
from dataclasses import replace

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import measure
from skimage.morphology import convex_hull_image

from toughen.render.composition.mipmap import Mipmap
from toughen.render.composition.scene_object import SceneObject
from toughen.render.cutouts.shape_estimation import MAX_COUNTER_COUNT, build_cutout_surface
from toughen.render.scene import Triple
from toughen.render.surface import Surface

LUMA_WEIGHTS = np.array((0.299, 0.587, 0.114))
# A plate fills more than this fraction of its convex hull.
MIN_PLATE_SOLIDITY = 0.85
# A counter fills more than this fraction of its convex hull, and each of its channels has at least this gray level.
MIN_COUNTER_SOLIDITY = 0.93
MIN_COUNTER_LEVEL = 224
# The minimum difference in luma, from 0 to 1, between the surface and the ink.
MIN_CONTRAST = 0.3
# Below this fraction of a plate's area, its print is not what identifies it.
MIN_INK_FRACTION = 0.02
# The probability that the surface ends near the logo, as a banner does, instead of filling the image.
BANNER_PROBABILITY = 0.35
# The amplitude of folds, as a fraction of the logo's size.
MAX_FOLD_AMPLITUDE = 0.035
SURFACE_OFFSET = np.array([0, 0, 0.006], np.float32)


def is_plate(image: Image.Image) -> bool:
    """Return whether the RGBA cut-out `image` is one convex piece with print on it, as a sign or a tile is."""
    pixels = np.asarray(image)
    mask = pixels[..., 3] > 127
    if not mask.any() or mask.sum() < MIN_PLATE_SOLIDITY * convex_hull_image(mask).sum():
        return False
    return bool(_measure_print(pixels[..., :3], mask)[mask].mean() > MIN_INK_FRACTION / 4)


def extract_ink(image: Image.Image) -> np.ndarray:
    """Return the coverage (H, W), from 0 to 1, of the RGBA cut-out `image` when it is printed in one ink."""
    pixels = np.asarray(image)
    colors, alpha = pixels[..., :3], pixels[..., 3] / 255
    mask = alpha > 0.5
    if is_plate(image):
        coverage = _measure_print(colors, mask)
        ink = alpha * (1 - coverage if _are_counters(colors, mask & (coverage > 0.5)) else coverage)
    else:
        ink = alpha * np.clip((255 - colors.min(axis=2)) / 80, 0, 1)
    min_area = MIN_INK_FRACTION if is_plate(image) else 0.5
    return ink if ink.sum() > min_area * alpha.sum() else alpha


class PrintedLogo(SceneObject):
    """A logo on a surface whose color, size and folds are drawn for each scene.

    Args:
        image: The logo as an RGBA cut-out.
        is_monochrome: Whether it is printed in one ink instead of its own colors.
    """

    shape = "flat"
    max_rotation = 25.0
    backing_surface_count = 1

    def __init__(self, image: Image.Image, is_monochrome: bool) -> None:
        self._is_monochrome = is_monochrome
        self._is_plate = is_plate(image) and not is_monochrome
        if is_monochrome:
            ink = Image.fromarray((255 * extract_ink(image)).astype(np.uint8))
            ink = ink.crop(ink.point(lambda level: level // 128).getbbox())
            image = Image.new("RGB", ink.size, "white")
            image.putalpha(ink)
        pixels = np.asarray(image) / 255
        lumas = pixels[..., :3][pixels[..., 3] >= pixels[..., 3].max() / 2] @ LUMA_WEIGHTS
        self._ink_lumas = np.percentile(lumas, (10, 30, 50, 70, 90))
        self.extent = image.width / max(image.size), image.height / max(image.size)
        self._texture = Mipmap(image)
        self._plane = build_cutout_surface(image, "flat")

    def get_surfaces(self, pixel_size: float, variation: float, rng: random.Random) -> list[Surface]:
        """Return the surface and the ink on it. Implements `SceneObject.get_surfaces`, and ignores `variation`."""
        ink_color, surface_color = self._sample_colors(rng)
        margins = [rng.uniform(0.15, 0.5) * min(self.extent) if rng.random() < BANNER_PROBABILITY else 2.0] * 2
        if rng.random() < 0.5:
            margins[0] = 2.0
        scales = [1 + margin / length for margin, length in zip(margins, self.extent, strict=True)]
        plane = self._plane
        surface = replace(
            plane,
            vertices=(plane.vertices * (*scales, 1) + SURFACE_OFFSET).astype(np.float32),
            color=plane.color * np.square(surface_color, dtype=np.float32),
        )
        ink = replace(
            plane,
            vertices=self._fold_vertices(plane.vertices, rng),
            texture=self._texture.get_level(pixel_size),
            color=plane.color * np.square(ink_color, dtype=np.float32),
        )
        return [surface, ink]

    def _sample_colors(self, rng: random.Random) -> tuple[Triple, Triple]:
        """Return the encoded RGB factor on the ink, and a surface color on which that ink is legible."""
        white, black = (1.0, 1.0, 1.0), (0.1, 0.1, 0.1)
        ink_color = white
        if self._is_monochrome:
            (ink_color,) = rng.choices((white, black, _sample_color(rng)), (0.55, 0.2, 0.25))
        ink_lumas = self._ink_lumas * (LUMA_WEIGHTS @ ink_color)
        neutral_color = white if np.median(ink_lumas) < 0.8 - 0.25 * self._is_monochrome else black
        if rng.random() < (0.2 if self._is_monochrome else 0.45):
            return ink_color, neutral_color
        for _ in range(8):
            color = _sample_color(rng)
            if self._is_plate or np.abs(ink_lumas - LUMA_WEIGHTS @ color).min() > MIN_CONTRAST:
                return ink_color, color
        return ink_color, neutral_color

    def _fold_vertices(self, vertices: np.ndarray, rng: random.Random) -> np.ndarray:
        folded = vertices.copy()
        for axis in (0, 1):
            amplitude = MAX_FOLD_AMPLITUDE * rng.random() ** 2
            frequencies = rng.uniform(-9, 9), rng.uniform(-9, 9), 0
            folded[:, axis] += amplitude * np.sin(vertices @ frequencies + rng.uniform(0, 7))
        return folded


def _are_counters(colors: np.ndarray, print_mask: np.ndarray) -> bool:
    """Return whether `print_mask` covers only white, convex regions of `colors`, like the inside of 0 or D."""
    regions = measure.regionprops(measure.label(ndimage.binary_opening(print_mask)))
    if not 1 <= len(regions) <= MAX_COUNTER_COUNT or np.median(colors[print_mask].min(axis=1)) < MIN_COUNTER_LEVEL:
        return False
    return all(region.solidity > MIN_COUNTER_SOLIDITY for region in regions)


def _sample_color(rng: random.Random) -> Triple:
    return colorsys.hsv_to_rgb(rng.random(), rng.random() ** 0.6, rng.uniform(0.15, 1))


def _measure_print(colors: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return how far, from 0 to 1, each of the uint8 `colors` is from the most common one inside `mask`."""
    color_bins = colors.astype(int) // 32 @ (64, 8, 1)
    base_color = np.median(colors[mask & (color_bins == np.bincount(color_bins[mask]).argmax())], axis=0)
    distance = np.abs(colors - base_color).max(axis=2)
    full_contrast = max(100.0, 0.7 * np.percentile(ndimage.maximum_filter(distance, 3)[mask], 97))
    return np.clip(1.5 * distance / full_contrast - 0.5, 0, 1)
