"""Approximate nearest-neighbor search for candidate pairs of near-duplicates.

An image's descriptor combines its Fourier amplitudes, which are shift-invariant, with its coarse layout. A random
projection tree partitions the descriptors into leaves of bounded size, and only images in one leaf are compared.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from toughen.datasets.near_duplicates.fingerprints import (
    LUMA_SIZE,
    blur_gaussian,
    decode_chroma,
    decode_luma,
    normalize_items,
)

# In cycles per image. Above this, a rotation or zoom of a few percent displaces the amplitudes too far.
MAX_FREQUENCY = 10
LAYOUT_WEIGHT = 0.5
# Chroma variation with a norm below this, over the full thumbnail, gets a low weight.
CHROMA_NOISE = 4.0
LEAF_SIZE, NEIGHBOR_COUNT = 512, 3
# Cosine similarities of descriptors. Every pair above LIKELY_SIMILARITY is proposed. Pairs above MIN_SIMILARITY fill
# the proposal up to PAIR_QUOTA, which is sufficient for a small dataset.
MIN_SIMILARITY, LIKELY_SIMILARITY, PAIR_QUOTA = 0.25, 0.6, 1500
CHUNK_SIZE = 1024


class CandidatePairs(NamedTuple):
    """M pairs of images. Every field has the shape (M,).

    Attributes:
        first: Indices into the `rows` of the search.
        second: Indices into the `rows` of the search.
        similarity: The cosine similarity of the descriptors.
        is_mirrored: Whether the similarity is higher with one image mirrored.
    """

    first: np.ndarray
    second: np.ndarray
    similarity: np.ndarray
    is_mirrored: np.ndarray


class PairSearch:
    """Proposes candidate pairs, from a new random projection tree on each call.

    Args:
        fingerprints: uint8 (N, FINGERPRINT_LENGTH).
        rows: (R,) indices of the fingerprints to search among.
        labels: (R,) class indices. If given, an image can also match the mirror image of one of its class.
    """

    def __init__(self, fingerprints: np.ndarray, rows: np.ndarray, labels: np.ndarray | None = None) -> None:
        chunks = (fingerprints[rows[start : start + CHUNK_SIZE]] for start in range(0, len(rows), CHUNK_SIZE))
        self._descriptors = torch.cat(
            [_compute_descriptors(decode_luma(chunk), decode_chroma(chunk)).half() for chunk in chunks]
        )
        self._labels = labels
        self._rng = np.random.default_rng(0)
        self._thresholds = np.full(len(rows), MIN_SIMILARITY, np.float32)

    def propose_pairs(self, groups: np.ndarray) -> CandidatePairs:
        """Pair each image with the most similar images in its leaf.

        Args:
            groups: (R,) group ids. Images of one group are not paired.

        Returns:
            Distinct pairs, by decreasing similarity.
        """
        pairs_by_leaf = [self._find_neighbors(leaf, groups[leaf]) for leaf in self._iter_leaves()]
        first, second, similarity, is_mirrored = map(np.concatenate, zip(*pairs_by_leaf, strict=True))
        pair_keys = np.minimum(first, second) * len(groups) + np.maximum(first, second)
        selected = np.unique(pair_keys, return_index=True)[1]
        selected = selected[np.argsort(-similarity[selected], stable=True)]
        selected = selected[: max(PAIR_QUOTA, np.count_nonzero(similarity[selected] > LIKELY_SIMILARITY))]
        return CandidatePairs(first[selected], second[selected], similarity[selected], is_mirrored[selected])

    def raise_thresholds(self, pairs: CandidatePairs, mask: np.ndarray) -> None:
        """Limit later proposals for the images of the `pairs` in the boolean `mask` to more similar neighbors."""
        for indices in pairs.first, pairs.second:
            np.maximum.at(self._thresholds, indices[mask], pairs.similarity[mask] + 1e-4)

    def _find_neighbors(self, leaf: np.ndarray, groups: np.ndarray) -> CandidatePairs:
        even_product, odd_product = (half @ half.T for half in self._descriptors[leaf].float().unbind(1))
        similarities, odd_similarities = (even_product + odd_product).numpy(), odd_product.numpy()
        if self._labels is not None:
            # Mirroring one image negates the odd term.
            is_same_class = self._labels[leaf][:, None] == self._labels[leaf]
            odd_similarities = np.minimum(odd_similarities, 0) * is_same_class
            similarities -= 2 * odd_similarities
        similarities *= groups[:, None] != groups
        thresholds = self._thresholds[leaf]
        queries = np.flatnonzero(similarities.max(axis=1) > thresholds)
        top = torch.from_numpy(similarities[queries]).topk(min(NEIGHBOR_COUNT, len(leaf)))
        top_similarities, top_indices = top.values.numpy(), top.indices.numpy()
        rows, ranks = np.nonzero(top_similarities > thresholds[queries, None])
        first, second = queries[rows], top_indices[rows, ranks]
        is_mirrored = (odd_similarities[first, second] < 0) & (self._labels is not None)
        return CandidatePairs(leaf[first], leaf[second], top_similarities[rows, ranks], is_mirrored)

    def _iter_leaves(self) -> Iterator[np.ndarray]:
        """Yield the indices in each leaf. Splits use the even half, so an image and its mirror image share a leaf."""
        points = self._descriptors[:, 0]
        nodes = [torch.arange(len(points))]
        while nodes:
            rows = nodes.pop()
            if len(rows) <= LEAF_SIZE:
                yield rows.numpy()
                continue
            # One power iteration biases the direction toward high variance, which separates fewer close pairs.
            sample = points[rows[self._rng.integers(len(rows), size=64)]].float()
            sample -= sample.mean(dim=0)
            direction = sample.T @ (sample @ sample[0])
            projections = torch.cat(
                [points.index_select(0, chunk).float() @ direction for chunk in rows.split(2 * CHUNK_SIZE)]
            )
            nodes += rows[projections.numpy().argpartition(len(rows) // 2)].chunk(2)


def _compute_descriptors(luma: Tensor, chroma: Tensor) -> Tensor:
    """Return unit vectors (B, 2, D). Mirroring an image preserves the first (even) half and negates the odd half."""
    smooth_luma = blur_gaussian(luma, 2.0)
    # A smooth image has too few strong frequencies to identify it. The coarse layout compensates for that.
    luma_layout = _split_by_symmetry((smooth_luma - blur_gaussian(luma, 5.0))[:, 2::5, 2::5])
    chroma_layout = _split_by_symmetry((blur_gaussian(chroma, 0.6) - blur_gaussian(chroma, 1.5))[..., ::2, ::2])
    components = [
        normalize_items(_compute_spectral_residual(luma - smooth_luma)),
        LAYOUT_WEIGHT * normalize_items(luma_layout),
        LAYOUT_WEIGHT * chroma_layout / (chroma_layout.norm(dim=(1, 2), keepdim=True) + CHROMA_NOISE),
    ]
    return normalize_items(torch.cat(components, dim=2))


def _compute_spectral_residual(detail: Tensor) -> Tensor:
    """Return the amplitude spectrum without its envelope, which similar images share. The residual is specific."""
    frequencies = torch.arange(-MAX_FREQUENCY, MAX_FREQUENCY + 1.0)
    angles = 2 * torch.pi / LUMA_SIZE * frequencies[:, None] * torch.arange(LUMA_SIZE)
    basis = torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(LUMA_SIZE + 2, periodic=False)[1:-1] ** 0.75
    coefficients = basis @ detail @ basis.T
    (cos_cos, cos_sin), (sin_cos, sin_sin) = (half.chunk(2, dim=2) for half in coefficients.chunk(2, dim=1))
    amplitudes = ((cos_cos - sin_sin).square() + (cos_sin + sin_cos).square()).sqrt() + 1e-3
    # Adding the mean prevents the amplification of frequencies that contain only noise.
    residual = amplitudes / (blur_gaussian(amplitudes, 1.5) + amplitudes.mean(dim=(1, 2), keepdim=True))
    residual = (residual - blur_gaussian(residual, 1.5))[:, MAX_FREQUENCY:]
    radii = torch.hypot(frequencies[MAX_FREQUENCY:, None], frequencies[: MAX_FREQUENCY + 1])
    return _split_by_symmetry(residual)[:, :, radii.flatten() <= MAX_FREQUENCY]


def _split_by_symmetry(planes: Tensor) -> Tensor:
    """Return the even and odd components of `planes` under a horizontal flip, as (B, 2, D)."""
    half_width = (planes.shape[-1] + 1) // 2
    left, right = planes[..., :half_width], planes.flip(-1)[..., :half_width]
    return torch.stack([left + right, left - right], dim=1).flatten(2)
