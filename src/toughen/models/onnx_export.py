"""Exporting a classifier as an ONNX model, for other runtimes or inside a MODEL.zip."""

import copy
import io
import json
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import onnxscript.optimizer
import torch
from onnxscript import opset18
from torch import Tensor, nn

from toughen.core.errors import ToughenError
from toughen.faces.litert_models import read_models
from toughen.inference import onnx_backend
from toughen.inference.model_archive import WEIGHTS_MEMBER, ModelArchive
from toughen.models.backbones.onnx_face import OnnxFaceBackbone
from toughen.models.backbones.onnx_face_graph import add_name_prefix
from toughen.models.backbones.quantized_vit import ONNX_OPSET
from toughen.models.backbones.transformer import ONNX_PLACEHOLDER, TransformerBackbone
from toughen.models.classifier import Classifier
from toughen.models.resampling import resize_like_pillow
from toughen.ood.scores import ScoredLogits, compute_softmax_score
from toughen.runs.file_names import DETECTOR_FILE, KEYPOINTS_FILE

# Protobuf cannot serialize a message of 2 GiB. The margin is for the nodes.
MAX_EMBEDDED_WEIGHT_BYTES = 2 * 10**9
_OUTPUT_NAMES = ("logits", "label", "confidence", "unknown", "score")
# Shape inference reads smaller tensors, so they stay in the graph.
_MIN_EXTERNAL_TENSOR_BYTES = 4096
_EXTERNAL_TENSOR_ALIGNMENT = 64


def export_onnx(classifier: Classifier, file_name: str, portable: bool = False) -> dict[str, bytes]:
    """Export a classifier with the inputs, outputs and metadata that `toughen.export` documents.

    Args:
        classifier: A classifier on the CPU.
        file_name: The name of the model's file.
        portable: Whether the graph is float32 with a fixed input size, instead of resizing uint8 images itself.

    Returns:
        The content of each file by name. Weights of over `MAX_EMBEDDED_WEIGHT_BYTES` are in a file of their own, which
        comes first. Equal classifiers give equal bytes.

    Raises:
        ToughenError: If torch cannot export the network.
    """
    if portable:
        size = classifier.preprocessing.size
        model = _trace_model(_ScoringGraph(classifier), torch.zeros(1, 3, size, size), {}, is_quantized=False)
    else:
        example = torch.zeros(2, 3, 37, 41, dtype=torch.uint8)
        model = _trace_model(_ResizingGraph(classifier), example, {0: "batch", 2: "height", 3: "width"})
    model.doc_string = " ".join(describe_omissions(classifier))
    for key, value in _build_metadata(classifier, portable).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    files = {}
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > MAX_EMBEDDED_WEIGHT_BYTES:
        files[f"{file_name}.data"] = _extract_weights(model, f"{file_name}.data")
    return files | {file_name: model.SerializeToString(deterministic=True)}


def export_archive(classifier: Classifier) -> ModelArchive:
    """Export all that prediction needs.

    Args:
        classifier: A classifier on the CPU.

    Returns:
        The content of a MODEL.zip.

    Raises:
        ToughenError: If torch cannot export the network, or the run needs the face models and they are unavailable.
    """
    preprocessing = classifier.preprocessing
    attachments = {} if preprocessing.crop == "none" else dict(sorted(read_models().items()))
    if classifier.keypoints:
        attachments[KEYPOINTS_FILE] = classifier.keypoints.to_bytes()
    if detector := classifier.object_detector:
        attachments[DETECTOR_FILE] = detector.to_bytes()
    example = torch.zeros(2, preprocessing.size, preprocessing.size, 3, dtype=torch.uint8)
    model = _trace_model(_ArchiveGraph(classifier), example, {0: "batch"})
    weights = _extract_weights(model, WEIGHTS_MEMBER)
    return ModelArchive(
        classes=classifier.classes,
        preprocessing=preprocessing,
        threshold=classifier.threshold,
        temperature=classifier.temperature,
        graph=model.SerializeToString(deterministic=True),
        weights=weights,
        attachments=attachments,
        min_confidence=detector.min_confidence if detector else None,
    )


def export_module(
    module: nn.Module,
    example: tuple[Tensor, ...],
    input_names: Sequence[str],
    output_names: Sequence[str],
    dynamic_shapes: tuple[dict[int, Any], ...],
    folds_large_constants: bool = False,
) -> onnx.ModelProto:
    """Convert a module to ONNX in eval mode.

    Args:
        module: The module.
        example: Its arguments.
        input_names: A name for each argument.
        output_names: A name for each output.
        dynamic_shapes: For each argument, the `torch.export.Dim` of each axis whose length may vary.
        folds_large_constants: Whether to also convert stored 8-bit weights to float32.

    Returns:
        The model, without the exporter's annotations.

    Raises:
        ToughenError: If torch cannot export the module.
    """
    with _suppress_warnings():
        try:
            program = torch.onnx.export(
                module.eval(),
                example,
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=dynamic_shapes,
                opset_version=ONNX_OPSET,
                verbose=False,
                optimize=False,
                custom_translation_table={
                    torch.ops.aten.gelu.default: _translate_gelu,
                    torch.ops.aten._upsample_bilinear2d_aa.default: _translate_antialiased_resize,
                },
            )
        except torch.onnx.OnnxExporterError as error:
            raise ToughenError("torch cannot export this run's network to ONNX. Train another --model.") from error
        assert program is not None
        # The exporter's full optimizer treats a small constant as zero, and so would remove the added epsilons.
        size_limits = {"input_size_limit": 2**62, "output_size_limit": 2**62} if folds_large_constants else {}
        onnxscript.optimizer.fold_constants(program.model, **size_limits)
        onnxscript.optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    _clear_metadata(model.graph)
    return model


