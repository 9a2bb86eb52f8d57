"""Reading a user's ONNX face network, and converting it to one signature: float32 (B, 3, 112, 112) to (B, E)."""

import os
from typing import NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import TensorProto, helper

from toughen.core.errors import ToughenError
from toughen.faces.alignment import FIVE_POINT_SIZE
from toughen.models.backbones.quantized_vit import ONNX_OPSET

# Protocol buffers cannot serialize more than 2 GiB, and an export adds the head.
MAX_GRAPH_BYTES = 1_800_000_000
MIN_EMBEDDING_DIM, MAX_EMBEDDING_DIM = 16, 4096
# The first opset with all the operators that `_wrap_graph` adds.
MIN_OPSET = 9
_CHANNELS_FIRST, _CHANNELS_LAST = (3, FIVE_POINT_SIZE, FIVE_POINT_SIZE), (FIVE_POINT_SIZE, FIVE_POINT_SIZE, 3)
_INPUT_NAME, _OUTPUT_NAME = "faces", "embeddings"


class FaceGraph(NamedTuple):
    """A network with the standard signature.

    Attributes:
        content: The serialized `onnx.ModelProto`, with its weights.
        session: A session that runs it.
        embedding_dim: The length of an embedding.
        metadata: The metadata properties of the original file.
    """

    content: bytes
    session: onnxruntime.InferenceSession
    embedding_dim: int
    metadata: dict[str, str]


def read_face_graph(path: str) -> FaceGraph:
    """Read a face network.

    Args:
        path: An ONNX file with one floating-point input of 112×112 pixels, channels first or last, and a batch size
            that is 1 or dynamic. Its first output is the embedding. External weights are read too.

    Returns:
        The converted network.

    Raises:
        ToughenError: If the file is missing, too large or invalid, or has another input or output.
    """
    if not os.path.isfile(path):
        raise ToughenError(f"There is no file {path}. Give --model the path of an ONNX face recognition network.")
    _require_size(os.path.getsize(path), path)
    try:
        model = onnx.inliner.inline_local_functions(onnx.load(path))
        _require_size(sum(len(tensor.raw_data) for tensor in model.graph.initializer), path)
        if _get_opset(model) < MIN_OPSET:
            model = onnx.version_converter.convert_version(model, MIN_OPSET)
    except ToughenError:
        raise
    except Exception as error:  # protobuf, onnx and its C++ extension have no common base class.
        raise ToughenError(f"Cannot read {path} as an ONNX model ({_get_first_line(error)}).") from error
    content = _wrap_graph(model, path).SerializeToString(deterministic=True)
    session = create_face_session(content, path)
    try:
        (embeddings,) = session.run(None, {_INPUT_NAME: np.zeros((2, *_CHANNELS_FIRST), np.float32)})
    except Exception as error:  # onnxruntime's errors have no common base class.
        raise ToughenError(f"Cannot run {path} on two faces ({_get_first_line(error)}).") from error
    if len(embeddings) != 2 or not MIN_EMBEDDING_DIM <= embeddings.shape[1] <= MAX_EMBEDDING_DIM:
        raise ToughenError(
            f"Expected the first output of {path} to be an embedding of {MIN_EMBEDDING_DIM} to {MAX_EMBEDDING_DIM:,} "
            f"values per face, got shape {embeddings.shape} for two faces. Give a face recognition network."
        )
    return FaceGraph(content, session, embeddings.shape[1], {entry.key: entry.value for entry in model.metadata_props})


