"""Segmentation of the object in a template image from its plain or transparent background."""

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.morphology import convex_hull_image

from toughen.render.cutouts.template import (
    BACKGROUND_TOLERANCE,
    FOREGROUND_THRESHOLD,
    MIN_OBJECT_AREA_FRACTION,
    MIN_VISIBLE_ALPHA,
    Template,
    fit_background,
    get_border_pixels,
)

# The lengths below are in pixels of an image of this size.
REFERENCE_SIZE = 200
# The distance from an edge within which JPEG ringing is strong.
RINGING_RADIUS = 4
# The flood fill cannot pass through a gap in an outline that is up to twice this wide.
GAP_RADIUS = 2
# Weaker ringing, up to `RIPPLE_FRACTION` of the edge's contrast, extends over the edge's whole JPEG block.
JPEG_BLOCK_SIZE = 12
RIPPLE_FRACTION = 0.04
# In gray levels: the maximum detail and chroma of a shadow of zero darkness. Both limits grow with the darkness.
MAX_SHADOW_DETAIL = 0.7
MAX_SHADOW_CHROMA = 5.0
# The maximum fraction of the background's brightness that a shadow removes.
MAX_SHADOW_DARKENING = 0.6
# Connected components below this fraction of the largest one's area are noise, captions or badges.
MIN_COMPONENT_AREA_FRACTION = 0.04
# A convex hull that fills more than this fraction of its bounding box belongs to a box.
MIN_BOX_HULL_FILL = 0.84
# An object counts as low-contrast if more than this fraction of its area is close to the background color.
LOW_CONTRAST_AREA_FRACTION = 0.08
# The transparent padding around a cut-out, in pixels.
PADDING = 2


def extract_object(template: Template) -> Image.Image | None:
    """Cut the object out of a template.

    The object's colors are extended under the transparent pixels, so that no resampling filter mixes the background
    into its edge.

    Args:
        template: The decoded image.

    Returns:
        An RGBA image cropped to the object, or None if the object cannot be separated from the background.
    """
    colors, alpha = template
    if alpha is None:
        background = fit_background(colors)
        if background is None:
            return None
        mask = segment_object(colors, background)
        return build_masked_image(colors, mask) if mask.mean() >= MIN_OBJECT_AREA_FRACTION / 3 else None
    # Undo the compositing on white that decoding applied.
    colors = 255 + (colors - 255) / np.maximum(alpha, 0.1)[..., None]
    mask = (alpha > 0.5) | _find_glass(colors, alpha)
    if not mask.any():
        mask = alpha > max(MIN_VISIBLE_ALPHA, alpha.max() / 2)
    return _build_image(colors, alpha, mask, mask) if mask.any() else None


def build_masked_image(colors: np.ndarray, mask: np.ndarray) -> Image.Image:
    """Return the pixels of `colors` (H, W, 3) in the non-empty `mask` (H, W) as an RGBA image that is cropped to it."""
    # Boundary pixels are mixed with the background. Their colors are used only in thin lines without an interior.
    interior = ndimage.binary_erosion(mask, iterations=GAP_RADIUS + 1)
    thin_lines = mask & ~ndimage.binary_dilation(interior, iterations=2 * GAP_RADIUS + 3)
    return _build_image(colors, mask.astype(np.float32), mask, interior | thin_lines)


def build_ink_image(colors: np.ndarray, background: np.ndarray, solid_mask: np.ndarray) -> Image.Image:
    """Key out the background color everywhere, so that every letter and thin line stays and every hole opens.

    Args:
        colors: float32 (H, W, 3) from 0 to 255, with some pixel that differs clearly from `background`.
        background: The background color at every pixel, (H, W, 3).
        solid_mask: The pixels (H, W) that stay opaque regardless of their color.

    Returns:
        An RGBA image cropped to the ink.
    """
    distance = np.abs(colors - background).max(axis=2)
    # An antialiased pixel's coverage is its contrast relative to that of the stroke next to it.
    stroke_contrast = ndimage.maximum_filter(distance, 5)
    coverage = distance / np.maximum(stroke_contrast, 2 * FOREGROUND_THRESHOLD)
    alpha = np.clip((coverage - 0.2) / 0.6, 0, 1)
    is_ink = ndimage.binary_erosion(distance > FOREGROUND_THRESHOLD, iterations=2) | solid_mask
    alpha[is_ink] = 1
    has_pure_color = is_ink | (coverage >= min(0.8, coverage.max()))
    return _build_image(colors, alpha, alpha >= min(0.5, alpha.max()), has_pure_color)


