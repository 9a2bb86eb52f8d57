"""A user's face recognition network in ONNX format, which takes the five-point crop of 112 px.

A run stores the graph, with its weights, as a uint8 buffer of the backbone. It does not need the user's file again.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.core.errors import ToughenError, require_choice
from toughen.core.progress import logger
from toughen.core.threads import map_in_threads
from toughen.faces.alignment import FIVE_POINT_SIZE
from toughen.faces.reference_faces import load_reference_faces
from toughen.models.backbones.backbone import Architecture
from toughen.models.backbones.face_exposure import correct_exposure
from toughen.models.backbones.frozen_backbone import MAIN_BLOCK, FrozenBackbone
from toughen.models.backbones.transformer import ONNX_PLACEHOLDER
from toughen.runtime.image_tensors import stack_images

ONNX_FACE_NAME, ONNX_FACE_CROP = "onnx-face", "five-point"
# The input values for black and white. The first is the most common.
PIXEL_RANGES = {"-1..1": (-1, 1), "0..255": (0, 255), "0..1": (0, 1)}
CHANNEL_ORDERS = ("RGB", "BGR")

_METERING_ROWS, _METERING_COLUMNS = slice(35, 100), slice(31, 81)
_PROBE_FACE_COUNT = 16
# Another pixel range replaces the first if it separates the probe faces better by this factor.
_MIN_SEPARATION_GAIN = 1.15
# Face recognition networks separate the probe faces by well over this ratio.
_MIN_SEPARATION = 1.3


class OnnxFaceBackbone(FrozenBackbone):
    """The unit-length mean of the embeddings of a face and its mirror image. It runs on the CPU, without gradients.

    Args:
        architecture: Its `arguments` are `graph_size` in bytes, `embedding_dim`, `pixel_range` and `channel_order`.
            The graph is still to be loaded.

    Attributes:
        graph: The serialized output of `onnx_face_graph.read_face_graph`.
    """

    graph: Tensor

    def __init__(self, architecture: Architecture) -> None:
        arguments = architecture.arguments
        black, white = PIXEL_RANGES[arguments["pixel_range"]]
        mean, std = -black / (white - black), 1 / (white - black)
        super().__init__(architecture, nn.Identity(), arguments["embedding_dim"], (mean,) * 3, (std,) * 3)
        self.register_buffer("graph", torch.zeros(arguments["graph_size"], dtype=torch.uint8))

    @classmethod
    def from_file(cls, path: str) -> OnnxFaceBackbone:
        """Read a network, and measure which pixel range it expects unless its metadata has `pixel_range`.

        The channel order is the metadata's `channel_order`, or else RGB.

        Args:
            path: An ONNX file whose first output is an embedding.

        Returns:
            The backbone.

        Raises:
            ToughenError: If the file is not such a network, or its output is not finite or does not vary.
        """
        # Imported lazily, because the onnx package is slow to import.
        from toughen.models.backbones.onnx_face_graph import read_face_graph

        graph = read_face_graph(path)
        embed = functools.partial(_run_session, graph.session)
        pixel_range, channel_order = graph.metadata.get("pixel_range"), graph.metadata.get("channel_order", "RGB")
        require_choice(f"the channel_order of {path}", channel_order, CHANNEL_ORDERS)
        faces = load_reference_faces()[:_PROBE_FACE_COUNT]
        probes = stack_images([face.crop_image(FIVE_POINT_SIZE, ONNX_FACE_CROP) for face in faces]) / 255
        if pixel_range:
            require_choice(f"the pixel_range of {path}", pixel_range, tuple(PIXEL_RANGES))
        separation_by_range = {
            name: _measure_separation(embed, probes, name) for name in ([pixel_range] if pixel_range else PIXEL_RANGES)
        }
        pixel_range = _select_pixel_range(separation_by_range, path)
        logger.info(
            f"{path} is given {channel_order} pixels in {pixel_range}. "
            "The keys channel_order and pixel_range of its metadata override these."
        )

        arguments: dict[str, int | str] = {"graph_size": len(graph.content), "embedding_dim": graph.embedding_dim}
        architecture = Architecture(ONNX_FACE_NAME, FIVE_POINT_SIZE, frozen=True)
        arguments |= {"pixel_range": pixel_range, "channel_order": channel_order}
        backbone = cls(replace(architecture, arguments=arguments))
        backbone.graph = torch.frombuffer(bytearray(graph.content), dtype=torch.uint8)
        return backbone

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the embeddings (B, feature_dim) of `images`, five-point crops (B, 3, H, W) in 0..1."""
        faces = correct_exposure(self.normalize(images) * self.std + self.mean, _METERING_ROWS, _METERING_COLUMNS)
        inputs = (faces - self.mean) / self.std
        if self.architecture.arguments["channel_order"] == "BGR":
            inputs = inputs.flip(1)
        views = torch.stack([inputs, inputs.flip(3)], dim=1).flatten(0, 1)
        if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
            operator, shape = "::".join(ONNX_PLACEHOLDER), (views.shape[0], self.feature_dim)
            embeddings = torch.onnx.ops.symbolic(operator, [views], dtype=views.dtype, shape=shape, version=1)
        else:
            embeddings = _run_session(self._session, views) if len(views) else views.new_zeros(0, self.feature_dim)
        return functional.normalize(embeddings.reshape(-1, 2, self.feature_dim).sum(dim=1))

    def build_onnx_graph(self) -> Any:
        """Return the network as an `onnx.ModelProto` in the exporter's opset."""
        from toughen.models.backbones.onnx_face_graph import convert_for_export

        return convert_for_export(self.graph.cpu().numpy().tobytes())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_session"}

    def _get_block_dims(self, network_dim: int) -> dict[str, int]:
        return {MAIN_BLOCK: network_dim}

    @functools.cached_property
    def _session(self) -> Any:
        from toughen.models.backbones.onnx_face_graph import create_face_session

        return create_face_session(self.graph.cpu().numpy().tobytes(), "The face network of this run")


