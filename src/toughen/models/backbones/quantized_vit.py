"""A vision transformer as an ONNX graph whose large matrix products use 8-bit integers, for speed on a CPU.

Activations are scaled per token, so that an image's features do not depend on the other images in its batch.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, override

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from toughen.models.backbones.backbone import convert_tokens_to_map
from toughen.models.backbones.vit import TransformerBlock, VisionTransformer, quantize_weight

# The first opset whose Resize can anti-alias, as an exported model requires.
ONNX_OPSET = 18
_GELU_MINIMUM, _GELU_ZERO_POINT = -0.17, 32


class QuantizationRange(NamedTuple):
    """How a token becomes uint8 levels. The level 255 represents the token's peak.

    Attributes:
        zero_point: The level that represents 0.
        min_peak: The lower limit of the peak.
        is_signed: Whether the peak is the largest magnitude, instead of the largest value.
    """

    zero_point: int
    min_peak: float
    is_signed: bool


SIGNED_RANGE = QuantizationRange(128, 1e-12, True)
# Few levels are left for negative values, which halves the rounding error.
GELU_RANGE = QuantizationRange(_GELU_ZERO_POINT, -_GELU_MINIMUM * (255 - _GELU_ZERO_POINT) / _GELU_ZERO_POINT, False)


class QuantizedLinearWeights(NamedTuple):
    """A linear layer, whose output is ((levels − zero point) @ `integers`.T) × `scales` × the token's peak + `bias`."""

    integers: np.ndarray
    scales: np.ndarray
    bias: np.ndarray

    @classmethod
    def from_layer(cls, layer: Any, input_range: QuantizationRange) -> QuantizedLinearWeights:
        """Quantize `layer`, which has a `weight` and a `bias`, for inputs that are quantized with `input_range`."""
        integers, scales = quantize_weight(layer.weight)
        tensors = integers.to(torch.int8), scales / (255 - input_range.zero_point), layer.bias
        return cls(*map(_to_array, tensors))


class VitOperations[T](Protocol):
    """The steps of the quantized transformer, on tokens (batch, token count, dim) of the type `T`."""

    def embed_patches(self, images: T, vit: VisionTransformer) -> T:
        """Return the first block's input for normalized `images`."""

    def apply_layer_norm(self, tokens: T, layer: nn.LayerNorm) -> T:
        """Return `layer(tokens)`."""

    def apply_linear(self, tokens: T, layer: nn.Module, input_range: QuantizationRange) -> T:
        """Return `layer(tokens)`, after quantizing `tokens` with `input_range`."""

    def apply_attention(self, projections: T, head_count: int) -> T:
        """Return the concatenated heads' output for `projections`, the concatenated queries, keys and values."""

    def apply_gelu(self, tokens: T) -> T:
        """Return the exact GELU of `tokens`. Its tanh approximation differs by far less than one level."""

    def add_residual(self, tokens: T, residual: T) -> T:
        """Return `tokens` + `residual`."""


