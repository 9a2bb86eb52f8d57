"""Random variations of a flat drawing, since a real sign or logo rarely matches the user's template exactly.

A drawing is decomposed into a base layer and the symbol on it. The symbol is then drawn with a different size, stroke
weight and distortion.
"""

import random
from dataclasses import replace

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.morphology import skeletonize

from toughen.render.composition.mipmap import Mipmap
from toughen.render.cutouts.matting import fill_from_nearest
from toughen.render.cutouts.shape_estimation import PLANE_GRID_SIZE
from toughen.render.surface import Surface

# Drawings are resized so that their longest side has this many pixels. The four lengths below are in those pixels.
TEXTURE_SIZE = 192
# The distances by which strokes are dilated, or eroded if negative.
STROKE_OFFSETS = (-2, -1, 0, 1.5)
# The half widths at which strokes are redrawn along their skeleton.
STROKE_RADII = (2, 3, 4)
# A region with a larger half width is a filled area, not a stroke.
MAX_STROKE_RADIUS = 7.5
# The minimum distance of a symbol from the outline.
MIN_SYMBOL_MARGIN = 7
# The minimum difference between a symbol and the base color, in gray levels.
MIN_SYMBOL_CONTRAST = 60

# The ranges of the symbol's distortion at a `variation` of 1. Shift and jitter are fractions of the drawing's size.
LOG_SCALE_RANGE = (-0.35, 0.15)
MAX_LOG_ASPECT_RATIO = 0.25
MAX_SHEAR = 0.12
MAX_SHIFT = 0.04
MAX_VERTEX_JITTER = 0.025
# The probabilities that the base layer is faded, and that one side of the symbol is erased.
FADE_PROBABILITY = 0.3
ERASE_PROBABILITY = 0.15
# Puts the symbol just in front of the base layer, so that it passes the depth test at any angle.
SYMBOL_OFFSET = np.array([0, 0, 0.004], np.float32)


class TemplateVariations:
    """The precomputed layers of a drawing, from which variations are sampled.

    Args:
        image: The drawing as an RGBA cut-out.
    """

    def __init__(self, image: Image.Image) -> None:
        scale = TEXTURE_SIZE / max(image.size)
        size = max(2, round(scale * image.width)), max(2, round(scale * image.height))
        colors = np.array(image.convert("RGB").resize(size))
        alpha = np.array(image.getchannel("A").resize(size))
        symbol_mask, base_color = _segment_symbol(colors, alpha > 127)
        self._symbol_layers = []
        if symbol_mask.any():
            stroke_colors = _extend_stroke_colors(colors, symbol_mask)
            self._symbol_layers = [_make_layer(stroke_colors, mask) for mask in _compute_stroke_variants(symbol_mask)]
        rows, columns = np.nonzero(symbol_mask if symbol_mask.any() else alpha)
        # The top left and bottom right corners, in texture coordinates.
        self._symbol_bounds = np.array([(columns.min(), rows.min()), (columns.max(), rows.max())]) / size
        colors[ndimage.binary_dilation(symbol_mask, iterations=3)] = base_color
        bold_colors = ndimage.minimum_filter(colors, (5, 5, 1))
        thin_colors = ndimage.maximum_filter(colors, (3, 3, 1))
        self._base_layers = [_make_layer(variant, alpha) for variant in (colors, bold_colors, thin_colors)]
        self._faded_base_layer = _make_layer(_fade_colors(colors), alpha)

    def sample_surfaces(self, plane: Surface, pixel_size: float, variation: float, rng: random.Random) -> list[Surface]:
        """Sample one variation of the drawing.

        Args:
            plane: The untextured surface of the flat cut-out.
            pixel_size: The length of the drawing's longest side in the render, in pixels.
            variation: The strength of the distortion, from 0 to 1.
            rng: The scene's random number generator.

        Returns:
            The base layer, followed by the symbol if the drawing has one.
        """
        base_layer = self._faded_base_layer if rng.random() < FADE_PROBABILITY else rng.choice(self._base_layers)
        base_texture = base_layer.get_level(pixel_size)
        distorted_uv = self._distort_uv(plane.uv, variation, rng)
        if not self._symbol_layers:
            # Distort the center of the base layer like a symbol, and keep its outline fixed.
            weights = np.clip(1.5 - 6 * np.square(plane.uv - 0.5).sum(axis=1, keepdims=True), 0, 1)
            uv = plane.uv + weights * (distorted_uv - plane.uv)
            return [replace(plane, uv=uv.astype(np.float32), texture=base_texture)]
        symbol_texture = rng.choice(self._symbol_layers).get_level(pixel_size)
        if rng.random() < ERASE_PROBABILITY:
            symbol_texture = self._erase_side(symbol_texture, variation * rng.uniform(0.1, 0.35), rng)
        symbol = replace(
            plane, vertices=plane.vertices - SYMBOL_OFFSET, uv=distorted_uv.astype(np.float32), texture=symbol_texture
        )
        return [replace(plane, texture=base_texture), symbol]

    def _distort_uv(self, uv: np.ndarray, variation: float, rng: random.Random) -> np.ndarray:
        """Return `uv` after a random affine transform about the symbol's center, with per-vertex jitter."""
        noise = np.frombuffer(rng.randbytes(2 * (PLANE_GRID_SIZE + 1) ** 2), np.int8).reshape(-1, 2) / 128
        jitter = variation * MAX_VERTEX_JITTER * noise
        log_scale = rng.uniform(*LOG_SCALE_RANGE)
        log_aspect_ratio = rng.uniform(-MAX_LOG_ASPECT_RATIO, MAX_LOG_ASPECT_RATIO)
        log_scales = np.array([log_scale + log_aspect_ratio, log_scale - log_aspect_ratio / 2])
        scale_u, scale_v = np.exp(-variation * log_scales)
        shear_v = variation * rng.uniform(-MAX_SHEAR, MAX_SHEAR)
        shear_u = variation * rng.uniform(-MAX_SHEAR, MAX_SHEAR)
        shift = [variation * rng.uniform(-MAX_SHIFT, MAX_SHIFT) for _ in range(2)]
        center = self._symbol_bounds.mean(axis=0)
        return (uv - center) @ ((scale_u, shear_v / 2), (shear_u, scale_v)) + center + shift + jitter

    def _erase_side(self, texture: np.ndarray, fraction: float, rng: random.Random) -> np.ndarray:
        """Return a copy of the packed `texture` in which `fraction` of the symbol is transparent on a random side."""
        axis = rng.randrange(2)
        is_from_end = rng.randrange(2) == 1
        start, end = self._symbol_bounds[:, axis]
        if is_from_end:
            start, end = end, start
        boundary = round((start + fraction * (end - start)) * texture.shape[1 - axis])
        erased_range = slice(boundary, None) if is_from_end else slice(boundary)
        result = texture.copy()
        # Alpha is the highest byte of a packed texel.
        if axis == 0:
            result[:, erased_range] &= 0xFFFFFF
        else:
            result[erased_range] &= 0xFFFFFF
        return result


