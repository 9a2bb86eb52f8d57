"""Random access to evaluated images, for the thumbnails and paths in a report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from toughen.datasets.image_set import ImageSet


@runtime_checkable
class IndexedImages(Protocol):
    """Images whose paths and pixels can be looked up by index."""

    def get_path(self, index: int) -> str:
        """Return the path of the image at `index`."""

    def load_batch(self, indices: Tensor) -> Tensor:
        """Return the images at `indices` as uint8 (B, 3, H, W)."""


@dataclass(frozen=True)
class PooledImages:
    """A selection of images from several image sets.

    Attributes:
        locations: For each image, its set and its index in that set.
    """

    locations: list[tuple[ImageSet, int]]

    @classmethod
    def from_digests(cls, image_sets: Sequence[ImageSet], digests: Tensor, labels: Tensor) -> PooledImages | None:
        """Select images by content digest and label.

        Args:
            image_sets: The sets to search.
            digests: The digest of each requested image, int64 (N,).
            labels: The class index of each requested image, shape (N,).

        Returns:
            The images in the requested order, or None if any of them is missing from `image_sets`.
        """
        locations_by_key: dict[tuple[int, int], list[tuple[ImageSet, int]]] = {}
        for image_set in image_sets:
            keys = zip(image_set.entries["digest"].view("int64").tolist(), image_set.labels.tolist(), strict=True)
            for index, key in enumerate(keys):
                locations_by_key.setdefault(key, []).append((image_set, index))
        locations = []
        for key in zip(digests.tolist(), labels.tolist(), strict=True):
            if not locations_by_key.get(key):
                return None
            # Exact duplicates have the same key but different paths, so each location is used once.
            locations.append(locations_by_key[key].pop(0))
        return cls(locations)

    def get_path(self, index: int) -> str:
        """Return the path of the image at `index`."""
        image_set, index_in_set = self.locations[index]
        return image_set.get_path(index_in_set)

    def load_batch(self, indices: Tensor) -> Tensor:
        """Return the images at `indices` as uint8 (B, 3, H, W)."""
        locations = (self.locations[index] for index in indices.tolist())
        return torch.cat([image_set.load_batch(torch.tensor([index])) for image_set, index in locations])