def describe_omissions(classifier: Classifier) -> list[str]:
    """Return a sentence for each step of the prediction that an ONNX file lacks, so that its caller must do it."""
    preprocessing, omissions = classifier.preprocessing, []
    preprocessing_call = "toughen.load(RUN).preprocessing(image)"
    if preprocessing.crop != "none":
        omissions.append(
            f"The ONNX file cannot find faces. Give it crops from {preprocessing_call}, or export a .zip, which can."
        )
        exception = ", unless its label is in the `faceless_classes`" if preprocessing.faceless_classes else ""
        omissions.append(f"Treat an image in which no face is found as unknown{exception}.")
    elif not preprocessing.full_decode:
        omissions.append(
            f"This run decodes large images at a reduced size. For its exact predictions, pass {preprocessing_call}."
        )
    if classifier.keypoints:
        omissions.append("The ONNX file does not match keypoints, so it is less accurate than the run. A .zip does.")
    if classifier.object_detector:
        omissions.append("The ONNX file has no detector, so it classifies only the whole image. A .zip has one.")
    if preprocessing.levels:
        black, white = preprocessing.levels
        omissions.append(
            f"The ONNX file takes 8 bits. Scale images of more bits so that {black:g} becomes 0 and {white:g} becomes "
            "255, as toughen.read_image(image, levels) does with the `levels` of the metadata."
        )
    return omissions


class _ScoringGraph(nn.Module):
    """Maps float images (B, 3, size, size) in 0..1 to the tensors of `output_names`."""

    input_name = "images"
    output_names: Sequence[str] = _OUTPUT_NAMES

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        scorer = self.classifier.scorer
        activations = self.classifier.compute_activations(self._convert_input(images))
        logits = activations.logits
        scores = scorer.compute_scores(activations) if scorer else {"softmax": compute_softmax_score(logits)}
        confidence, label = logits.softmax(dim=1).max(dim=1)
        unknown = self.classifier.is_unknown(ScoredLogits(logits, scores))
        outputs = dict(
            zip(_OUTPUT_NAMES, (logits, label, confidence, unknown, scores[self.classifier.score]), strict=True)
        )
        return tuple(outputs[name] for name in self.output_names)

    def _convert_input(self, images: Tensor) -> Tensor:
        return images


class _ResizingGraph(_ScoringGraph):
    """Takes uint8 images (B, 3, H, W)."""

    def _convert_input(self, images: Tensor) -> Tensor:
        preprocessing = self.classifier.preprocessing
        return resize_like_pillow(images, preprocessing.size, preprocessing.lanczos, preprocessing.interpolation) / 255


class _ArchiveGraph(_ScoringGraph):
    """Takes the batches of a `Backend`: uint8 (B, size, size, 3)."""

    input_name, output_names = onnx_backend.INPUT_NAME, onnx_backend.OUTPUT_NAMES

    def _convert_input(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2).float() / 255


def _trace_model(
    graph: _ScoringGraph, example: Tensor, name_by_dynamic_axis: dict[int, str], is_quantized: bool = True
) -> onnx.ModelProto:
    """Convert `graph` to ONNX. `is_quantized` selects the 8-bit graph of a transformer, which `predict` also runs."""
    transformers = [module for module in graph.modules() if isinstance(module, TransformerBackbone)]
    for transformer in transformers:
        transformer.exports_quantized_graph = is_quantized
    dynamic_shapes = {axis: torch.export.Dim(name) for axis, name in name_by_dynamic_axis.items()}
    model = export_module(
        graph, (example,), [graph.input_name], graph.output_names, (dynamic_shapes,), not is_quantized
    )
    placeholder_types = (OnnxFaceBackbone, TransformerBackbone) if is_quantized else OnnxFaceBackbone
    _replace_placeholders(model, [module for module in graph.modules() if isinstance(module, placeholder_types)])
    _clear_metadata(model.graph)
    return model


def _translate_gelu(self: onnxscript.FLOAT, approximate: str = "none") -> onnxscript.FLOAT:
    """Translate GELU in a form that OpenCV 5.1 loads. It crashes on some others, the exporter's among them."""
    # The annotations of the operators do not allow the Python floats that they accept.
    op: Any = opset18
    if approximate == "tanh":
        cubic_term = op.Mul(0.044715, op.Pow(self, 3.0))
        gate = op.Tanh(op.Mul(math.sqrt(2 / math.pi), op.Add(self, cubic_term)))
    else:
        gate = op.Erf(op.Div(self, math.sqrt(2)))
    return op.Mul(op.Mul(self, op.Add(gate, 1.0)), 0.5)


