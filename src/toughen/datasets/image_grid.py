"""Captioned thumbnails for the report. A run stores its own, so that later reports do not need the dataset."""

import base64
import io
import json
from pathlib import Path
from typing import NamedTuple

import torch

from toughen.core.atomic_files import encode_json
from toughen.core.progress import logger
from toughen.imaging.decode import to_pillow
from toughen.runs.file_names import IMAGE_GRID_FILE

IMAGE_GRID_LENGTH = 24
# In pixels.
MAX_THUMBNAIL_SIZE, MAX_LOSSLESS_SIZE = 160, 64


class ImageGrid(NamedTuple):
    """Encoded thumbnails. Runs store the field names.

    Attributes:
        title: The heading of the grid.
        format: "png" or "jpeg".
        pictures: The base64-encoded file content of each thumbnail.
        captions: One caption per thumbnail.
    """

    title: str
    format: str
    pictures: list[str]
    captions: list[str]

    @classmethod
    def from_images(cls, title: str, images: torch.Tensor, captions: list[str] | None = None) -> ImageGrid:
        """Encode a batch as thumbnails.

        Args:
            title: The heading of the grid.
            images: uint8 (B, 3, H, W).
            captions: B captions. By default all are empty.

        Returns:
            The grid, in PNG if W is at most `MAX_LOSSLESS_SIZE`, else in JPEG.
        """
        image_format = "png" if images.shape[-1] <= MAX_LOSSLESS_SIZE else "jpeg"
        encoded_images = []
        for image in map(to_pillow, images):
            image.thumbnail((MAX_THUMBNAIL_SIZE, MAX_THUMBNAIL_SIZE))
            buffer = io.BytesIO()
            image.save(buffer, image_format, quality=92)
            encoded_images.append(base64.b64encode(buffer.getvalue()).decode())
        return cls(title, image_format, encoded_images, captions or [""] * len(encoded_images))

    def to_bytes(self, *other_grids: ImageGrid) -> bytes:
        """Return the content of `IMAGE_GRID_FILE`: a JSON object, or a JSON list if there are `other_grids`."""
        if other_grids:
            return encode_json([grid._asdict() for grid in (self, *other_grids)])
        return encode_json(self._asdict())

    @classmethod
    def load(cls, run_directory: Path) -> list[ImageGrid]:
        """Return the grids stored in `run_directory`, or an empty list if the file is missing or damaged.

        Users may delete the file to share a run without its images.
        """
        path = run_directory / IMAGE_GRID_FILE
        if not path.exists():
            return []
        try:
            content = json.loads(path.read_bytes())
            records = content if isinstance(content, list) else [content]
            return [cls(**record) for record in records]
        except ValueError, TypeError:
            logger.warning(f"{path} is damaged, so the report omits its images.")
            return []
