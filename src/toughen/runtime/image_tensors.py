"""Decoded and preprocessed images as torch tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from toughen.imaging.decode import ImageSource, open_image
from toughen.imaging.high_bit_depth import Levels
from toughen.preprocessing import ArrayPreprocessing


def read_image(source: ImageSource, levels: Levels | None = None) -> torch.Tensor:
    """Decode an image as every command does: upright, in sRGB, and composited on white.

    Args:
        source: A path, encoded bytes, a binary file object, a PIL image, an array of shape (H, W) or (H, W, C) with
            up to 4 channels, or a tensor of shape (3, H, W) or (1, H, W) that is uint8 or floating point in 0..1.
        levels: The stored values (black, white) that map to 0 and 255 in an image of more than 8 bits per channel.
            By default they are estimated from the image.

    Returns:
        A uint8 tensor of shape (3, H, W).

    Raises:
        UnreadableImageError: If the file is missing, damaged, not an image or larger than 300 megapixels.
        ToughenError: If `source` has an unsupported type, shape or range, `levels` are not finite and increasing, or
            decoding runs out of memory.
    """
    return torch.from_numpy(np.array(open_image(source, levels=levels))).permute(2, 0, 1).contiguous()


def stack_images(images: Sequence[np.ndarray]) -> torch.Tensor:
    """Return `images`, each (H, W, 3), as a tensor (B, 3, H, W) in channels-last layout, which convolves faster."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Preprocessing(ArrayPreprocessing):
    """An `ArrayPreprocessing` that returns a tensor when it is called."""

    def __call__(self, source: ImageSource) -> torch.Tensor:
        """Convert an image to a network input.

        Args:
            source: Any source that `read_image` accepts.

        Returns:
            A uint8 tensor of shape (3, size, size).

        Raises:
            UnreadableImageError: If the file cannot be decoded.
            ToughenError: If `source` is invalid, or `crop` needs the face models and they are unavailable.
        """
        return stack_images([self.prepare(source).pixels])[0].contiguous()