def _segment_symbol(colors: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the symbol's mask and the base color of the drawing that `mask` covers.

    The base color is one of the two most common colors of the interior. The symbol consists of the components that
    contrast with it and do not touch the margin. Its mask is empty if there are none.
    """
    edge_distance = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    color_bins = colors.astype(int) // 32 @ (64, 8, 1)
    interior = edge_distance > 0.3 * edge_distance.max()
    for color_bin in np.argsort(-np.bincount(color_bins[interior], minlength=512))[:2]:
        base_mask = interior & (color_bins == color_bin)
        if not base_mask.any():
            continue
        base_color = np.median(colors[base_mask], axis=0)
        contrast = np.abs(colors - base_color).max(axis=2)
        threshold = max(MIN_SYMBOL_CONTRAST, 0.4 * np.percentile(contrast[interior], 97))
        labels = ndimage.label(contrast > threshold)[0]
        symbol_mask = (labels > 0) & ~np.isin(labels, labels[edge_distance < MIN_SYMBOL_MARGIN])
        # Components that enclose half of the drawing are a frame, not a symbol.
        if symbol_mask.any() and ndimage.binary_fill_holes(symbol_mask).sum() < 0.5 * mask.sum():
            return symbol_mask, base_color
    return np.zeros_like(mask), colors[interior][0]


def _compute_stroke_variants(symbol_mask: np.ndarray) -> list[np.ndarray]:
    """Return a uint8 alpha mask of the symbol for each of `STROKE_OFFSETS` and `STROKE_RADII`."""
    inner_distance = ndimage.distance_transform_edt(symbol_mask)
    signed_distance = np.where(symbol_mask, inner_distance - 0.5, 0.5 - ndimage.distance_transform_edt(~symbol_mask))
    skeleton = skeletonize(ndimage.binary_closing(symbol_mask) | symbol_mask)
    skeleton_distance = ndimage.distance_transform_edt(~skeleton)
    filled_interiors = inner_distance > MAX_STROKE_RADIUS
    filled_field = -np.inf
    if filled_interiors.any():
        filled_field = MAX_STROKE_RADIUS - ndimage.distance_transform_edt(~filled_interiors)
    fields = [signed_distance + offset for offset in STROKE_OFFSETS]
    fields += [np.maximum(radius - skeleton_distance, filled_field) for radius in STROKE_RADII]
    return [(255 * np.clip(field + 0.5, 0, 1)).astype(np.uint8) for field in fields]


def _extend_stroke_colors(colors: np.ndarray, symbol_mask: np.ndarray) -> np.ndarray:
    """Return, for every pixel, the color at the center of the nearest stroke."""
    return fill_from_nearest(colors, ndimage.binary_erosion(symbol_mask, iterations=2) | skeletonize(symbol_mask))


def _fade_colors(colors: np.ndarray) -> np.ndarray:
    """Return `colors` with the light ones blended toward white."""
    white_weight = np.clip((colors @ (0.3, 0.59, 0.11) - 130) / 60, 0, 1)[..., None]
    return (colors + white_weight * (255 - colors)).astype(np.uint8)


def _make_layer(colors: np.ndarray, alpha: np.ndarray) -> Mipmap:
    return Mipmap(Image.fromarray(np.dstack([colors, alpha])))
