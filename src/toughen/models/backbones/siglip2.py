"""SigLIP 2's image tower as a frozen backbone. Its linear layers are stored as 8-bit integers.

Tschannen et al., "SigLIP 2: Multilingual Vision-Language Encoders with Improved Semantic Understanding, Localization,
and Dense Features".
"""

import json
import math
from http import HTTPStatus

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.core.downloads import ModelUnavailableError, read_model_files
from toughen.core.progress import track_progress
from toughen.models.backbones.backbone import Architecture
from toughen.models.backbones.transformer import TransformerBackbone
from toughen.models.backbones.vit import (
    TransformerBlock,
    UninitializedLinear,
    VisionTransformer,
    build_mlp,
    quantize_weight,
)
from toughen.runtime.tensor_files import select_by_prefix

SIGLIP2_NAME = "siglip2-base"
_REPOSITORY, _REVISION = "google/siglip2-base-patch16-224", "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
_TOWER_FILE = "siglip2-base-patch16-224-vision.safetensors"
_TOWER_SHA256 = "2f6642a27a34c396ffe6b0ec695884aef21cbc1cb9d8bf21e20c4c87e79e9f2f"
_TOWER_PREFIX = "vision_model."
_EMBEDDING_DIM, _DEPTH, _PATCH_SIZE = 768, 12, 16
_MEAN = _STD = (0.5, 0.5, 0.5)
# A safetensors file starts with the length of its JSON header, in this many bytes.
_HEADER_LENGTH_BYTES = 8
_DOWNLOAD_CHUNK_BYTES = 2**25


def make_siglip2_architecture(input_size: int, frozen: bool) -> Architecture:
    """Return the architecture for `input_size`, rounded up to whole patches."""
    return Architecture(SIGLIP2_NAME, input_size + -input_size % _PATCH_SIZE, frozen)


def read_tower_weights() -> dict[str, Tensor]:
    """Read the published float32 weights of the image tower. The first call downloads them, without the text tower.

    Returns:
        The tensors, by their names in the `transformers` library.

    Raises:
        ModelUnavailableError: If they are neither under `TOUGHEN_MODELS` nor cached, and cannot be downloaded.
    """
    hint = (
        f"Check the connection and HF_HUB_OFFLINE, or copy {_TOWER_FILE} from toughen's cache on another machine into "
        "a directory, and set TOUGHEN_MODELS to that."
    )
    content = read_model_files({_TOWER_FILE: _TOWER_SHA256}, lambda: {_TOWER_FILE: _download_tower()}, hint)
    return select_by_prefix(safetensors.torch.load(content[_TOWER_FILE]), _TOWER_PREFIX)


