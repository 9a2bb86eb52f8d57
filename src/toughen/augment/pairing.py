"""Sampling of same-class pairs, within a batch or across a dataset."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from toughen.core.errors import ToughenError


def sample_class_pairs(labels: Any, p: float) -> np.ndarray:
    """Draw random pairs of indices with equal labels.

    Args:
        labels: B class indices, class names, or one-hot or soft rows.
        p: The probability that a pair is kept.

    Returns:
        Integer rows (target index, source index, is_mutual). In a class of odd size, the last image takes its source
        from another pair, and is_mutual is 0.
    """
    labels = np.asarray(labels.detach().cpu().double() if isinstance(labels, Tensor) else labels)
    if labels.ndim > 1 or labels.dtype.kind not in "iuf":
        # For names, one-hot labels and soft labels, only equal rows are one class.
        labels = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    shuffle_keys, keep_draws = torch.rand(2, len(labels), device="cpu").numpy()
    order = np.lexsort((shuffle_keys, labels))
    sorted_labels, positions = labels[order], np.arange(len(labels))
    ranks_in_class = positions - np.searchsorted(sorted_labels, sorted_labels)
    remaining_counts = np.searchsorted(sorted_labels, sorted_labels, "right") - positions
    is_mutual = remaining_counts > 1
    source_indices = order[np.where(is_mutual, positions + 1, positions - 1)]
    class_sizes = ranks_in_class + remaining_counts
    is_selected = (ranks_in_class % 2 == 0) & (class_sizes > 1) & (keep_draws < p)
    return np.stack([order, source_indices, is_mutual], axis=1)[is_selected]


class ClassIndex:
    """Draws same-class samples from a dataset, in constant time per draw.

    Args:
        labels: (N,) class indices.
    """

    def __init__(self, labels: Tensor) -> None:
        self._order = labels.argsort(stable=True)
        self._inverse_order = self._order.argsort()
        counts = labels.bincount()
        self._class_sizes = counts[labels]
        self._class_starts = (counts.cumsum(0) - counts)[labels]

    def sample_mix_sources(self, indices: Tensor) -> Tensor:
        """Return a random other index of the same class for each of `indices`, or the index itself if there is none."""
        starts, sizes = self._class_starts[indices], self._class_sizes[indices]
        offsets = 1 + torch.randint(2**62, indices.shape) % (sizes - 1).clamp(min=1)
        return self._order[starts + (self._inverse_order[indices] - starts + offsets) % sizes]


class PairedBatches(Sampler[list[int]]):
    """A `batch_sampler` that fills batches with same-class pairs, for `RFC` with many classes.

    The pairs are drawn again from the full dataset in each epoch. Every image appears once, except that one image of
    each class of odd size appears twice.

    Args:
        labels: The class index of each of the dataset's N samples.
        batch_size: The number of indices per batch, even and at least 2. The last batch can be smaller.

    Raises:
        ToughenError: `batch_size` is odd or less than 2.

    Example:
        loader = DataLoader(dataset, batch_sampler=PairedBatches(dataset.targets, batch_size=64))
    """

    def __init__(self, labels: Sequence[int] | Tensor, batch_size: int) -> None:
        if batch_size < 2 or batch_size % 2:
            raise ToughenError(f"Expected an even batch_size of 2 or more, got {batch_size}. Batches consist of pairs.")
        self.labels = torch.as_tensor(labels).cpu()
        self.batch_size = batch_size
        self._class_sizes = self.labels.unique(return_counts=True)[1]

    def __len__(self) -> int:
        index_count = int((self._class_sizes + self._class_sizes % 2).sum())
        return math.ceil(index_count / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        permutation = torch.randperm(len(self.labels))
        indices_by_class = permutation[self.labels[permutation].argsort(stable=True)].split(self._class_sizes.tolist())
        padded_indices = [torch.cat([indices, indices[: len(indices) % 2]]) for indices in indices_by_class]
        pairs = torch.cat(padded_indices).view(-1, 2)
        for batch in pairs[torch.randperm(len(pairs))].flatten().split(self.batch_size):
            yield batch.tolist()