def apply_vit[T](operations: VitOperations[T], images: T, vit: VisionTransformer) -> list[T]:
    """Return the normalized tokens of the output blocks of `vit` for `images`, computed with `operations`."""
    tokens, outputs = operations.embed_patches(images, vit), []
    blocks: Any = vit.blocks
    for block_index, block in enumerate(blocks):
        hidden = operations.apply_linear(operations.apply_layer_norm(tokens, block.norm1), block.qkv, SIGNED_RANGE)
        hidden = operations.apply_attention(hidden, vit.embedding_dim // TransformerBlock.head_dim)
        tokens = operations.add_residual(tokens, operations.apply_linear(hidden, block.proj, SIGNED_RANGE))
        hidden = operations.apply_linear(operations.apply_layer_norm(tokens, block.norm2), block.mlp.fc1, SIGNED_RANGE)
        hidden = operations.apply_linear(operations.apply_gelu(hidden), block.mlp.fc2, GELU_RANGE)
        tokens = operations.add_residual(tokens, hidden)
        if block_index in vit.output_block_indices:
            outputs.append(operations.apply_layer_norm(tokens, vit.norm))
    return outputs


class GraphBuilder(VitOperations[str]):
    """The `VitOperations` that collect ONNX nodes and constants. A tensor is represented by its name.

    Args:
        is_resizable: Whether `embed_patches` interpolates the position embeddings to the size of its input.
    """

    def __init__(self, is_resizable: bool = False) -> None:
        self._is_resizable = is_resizable
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._names = (f"vit/{index}" for index in itertools.count())

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add an `operator` node, and return its output. Each of `inputs` that is not a name becomes a constant."""
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output_name = next(self._names)
        self._nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def build_model(
        self, shape_by_input: dict[str, Any], output: str, output_shape: Sequence[int | str] | None = None
    ) -> onnx.ModelProto:
        """Return the model from the float32 inputs of `shape_by_input` to `output`, which it names `tokens`."""
        nodes = [*self._nodes, helper.make_node("Identity", [output], ["tokens"])]
        inputs = [
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, shape) for n, shape in shape_by_input.items()
        ]
        outputs = [helper.make_tensor_value_info("tokens", onnx.TensorProto.FLOAT, output_shape)]
        graph = helper.make_graph(nodes, "vit", inputs, outputs, self._constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", ONNX_OPSET)])

    @override
    def embed_patches(self, images: str, vit: VisionTransformer) -> str:
        add_node = self.add_node
        patches = add_node("Conv", images, vit.stem.weight, vit.stem.bias, strides=list(vit.stem.stride))
        tokens = add_node("Transpose", add_node("Reshape", patches, [0, vit.embedding_dim, -1]), perm=[0, 2, 1])
        offsets = self._resize_offsets(patches, vit) if self._is_resizable else vit.offsets
        return add_node("Sum", add_node("Pad", tokens, [0, vit.prefix_token_count, 0, 0, 0, 0]), offsets)

    @override
    def apply_layer_norm(self, tokens: str, layer: nn.LayerNorm) -> str:
        return self.add_node("LayerNormalization", tokens, layer.weight, layer.bias, epsilon=layer.eps)

    @override
    def apply_linear(self, tokens: str, layer: nn.Module, input_range: QuantizationRange) -> str:
        add_node, zero_point = self.add_node, np.uint8(input_range.zero_point)
        weights = QuantizedLinearWeights.from_layer(layer, input_range)
        magnitudes = add_node("Abs", tokens) if input_range.is_signed else tokens
        peaks = add_node("Max", add_node("ReduceMax", magnitudes, [-1]), np.float32(input_range.min_peak))
        level_scale = np.float32(1 / (255 - input_range.zero_point))
        levels = add_node("QuantizeLinear", add_node("Div", tokens, peaks), level_scale, zero_point)
        products = add_node("MatMulInteger", levels, weights.integers.T, zero_point)
        scaled = add_node("Mul", add_node("Cast", products, to=onnx.TensorProto.FLOAT), weights.scales)
        return add_node("Add", add_node("Mul", scaled, peaks), weights.bias)

    @override
    def apply_attention(self, projections: str, head_count: int) -> str:
        add_node = self.add_node
        heads = add_node("Reshape", projections, [0, 0, -1, TransformerBlock.head_dim])
        heads = add_node("Transpose", heads, perm=[0, 2, 1, 3])
        parts = (add_node("Slice", heads, [part * head_count], [(part + 1) * head_count], [1]) for part in range(3))
        return add_node("Reshape", add_node("Transpose", self.attend_heads(*parts), perm=[0, 2, 1, 3]), [0, 0, -1])

    def attend_heads(self, queries: str, keys: str, values: str) -> str:
        """Return the scaled dot-product attention of tensors (batch, head count, token count, head_dim)."""
        add_node = self.add_node
        scaled_queries = add_node("Mul", queries, np.float32(TransformerBlock.head_dim**-0.5))
        logits = add_node("MatMul", scaled_queries, add_node("Transpose", keys, perm=[0, 1, 3, 2]))
        return add_node("MatMul", add_node("Softmax", logits), values)

    @override
    def apply_gelu(self, tokens: str) -> str:
        # onnxruntime fuses these nodes.
        erf = self.add_node("Erf", self.add_node("Div", tokens, np.float32(2**0.5)))
        gate = self.add_node("Add", erf, np.float32(1))
        return self.add_node("Mul", self.add_node("Mul", tokens, gate), np.float32(0.5))

    @override
    def add_residual(self, tokens: str, residual: str) -> str:
        # onnxruntime would fuse an Add with the next layer norm, which then rounds differently.
        return self.add_node("Sum", tokens, residual)

    def _resize_offsets(self, patches: str, vit: VisionTransformer) -> str:
        """Return `vit.offsets`, with the position embeddings interpolated to the grid of the map `patches`."""
        add_node, prefix_count = self.add_node, vit.prefix_token_count
        grid = convert_tokens_to_map(vit.offsets[:, prefix_count:])
        sizes = add_node("Concat", [1], add_node("Shape", patches, start=1), axis=0)
        resized = add_node("Resize", grid, "", "", sizes, mode="linear")
        positions = add_node("Transpose", add_node("Reshape", resized, [1, vit.embedding_dim, -1]), perm=[0, 2, 1])
        return add_node("Concat", vit.offsets[:, :prefix_count], positions, axis=1)

    def _add_constant(self, value: Any) -> str:
        self._constants.append(numpy_helper.from_array(_to_array(value), next(self._names)))
        return self._constants[-1].name


@torch.no_grad()
def build_vit_graph(vit: VisionTransformer, is_resizable: bool = False) -> onnx.ModelProto:
    """Translate a transformer into a quantized ONNX model.

    Args:
        vit: The network.
        is_resizable: Whether the graph takes images of any height and width that are multiples of the patch size.

    Returns:
        A model from normalized `images` (batch, 3, S, S) to `tokens`, the output of `vit`.
    """
    builder = GraphBuilder(is_resizable)
    outputs = [builder.add_node("Unsqueeze", tokens, [1]) for tokens in apply_vit(builder, "images", vit)]
    image_shape = ["height", "width"] if is_resizable else [vit.input_size] * 2
    return builder.build_model(
        {"images": ["batch", 3, *image_shape]},
        builder.add_node("Concat", *outputs, axis=1),
        ["batch", len(outputs), "tokens" if is_resizable else vit.offsets.shape[1], vit.embedding_dim],
    )


def create_session(graph: onnx.ModelProto, use_arena: bool = True) -> onnxruntime.InferenceSession:
    """Return a CPU session for `graph` that runs on the calling thread. With `use_arena`, it retains freed memory.

    One image per thread scales better than several threads per image.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = use_arena
    return onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _to_array(value: Any) -> np.ndarray:
    return value.detach().cpu().contiguous().numpy() if isinstance(value, Tensor) else np.asarray(value)