class _QuantizedLinear(nn.Module):
    """A linear layer that stores int8 weights, so that a run's file is a quarter of the size."""

    integers: Tensor
    scales: Tensor
    bias: Tensor

    def __init__(self, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.register_buffer("integers", torch.empty(output_dim, input_dim, dtype=torch.int8))
        self.register_buffer("scales", torch.empty(output_dim))
        self.register_buffer("bias", torch.empty(output_dim))

    @property
    def weight(self) -> Tensor:
        return self.integers * self.scales[:, None]

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.linear(tokens, self.weight, self.bias)


class _AttentionPool(nn.Module):
    """Attention with one learned query, and an MLP. The query is folded into the key projection, as `key_queries`."""

    def __init__(self) -> None:
        super().__init__()
        self.key_queries = nn.Parameter(torch.empty(_EMBEDDING_DIM // TransformerBlock.head_dim, _EMBEDDING_DIM))
        self.value = UninitializedLinear(_EMBEDDING_DIM, _EMBEDDING_DIM)
        self.proj = UninitializedLinear(_EMBEDDING_DIM, _EMBEDDING_DIM)
        self.norm = nn.LayerNorm(_EMBEDDING_DIM, 1e-6)
        self.mlp = build_mlp(_EMBEDDING_DIM, UninitializedLinear, "tanh")

    def forward(self, tokens: Tensor) -> Tensor:
        head_tokens = (self.key_queries @ tokens.mT).softmax(dim=2) @ tokens
        value_weights = self.value.weight.unflatten(0, (len(self.key_queries), -1))
        values = (head_tokens.transpose(0, 1) @ value_weights.mT).transpose(0, 1).flatten(1)
        pooled = self.proj(values + self.value.bias)
        return pooled + self.mlp(self.norm(pooled))


class Siglip2Backbone(TransformerBackbone):
    """SigLIP 2 as a `TransformerBackbone`, whose pooled feature is the output of the attention pool.

    Args:
        architecture: The output of `make_siglip2_architecture`.
        pretrained: Whether to load the published weights. Without it, the weights are still to be loaded.

    Raises:
        ModelUnavailableError: If the published weights are unavailable.
    """

    def __init__(self, architecture: Architecture, pretrained: bool = False) -> None:
        blocks = [TransformerBlock(_EMBEDDING_DIM, _QuantizedLinear, "tanh") for _ in range(_DEPTH)]
        network = VisionTransformer(architecture.input_size, _PATCH_SIZE, 0, blocks)
        super().__init__(architecture, network, _EMBEDDING_DIM, _MEAN, _STD)
        self.pool = _AttentionPool().requires_grad_(False).eval()
        if pretrained:
            weights = read_tower_weights()
            network.load_state_dict(_convert_network(weights, architecture.input_size // _PATCH_SIZE))
            self.pool.load_state_dict(_convert_pool(select_by_prefix(weights, "head.")))

    def _pool_tokens(self, tokens: Tensor) -> Tensor:
        return self.pool(tokens)


def _convert_network(weights: dict[str, Tensor], grid_size: int) -> dict[str, Tensor]:
    """Return the state of a `VisionTransformer` with `grid_size` × `grid_size` patches, from the published weights."""
    positions = weights["embeddings.position_embedding.weight"]
    position_map = positions.T.unflatten(1, (math.isqrt(len(positions)), -1))[None]
    state = {"offsets": functional.interpolate(position_map, grid_size, mode="bicubic", antialias=True).flatten(2).mT}
    for kind in ("weight", "bias"):
        state[f"stem.{kind}"] = weights[f"embeddings.patch_embedding.{kind}"]
        state[f"norm.{kind}"] = weights[f"post_layernorm.{kind}"]
    for index in range(_DEPTH):
        block_state = _convert_block(select_by_prefix(weights, f"encoder.layers.{index}."))
        state |= {f"blocks.{index}.{name}": tensor for name, tensor in block_state.items()}
    return state


def _convert_block(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    state = {}
    for kind in ("weight", "bias"):
        state[f"qkv.{kind}"] = torch.cat([weights[f"self_attn.{part}_proj.{kind}"] for part in "qkv"])
        state[f"proj.{kind}"] = weights[f"self_attn.out_proj.{kind}"]
        for number in (1, 2):
            state[f"norm{number}.{kind}"] = weights[f"layer_norm{number}.{kind}"]
            state[f"mlp.fc{number}.{kind}"] = weights[f"mlp.fc{number}.{kind}"]
    for layer in ("qkv", "proj", "mlp.fc1", "mlp.fc2"):
        integers, scales = quantize_weight(state.pop(f"{layer}.weight"))
        state |= {f"{layer}.integers": integers.to(torch.int8), f"{layer}.scales": scales}
    return state


def _convert_pool(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    query_weight, key_weight, value_weight = weights["attention.in_proj_weight"].chunk(3)
    # The key bias adds the same value to every attention logit, so the softmax cancels it.
    query_bias, _, value_bias = weights["attention.in_proj_bias"].chunk(3)
    head_dim = TransformerBlock.head_dim
    query = (query_weight @ weights["probe"].flatten() + query_bias) / math.sqrt(head_dim)
    state = {
        "key_queries": (query[:, None] * key_weight).unflatten(0, (-1, head_dim)).sum(dim=1),
        "value.weight": value_weight,
        "value.bias": value_bias,
    }
    for name, published_name in (("proj", "attention.out_proj"), ("norm", "layernorm"), ("mlp", "mlp")):
        tensors = select_by_prefix(weights, f"{published_name}.")
        state |= {f"{name}.{kind}": tensor for kind, tensor in tensors.items()}
    return state


def _download_tower() -> bytes:
    """Return a safetensors file of the image tower's tensors, which are a contiguous quarter of the published file."""
    header_length = int.from_bytes(_download_range(0, _HEADER_LENGTH_BYTES), "little")
    data_start = _HEADER_LENGTH_BYTES + header_length
    header = json.loads(_download_range(_HEADER_LENGTH_BYTES, data_start))
    entries = {name: entry for name, entry in header.items() if name.startswith(_TOWER_PREFIX)}
    offsets = [offset for entry in entries.values() for offset in entry["data_offsets"]]
    start, stop = min(offsets), max(offsets)
    for entry in entries.values():
        entry["data_offsets"] = [offset - start for offset in entry["data_offsets"]]
    tower_header = json.dumps(entries, sort_keys=True).encode()
    chunks = [len(tower_header).to_bytes(_HEADER_LENGTH_BYTES, "little"), tower_header]
    chunk_starts = range(start, stop, _DOWNLOAD_CHUNK_BYTES)
    description = f"Downloading SigLIP 2 ({(stop - start) / 1e6:.0f} MB)"
    for chunk_start in track_progress(chunk_starts, description, len(chunk_starts)):
        chunk_stop = min(chunk_start + _DOWNLOAD_CHUNK_BYTES, stop)
        chunks.append(_download_range(data_start + chunk_start, data_start + chunk_stop))
    return b"".join(chunks)


def _download_range(start: int, stop: int) -> bytes:
    """Return the bytes from `start` up to `stop` of the published file, with the hub's endpoint and offline setting."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

    url = hf_hub_url(_REPOSITORY, "model.safetensors", revision=_REVISION)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
    try:
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            hf_raise_for_status(response)
            content = response.read() if response.status_code == HTTPStatus.PARTIAL_CONTENT else None
    except Exception as error:  # The hub's client raises many unrelated exception types.
        raise ModelUnavailableError(f"Cannot download {url}: {str(error).partition('\n')[0].rstrip('.')}.") from error
    if content is None:
        raise ModelUnavailableError(f"Cannot download a part of {url}: the server ignores range requests.")
    return content
