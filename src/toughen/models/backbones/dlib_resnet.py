"""Davis King's face recognition ResNet from dlib, in torch. Its weights are in the public domain."""

import bz2
import contextlib
import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.core.downloads import download_bytes, read_model_files
from toughen.core.errors import ToughenError
from toughen.core.progress import logger
from toughen.models.backbones.backbone import Architecture
from toughen.models.backbones.face_exposure import correct_exposure
from toughen.models.backbones.frozen_backbone import MAIN_BLOCK, FrozenBackbone
from toughen.models.convolution.layers import FrozenConv3x3

DLIB_WEIGHTS_FILE = "dlib_face_recognition_resnet_model_v1.dat"
_WEIGHTS_SHA256 = "55533b28a95800a551ba546ba62fe69625c7e95a7061c338adffead08719da30"
_WEIGHTS_URL = (
    f"https://github.com/davisking/dlib-models/raw/2a61575dd45d818271c085ff8cd747613a48f20d/{DLIB_WEIGHTS_FILE}.bz2"
)
_MAX_WEIGHTS_BYTES = 32_000_000
_OFFLINE_HINT = (
    f"To work offline, unpack {DLIB_WEIGHTS_FILE}.bz2 from davisking/dlib-models on GitHub under TOUGHEN_MODELS."
)

FACE_INPUT_SIZE, FACE_EMBEDDING_DIM = 150, 128
# (channels, block count) of each stage. Every stage but the first starts by halving the resolution.
_STAGES = ((32, 3), (64, 4), (128, 3), (256, 3), (256, 1))
_PIXEL_MEAN = (122.782, 117.001, 104.298)

MAPS_BLOCK = "maps"
# At this scale the feature maps have about the variance of the embedding.
_MAP_SCALE = 0.038
# The mirrored view is cropped by this many pixels on each side. The network is sensitive to framing, and two framings
# average that out.
_MIRROR_CROP_MARGIN = 4
_METERING_ROWS, _METERING_COLUMNS = slice(30, 120), slice(35, 115)


class FaceBackbone(FrozenBackbone):
    """dlib's embedding and the last two stages' maps at 2×2, each averaged over a face and its mirror image.

    The embedding is not normalized, because the network was trained on Euclidean distances. The maps encode occlusion.

    Args:
        architecture: Gives the name. The input size is always `FACE_INPUT_SIZE`.
        pretrained: Whether to load dlib's weights.

    Raises:
        ModelUnavailableError: If `pretrained` is set, and the weights are neither cached nor downloadable.
    """

    network: FaceResNet

    def __init__(self, architecture: Architecture, pretrained: bool = False) -> None:
        network = FaceResNet.from_pretrained() if pretrained else FaceResNet()
        network = network.to(memory_format=torch.channels_last)
        architecture = Architecture(architecture.name, FACE_INPUT_SIZE, frozen=True)
        super().__init__(architecture, network, FACE_EMBEDDING_DIM, (0, 0, 0), (1.0, 1.0, 1.0))

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the features (B, feature_dim) of `images`, aligned faces (B, 3, H, W) in 0..1."""
        faces = self._prepare_faces(images)
        margin = _MIRROR_CROP_MARGIN
        mirrored = faces[:, :, margin:-margin, margin:-margin].flip(3)
        features = self._extract_view_features(faces)
        mirrored = functional.interpolate(mirrored, FACE_INPUT_SIZE, mode="bilinear")
        return (features + self._extract_view_features(mirrored)) / 2

    def forward_features(self, images: Tensor) -> Tensor | None:
        """Return the last stage's map (B, 256, 2, 2) for `images`, aligned faces in 0..1."""
        return self.network.compute_stage_maps(self._prepare_faces(images))[-1]

    def _get_block_dims(self, network_dim: int) -> dict[str, int]:
        return {MAIN_BLOCK: network_dim, MAPS_BLOCK: 4 * (_STAGES[-2][0] + _STAGES[-1][0])}

    def _prepare_faces(self, images: Tensor) -> Tensor:
        return 255 * correct_exposure(self.normalize(images), _METERING_ROWS, _METERING_COLUMNS)

    def _extract_view_features(self, faces: Tensor) -> Tensor:
        *_, penultimate_map, last_map = self.network.compute_stage_maps(faces)
        maps = torch.cat([functional.avg_pool2d(penultimate_map, 2), last_map], dim=1).flatten(1)
        return torch.cat([self.network.embed(last_map), _MAP_SCALE * maps], dim=1)


