"""Saliency maps and their metrics.

The method is that of Selvaraju et al., "Grad-CAM: Visual Explanations from Deep Networks via Gradient-based
Localization".
"""

import torch
from torch import Tensor, nn

from toughen.ood.activations import FeatureMapReader, register_output_hooks
from toughen.ood.model_adapter import Model

# A smaller feature map localizes too coarsely.
MIN_FEATURE_MAP_SIZE = 4


def compute_grad_cam(model: nn.Module, forward: Model, images: Tensor) -> Tensor | None:
    """Compute Grad-CAM for the predicted classes, from the last feature map with a nonzero gradient.

    Args:
        model: The module whose layers are hooked.
        forward: The function that runs `model`, from `run_in_eval_mode`.
        images: Floats in 0..1, shape (B, 3, H, W).

    Returns:
        Heatmaps (B, H, W) in 0..1, or None if `model` has no feature maps.
    """
    to_feature_map = FeatureMapReader(images)
    activations: list[tuple[nn.Module, Tensor]] = []

    def record_activation(layer: nn.Module, output: Tensor) -> None:
        feature_map = to_feature_map(layer, output)
        if feature_map is not None and feature_map.shape[2] >= MIN_FEATURE_MAP_SIZE and output.requires_grad:
            activations.append((layer, output))

    with register_output_hooks(model, record_activation), torch.enable_grad():
        logits = forward(images.detach().requires_grad_())
        if not activations:
            return None
        outputs = [output for _, output in activations]
        gradients = torch.autograd.grad(logits.amax(dim=1).sum(), outputs, materialize_grads=True)
    # If the head reads only a class token, the patch tokens have zero gradient after the last attention layer.
    for (layer, output), gradient in zip(activations[::-1], gradients[::-1], strict=True):
        feature_map, gradient_map = to_feature_map(layer, output.detach()), to_feature_map(layer, gradient)
        if feature_map is not None and gradient_map is not None and gradient_map.any():
            channel_weights = gradient_map.mean(dim=(2, 3), keepdim=True)
            heatmaps = (channel_weights * feature_map).sum(dim=1, keepdim=True).relu().float()
            heatmaps = nn.functional.interpolate(heatmaps, images.shape[2:], mode="bilinear")[:, 0].cpu()
            return heatmaps / heatmaps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    return torch.zeros(len(images), *images.shape[2:])


def compute_spread(heatmaps: Tensor) -> Tensor:
    """Return, for each of `heatmaps`, the smallest fraction of pixels that holds half its sum (0.5 if uniform)."""
    cumulative_sums = heatmaps.flatten(1).sort(descending=True).values.cumsum(dim=1)
    return (cumulative_sums < cumulative_sums[:, -1:] / 2).float().mean(dim=1)


def compute_agreement(heatmaps: Tensor, other_heatmaps: Tensor) -> Tensor:
    """Return the Pearson correlation of each of `heatmaps` (B, H, W) with its counterpart in `other_heatmaps`."""
    first, second = ((maps - maps.mean(dim=(1, 2), keepdim=True)).flatten(1) for maps in (heatmaps, other_heatmaps))
    return torch.cosine_similarity(first, second)


def draw_heatmaps(images: Tensor, heatmaps: Tensor) -> Tensor:
    """Return the uint8 `images` (B, 3, H, W) in grayscale, overlaid with `heatmaps` in a red-to-yellow colormap."""
    levels = heatmaps[:, None]
    green = (2 * levels - 1).clamp(min=0) * 0.9
    colors = torch.cat([torch.ones_like(levels), green, torch.zeros_like(levels)], dim=1)
    return images.float().mean(dim=1, keepdim=True).expand_as(colors).lerp(255 * colors, 0.65 * levels).byte()
