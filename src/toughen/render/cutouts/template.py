"""Loading of template images, and classification of their background. This module does not import numba."""

import functools
import os
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from toughen.imaging.decode import ImageSource, open_alpha_channel, open_image
from toughen.render.cutouts.borders import erase_checkerboard, find_frame_interior, is_light_gray

Appearance = Literal["transparent", "plain", "tight", "full-bleed", "blank"]
Region = tuple[float, float, float, float]
"""(left, top, right, bottom), as fractions of an image's width and height."""

FULL_REGION = (0.0, 0.0, 1.0, 1.0)
CORNERS = np.ix_((0, -1), (0, -1))
# In a smaller image, a patch of sky is indistinguishable from a studio background.
MIN_IMAGE_SIZE = 48
# `classify_appearance` downscales images to this size.
DETECTION_SIZE = 96
# In gray levels: the maximum deviation of a plain background from its fitted color.
BACKGROUND_TOLERANCE = 4.0
# In gray levels: a pixel that deviates more from the background clearly belongs to an object.
FOREGROUND_THRESHOLD = 20.0
MIN_WHITE_LEVEL = 243
MIN_PLAIN_BORDER_FRACTION = 0.55
MIN_TIGHT_BORDER_FRACTION = 0.3
MIN_TRANSPARENT_BORDER_FRACTION = 0.1
MIN_OBJECT_AREA_FRACTION = 0.015
# Below this opacity a pixel is invisible.
MIN_VISIBLE_ALPHA = 0.08
# The limits on a ribbon in a corner: its area relative to the object's, and its length relative to the image's.
MAX_CORNER_LABEL_AREA_RATIO = 0.5
MAX_CORNER_LABEL_LENGTH = 0.45


class Template(NamedTuple):
    """A decoded image of one object.

    Attributes:
        colors: float32 (H, W, 3) from 0 to 255, composited on white where the file is transparent.
        alpha: float32 (H, W) from 0 to 1, or None unless the image's border is partly transparent.
    """

    colors: np.ndarray
    alpha: np.ndarray | None


class TemplateReader:
    """Reads regions of one image at a requested resolution.

    Args:
        source: Any source that `open_image` accepts.

    Raises:
        ToughenError: `source` cannot be decoded.
    """

    def __init__(self, source: ImageSource) -> None:
        if hasattr(source, "read"):
            # The source is decoded more than once, and a stream can be read only once.
            if hasattr(source, "seekable") and source.seekable():
                source.seek(0)  # type: ignore[union-attr]
            source = source.read()
        self._source = source

    def read(self, max_size: int, region: Region = FULL_REGION) -> Template:
        """Decode `region`, and downscale it until neither side exceeds `max_size` pixels."""
        left, top, right, bottom = region
        image = open_image(self._source, min_size=round(max_size / max(right - left, bottom - top)))
        width, height = (right - left) * image.width, (bottom - top) * image.height
        scale = min(1, max_size / max(width, height))
        size = max(1, round(scale * width)), max(1, round(scale * height))

        def resize_region(layer: Image.Image) -> np.ndarray:
            box = left * layer.width, top * layer.height, right * layer.width, bottom * layer.height
            return np.asarray(layer.resize(size, Image.Resampling.HAMMING, box), np.float32)

        colors = resize_region(image)
        if self._alpha_channel is None:
            return Template(erase_checkerboard(colors), None)
        alpha = resize_region(self._alpha_channel) / 255
        if (alpha == 0).any():
            # `open_image` composites a white object on a dark color.
            colors = colors + (1 - alpha[..., None]) * (255 - np.median(colors[alpha == 0], axis=0))
        return Template(colors, alpha) if _has_transparent_border(alpha) else Template(erase_checkerboard(colors), None)

    @functools.cached_property
    def _alpha_channel(self) -> Image.Image | None:
        return _read_alpha_channel(self._source)


def read_template(source: ImageSource, max_size: int) -> Template:
    """Decode an image together with its alpha channel. A checkerboard background is replaced by white.

    Args:
        source: Any source that `open_image` accepts.
        max_size: The image is downscaled until neither side exceeds this many pixels.

    Returns:
        The colors and the alpha channel.

    Raises:
        ToughenError: `source` cannot be decoded.
    """
    return TemplateReader(source).read(max_size)


def classify_appearance(source: ImageSource | Template) -> Appearance:
    """Classify the background of an image, in a few milliseconds after decoding.

    Args:
        source: Any source that `open_image` accepts, or a result of `read_template`.

    Returns:
        "transparent" or "plain" for an object on such a background, which may be inside a border. "tight" for an object
        on white that reaches the edges. "blank" for an image of one color. Otherwise "full-bleed": a cover or a photo.

    Raises:
        ToughenError: `source` cannot be decoded.
    """
    template = source if isinstance(source, Template) else read_template(source, DETECTION_SIZE)
    colors, alpha = template
    if alpha is not None:
        return "transparent" if alpha.max() > MIN_VISIBLE_ALPHA else "blank"
    if np.ptp(colors, axis=(0, 1)).max() <= 2 * BACKGROUND_TOLERANCE:
        return "blank"
    if max(colors.shape[:2]) < MIN_IMAGE_SIZE:
        return "full-bleed"
    if interior := find_frame_interior(colors, None):
        colors = colors[interior]
    colors = erase_corner_labels(colors)
    background = fit_background(colors)
    if background is None:
        return "full-bleed" if find_tight_background(colors) is None else "tight"
    foreground_fraction = (np.abs(colors - background).max(axis=2) > FOREGROUND_THRESHOLD).mean()
    # A speck on white is an object with a large margin. On another color it may be a bird in the sky.
    min_fraction = MIN_OBJECT_AREA_FRACTION / (10 if background.min() >= MIN_WHITE_LEVEL else 1)
    return "plain" if foreground_fraction >= min_fraction else "full-bleed"


