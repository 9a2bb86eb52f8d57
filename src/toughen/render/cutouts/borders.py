"""Detection of what surrounds a template's plain background: a frame, letterbox bars or a checkerboard."""

import numpy as np
from scipy import ndimage

Box = tuple[slice, slice]
"""The rows and the columns of a rectangle."""

# In gray levels: the maximum deviation in a row or column of one color. JPEG ringing at a corner of a frame adds
# more, in this fraction of the line at each end.
LINE_TOLERANCE = 12
MAX_RINGING = 70
RINGING_LENGTH_FRACTION = 0.04
# This many pixels at each end of a line are ignored, since they are blended with the lines across it.
LINE_END_LENGTH = 2
# The background around a framed object is at least this fraction of the image's size wide.
MIN_MARGIN_FRACTION = 0.025
MIN_LIGHT_LEVEL = 170
MAX_GRAY_CHROMA = 24
MIN_CHECKER_CONTRAST = 5
MIN_CHECKER_PERIOD_COUNT = 3
# The minimum fraction of a border's variance that the checkerboard's fundamental frequency explains.
MIN_CHECKER_POWER_FRACTION = 0.55


def is_light_gray(color: np.ndarray) -> bool:
    """Return whether the RGB `color`, from 0 to 255, is white or a light gray, as a studio background is."""
    return bool(color.min() >= MIN_LIGHT_LEVEL and np.ptp(color) <= MAX_GRAY_CHROMA)


def find_frame_interior(colors: np.ndarray, alpha: np.ndarray | None) -> Box | None:
    """Find the rectangle of light background inside a rectangular frame, bars or transparent padding.

    Args:
        colors: float32 (H, W, 3) from 0 to 255.
        alpha: float32 (H, W) from 0 to 1, or None.

    Returns:
        The rectangle, or None unless the image has a frame with a light margin inside it on all four sides.
    """
    pixels = colors if alpha is None else colors * alpha[..., None]
    height, width, _ = pixels.shape
    bounds = [0, height, 0, width]

    def get_line(side: int, offset: int) -> np.ndarray:
        """Return the line that lies `offset` pixels outside the outermost one of `bounds` on `side`."""
        index = bounds[side] - 1 + offset if side % 2 else bounds[side] - offset
        top, bottom, left, right = bounds
        line = pixels[index, left:right] if side < 2 else pixels[top:bottom, index]
        return line[LINE_END_LENGTH:-LINE_END_LENGTH]

    # Shrink `bounds` to the content, by removing lines of one color from the outside in.
    previous_bounds = None
    while bounds != previous_bounds:
        previous_bounds = bounds.copy()
        for side in range(4):
            if min(bounds[1] - bounds[0], bounds[3] - bounds[2]) <= 2 * LINE_END_LENGTH + 2:
                return None
            if _is_uniform_line(get_line(side, 0)):
                bounds[side] += -1 if side % 2 else 1
    free_lengths = bounds[0], height - bounds[1], bounds[2], width - bounds[3]
    min_margin = max(3, round(MIN_MARGIN_FRACTION * min(height, width)))
    if min(free_lengths) < min_margin:
        return None
    color = np.median(np.concatenate([get_line(side, min_margin) for side in range(4)]), axis=0)
    margins = []
    for side, free_length in enumerate(free_lengths):
        margin = min_margin - 1
        while margin < free_length and np.abs(get_line(side, margin + 1) - color).mean() <= 3:
            margin += 1
        margins.append(margin)
    has_frame = [margin < free_length for margin, free_length in zip(margins, free_lengths, strict=True)]
    if not is_light_gray(color) or min(margins) < min_margin or not (all(has_frame[:2]) or all(has_frame[2:])):
        return None
    # The line next to a frame may be blended with it.
    top, bottom, left, right = (margin - is_framed for margin, is_framed in zip(margins, has_frame, strict=True))
    return slice(bounds[0] - top, bounds[1] + bottom), slice(bounds[2] - left, bounds[3] + right)


def erase_checkerboard(colors: np.ndarray) -> np.ndarray:
    """Return `colors` (H, W, 3) with white in place of a gray checkerboard background, if it has one."""
    if min(colors.shape[:2]) < 8 * MIN_CHECKER_PERIOD_COUNT:
        return colors
    lines = colors[0], colors[-1], colors[:, 0], colors[:, -1]
    checkered_lines = [(line, period) for line in lines if (period := _measure_checker_period(line))]
    if len(checkered_lines) < 3:
        return colors
    period = np.median([period for _, period in checkered_lines])
    low, high = np.percentile(np.concatenate([line for line, _ in checkered_lines]), (2, 98))
    luminance = colors.mean(axis=2)
    is_checkered = (np.ptp(colors, axis=2) < MAX_GRAY_CHROMA) & (luminance > low - 12) & (luminance < high + 12)
    # A region of one level that is larger than a cell belongs to the object.
    window = round(0.75 * period) + 2
    is_uniform = ndimage.morphological_gradient(luminance, window) < (high - low) / 3
    is_checkered &= ~ndimage.maximum_filter(is_uniform & is_checkered, window)
    labels = ndimage.label(np.pad(is_checkered, 1, constant_values=True))[0]
    return np.where((labels == labels[0, 0])[1:-1, 1:-1, None], np.float32(255), colors)


def _is_uniform_line(line: np.ndarray) -> bool:
    deviations = np.abs(line - np.median(line, axis=0)).max(axis=1)
    end_length = round(RINGING_LENGTH_FRACTION * len(line))
    middle_deviations = deviations[end_length : len(line) - end_length]
    return bool(middle_deviations.max() <= LINE_TOLERANCE and deviations.max() <= MAX_RINGING)


def _measure_checker_period(line: np.ndarray) -> float | None:
    """Return the period in pixels at which `line` (N, 3) alternates between two grays, or None if it does not."""
    luminance = line.mean(axis=1)
    if np.ptp(line, axis=1).max() > MAX_GRAY_CHROMA or np.ptp(luminance) < MIN_CHECKER_CONTRAST:
        return None
    power = np.abs(np.fft.rfft(luminance - luminance.mean())) ** 2
    frequency = int(power.argmax())
    is_periodic = power[max(frequency - 1, 0) : frequency + 2].sum() > MIN_CHECKER_POWER_FRACTION * power.sum()
    return len(line) / frequency if is_periodic and frequency >= MIN_CHECKER_PERIOD_COUNT else None
