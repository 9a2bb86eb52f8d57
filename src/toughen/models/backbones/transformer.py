"""The frozen backbone around a `VisionTransformer`, which runs in 8-bit integers on a CPU."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from toughen.models.backbones.backbone import convert_tokens_to_map
from toughen.models.backbones.frozen_backbone import (
    COLOR_BIN_COUNT,
    COLOR_BLOCK,
    MAIN_BLOCK,
    PATCHES_BLOCK,
    TEXTURE_BLOCK,
    FrozenBackbone,
)
from toughen.models.backbones.vit import VisionTransformer

TRANSFORMER_FEATURE_BLOCKS = (MAIN_BLOCK, PATCHES_BLOCK, TEXTURE_BLOCK, COLOR_BLOCK)
# The (domain, operator) of the node that the exporter replaces with `TransformerBackbone.build_onnx_graph`.
ONNX_PLACEHOLDER = "toughen", "Vit"


class TransformerBackbone(FrozenBackbone):
    """A transformer's pooled feature, the mean patch tokens of two blocks, and a color histogram.

    The earlier of the two blocks keeps more of the texture. On a CPU the tokens are computed in 8-bit integers, unless
    the input requires gradients.

    Attributes:
        exports_quantized_graph: Whether an ONNX export holds the 8-bit graph instead of the float32 network.
    """

    network: VisionTransformer
    exports_quantized_graph = True

    def forward_features(self, images: Tensor) -> Tensor | None:
        """Return the last block's patch tokens as a map (B, embedding_dim, rows, columns), for `images` in 0..1."""
        tokens = self._compute_tokens(self.normalize(images))
        return convert_tokens_to_map(tokens[:, 1, self.network.prefix_token_count :])

    def build_onnx_graph(self) -> Any:
        """Return the network as an `onnx.ModelProto` with 8-bit matrix products."""
        from toughen.models.backbones.quantized_vit import build_vit_graph

        return build_vit_graph(self.network)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_runner"}

    def _get_block_dims(self, network_dim: int) -> dict[str, int]:
        return dict.fromkeys(TRANSFORMER_FEATURE_BLOCKS, network_dim) | {COLOR_BLOCK: COLOR_BIN_COUNT}

    @functools.cached_property
    def _runner(self) -> Any:
        from toughen.models.backbones.vit_runner import VitRunner

        return VitRunner(self.network)

    def _pool_tokens(self, tokens: Tensor) -> Tensor:
        """Return the pooled feature (B, embedding_dim) for the last block's `tokens`."""
        raise NotImplementedError

    def _extract_network_features(self, inputs: Tensor) -> Tensor:
        tokens = self._compute_tokens(inputs)
        patch_means = tokens[:, :, self.network.prefix_token_count :].mean(dim=2)
        blocks = self._pool_tokens(tokens[:, 1]), patch_means[:, 1], patch_means[:, 0]
        return torch.cat([functional.normalize(block) for block in blocks], dim=1)

    def _compute_tokens(self, inputs: Tensor) -> Tensor:
        """Return `self.network(inputs)`, from the 8-bit graph where that can replace it."""
        if self.exports_quantized_graph and torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
            shape = inputs.shape[0], 2, *self.network.offsets.shape[1:]
            operator = "::".join(ONNX_PLACEHOLDER)
            return torch.onnx.ops.symbolic(operator, [inputs], dtype=inputs.dtype, shape=shape, version=1)
        needs_torch = inputs.requires_grad or torch.compiler.is_compiling() or torch.jit.is_tracing()
        if inputs.is_cuda and not needs_torch and torch.cuda.is_bf16_supported(including_emulation=False):
            with torch.autocast("cuda", torch.bfloat16):
                return self.network(inputs).float()
        if needs_torch or not inputs.is_cpu or inputs.dtype != torch.float32 or len(inputs) == 0:
            return self.network(inputs)
        return torch.from_numpy(np.stack(self._runner.compute_tokens(list(inputs.contiguous().numpy()))))