def has_plain_background(source: ImageSource) -> bool:
    """Return whether `source` shows an object on a plain or transparent background."""
    return classify_appearance(source) in ("transparent", "plain")


def fit_background(colors: np.ndarray) -> np.ndarray | None:
    """Fit a linear color gradient to the border pixels by iterative least squares.

    An object may touch the border but not a corner: whatever fills a corner is truncated by the frame, like the
    shoulders in a portrait. `erase_corner_labels` removes ribbons from the corners first.

    Args:
        colors: float32 (H, W, 3) from 0 to 255.

    Returns:
        The background color at every pixel, (H, W, 3), or None if the border is not plain.
    """
    background = _fit_border_gradient(colors)
    if background is None:
        return None
    return background if np.abs(colors - background)[CORNERS].max() <= 2 * BACKGROUND_TOLERANCE else None


def erase_corner_labels(colors: np.ndarray) -> np.ndarray:
    """Return `colors` (H, W, 3) without the small regions that fill a corner of a light plain background."""
    background = _fit_border_gradient(colors)
    if background is None or not is_light_gray(background[0, 0]):
        return colors
    labels = ndimage.label(np.abs(colors - background).max(axis=2) > 2 * BACKGROUND_TOLERANCE)[0]
    corner_labels = np.setdiff1d(labels[CORNERS], 0)
    areas = np.bincount(labels.ravel())
    areas[0] = 0
    if not 0 < len(corner_labels) <= 2 or areas[corner_labels].max() > MAX_CORNER_LABEL_AREA_RATIO * areas.max():
        return colors
    # The first letter of a tightly cropped wordmark is also small and in a corner, but it spans a whole side.
    is_label = np.isin(labels, corner_labels)
    if max(is_label.any(axis=0).mean(), is_label.any(axis=1).mean()) > MAX_CORNER_LABEL_LENGTH * len(corner_labels):
        return colors
    return np.where(ndimage.binary_dilation(is_label, iterations=2)[..., None], background, colors)


def find_tight_background(colors: np.ndarray) -> np.ndarray | None:
    """Return the light color (3,) around an object that reaches the edges of `colors` (H, W, 3), or None."""
    border_colors = get_border_pixels(colors)
    color = np.percentile(border_colors, 90, axis=0)
    corner_count = (np.abs(colors[CORNERS] - color).max(axis=2) <= 3 * BACKGROUND_TOLERANCE).sum()
    border_fraction = (np.abs(border_colors - color).max(axis=1) <= 2 * BACKGROUND_TOLERANCE).mean()
    is_tight = corner_count == 4 or border_fraction >= MIN_TIGHT_BORDER_FRACTION
    return color.astype(np.float32) if is_tight and color.min() >= MIN_WHITE_LEVEL else None


def _fit_border_gradient(colors: np.ndarray) -> np.ndarray | None:
    height, width, _ = colors.shape
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    basis = np.dstack([np.ones_like(y), y, x]).astype(np.float32)
    border_basis, border_colors = get_border_pixels(basis), get_border_pixels(colors)
    residuals = np.abs(border_colors - np.median(border_colors, axis=0)).max(axis=1)
    for tolerance in (FOREGROUND_THRESHOLD, 2 * BACKGROUND_TOLERANCE, BACKGROUND_TOLERANCE):
        is_inlier = residuals <= tolerance
        if is_inlier.mean() < MIN_PLAIN_BORDER_FRACTION / 2:
            return None
        coefficients = np.linalg.lstsq(border_basis[is_inlier], border_colors[is_inlier])[0]
        residuals = np.abs(border_colors - border_basis @ coefficients).max(axis=1)
    is_plain = (residuals <= BACKGROUND_TOLERANCE).mean() >= MIN_PLAIN_BORDER_FRACTION
    return basis @ coefficients if is_plain else None


def get_border_pixels(image: np.ndarray) -> np.ndarray:
    """Return the first and last rows and columns of `image` (H, W, ...), concatenated to (2W + 2H, ...)."""
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def _has_transparent_border(alpha: np.ndarray) -> bool:
    is_transparent = alpha < 0.5
    border_fraction = get_border_pixels(is_transparent).mean()
    return bool(border_fraction >= MIN_TRANSPARENT_BORDER_FRACTION or is_transparent[CORNERS].all())


def _read_alpha_channel(source: ImageSource) -> Image.Image | None:
    if isinstance(source, Image.Image):
        return ImageOps.exif_transpose(source).convert("RGBA").getchannel("A") if source.has_transparency_data else None
    if isinstance(source, np.ndarray) and source.ndim == 3 and source.shape[2] in (2, 4):
        return open_image(source[..., -1]).convert("L")
    if isinstance(source, str | os.PathLike | bytes):
        return open_alpha_channel(source)
    return None
