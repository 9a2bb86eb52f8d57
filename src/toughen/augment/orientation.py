"""Tests of whether mirroring or rotating an image changes its class, and rotated images as out-of-distribution data."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

LAYOUT_SIZE = 16
# Cosine similarities of class means: how similar a mirrored class must be to another class, and by what margin.
MIN_MIRROR_SIMILARITY, MIN_MIRROR_MARGIN = 0.5, 0.1
# A linear probe must separate upright from inverted images with this AUROC. Chance level is 0.5.
MIN_ORIENTATION_AUROC = 0.62
PROBE_GRID_SIZE, PROBE_FOLD_COUNT = 6, 4


def compute_coarse_layouts(images: Tensor) -> Tensor:
    """Return (B, C, LAYOUT_SIZE, LAYOUT_SIZE) thumbnails of `images` that are invariant to brightness and contrast."""
    thumbnails = adaptive_avg_pool2d(images.float(), LAYOUT_SIZE)
    return normalize((thumbnails - thumbnails.mean(dim=(2, 3), keepdim=True)).flatten(1)).view_as(thumbnails)


def find_mirrored_classes(layouts: Tensor, labels: Tensor) -> tuple[int, int] | None:
    """Find two classes that are mirror images of each other, such as b and d, or left and right arrows.

    It compares pixels, because pretrained features are nearly invariant to mirroring.

    Args:
        layouts: The output of `compute_coarse_layouts` for N images.
        labels: (N,) class indices.

    Returns:
        A class whose mirror image is more similar to another class than either is to the original, and that other
        class. None if there is no such pair.
    """
    class_sums = torch.zeros(int(labels.max()) + 1, *layouts.shape[1:]).index_add_(0, labels, layouts)
    means, mirrored_means = normalize(class_sums.flatten(1)), normalize(class_sums.flip(3).flatten(1))
    similarities = mirrored_means @ means.T
    baselines = torch.maximum(means @ means.T, similarities.diagonal()[:, None])
    margins = (similarities - baselines).where(similarities > MIN_MIRROR_SIMILARITY, 0)
    return divmod(int(margins.argmax()), len(class_sums)) if margins.max() > MIN_MIRROR_MARGIN else None


def rotate_randomly(images: Tensor) -> tuple[Tensor, list[int]]:
    """Rotate each image by 90, 180 or 270 degrees.

    Args:
        images: Square images (B, C, S, S).

    Returns:
        The rotated images, and the counterclockwise angle of each in degrees.
    """
    quarter_turns = torch.randint(1, 4, (len(images),)).tolist()
    rotated = [image.rot90(count, (1, 2)) for image, count in zip(images, quarter_turns, strict=True)]
    return torch.stack(rotated), [90 * count for count in quarter_turns]


def compute_orientation_features(images: Tensor) -> Tensor:
    """Compute how the coarse color and edge layout of each image differs from that of its inverted copy.

    Args:
        images: (B, 3, H, W).

    Returns:
        (B, D) features. Inverting an image negates them.
    """
    pixels = images.float()
    gray = pixels.mean(dim=1, keepdim=True)
    gradient_y, gradient_x = gray.diff(dim=2), gray.diff(dim=3)
    corner_gradient_y = gradient_y[..., 1:] + gradient_y[..., :-1]
    corner_gradient_x = gradient_x[:, :, 1:] + gradient_x[:, :, :-1]
    diagonal_bias = (corner_gradient_y + corner_gradient_x).abs() - (corner_gradient_y - corner_gradient_x).abs()
    feature_maps = pixels, gradient_y.abs(), gradient_x.abs(), diagonal_bias
    pooled = torch.cat([adaptive_avg_pool2d(feature_map, PROBE_GRID_SIZE) for feature_map in feature_maps], dim=1)
    # Training uses horizontal flips, so the features are made invariant to them. A flip negates `diagonal_bias`.
    flip_signs = torch.tensor([1, 1, 1, 1, 1, -1]).view(-1, 1, 1)
    pooled = pooled + flip_signs * pooled.flip(3)
    return (pooled - flip_signs * pooled.flip(2))[:, :, : PROBE_GRID_SIZE // 2, : PROBE_GRID_SIZE // 2].flatten(1)


def has_canonical_orientation(features: Tensor) -> bool:
    """Test whether rotated images can be distinguished from real ones. For textures and micrographs they cannot.

    Args:
        features: The output of `compute_orientation_features` for N images.

    Returns:
        Whether a cross-validated linear probe exceeds `MIN_ORIENTATION_AUROC` by 1 / sqrt(N).
    """
    normalized = normalize(features / (features.square().mean(dim=0).sqrt() + 1e-6)).double()
    folds, scores = torch.arange(len(features)) % PROBE_FOLD_COUNT, torch.zeros(len(features), dtype=torch.float64)
    for fold in range(PROBE_FOLD_COUNT):
        train = normalized[folds != fold]
        weights = torch.linalg.solve(train.T @ train + torch.eye(normalized.shape[1]), train.sum(dim=0))
        scores[folds == fold] = normalized[folds == fold] @ weights
    # Inverting an image negates its score.
    auroc = (scores[:, None] > -scores).double().mean()
    return bool(auroc > MIN_ORIENTATION_AUROC + len(features) ** -0.5)