def _translate_antialiased_resize(
    self: onnxscript.FLOAT,
    output_size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> onnxscript.FLOAT:
    """Translate a bilinear resize to two matrix products. Runtimes disagree on the antialiasing of ONNX's Resize."""
    op: Any = opset18
    input_shape: Any = self.shape
    _, channel_count, height, width = input_shape

    def make_weights(source_length: int, length: int) -> Tensor:
        identity = torch.eye(source_length)[None, None]
        return nn.functional.interpolate(
            identity, (length, source_length), mode="bilinear", align_corners=align_corners, antialias=True
        )[0, 0]

    row_weights, column_weights = make_weights(height, output_size[0]), make_weights(width, output_size[1]).T
    rows = op.MatMul(op.Constant(value=onnxscript.ir.tensor(row_weights.numpy())), self)
    # The second product is two-dimensional for OpenVINO, as in `upscale_lanczos`.
    rows = op.MatMul(
        op.Reshape(rows, [-1, width]), op.Constant(value=onnxscript.ir.tensor(column_weights.numpy().copy()))
    )
    return op.Reshape(rows, [-1, channel_count, *output_size])


def _build_metadata(classifier: Classifier, portable: bool) -> dict[str, Any]:
    preprocessing = classifier.preprocessing
    metadata: dict[str, Any] = {
        "classes": classifier.classes,
        "threshold": classifier.threshold,
        "size": preprocessing.size,
        "crop": preprocessing.crop,
    }
    if preprocessing.faceless_classes:
        metadata["faceless_classes"] = preprocessing.faceless_classes
    if preprocessing.levels:
        metadata["levels"] = preprocessing.levels
    if preprocessing.framing:
        metadata["framing"] = preprocessing.framing._asdict()
    if portable:
        metadata["preprocessing"] = {
            "size": preprocessing.size,
            "crop": preprocessing.crop,
            "keep_aspect_ratio": False,
            "downscale_filter": preprocessing.interpolation or "bilinear",
            "upscale_filter": preprocessing.interpolation or ("lanczos" if preprocessing.lanczos else "bilinear"),
            "antialias": True,
            "channel_order": "RGB",
            "layout": "NCHW",
            "scale": 1 / 255,
        }
    return metadata


def _replace_placeholders(model: onnx.ModelProto, backbones: Sequence[OnnxFaceBackbone | TransformerBackbone]) -> None:
    """Replace each placeholder node of `model` with the graph of the next of `backbones`."""
    nodes, remaining_backbones = [], enumerate(backbones)
    opset_by_domain = {opset.domain: opset for opset in model.opset_import if opset.domain != ONNX_PLACEHOLDER[0]}
    for node in model.graph.node:
        if (node.domain, node.op_type) == ONNX_PLACEHOLDER:
            index, backbone = next(remaining_backbones)
            network = backbone.build_onnx_graph()
            opset_by_domain = {opset.domain: opset for opset in network.opset_import} | opset_by_domain
            graph = add_name_prefix(network.graph, f"backbone{index}/")
            input_node = onnx.helper.make_node("Identity", node.input, [graph.input[0].name])
            output_node = onnx.helper.make_node("Identity", [graph.output[0].name], node.output)
            nodes += [input_node, *graph.node, output_node]
            model.graph.initializer.extend(graph.initializer)
        else:
            nodes.append(node)
    opsets = list(opset_by_domain.values())
    for field, values in ((model.graph.node, nodes), (model.opset_import, opsets)):
        copies = [copy.deepcopy(value) for value in values]
        del field[:]
        field.extend(copies)


def _clear_metadata(graph: onnx.GraphProto) -> None:
    """Delete the exporter's annotations, whose stack traces contain local paths, from `graph` and its subgraphs."""
    for message in (graph, *graph.node, *graph.value_info, *graph.initializer, *graph.input, *graph.output):
        del message.metadata_props[:]
        message.ClearField("doc_string")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _clear_metadata(attribute.g)


def _extract_weights(model: onnx.ModelProto, file_name: str) -> bytes:
    """Remove the large tensors from `model`, and return the external data, which it then refers to as `file_name`."""
    buffer = io.BytesIO()
    for tensor in model.graph.initializer:
        content = tensor.raw_data
        if len(content) >= _MIN_EXTERNAL_TENSOR_BYTES:
            buffer.write(bytes(-buffer.tell() % _EXTERNAL_TENSOR_ALIGNMENT))
            onnx.external_data_helper.set_external_data(tensor, file_name, buffer.tell(), len(content))
            buffer.write(content)
            tensor.ClearField("raw_data")
    return buffer.getvalue()


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress Python warnings and log records up to the WARNING level, of which the exporter emits many."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