class FaceResNet(nn.Module):
    """dlib's network, for aligned faces (B, 3, 150, 150) with values in 0..255."""

    mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(_PIXEL_MEAN).view(3, 1, 1), persistent=False)
        in_channels = _STAGES[0][0]
        self.stem = nn.Conv2d(3, in_channels, 7, stride=2)
        self.stages = nn.ModuleList()
        for stage_index, (out_channels, block_count) in enumerate(_STAGES):
            blocks = [_ResidualBlock(in_channels, out_channels, downsamples=stage_index > 0)]
            blocks += [_ResidualBlock(out_channels, out_channels, downsamples=False) for _ in range(block_count - 1)]
            self.stages.append(nn.Sequential(*blocks))
            in_channels = out_channels
        self.projection = nn.Linear(in_channels, FACE_EMBEDDING_DIM, bias=False)

    @classmethod
    def from_pretrained(cls, url: str = _WEIGHTS_URL) -> FaceResNet:
        """Build the network with dlib's weights.

        Args:
            url: The address of the bzip2-compressed weights, used if they are not on disk.

        Returns:
            The network in eval mode.

        Raises:
            ModelUnavailableError: If the weights are neither on disk nor at `url`.
        """
        network = cls()
        network.load_dlib(read_weights(url))
        return network.eval()

    def forward(self, faces: Tensor) -> Tensor:
        """Return dlib's embeddings (B, 128) of `faces`."""
        return self.embed(self.compute_stage_maps(faces)[-1])

    def compute_stage_maps(self, faces: Tensor) -> list[Tensor]:
        """Return the output of each stage for `faces`."""
        # cuDNN defaults to TF32, whereas the distance thresholds were measured in float32.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if faces.is_cuda else contextlib.nullcontext():
            # The stem has no padding, so the normalization (faces − mean) / 256 can be applied to its parameters.
            weight = self.stem.weight / 256
            assert self.stem.bias is not None
            bias = self.stem.bias - (weight * self.mean).sum((1, 2, 3))
            stem_map = functional.conv2d(faces.to(weight.dtype), weight, bias, self.stem.stride)
            maps = [functional.max_pool2d(stem_map, 3, 2).relu()]
            for stage in self.stages:
                maps.append(stage(maps[-1]))
        return maps[1:]

    def embed(self, last_map: Tensor) -> Tensor:
        """Return the embeddings (B, 128) for `last_map`, the output of the last stage."""
        return self.projection(last_map.mean((2, 3)))

    @torch.no_grad()
    def load_dlib(self, content: bytes) -> None:
        """Load dlib's weights, folding into each convolution the scale and shift that follow it.

        Args:
            content: The bytes of `DLIB_WEIGHTS_FILE`.

        Raises:
            ToughenError: If `content` lacks one of the tensors.
        """
        convolutions = [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]
        shapes = []
        for layer in convolutions:
            shapes += [(layer.weight.numel() + layer.out_channels, 1), (2 * layer.out_channels, 1)]
        shapes.append((self.projection.in_features, FACE_EMBEDDING_DIM))
        tensors = _iter_dlib_tensors(content, shapes)
        for layer in convolutions:
            filters, biases = next(tensors).split([layer.weight.numel(), layer.out_channels])
            scales, shifts = next(tensors).chunk(2)
            layer.weight.copy_(filters.view_as(layer.weight) * scales.view(-1, 1, 1, 1))
            layer.bias = nn.Parameter(biases * scales + shifts)
        self.projection.weight.copy_(next(tensors).view(-1, FACE_EMBEDDING_DIM).T)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, downsamples: bool) -> None:
        super().__init__()
        self.downsamples = downsamples
        self.first = (
            nn.Conv2d(in_channels, out_channels, 3, 2) if downsamples else FrozenConv3x3(in_channels, out_channels)
        )
        self.second = FrozenConv3x3(out_channels, out_channels)

    def forward(self, inputs: Tensor) -> Tensor:
        residual = self.second(self.first(inputs).relu_())
        if self.downsamples:
            # dlib adds tensors of different shapes by padding the smaller with zeros at its end.
            inputs = functional.avg_pool2d(inputs, 2)
            padding = inputs.shape[-1] - residual.shape[-1]
            residual = functional.pad(residual, (0, padding, 0, padding))
            inputs = functional.pad(inputs, (0, 0, 0, 0, 0, residual.shape[1] - inputs.shape[1]))
        return residual.add_(inputs).relu_()


def read_weights(url: str = _WEIGHTS_URL) -> bytes:
    """Read dlib's weights from TOUGHEN_MODELS or the cache, or download them.

    Args:
        url: The address of the bzip2-compressed weights.

    Returns:
        The bytes of `DLIB_WEIGHTS_FILE`.

    Raises:
        ModelUnavailableError: If the download fails or has another SHA-256.
    """
    download_weights = functools.partial(_download_weights, url)
    return read_model_files({DLIB_WEIGHTS_FILE: _WEIGHTS_SHA256}, download_weights, _OFFLINE_HINT)[DLIB_WEIGHTS_FILE]


def _download_weights(url: str) -> dict[str, bytes]:
    """Return the decompressed file by name, or an empty dictionary if the response is not bzip2."""
    logger.info("Fetching the face recognition network (22 MB, once).")
    compressed = download_bytes(url, _MAX_WEIGHTS_BYTES)
    with contextlib.suppress(OSError):
        return {DLIB_WEIGHTS_FILE: bz2.BZ2Decompressor().decompress(compressed, _MAX_WEIGHTS_BYTES)}
    return {}


def _iter_dlib_tensors(content: bytes, shapes: Iterable[tuple[int, int]]) -> Iterator[Tensor]:
    """Yield the next matrix of each of `shapes`, flattened. The bytes between the matrices describe the layers."""
    offset = 0
    for row_count, column_count in shapes:
        value_count = row_count * column_count
        # A tensor is serialized as its version, 2, then four sizes, then its float32 values.
        header = b"".join(map(_encode_dlib_integer, (2, row_count, column_count, 1, 1)))
        header_offset = content.find(header, offset)
        if header_offset < 0:
            raise ToughenError(f"Expected a tensor of {value_count:,} values after byte {offset:,} of dlib's file.")
        data_offset = header_offset + len(header)
        offset = data_offset + 4 * value_count
        yield torch.from_numpy(np.frombuffer(content, "<f4", value_count, data_offset).astype(np.float32))


def _encode_dlib_integer(value: int) -> bytes:
    """Return one byte that holds the byte count, followed by `value` in little-endian order."""
    byte_count = max(1, math.ceil(value.bit_length() / 8))
    return bytes([byte_count]) + value.to_bytes(byte_count, "little")
