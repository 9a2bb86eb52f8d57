"""The properties of one image that tell a template from a photo. None needs a model."""

import functools

import numpy as np
from scipy import ndimage

from toughen.render.cutouts.template import FOREGROUND_THRESHOLD, get_border_pixels, has_plain_background, read_template
from toughen.training.selection.text_lines import find_text_lines

# Images are analyzed at this size, at which a title is legible and the words of a page are still separate.
ANALYSIS_SIZE = 384
LUMA_WEIGHTS = np.array([0.3, 0.59, 0.11], np.float32)
# A drawing has four colors in most pixels of its foreground, and no noise between its edges.
DRAWING_COLOR_COUNT, MIN_DRAWING_COLOR_FRACTION, COLOR_BIN_WIDTH = 4, 0.6, 24
MAX_FLAT_GRADIENT, MIN_FLAT_FRACTION, MIN_FLAT_FOREGROUND_FRACTION = 1.5, 0.5, 0.35
MIN_LINE_DRAWING_FLAT_FRACTION = 0.7
MIN_FOREGROUND_FRACTION = 0.01
# A mark is a connected component, such as a word or a tick label, whose height is at most this fraction of the image.
MAX_MARK_HEIGHT = 0.045
# A page has this many marks, or marks whose summed width is this multiple of its own.
MIN_PAGE_MARK_COUNT, MIN_PAGE_MARK_WIDTH, MIN_PAPER_FRACTION = 100, 6, 0.6
# A chart has at least this many marks both to the left of its plot and below it, or two thin axes without a frame.
MIN_TICK_LABEL_COUNT, MIN_AXIS_LENGTH = 3, 0.5
MAX_AXIS_WIDTH, MAX_OPEN_EDGE_FRACTION = 5, 0.3
# As fractions of the image: the summed width of the lines of a printed image, and the height of a title.
MIN_TEXT_WIDTH, MIN_TITLE_HEIGHT = 0.25, 0.045
CAMERA_ASPECT_RATIOS, ASPECT_RATIO_TOLERANCE = (1, 5 / 4, 4 / 3, 3 / 2, 16 / 9), 0.02
MIN_CROP_SIZE = 160
# In gray levels: the largest mean difference between the channels of a gray image.
MAX_GRAY_CHROMA = 3
SILHOUETTE_SIZE = 16


