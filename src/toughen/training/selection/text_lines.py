"""A detector of upright lines of text, which mark an image as a cover, a package or a page."""

import numpy as np
from scipy import ndimage
from scipy.sparse.csgraph import connected_components

# A letter is darker or lighter than its surroundings, so it is a connected component at one of these gray levels.
GRAY_LEVELS = range(40, 240, 24)
MIN_LETTER_HEIGHT, MAX_LETTER_COUNT = 6, 600
# Bounds on a letter's width as a multiple of its height, and on the fraction of its box that it fills.
LETTER_ASPECT_LIMITS, LETTER_FILL_LIMITS = (0.12, 1.6), (0.2, 0.85)
# In gray levels: the least difference between a letter and the rest of its box.
MIN_LETTER_CONTRAST = 45
# For neighbors in a line, as fractions of the letter height.
MAX_BASELINE_OFFSET, MAX_HEIGHT_DIFFERENCE, MAX_GAP = 0.1, 0.35, 0.7
MIN_LETTERS_PER_LINE = 4


def find_text_lines(gray: np.ndarray) -> np.ndarray:
    """Find the horizontal lines of text in an image.

    Args:
        gray: The gray levels (H, W), from 0 to 255.

    Returns:
        The (height, width) of each line, (N, 2), as fractions of the image's height and width.
    """
    # A line is found at several levels, so the boxes are merged in a mask.
    is_text = np.zeros(gray.shape, bool)
    for level in GRAY_LEVELS:
        for mask in (gray < level, gray > level):
            for top, left, bottom, right in _group_into_lines(_find_letter_boxes(mask, gray)):
                is_text[top:bottom, left:right] = True
    lines = ndimage.find_objects(ndimage.label(is_text)[0])
    sizes = [(rows.stop - rows.start, columns.stop - columns.start) for rows, columns in lines]
    return np.array(sizes, float).reshape(-1, 2) / gray.shape


def _find_letter_boxes(mask: np.ndarray, gray: np.ndarray) -> np.ndarray:
    """Return (top, left, bottom, right) of each component of `mask` that has the shape and the contrast of a letter."""
    labels, _ = ndimage.label(mask, np.ones((3, 3)))
    boxes = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if height < MIN_LETTER_HEIGHT or not LETTER_ASPECT_LIMITS[0] <= width / height <= LETTER_ASPECT_LIMITS[1]:
            continue
        is_inside, levels = labels[rows, columns] == label, gray[rows, columns]
        if not LETTER_FILL_LIMITS[0] <= is_inside.mean() <= LETTER_FILL_LIMITS[1]:
            continue
        if abs(levels[is_inside].mean() - levels[~is_inside].mean()) >= MIN_LETTER_CONTRAST:
            boxes.append((rows.start, columns.start, rows.stop, columns.stop))
    return np.array(boxes[:MAX_LETTER_COUNT], int).reshape(-1, 4)


def _group_into_lines(boxes: np.ndarray) -> list[tuple[int, int, int, int]]:
    if len(boxes) < MIN_LETTERS_PER_LINE:
        return []
    tops, lefts, bottoms, rights = boxes.T
    heights = bottoms - tops
    pair_heights = np.maximum.outer(heights, heights)
    gaps = lefts - rights[:, None]
    is_next_letter = (
        (np.abs(bottoms - bottoms[:, None]) <= MAX_BASELINE_OFFSET * pair_heights)
        & (np.abs(heights - heights[:, None]) <= MAX_HEIGHT_DIFFERENCE * pair_heights)
        & (gaps >= -0.2 * pair_heights)
        & (gaps <= MAX_GAP * pair_heights)
    )
    _, line_indices = connected_components(is_next_letter, directed=False)
    lines = [
        boxes[line_indices == index] for index in np.flatnonzero(np.bincount(line_indices) >= MIN_LETTERS_PER_LINE)
    ]
    return [(*line[:, :2].min(axis=0), *line[:, 2:].max(axis=0)) for line in lines]
