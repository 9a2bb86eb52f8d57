"""Removal of what a studio adds around a product: its reflection and its drop shadow."""

import numpy as np
from scipy import ndimage

from toughen.render.cutouts.matting import remove_small_components

# A reflection has at most this fraction of the object's contrast, and this fraction of its height at least.
MAX_REFLECTANCE = 0.72
MIN_REFLECTION_HEIGHT = 0.08
# The fraction of a reflection's energy that the mirrored object may leave unexplained.
MAX_REFLECTION_RESIDUAL = 0.12
# In gray levels: the maximum chroma and the minimum peak darkness of a drop shadow.
MAX_DROP_SHADOW_CHROMA = 18
MIN_DROP_SHADOW_DARKNESS = 25
# The edge of a shadow is at most this fraction as steep as the edge of the object.
MAX_SHADOW_SHARPNESS_RATIO = 0.65


def erase_reflection(colors: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Erase a fading mirror image below the object.

    Args:
        colors: float32 (H, W, 3) from 0 to 255.
        background: The background color at every pixel, (H, W, 3).

    Returns:
        `colors` with `background` in the rows of the reflection, if there is one.
    """
    rows = (colors - background).reshape(len(colors), -1)
    products = rows @ rows.T
    energies = products.diagonal()
    object_rows = np.flatnonzero(energies > 0.002 * energies.max())
    if len(object_rows) < 16:
        return colors
    top, bottom = object_rows[0], object_rows[-1] + 1
    min_length = max(6, round(MIN_REFLECTION_HEIGHT * (bottom - top)))
    best_axis, best_gain = None, 0.0
    for axis in range((top + bottom) // 2, bottom - min_length):
        lower = np.arange(axis + 1, bottom)
        upper = 2 * axis - 1 - lower
        is_significant = energies[upper] > 0.05 * energies.max()
        if is_significant.sum() < min_length:
            continue
        reflectances = products[lower, upper] / np.maximum(energies[upper], 1)
        explained_energy = (reflectances**2 * energies[upper]).sum()
        residual_energy = energies[lower].sum() - explained_energy
        near, middle, far = (part.mean() for part in np.array_split(reflectances[is_significant], 3))
        is_fading = near > 1.15 * middle and middle > 1.15 * far and 0.08 < near < MAX_REFLECTANCE
        is_faint = reflectances[is_significant].max() < MAX_REFLECTANCE
        gain = MAX_REFLECTION_RESIDUAL * energies[lower].sum() - residual_energy
        if is_fading and is_faint and gain > best_gain:
            best_axis, best_gain = axis, gain
    if best_axis is None:
        return colors
    return np.concatenate([colors[:best_axis], background[best_axis:]])


def remove_drop_shadow(mask: np.ndarray, colors: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Remove the gray regions at the outline whose outer edge is much softer than the object's.

    Args:
        mask: The object and its shadow, bool (H, W).
        colors: float32 (H, W, 3) from 0 to 255.
        background: The background color at every pixel, (H, W, 3).

    Returns:
        The mask of the object.
    """
    darkness = (background - colors).mean(axis=2)
    shaded_background = background * (1 - darkness / np.maximum(background.mean(axis=2), 1))[..., None]
    is_gray = np.ptp(colors - shaded_background, axis=2) < MAX_DROP_SHADOW_CHROMA
    steepness = np.hypot(*np.gradient(darkness))
    sharpness = ndimage.maximum_filter(steepness, 5) / np.maximum(ndimage.maximum_filter(darkness, 9), 10)
    outline = mask & ~ndimage.binary_erosion(mask)
    is_near_color = ndimage.binary_dilation(mask & ~is_gray, iterations=2)
    if not (outline & is_near_color).any():
        return mask
    max_sharpness = MAX_SHADOW_SHARPNESS_RATIO * np.median(sharpness[outline & is_near_color])
    labels, label_count = ndimage.label(mask & is_gray & (darkness < 0.75 * background.mean(axis=2)))
    shadow = np.zeros_like(mask)
    for label in np.flatnonzero(np.bincount(labels.ravel(), minlength=label_count + 1)[1:] > 0.005 * mask.sum()) + 1:
        region = labels == label
        edge = region & outline & ~is_near_color
        if edge.sum() < 10 or np.percentile(darkness[region], 75) < MIN_DROP_SHADOW_DARKNESS:
            continue
        if np.percentile(sharpness[edge], 70) < max_sharpness and region.sum() < 0.5 * mask.sum():
            shadow |= region
    if not shadow.any():
        return mask
    is_blended = ndimage.binary_dilation(shadow)
    remainder = ndimage.binary_fill_holes(remove_small_components(mask & ~is_blended))
    return remainder if remainder.any() else mask