class ImageProperties:
    """A decoded image. Each property is computed on first use.

    Args:
        path: The image file.

    Raises:
        UnreadableImageError: If the file cannot be decoded.

    Attributes:
        path: The image file.
        is_transparent: Whether the border is partly transparent.
        background: The median color of the border, (3,).
    """

    def __init__(self, path: str) -> None:
        template = read_template(path, ANALYSIS_SIZE)
        self.path = path
        self.is_transparent = template.alpha is not None
        self.background = np.median(get_border_pixels(template.colors), axis=0)
        self._colors = template.colors

    @functools.cached_property
    def is_isolated(self) -> bool:
        """Whether the image shows something on a plain or transparent background."""
        return has_plain_background(self.path)

    @functools.cached_property
    def is_drawing(self) -> bool:
        """Whether the image consists of a few flat colors, as logos, signs and cards do."""
        if self._foreground.mean() < MIN_FOREGROUND_FRACTION:
            return False
        colors = self._colors
        gradients = np.maximum(np.abs(np.diff(colors, axis=0))[:, :-1], np.abs(np.diff(colors, axis=1))[:-1])
        is_flat = gradients.max(axis=2) <= MAX_FLAT_GRADIENT
        if not is_flat.size or is_flat.mean() < MIN_FLAT_FRACTION:
            return False
        interior = ndimage.binary_erosion(self._foreground, iterations=2)
        if interior.sum() < self._foreground.sum() / 2:
            return bool(is_flat.mean() >= MIN_LINE_DRAWING_FLAT_FRACTION)  # Thin strokes have no interior.
        color_counts = np.sort(np.bincount(self._color_bins[interior]))
        has_few_colors = color_counts[-DRAWING_COLOR_COUNT:].sum() >= MIN_DRAWING_COLOR_FRACTION * interior.sum()
        return bool(has_few_colors and is_flat[interior[:-1, :-1]].mean() >= MIN_FLAT_FOREGROUND_FRACTION)

    @functools.cached_property
    def is_page(self) -> bool:
        """Whether the image is a document or a chart: many small marks, or labeled axes, on plain paper."""
        if self.is_transparent or 1 - self._foreground.mean() < MIN_PAPER_FRACTION / 2:
            return False
        components = ndimage.find_objects(ndimage.label(self._foreground, np.ones((3, 3)))[0])
        boxes = np.array([(rows.start, columns.start, rows.stop, columns.stop) for rows, columns in components])
        tops, lefts, bottoms, rights = (boxes.reshape(-1, 4) / (2 * self._foreground.shape)).T
        is_mark = bottoms - tops <= MAX_MARK_HEIGHT
        widths, heights = (rights - lefts)[is_mark], (bottoms - tops)[is_mark]
        has_many_marks = is_mark.sum() >= MIN_PAGE_MARK_COUNT or widths.sum() >= MIN_PAGE_MARK_WIDTH
        if has_many_marks and 1 - self._foreground.mean() >= MIN_PAPER_FRACTION:
            return bool(np.median(widths / heights) > 1 or self.has_text)
        if is_mark.all():
            return False
        (top, left), (bottom, right) = boxes[~is_mark, :2].min(axis=0), boxes[~is_mark, 2:].max(axis=0)
        plot = self._foreground[top:bottom, left:right]
        if min(np.divide(plot.shape, self._foreground.shape)) < MIN_AXIS_LENGTH or min(plot.shape) <= MAX_AXIS_WIDTH:
            return False
        y_label_count = (is_mark & (boxes[:, 3] <= left) & (boxes[:, 0] < bottom)).sum()
        x_label_count = (is_mark & (boxes[:, 0] >= bottom) & (boxes[:, 3] > left)).sum()
        edge = MAX_AXIS_WIDTH
        has_axes = plot[:, :edge].any(axis=1).all() and plot[-edge:].any(axis=0).all()
        is_open = max(plot[:edge].mean(), plot[:, -edge:].mean(), plot[:, edge].mean()) < MAX_OPEN_EDGE_FRACTION
        return bool(min(y_label_count, x_label_count) >= MIN_TICK_LABEL_COUNT or (has_axes and is_open))

    @property
    def has_text(self) -> bool:
        """Whether the image has upright print, as covers and packages do."""
        return bool(self._text_lines[:, 1].sum() >= MIN_TEXT_WIDTH)

    @property
    def has_title(self) -> bool:
        """Whether the image has print that is larger than a caption or a watermark."""
        heights, widths = self._text_lines.T
        return bool(widths[heights >= MIN_TITLE_HEIGHT].sum() >= MIN_TEXT_WIDTH)

    @property
    def is_gray(self) -> bool:
        """Whether the image has no color."""
        return bool(np.ptp(self._colors, axis=2).mean() <= MAX_GRAY_CHROMA * max(self._foreground.mean(), 0.1))

    @property
    def is_cropped(self) -> bool:
        """Whether the image is in color and upright, with an aspect ratio that cameras lack, like a card."""
        height, width, _ = self._colors.shape
        deviations = np.abs(height / width / np.array(CAMERA_ASPECT_RATIOS) - 1)
        return bool(
            height >= max(MIN_CROP_SIZE, width) and deviations.min() > ASPECT_RATIO_TOLERANCE and not self.is_gray
        )

    def compute_palette(self) -> np.ndarray:
        """Return a unit vector whose dot product with another image's is the overlap of their foreground hues."""
        red, green, blue = np.log(self._colors[self._foreground] + 20).T
        histogram, *_ = np.histogram2d(red - green, (red + green) / 2 - blue, 25, [(-2.7, 2.7)] * 2)
        histogram = ndimage.gaussian_filter(histogram, 0.6).ravel()
        return np.sqrt(histogram / max(histogram.sum(), 1))

    def compute_silhouette(self) -> np.ndarray:
        """Return a unit vector whose dot product with another image's is the overlap of their foregrounds."""
        rows, columns = (np.linspace(0, length - 1, SILHOUETTE_SIZE).astype(int) for length in self._foreground.shape)
        silhouette = ndimage.binary_fill_holes(self._foreground)[np.ix_(rows, columns)].ravel()
        return silhouette / np.sqrt(max(silhouette.sum(), 1))

    @functools.cached_property
    def blob_count(self) -> int:
        """The number of separate parts of the foreground that are at least a tenth as large as the largest."""
        areas = np.bincount(ndimage.label(self._foreground)[0].ravel())[1:]
        return int((areas >= areas.max(initial=0) / 10).sum())

    @functools.cached_property
    def _foreground(self) -> np.ndarray:
        return np.abs(self._colors - self.background).max(axis=2) > FOREGROUND_THRESHOLD

    @functools.cached_property
    def _color_bins(self) -> np.ndarray:
        return (self._colors // COLOR_BIN_WIDTH).astype(int) @ np.array([1, 16, 256])

    @functools.cached_property
    def _text_lines(self) -> np.ndarray:
        return find_text_lines(self._colors @ LUMA_WEIGHTS)
