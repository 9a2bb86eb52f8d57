"""The patch tokens of a large image, from a vision transformer that sees one window at a time.

Attention within windows keeps the time proportional to the number of pixels. The detection head joins the windows.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

PATCH_SIZE = 14
# The detection head predicts a box for each square cell of this many pixels.
CELL_SIZE = PATCH_SIZE // 2
# The longest side of a window, in patches.
MAX_WINDOW_SIZE = 24
_MEAN, _STD = 255 * np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], np.float32)

type Window = tuple[slice, slice]
"""The rows and the columns of a window, in patches."""
type TokenFunction = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
"""DINOv2: from normalized float32 images (3, H, W) to the tokens of two blocks of each, (2, token count, dim)."""


def resize_to_patches(image: Image.Image, scale: float) -> np.ndarray:
    """Return the RGB `image` as uint8 (H, W, 3), resized by `scale` and then to the nearest whole number of patches."""
    width, height = (PATCH_SIZE * max(1, round(scale * length / PATCH_SIZE)) for length in image.size)
    return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))


def list_windows(row_edges: Sequence[int], column_edges: Sequence[int]) -> list[Window]:
    """Return the windows between consecutive `row_edges` and `column_edges`, which count patches."""
    row_slices, column_slices = (
        [slice(*pair) for pair in itertools.pairwise(edges)] for edges in (row_edges, column_edges)
    )
    return list(itertools.product(row_slices, column_slices))


def split_evenly(patch_count: int) -> list[int]:
    """Return the edges of the fewest equal windows that cover `patch_count` patches."""
    window_count = math.ceil(patch_count / MAX_WINDOW_SIZE)
    return [index * patch_count // window_count for index in range(window_count + 1)]


def extract_token_map(
    compute_tokens: TokenFunction, pixels: np.ndarray, windows: Sequence[Window] | None = None
) -> np.ndarray:
    """Embed each window of an image.

    Args:
        compute_tokens: The backbone.
        pixels: uint8 RGB (H, W, 3), whose sides are multiples of `PATCH_SIZE`.
        windows: A partition of the patches, or None for equal windows.

    Returns:
        float32 (rows, columns, 2 × dim): the tokens of both blocks for each patch.
    """
    row_count, column_count = (length // PATCH_SIZE for length in pixels.shape[:2])
    windows = windows or list_windows(split_evenly(row_count), split_evenly(column_count))
    crops = (pixels[*(slice(PATCH_SIZE * span.start, PATCH_SIZE * span.stop) for span in window)] for window in windows)
    outputs = compute_tokens([np.ascontiguousarray(((crop - _MEAN) / _STD).transpose(2, 0, 1)) for crop in crops])
    token_map = np.empty((row_count, column_count, 2 * outputs[0].shape[-1]), np.float32)
    for window, blocks in zip(windows, outputs, strict=True):
        height, width = (span.stop - span.start for span in window)
        token_map[window] = np.concatenate(blocks[:, -height * width :], axis=1).reshape(height, width, -1)
    return token_map
