"""The quantized transformer with the linear layers of `int8_linear`. It gives the bits of the ONNX graph, faster.

Quantization amplifies a difference in the last bit to the size of a level, so every other step runs as the graph's own
nodes, in a small onnxruntime session.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import override

import numpy as np
from torch import nn

from toughen.models.backbones.int8_linear import Int8Linear
from toughen.models.backbones.quantized_vit import (
    GELU_RANGE,
    SIGNED_RANGE,
    GraphBuilder,
    QuantizationRange,
    QuantizedLinearWeights,
    VitOperations,
    apply_vit,
    create_session,
)
from toughen.models.backbones.vit import TransformerBlock, VisionTransformer

# Heads and queries are attended in groups, so that the logits stay in the processor's cache.
_MAX_QUERY_COUNT = 320
_MAX_LOGIT_COUNT = 2**19


class Avx2Vit(VitOperations[np.ndarray]):
    """The `VitOperations` that compute on arrays. It can be called from several threads at once.

    Args:
        vit: The network, whose weights are copied.
        is_resizable: Whether images may have any height and width that are multiples of the patch size.
    """

    def __init__(self, vit: VisionTransformer, is_resizable: bool = False) -> None:
        self._vit = vit
        self._embed_patches = _compile_step(partial(GraphBuilder.embed_patches, vit=vit), 4, is_resizable=is_resizable)
        self._attend_heads = _compile_step(GraphBuilder.attend_heads, 4, 4, 4)
        self._apply_gelu = _compile_step(GraphBuilder.apply_gelu, 3)
        self._function_by_layer: dict[nn.Module, Callable[[np.ndarray], np.ndarray]] = {}
        for name, layer in vit.named_modules():
            if isinstance(layer, nn.LayerNorm):
                self._function_by_layer[layer] = _compile_step(partial(GraphBuilder.apply_layer_norm, layer=layer), 3)
            elif name.endswith(("qkv", "proj", "fc1", "fc2")):
                input_range = GELU_RANGE if name.endswith("fc2") else SIGNED_RANGE
                weights = QuantizedLinearWeights.from_layer(layer, input_range)
                self._function_by_layer[layer] = Int8Linear(weights, input_range)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Return the output of the network for normalized float32 `images` (B, 3, S, S)."""
        return np.stack(apply_vit(self, images, self._vit), axis=1)

    @override
    def embed_patches(self, images: np.ndarray, vit: VisionTransformer) -> np.ndarray:
        return self._embed_patches(images)

    @override
    def apply_layer_norm(self, tokens: np.ndarray, layer: nn.LayerNorm) -> np.ndarray:
        return self._function_by_layer[layer](tokens)

    @override
    def apply_linear(self, tokens: np.ndarray, layer: nn.Module, input_range: QuantizationRange) -> np.ndarray:
        return self._function_by_layer[layer](tokens)

    @override
    def apply_attention(self, projections: np.ndarray, head_count: int) -> np.ndarray:
        batch_size, token_count, _ = projections.shape
        heads = projections.reshape(batch_size, token_count, 3, head_count, TransformerBlock.head_dim)
        queries, keys, values = np.ascontiguousarray(heads.transpose(2, 0, 3, 1, 4))
        output = np.empty_like(heads[:, :, 0])
        chunk_count = math.ceil(token_count / _MAX_QUERY_COUNT)
        group_size = max(1, _MAX_LOGIT_COUNT // token_count**2)
        for head in range(0, head_count, group_size):
            group = slice(head, head + group_size)
            for chunk in range(chunk_count):
                rows = slice(token_count * chunk // chunk_count, token_count * (chunk + 1) // chunk_count)
                attended = self._attend_heads(queries[:, group, rows], keys[:, group], values[:, group])
                output[:, rows, group] = attended.transpose(0, 2, 1, 3)
        return output.reshape(batch_size, token_count, -1)

    @override
    def apply_gelu(self, tokens: np.ndarray) -> np.ndarray:
        return self._apply_gelu(tokens)

    @override
    def add_residual(self, tokens: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return np.add(tokens, residual, out=residual)


def _compile_step(
    add_nodes: Callable[..., str], *input_ranks: int, is_resizable: bool = False
) -> Callable[..., np.ndarray]:
    """Return a function that runs the nodes of `add_nodes(builder, *inputs)` on arrays of `input_ranks`."""
    builder = GraphBuilder(is_resizable)
    shape_by_input = {f"input{index}": [None] * rank for index, rank in enumerate(input_ranks)}
    session = create_session(builder.build_model(shape_by_input, add_nodes(builder, *shape_by_input)), use_arena=False)
    return lambda *arrays: session.run(None, dict(zip(shape_by_input, arrays, strict=True)))[0]