def create_face_session(content: bytes, description: str) -> onnxruntime.InferenceSession:
    """Return a single-threaded CPU session for the model `content`. A ToughenError names it as `description`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Failures are raised, and warnings about another author's graph do not help.
    try:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base class.
        raise ToughenError(f"{description} cannot be run by onnxruntime ({_get_first_line(error)}).") from error


def convert_for_export(content: bytes) -> onnx.ModelProto:
    """Return the model `content` in `ONNX_OPSET`. Raise a ToughenError if an operator has no form in that opset."""
    try:
        return onnx.version_converter.convert_version(onnx.load_from_string(content), ONNX_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ToughenError(
            f"Cannot convert the face network to opset {ONNX_OPSET} ({_get_first_line(error)}). "
            "Export that network with this opset, and train again."
        ) from error


def add_name_prefix(graph: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    """Prefix every name in `graph` and its subgraphs in place, and return it.

    `onnx.compose.add_prefix_graph` misses the references from a subgraph to the graph that contains it.
    """
    for message in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *graph.node):
        message.name = message.name and prefix + message.name
    for node in graph.node:
        for names in (node.input, node.output):
            # An empty name marks an omitted optional argument.
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                add_name_prefix(attribute.g, prefix)
    return graph


def _wrap_graph(model: onnx.ModelProto, path: str) -> onnx.ModelProto:
    """Return `model` with the standard signature, and without its other outputs, its metadata and its comments."""
    graph = add_name_prefix(model.graph, "network/")
    # Before IR version 4, every initializer is listed as an input too.
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializer_names]
    has_fixed_batch, is_channels_last = _inspect_input(inputs, path)
    input_type = inputs[0].type.tensor_type.elem_type
    for node in graph.node:
        node.ClearField("doc_string")
        node.ClearField("metadata_props")

    def make_float_value(name: str, shape: list[int | str | None]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    def make_network_nodes(input_name: str, output_name: str) -> list[onnx.NodeProto]:
        return [
            helper.make_node(
                "Transpose", [input_name], ["pixels"], perm=[0, 2, 3, 1] if is_channels_last else range(4)
            ),
            helper.make_node("Cast", ["pixels"], [inputs[0].name], to=input_type),
            *graph.node,
            helper.make_node("Flatten", [graph.output[0].name], ["flat_output"]),
            helper.make_node("Cast", ["flat_output"], [output_name], to=TensorProto.FLOAT),
        ]

    initializers = list(graph.initializer)
    if has_fixed_batch:
        # The graph's shapes may have the batch size built in, so it runs once per face.
        body_nodes = [
            helper.make_node("Reshape", ["face", "batch_shape"], ["face_batch"]),
            *make_network_nodes("face_batch", "embedding"),
        ]
        body_signature = [make_float_value("face", [*_CHANNELS_FIRST])], [make_float_value("embedding", [1, None])]
        body = helper.make_graph(body_nodes, "network", *body_signature)
        initializers.append(helper.make_tensor("batch_shape", TensorProto.INT64, [4], [1, *_CHANNELS_FIRST]))
        nodes = [
            helper.make_node("Scan", [_INPUT_NAME], ["stacked_embeddings"], body=body, num_scan_inputs=1),
            helper.make_node("Flatten", ["stacked_embeddings"], [_OUTPUT_NAME]),
        ]
    else:
        nodes = make_network_nodes(_INPUT_NAME, _OUTPUT_NAME)
    signature = (
        [make_float_value(_INPUT_NAME, ["batch", *_CHANNELS_FIRST])],
        [make_float_value(_OUTPUT_NAME, [None] * 2)],
    )
    return helper.make_model(
        helper.make_graph(nodes, "face_network", *signature, initializers),
        opset_imports=model.opset_import,
        ir_version=max(4, helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)),
    )


def _inspect_input(inputs: list[onnx.ValueInfoProto], path: str) -> tuple[bool, bool]:
    """Return whether the single input's batch size is fixed at 1, and whether its channels are last."""
    shapes = [[dimension.dim_value for dimension in value.type.tensor_type.shape.dim] for value in inputs]
    float_types = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE
    if len(inputs) == 1 and len(shapes[0]) == 4 and inputs[0].type.tensor_type.elem_type in float_types:
        batch_size, *image_shape = shapes[0]
        for layout in (_CHANNELS_FIRST, _CHANNELS_LAST):
            # A dynamic dimension is stored as 0 or −1.
            if batch_size <= 1 and all(
                size <= 0 or size == expected for size, expected in zip(image_shape, layout, strict=True)
            ):
                return batch_size == 1, layout == _CHANNELS_LAST
    descriptions = ", ".join(helper.printable_type(value.type) for value in inputs) or "none"
    raise ToughenError(
        f"Expected {path} to have one floating-point input of shape (B, 3, 112, 112) or (B, 112, 112, 3), with B "
        f"dynamic or 1, got: {descriptions}. Give a face recognition network such as ArcFace, AdaFace or SFace."
    )


def _get_opset(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=MIN_OPSET)


def _require_size(byte_count: int, path: str) -> None:
    if byte_count > MAX_GRAPH_BYTES:
        raise ToughenError(
            f"{path} has {byte_count:,} bytes, and the limit is {MAX_GRAPH_BYTES:,}. Use a smaller network."
        )


def _get_first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0]
