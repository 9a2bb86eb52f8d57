"""DINOv2 as a frozen backbone. timm supplies the weights, but a run loads without timm, which saves three seconds.

Oquab et al., "DINOv2: Learning Robust Visual Features without Supervision".
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from toughen.models.backbones.backbone import Architecture
from toughen.models.backbones.transformer import TransformerBackbone
from toughen.models.backbones.vit import (
    TransformerBlock,
    VisionTransformer,
    quantize_weight,
)


class _Variant(NamedTuple):
    embedding_dim: int
    depth: int
    register_count: int


_VARIANTS = {
    "vit_small_patch14_dinov2": _Variant(384, 12, 0),
    "vit_base_patch14_dinov2": _Variant(768, 12, 0),
    "vit_large_patch14_dinov2": _Variant(1024, 24, 0),
    "vit_small_patch14_reg4_dinov2": _Variant(384, 12, 4),
    "vit_base_patch14_reg4_dinov2": _Variant(768, 12, 4),
    "vit_large_patch14_reg4_dinov2": _Variant(1024, 24, 4),
}
_PATCH_SIZE = 14
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def is_native_dinov2(architecture: Architecture) -> bool:
    """Return whether `Dinov2Backbone` implements `architecture`: a frozen variant with only its input size changed."""
    return architecture.frozen and architecture.name in _VARIANTS and set(architecture.arguments) == {"img_size"}


class Dinov2(VisionTransformer):
    """The DINOv2 vision transformer.

    Args:
        architecture: Gives the variant's name in timm, and an input size that is a multiple of 14.
    """

    def __init__(self, architecture: Architecture) -> None:
        variant = _VARIANTS[architecture.name]
        blocks = [TransformerBlock(variant.embedding_dim) for _ in range(variant.depth)]
        super().__init__(architecture.input_size, _PATCH_SIZE, 1 + variant.register_count, blocks)

    @torch.no_grad()
    def load_timm(self, timm_network: Any) -> None:
        """Copy the weights of `timm_network`, folding each layer scale into the linear layer before it."""
        zero_patches = torch.zeros(1, timm_network.patch_embed.num_patches, self.embedding_dim)
        weights = {"offsets": timm_network._pos_embed(zero_patches)}
        for name, value in timm_network.state_dict().items():
            weights[name.replace("patch_embed.proj", "stem").replace("attn.", "")] = value
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        for block, timm_block in zip(self.blocks, timm_network.blocks, strict=True):
            for name, scales in (("proj", timm_block.ls1.gamma), ("mlp.fc2", timm_block.ls2.gamma)):
                block.get_parameter(f"{name}.weight").mul_(scales[:, None])
                block.get_parameter(f"{name}.bias").mul_(scales)


class Dinov2Backbone(TransformerBackbone):
    """DINOv2 as a `TransformerBackbone`, whose pooled feature is the class token.

    Args:
        architecture: One for which `is_native_dinov2` holds.
        timm_network: timm's pretrained network of that architecture. Without it, the weights are still to be loaded.
    """

    def __init__(self, architecture: Architecture, timm_network: nn.Module | None = None) -> None:
        network = Dinov2(architecture)
        super().__init__(architecture, network, network.embedding_dim, _IMAGENET_MEAN, _IMAGENET_STD)
        if timm_network is not None:
            network.load_timm(timm_network)
            self._round_weights()

    def _pool_tokens(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]

    def _round_weights(self) -> None:
        """Round the weights to those of the 8-bit graph, so that every device computes nearly the same features."""
        for layer in self.network.blocks.modules():
            if isinstance(layer, nn.Linear):
                integers, scales = quantize_weight(layer.weight)
                layer.weight.copy_(integers * scales[:, None])
