"""RFC, APR and HybridAugment++ as batch transforms."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toughen.augment.functional import (
    cast_like,
    check_radius,
    hybrid,
    low_pass,
    recombine,
    recombine_with_previous,
    resolve_radius,
    swap_bands,
    to_compute_dtype,
)
from toughen.augment.pairing import sample_class_pairs
from toughen.augment.random_views import sample_random_views
from toughen.core.errors import ToughenError, require_range

# The number of values that are transformed at once on a CPU. They fit in cache and cause no page faults.
CPU_CHUNK_ELEMENTS = 2**19
# Smaller images cannot repay the import of numba, which every worker of a DataLoader repeats in every epoch.
_MIN_KERNEL_PIXELS = 64 * 64
# The time of RFC's kernel grows with the largest prime factor of an image's side. Past this, torch is faster.
_MAX_KERNEL_RADIX = 31


class FrequencyMix(nn.Module, ABC):
    """Base class of the transforms that mix an image with a second one and keep its label.

    Random numbers come from torch, so they follow `torch.manual_seed` and the worker seeds of a DataLoader.

    Args:
        p: The probability that an image is mixed, in 0..1.

    Attributes:
        single: Whether each image is mixed with a view of itself instead of another image.
        needs_labels: Whether `forward` requires labels.

    Raises:
        ToughenError: `p` is outside 0..1.
    """

    single = False
    needs_labels = False

    def __init__(self, p: float) -> None:
        super().__init__()
        require_range("a probability p", p, 0, 1)
        self.p = p

    def forward(self, images: Tensor | Sequence[Tensor], labels: Any = None) -> Tensor | tuple[Tensor, Any]:
        """Mix each image of a batch with probability `p`.

        Args:
            images: (B, C, H, W), uint8 or float in 0..1, or an (images, labels) pair. It is not modified.
            labels: B class indices, class names, or one-hot or soft rows. Optional unless `needs_labels` is set.

        Returns:
            A new tensor with the shape, dtype and device of `images`. If labels were given, that tensor and the
            unchanged labels.

        Raises:
            ToughenError: `images` has another shape, dtype or range, or `labels` is missing or has another length.
        """
        if isinstance(images, tuple | list) and len(images) == 2 and labels is None:
            images, labels = images
        _check_batch(images, labels, self.needs_labels)
        assert isinstance(images, Tensor)
        min_batch_size = 1 if self.single else 2
        if len(images) < min_batch_size or self.p == 0:
            mixed = images.clone()
        else:
            # The subclass is preserved so that later transforms of a Compose still recognize a torchvision Image.
            mixed = self._mix_batch(images, labels).as_subclass(type(images))
        return mixed if labels is None else (mixed, labels)

    def mix(self, images: Tensor, partners: Tensor) -> Tensor:
        """Mix every image with an explicitly chosen second image, regardless of `p`.

        Args:
            images: (B, C, H, W), uint8 or float in 0..1.
            partners: The second image for each index, with the same shape and range.

        Returns:
            The mixed images, clamped, with the shape and dtype of `images`.

        Raises:
            ToughenError: The shapes differ.
        """
        if self.single:
            images, partners = sample_random_views(images), sample_random_views(partners)
        return cast_like(images, self._combine_images(to_compute_dtype(images), to_compute_dtype(partners)))

    @abstractmethod
    def _combine_images(self, images: Tensor, mix_sources: Tensor) -> Tensor:
        """Apply the deterministic operation to float batches."""

    @abstractmethod
    def _mix_batch(self, images: Tensor, labels: Any) -> Tensor:
        """Draw pairs within a validated batch and mix them."""


class RFC(FrequencyMix):
    """Keeps an image's low frequencies and takes the high ones from another image of its class.

    Call it as `rfc(images, labels)`; see `FrequencyMix.forward`. An image that is the only one of its class in the
    batch is unchanged, so with many classes load the batches through `PairedBatches`.

    Args:
        radius: The cutoff frequency in cycles per image. The default is an eighth of the shorter side.
        p: The probability that an image is mixed, in 0..1.

    Raises:
        ToughenError: `radius` is negative or NaN, or `p` is outside 0..1.
    """

    needs_labels = True

    def __init__(self, radius: float | None = None, p: float = 0.5) -> None:
        super().__init__(p)
        if radius is not None:
            check_radius(radius)
        self.radius = radius

    def extra_repr(self) -> str:
        """Return the constructor arguments for `repr`."""
        return f"radius={self.radius}, p={self.p}"

    def _combine_images(self, images: Tensor, mix_sources: Tensor) -> Tensor:
        return swap_bands(images, mix_sources, self.radius)[0]

    def _mix_batch(self, images: Tensor, labels: Any) -> Tensor:
        pairs, (height, width) = sample_class_pairs(labels, self.p), images.shape[2:]
        is_plain_array = images.is_cpu and images.dtype in (torch.float32, torch.uint8) and not images.requires_grad
        if is_plain_array and _is_kernel_faster(height, width):
            from toughen.augment.rfc_kernel import swap_low_bands

            return torch.from_numpy(swap_low_bands(images.numpy(), pairs, resolve_radius(self.radius, height, width)))
        return _swap_paired_low_bands(images, pairs, self.radius)


class APR(FrequencyMix):
    """Keeps an image's phase and label, and takes the amplitude from any other image of the batch.

    Call it as `apr(images)` or `apr(images, labels)`; see `FrequencyMix.forward`.

    Args:
        p: The probability that an image is mixed, in 0..1.
        single: Take the phase and the amplitude from two random views of the image itself.

    Raises:
        ToughenError: `p` is outside 0..1.
    """

    def __init__(self, p: float = 0.3, single: bool = False) -> None:
        super().__init__(p)
        self.single = single

    def extra_repr(self) -> str:
        """Return the constructor arguments for `repr`."""
        return f"p={self.p}, single={self.single}"

    def _combine_images(self, images: Tensor, mix_sources: Tensor) -> Tensor:
        return recombine(images, mix_sources)

    def _mix_batch(self, images: Tensor, labels: Any) -> Tensor:
        permutation = torch.randperm(len(images)).to(images.device)
        mixed_count = int((torch.rand(len(images)) < self.p).sum())
        mixed = images.clone() if mixed_count < len(images) else torch.empty_like(images)
        if mixed_count == 0:
            return mixed
        if mixed_count == 1 and not self.single:
            index, source_index = permutation[:1], permutation[1:2]
            return mixed.index_copy_(0, index, self.mix(images[index], images[source_index]))
        chunk_count = max(1, mixed_count // max(2, _compute_chunk_length(images)))
        for indices in permutation[:mixed_count].tensor_split(chunk_count):
            chunk = images.index_select(0, indices)
            mixed.index_copy_(0, indices, self.mix(chunk, chunk) if self.single else self._mix_with_previous(chunk))
        return mixed

    def _mix_with_previous(self, images: Tensor) -> Tensor:
        """Mix each image with the one before it, cyclically."""
        return cast_like(images, recombine_with_previous(to_compute_dtype(images)))


class Hybrid(APR):
    """HybridAugment++: applies APR to the low band and takes the high band from the second image. Keeps the label.

    Call it as `hybrid(images)` or `hybrid(images, labels)`; see `FrequencyMix.forward`.

    Args:
        p: The probability that an image is mixed, in 0..1.
        single: Mix two random views of the image itself.

    Raises:
        ToughenError: `p` is outside 0..1.
    """

    def __init__(self, p: float = 0.5, single: bool = False) -> None:
        super().__init__(p, single)

    def _combine_images(self, images: Tensor, mix_sources: Tensor) -> Tensor:
        return hybrid(images, mix_sources)

    def _mix_with_previous(self, images: Tensor) -> Tensor:
        return self.mix(images, images.roll(1, 0))


def _compute_chunk_length(images: Tensor) -> int:
    """Return the number of images to transform at once."""
    return max(1, CPU_CHUNK_ELEMENTS // images.shape[1:].numel()) if images.is_cpu else len(images)


@functools.lru_cache(maxsize=64)
def _is_kernel_faster(height: int, width: int) -> bool:
    cofactor = height * width
    for factor in range(2, _MAX_KERNEL_RADIX + 1):
        while cofactor > 1 and cofactor % factor == 0:
            cofactor //= factor
    return cofactor == 1 and height * width >= _MIN_KERNEL_PIXELS


def _swap_paired_low_bands(images: Tensor, pairs: np.ndarray, radius: float | None) -> Tensor:
    """Apply RFC to the `pairs` from `sample_class_pairs`, with few passes over memory.

    The two images of a pair exchange indices, and one low-pass of their difference restores both low bands.
    """
    target_indices, source_indices, is_mutual = pairs.T
    pair_count, chunk_length = len(pairs), _compute_chunk_length(images)
    # `buffer` is a copy of the batch in three sections: the sources, the targets, and the unmixed images.
    # `output_rows` maps each image to the row of `buffer` that holds its result.
    output_rows = np.full(len(images), -1)
    output_rows[target_indices] = np.arange(pair_count)
    output_rows[source_indices[is_mutual == 1]] = pair_count + np.flatnonzero(is_mutual)
    unmixed_indices = np.flatnonzero(output_rows < 0)
    output_rows[unmixed_indices] = 2 * pair_count + np.arange(len(unmixed_indices))
    buffer = _gather_rows(images, np.concatenate([source_indices, target_indices, unmixed_indices]))
    for start in range(0, pair_count, chunk_length):
        chunk = buffer[: 2 * pair_count].unflatten(0, (2, pair_count))[:, start : start + chunk_length]
        float_chunk = to_compute_dtype(chunk)
        low_difference = low_pass(float_chunk[1] - float_chunk[0], radius)
        float_chunk[0].add_(low_difference)
        float_chunk[1].sub_(low_difference)
        result = cast_like(images, float_chunk)
        if result is not chunk:
            chunk.copy_(result)
    return _gather_rows(buffer, output_rows)


def _gather_rows(images: Tensor, rows: np.ndarray) -> Tensor:
    return images.contiguous().index_select(0, torch.from_numpy(rows).to(images.device))


def _check_batch(images: Any, labels: Any, needs_labels: bool) -> None:
    if not isinstance(images, Tensor) or images.ndim != 4:
        actual = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise ToughenError(
            f"Expected a batch of shape (B, C, H, W), got {actual}. "
            "Apply this transform after batching: in the training loop or a collate_fn."
        )
    if needs_labels or labels is not None:
        if not hasattr(labels, "__len__") or getattr(labels, "ndim", 1) == 0:
            raise ToughenError(f"Expected one label per image, got {labels!r}. Call it as augment(images, labels).")
        if len(labels) != len(images):
            raise ToughenError(f"Got {len(images)} images but {len(labels)} labels. Pass one label per image.")
    if images.shape[1] > 4 and images.shape[3] in (1, 3):
        raise ToughenError(f"Expected (B, C, H, W), got {tuple(images.shape)}. Use .permute(0, 3, 1, 2).")
    if images.dtype == torch.uint8 or images.numel() == 0:
        return
    if not images.is_floating_point():
        raise ToughenError(f"Expected uint8 or float images, got {images.dtype}. Convert them to one of those.")
    # Clamping would silently corrupt normalized images. Up to four images are sufficient to detect them.
    min_value, max_value = map(float, images[:: math.ceil(len(images) / 4)].detach().aminmax())
    if min_value < -0.25 or max_value > 1.25:
        raise ToughenError(
            f"Expected float images in 0..1, got values from {min_value:.3g} to {max_value:.3g}. "
            "Scale them to 0..1, and put Normalize after this transform."
        )
