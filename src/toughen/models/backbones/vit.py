"""The vision transformer of DINOv2 and SigLIP 2, and the rounding of its weights to integers."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

# Without VNNI, x86 adds pairs of products in 16 bits, which larger weights would overflow.
_MAX_INTEGER_WEIGHT = 63


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `weight` (rows, columns) as integer-valued floats in -63..63, and the scale of each row."""
    scales = weight.abs().amax(dim=1).clamp(min=1e-30) / _MAX_INTEGER_WEIGHT
    return (weight / scales[:, None]).round(), scales


class UninitializedLinear(nn.Linear):
    """A linear layer whose weights are always loaded."""

    def reset_parameters(self) -> None:
        """Skip the random initialization."""


class TransformerBlock(nn.Module):
    """A pre-norm transformer block.

    Args:
        embedding_dim: The length of a token.
        linear_class: Maps an input and an output length to a linear layer.
        gelu_approximation: The `approximate` argument of `nn.GELU`.
    """

    head_dim = 64

    def __init__(
        self,
        embedding_dim: int,
        linear_class: Callable[[int, int], nn.Module] = UninitializedLinear,
        gelu_approximation: str = "none",
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(embedding_dim, 1e-6)
        self.norm2 = nn.LayerNorm(embedding_dim, 1e-6)
        self.qkv = linear_class(embedding_dim, 3 * embedding_dim)
        self.proj = linear_class(embedding_dim, embedding_dim)
        self.mlp = build_mlp(embedding_dim, linear_class, gelu_approximation)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the block's output for `tokens` (B, N, embedding_dim)."""
        queries, keys, values = self.qkv(self.norm1(tokens)).unflatten(2, (3, -1, self.head_dim)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values)
        tokens = tokens + self.proj(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.norm2(tokens))


def build_mlp(embedding_dim: int, linear_class: Callable[[int, int], nn.Module], gelu_approximation: str) -> nn.Module:
    """Return the feed-forward layers of a transformer block. The arguments are those of `TransformerBlock`."""
    layers = OrderedDict(
        fc1=linear_class(embedding_dim, 4 * embedding_dim),
        act=nn.GELU(gelu_approximation),
        fc2=linear_class(4 * embedding_dim, embedding_dim),
    )
    return nn.Sequential(layers)


class VisionTransformer(nn.Module):
    """A vision transformer for one input size. Its weights are uninitialized until they are loaded.

    Args:
        input_size: The side of the input in pixels, a multiple of `patch_size`.
        patch_size: The side of a patch in pixels.
        prefix_token_count: The number of class and register tokens.
        blocks: The transformer blocks.

    Attributes:
        offsets: The prefix tokens and the position embeddings, (1, token count, embedding_dim). They are added to the
            patch tokens, after those are padded with `prefix_token_count` zero tokens.
        output_block_indices: The two blocks whose tokens `forward` returns: the one at two thirds, and the last.
    """

    offsets: Tensor

    def __init__(
        self, input_size: int, patch_size: int, prefix_token_count: int, blocks: list[TransformerBlock]
    ) -> None:
        super().__init__()
        self.embedding_dim = blocks[0].norm1.normalized_shape[0]
        self.input_size = input_size
        self.prefix_token_count = prefix_token_count
        self.output_block_indices = 2 * len(blocks) // 3 - 1, len(blocks) - 1
        self.stem = nn.Conv2d(3, self.embedding_dim, patch_size, patch_size)
        token_count = prefix_token_count + (input_size // patch_size) ** 2
        self.register_buffer("offsets", torch.zeros(1, token_count, self.embedding_dim))
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(self.embedding_dim, 1e-6)

    def forward(self, images: Tensor) -> Tensor:
        """Return the normalized tokens of both output blocks, (B, 2, token count, dim), for normalized `images`."""
        patch_tokens = self.stem(images).flatten(2).mT
        tokens = functional.pad(patch_tokens, (0, 0, self.prefix_token_count, 0)) + self.offsets
        outputs = []
        for block_index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if block_index in self.output_block_indices:
                outputs.append(self.norm(tokens))
        return torch.stack(outputs, dim=1)
