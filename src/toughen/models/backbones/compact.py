"""A fast network for small images.

The design follows Jordan, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU".
"""

import torch
from torch import Tensor, nn

from toughen.models.backbones.backbone import Architecture, Backbone, ScratchBackbone, StandardizingBackbone
from toughen.models.convolution.layers import FastConv2d

_COMPONENT_COUNT = 12
# A whitened component with a smaller standard deviation holds only rounding errors.
_MIN_COMPONENT_STD = 0.02


def build_compact_backbone(
    architecture: Architecture, block_channels: tuple[int, ...], standardizes: bool = False
) -> Backbone:
    """Build a backbone around a new `CompactNet`.

    Args:
        architecture: Gives the input size.
        block_channels: The output channel count of each block.
        standardizes: Whether each image is normalized by its own mean and contrast.

    Returns:
        The backbone, whose whitening layer is still to be fitted.
    """
    backbone_class = StandardizingBackbone if standardizes else ScratchBackbone
    return backbone_class(architecture, CompactNet(architecture.input_size, block_channels), block_channels[-1])


class CompactNet(nn.Sequential):
    """A fixed layer that whitens patches, blocks that each halve the resolution, and global max pooling.

    Args:
        input_size: The side of the input in pixels.
        block_channels: The output channel count of each block.
    """

    def __init__(self, input_size: int, block_channels: tuple[int, ...]) -> None:
        super().__init__()
        stride = max(1, input_size // 32)
        self.whiten = nn.Conv2d(3, 2 * _COMPONENT_COUNT, 2 * stride, stride, bias=False).requires_grad_(False)
        self.rectify = nn.ReLU(inplace=True)
        input_channels = (2 * _COMPONENT_COUNT, *block_channels[:-1])
        self.blocks = nn.Sequential(*map(_build_block, input_channels, block_channels, strict=True))
        self.pool = _GlobalMaxPool()

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Set the first layer to the principal components of normalized `images`' patches, and their negatives."""
        patch_size = self.whiten.kernel_size[0]
        patches = nn.functional.unfold(images, patch_size, stride=patch_size).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances.clamp(min=0) + 5e-4).sqrt()).T[-_COMPONENT_COUNT:]
        # In gray images most components are empty and would only amplify rounding errors. Random combinations of the
        # other components replace them.
        is_empty = (patches @ filters.T).std(dim=0) < _MIN_COMPONENT_STD
        if is_empty.any() and not is_empty.all():
            combinations = nn.functional.normalize(torch.randn(int(is_empty.sum()), int((~is_empty).sum())))
            filters[is_empty] = combinations @ filters[~is_empty]
        self.whiten.weight.copy_(torch.cat([filters, -filters]).view(self.whiten.weight.shape))


class CompactHead(nn.Linear):
    """A linear head without bias, whose logits are divided by the feature count.

    Args:
        feature_dim: The length of a feature vector.
        class_count: The number of logits.
    """

    def __init__(self, feature_dim: int, class_count: int) -> None:
        super().__init__(feature_dim, class_count, bias=False)
        nn.init.normal_(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits (B, class_count) for `features` (B, feature_dim)."""
        return super().forward(features) / self.in_features


class _GlobalMaxPool(nn.Module):
    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps.amax(dim=(2, 3))


def _build_block(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        _build_convolution(in_channels, out_channels, pool_size=2),
        nn.MaxPool2d(2),
        _build_batch_norm(out_channels),
        nn.GELU(),
        _build_convolution(out_channels, out_channels),
        _build_batch_norm(out_channels),
        nn.GELU(),
    )


def _build_convolution(in_channels: int, out_channels: int, pool_size: int = 1) -> nn.Conv2d:
    """Build a convolution that starts as the identity, so that the deep network trains like a shallow one."""
    layer = FastConv2d(in_channels, out_channels, 3, bias=False, multiple=pool_size)
    nn.init.dirac_(layer.weight.data[:in_channels])
    return layer


def _build_batch_norm(channel_count: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(channel_count, momentum=0.2)
    layer.weight.requires_grad_(False)
    return layer
