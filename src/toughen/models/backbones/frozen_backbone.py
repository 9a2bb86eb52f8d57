"""Pretrained backbones that are never trained. Their features consist of named blocks, each of unit length."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.models.backbones.backbone import Architecture, Backbone
from toughen.models.resampling import upscale_lanczos

MAIN_BLOCK, PATCHES_BLOCK, TEXTURE_BLOCK, COLOR_BLOCK = "main", "patches", "texture", "colour"

# The bin counts for brightness, red against green, and yellow against blue. Channel ratios do not vary with exposure.
_BINS_PER_AXIS = (3, 10, 10)
COLOR_BIN_COUNT = math.prod(_BINS_PER_AXIS)
# The ranges of the two chromatic axes, in natural logarithms of a channel ratio.
_RED_GREEN_RANGE, _YELLOW_BLUE_RANGE = 2.4, 3.2
# Added to each channel before a ratio is taken, so that noise in the shadows has no color.
_BLACK_OFFSET = 0.04
_HISTOGRAM_IMAGE_SIZE = 48
# The object tends to be in the center of the image, so a corner pixel has the weight exp(-2 × _CENTER_FALLOFF).
_CENTER_FALLOFF = 2.0


class FrozenBackbone(Backbone):
    """A network's pooled features, followed by a color histogram. It is always in eval mode.

    The histogram separates objects that differ only in color, which many networks are trained to ignore.

    Args:
        architecture: The description from which the backbone can be rebuilt.
        network: Maps normalized images (B, 3, S, S) to pooled features.
        network_dim: The length of the network's pooled features.
        mean: The mean of each RGB channel, for pixels in 0..1.
        std: The standard deviation of each RGB channel, for pixels in 0..1.

    Attributes:
        feature_blocks: The length of each feature block by name, in the order of the features.
    """

    def __init__(
        self,
        architecture: Architecture,
        network: nn.Module,
        network_dim: int,
        mean: tuple[float, ...],
        std: tuple[float, ...],
    ) -> None:
        self.feature_blocks = self._get_block_dims(network_dim)
        super().__init__(architecture, network.requires_grad_(False), sum(self.feature_blocks.values()), mean, std)
        self.eval()

    def train(self, mode: bool = True) -> FrozenBackbone:
        """Return this backbone in eval mode, whatever `mode` is."""
        return super().train(False)

    def normalize(self, images: Tensor) -> Tensor:
        """Return `images` resized and standardized. Small images are upscaled with the Lanczos filter."""
        size = self.architecture.input_size
        return super().normalize(upscale_lanczos(images, size) if images.shape[2] < size else images)

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the concatenated feature blocks (B, feature_dim) of `images`, floats (B, 3, H, W) in 0..1."""
        network_features = self._extract_network_features(self.normalize(images))
        return torch.cat([network_features, _compute_color_histogram(images)], dim=1)

    def _get_block_dims(self, network_dim: int) -> dict[str, int]:
        return {MAIN_BLOCK: network_dim, COLOR_BLOCK: COLOR_BIN_COUNT}

    def _extract_network_features(self, inputs: Tensor) -> Tensor:
        return functional.normalize(self.network(inputs).flatten(1))


def _compute_color_histogram(images: Tensor) -> Tensor:
    """Return the square roots of the bin fractions, a unit vector, for `images`, floats (B, 3, S, S) in 0..1."""
    pixels = functional.avg_pool2d(images, max(1, images.shape[2] // _HISTOGRAM_IMAGE_SIZE))
    squared_offsets = torch.linspace(-1, 1, pixels.shape[2], device=images.device, dtype=images.dtype).square()
    weights = (-_CENTER_FALLOFF * (squared_offsets[:, None] + squared_offsets)).exp().flatten()
    pixels = pixels.flatten(2).clamp(0, 1)
    red, green, blue = (pixels + _BLACK_OFFSET).log().unbind(1)
    axes = (
        pixels.mean(dim=1),
        0.5 + (red - green) / _RED_GREEN_RANGE,
        0.5 + ((red + green) / 2 - blue) / _YELLOW_BLUE_RANGE,
    )
    brightness, red_green, yellow_blue = map(_compute_bin_weights, axes, _BINS_PER_AXIS, strict=True)
    histogram = ((brightness * weights[:, None])[..., None] * red_green[:, :, None]).flatten(2).mT @ yellow_blue
    return (histogram.flatten(1) / weights.sum() + 1e-8).sqrt()


def _compute_bin_weights(values: Tensor, bin_count: int) -> Tensor:
    """Split each of `values`, in 0..1, linearly between its two nearest bins. The bins are a new last axis."""
    centers = torch.arange(bin_count, device=values.device, dtype=values.dtype)
    return (1 - (values.clamp(0, 1)[..., None] * (bin_count - 1) - centers).abs()).clamp(min=0)