def _find_glass(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return the translucent regions that belong to the object. A shadow or a glow has no plateau of opacity."""
    is_translucent = ndimage.binary_opening((alpha > MIN_VISIBLE_ALPHA) & (alpha <= 0.5), iterations=2)
    if not is_translucent.any():
        return is_translucent
    is_plateau = ndimage.morphological_gradient(alpha, 3) < 0.01
    is_light = np.median(colors[is_translucent].max(axis=1)) > 128
    edge_steps = ndimage.morphological_gradient(alpha, 3)[is_translucent & ~ndimage.binary_erosion(is_translucent)]
    has_sharp_edge = np.median(edge_steps) > 0.3 * np.median(alpha[is_translucent])
    return is_translucent & (has_sharp_edge and (is_light or is_plateau[is_translucent].mean() > 0.7))


def _build_image(colors: np.ndarray, alpha: np.ndarray, mask: np.ndarray, has_pure_color: np.ndarray) -> Image.Image:
    (bounding_box,) = ndimage.find_objects(mask.astype(np.uint8))
    pad_widths = ((PADDING, PADDING), (PADDING, PADDING))
    extended_colors = fill_from_nearest(colors, has_pure_color)[bounding_box]
    padded_colors = np.pad(extended_colors, (*pad_widths, (0, 0)), mode="edge")
    rgba = np.dstack([padded_colors, 255 * np.pad(alpha[bounding_box], pad_widths)])
    return Image.fromarray((rgba + 0.5).clip(0, 255).astype(np.uint8))


def fill_from_nearest(colors: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `colors` (H, W, C) with each pixel replaced by the nearest pixel where `mask` (H, W) is true."""
    return colors[tuple(ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True))]


