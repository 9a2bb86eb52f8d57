"""Mipmapped textures, which neither alias nor blur at any rendered size."""

import numpy as np
from PIL import Image

from toughen.render.surface import pack_texture

MIN_LEVEL_SIZE = 12
LEVEL_SIZE_RATIO = 2**0.5


class Mipmap:
    """A texture whose downsampled levels are computed on demand and cached.

    Args:
        image: The full-resolution texture.
    """

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self._level_by_size: dict[int, np.ndarray] = {}

    def get_level(self, pixel_size: float) -> np.ndarray:
        """Return the smallest level that is sharp at a given size.

        Args:
            pixel_size: The length that the texture's longest side covers in the render, in pixels.

        Returns:
            An int32 (H, W) texture, packed by `pack_texture`.
        """
        level_size = float(max(self.image.size))
        while level_size / LEVEL_SIZE_RATIO >= max(pixel_size, MIN_LEVEL_SIZE):
            level_size /= LEVEL_SIZE_RATIO
        cache_key = round(level_size)
        if cache_key not in self._level_by_size:
            width, height = (max(2, round(length * level_size / max(self.image.size))) for length in self.image.size)
            # Each band is resized separately, because Pillow premultiplies alpha and would zero transparent colors.
            bands = [band.resize((width, height), Image.Resampling.HAMMING) for band in self.image.split()]
            self._level_by_size[cache_key] = pack_texture(Image.merge(self.image.mode, bands))
        return self._level_by_size[cache_key]