def _run_session(session: Any, inputs: Tensor) -> Tensor:
    """Return the embeddings (B, E) of `inputs` (B, 3, 112, 112), on their device. Each image runs on one thread."""
    input_name = session.get_inputs()[0].name
    batches = list(inputs.detach().float().cpu().contiguous().numpy()[:, None])
    outputs = map_in_threads(lambda batch: session.run(None, {input_name: batch})[0], batches)
    return torch.from_numpy(np.concatenate(list(outputs))).to(inputs)


def _embed_in_range(embed: Any, images: Tensor, pixel_range: str) -> Tensor:
    black, white = PIXEL_RANGES[pixel_range]
    return functional.normalize(embed(black + (white - black) * images.clamp(0, 1)))


def _measure_separation(embed: Any, faces: Tensor, pixel_range: str) -> float:
    """Return the mean distance between different `faces`, divided by that between a face and an altered copy."""
    altered = 0.8 * faces.flip(3).roll((2, 2), (2, 3)) ** 1.3
    distances = torch.cdist(_embed_in_range(embed, faces, pixel_range), _embed_in_range(embed, altered, pixel_range))
    is_genuine = torch.eye(len(faces), dtype=torch.bool)
    if not distances.isfinite().all() or distances[0].std() < 1e-6:
        return 0.0
    return float(distances[~is_genuine].mean() / distances[is_genuine].mean().clamp(min=1e-6))


def _select_pixel_range(separation_by_range: dict[str, float], path: str) -> str:
    default_range = next(iter(separation_by_range))
    selected_range = max(
        separation_by_range,
        key=lambda name: separation_by_range[name] * (_MIN_SEPARATION_GAIN if name == default_range else 1),
    )
    if not separation_by_range[selected_range]:
        raise ToughenError(f"The first output of {path} is constant or not finite. Give a face recognition network.")
    if separation_by_range[selected_range] < _MIN_SEPARATION:
        logger.warning(f"{path} hardly separates the faces of different people. Check that it embeds identities.")
    return selected_range