def segment_object(colors: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return the bool (H, W) mask of the object in `colors` (H, W, 3) on `background` (H, W, 3). It may be empty."""
    mask = segment_foreground(colors, background)
    return resolve_low_contrast_regions(mask, colors, background) if mask.any() else mask


def segment_foreground(colors: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return the bool (H, W) mask of all that a flood fill of `background` from the border of `colors` leaves."""
    scale = max(1.0, max(colors.shape[:2]) / REFERENCE_SIZE)
    difference = colors - background
    color_distance = np.abs(difference).max(axis=2)
    candidates = _find_background_candidates(difference, background, scale)
    gap_radius = round(GAP_RADIUS * scale)
    # The erosion keeps the flood fill out of narrow gaps, and the dilation restores the eroded pixels.
    background_mask = _flood_from_border(ndimage.binary_erosion(candidates, iterations=gap_radius, border_value=1))
    background_mask = ndimage.binary_dilation(background_mask, iterations=3 * gap_radius, mask=candidates)
    block_size = round(JPEG_BLOCK_SIZE * scale)
    is_ripple = color_distance < RIPPLE_FRACTION * ndimage.maximum_filter(color_distance, 2 * block_size + 1)
    background_mask = ndimage.binary_dilation(background_mask, iterations=block_size, mask=is_ripple)
    # Near an edge, a pixel with under 40% of the edge's contrast is ringing, blur or shadow.
    radius = round(RINGING_RADIUS * scale)
    is_ringing = color_distance < 0.4 * ndimage.maximum_filter(color_distance, 2 * radius + 1)
    exterior = ndimage.binary_dilation(background_mask, iterations=radius + 1, mask=is_ringing | background_mask)
    mask = remove_small_components(~exterior)
    if not mask.any() or color_distance[mask].max() < 2 * BACKGROUND_TOLERANCE:
        return np.zeros_like(mask)
    return _trim_boundary(mask, background_mask, colors, radius)


def _find_background_candidates(difference: np.ndarray, background: np.ndarray, scale: float) -> np.ndarray:
    """Return a mask of the pixels that may be background or soft shadow.

    A white object has similar colors, but its outline is a step edge, which counts as detail.
    """
    blurred = ndimage.gaussian_filter(difference, (0.7 * scale, 0.7 * scale, 0))
    luminance = blurred.mean(axis=2)
    darkness = np.maximum(-luminance, 0)
    detail = np.abs(luminance - ndimage.gaussian_filter(luminance, scale))
    noise_level = 3 * np.median(get_border_pixels(detail))
    relative_luminance = luminance / np.maximum(background.mean(axis=2), 1)
    chroma = np.abs(blurred - relative_luminance[..., None] * background).max(axis=2)
    is_smooth = detail < MAX_SHADOW_DETAIL / 2 + noise_level + 0.012 * darkness
    is_neutral = chroma < MAX_SHADOW_CHROMA + 0.06 * darkness
    is_darker = (luminance < BACKGROUND_TOLERANCE) & (relative_luminance > -MAX_SHADOW_DARKENING)
    matches_background = np.abs(blurred).max(axis=2) < BACKGROUND_TOLERANCE / 2 + noise_level
    return matches_background | (is_smooth & is_neutral & is_darker)


def _trim_boundary(mask: np.ndarray, background_mask: np.ndarray, colors: np.ndarray, radius: int) -> np.ndarray:
    """Return `mask` without the boundary pixels that are closer in color to the background or shadow next to them."""
    interior = ndimage.binary_erosion(mask, iterations=radius + 1)
    if not interior.any() or not background_mask.any():
        return mask
    inner_colors, outer_colors = fill_from_nearest(colors, interior), fill_from_nearest(colors, background_mask)
    color_step = inner_colors - outer_colors
    squared_contrast = np.square(color_step).sum(axis=2)
    is_closer_to_outside = ((colors - outer_colors) * color_step).sum(axis=2) < squared_contrast / 2
    has_high_contrast = squared_contrast > (4 * FOREGROUND_THRESHOLD) ** 2
    boundary = ndimage.binary_dilation(interior, iterations=3 * radius) & ~interior
    is_removable = is_closer_to_outside & has_high_contrast & boundary
    return remove_small_components(~_flood_from_border(~mask | is_removable))


def resolve_low_contrast_regions(mask: np.ndarray, colors: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return the non-empty `mask` corrected in the regions where `colors` are close to `background`."""
    color_distance = np.abs(colors - background).max(axis=2)
    radius = round(RINGING_RADIUS * max(1.0, max(colors.shape[:2]) / REFERENCE_SIZE))
    hull = convex_hull_image(mask)
    is_low_contrast = color_distance < 3 * FOREGROUND_THRESHOLD
    low_contrast_area = is_low_contrast[ndimage.binary_erosion(mask)].sum()
    if low_contrast_area > LOW_CONTRAST_AREA_FRACTION * mask.sum() or ndimage.label(mask)[1] > 1:
        # A box in the background's color has gaps in its outline, but the convex hull of its print still covers it.
        (bounding_box,) = ndimage.find_objects(hull.astype(np.uint8))
        return hull if hull[bounding_box].mean() > MIN_BOX_HULL_FILL else mask
    # In a high-contrast object, a narrow low-contrast concavity is background that the flood fill could not enter.
    concavities = is_low_contrast & ndimage.binary_closing(~is_low_contrast, iterations=2 * radius)
    return remove_small_components(~ndimage.binary_dilation(~mask, iterations=2 * radius, mask=~mask | concavities))


def _flood_from_border(mask: np.ndarray) -> np.ndarray:
    """Return the pixels of `mask` that are connected to the image border."""
    labels = ndimage.label(np.pad(mask, 1, constant_values=True))[0]
    return labels[1:-1, 1:-1] == labels[0, 0]


def remove_small_components(mask: np.ndarray) -> np.ndarray:
    """Return `mask` without the components below `MIN_COMPONENT_AREA_FRACTION` of the largest one's area."""
    labels = ndimage.label(mask)[0]
    areas = np.bincount(labels.ravel())
    areas[0] = 0
    return (areas > MIN_COMPONENT_AREA_FRACTION * areas.max())[labels]
