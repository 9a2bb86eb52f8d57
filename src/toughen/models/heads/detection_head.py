"""A convolutional head that predicts a box, its quality and a class from each cell of a frozen token map.

Tian et al., "FCOS: Fully Convolutional One-Stage Object Detection", with the quality score of Li et al., "Generalized
Focal Loss: Learning Qualified and Distributed Bounding Boxes for Dense Object Detection".
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.inference.token_maps import CELL_SIZE

CONTEXT_CHANNELS, CELL_CHANNELS, PIXEL_CHANNELS = 128, 48, 24
TOKEN_DROPOUT = 0.1
# The initial quality of every cell, and its initial distance to each side of the box in pixels.
INITIAL_QUALITY, INITIAL_DISTANCE = 0.02, 24.0
MAX_LOG_DISTANCE = 3.5


class DetectionMaps(NamedTuple):
    """The output for B images of rows × columns tokens, each of which has 2 × 2 cells.

    Attributes:
        quality_logits: (B, 2 × rows, 2 × columns): the logit of the IoU of each cell's box with an object of a class.
        distances: (B, 4, 2 × rows, 2 × columns): pixels from the cell's center to the left, top, right and bottom.
        embeddings: (B, `CONTEXT_CHANNELS`, rows, columns): the input of `DetectionHead.class_layer`.
    """

    quality_logits: Tensor
    distances: Tensor
    embeddings: Tensor


class DetectionHead(nn.Module):
    """A small U-Net over the tokens, whose output is doubled in resolution and refined with the pixels.

    The tokens say what is where. The pixels add the colors and the exact edges, which the tokens have mostly lost.

    Args:
        token_dim: The length of a token.
        class_count: The number of classes.
    """

    def __init__(self, token_dim: int, class_count: int) -> None:
        super().__init__()
        width = CONTEXT_CHANNELS
        self.token_layer = nn.Sequential(nn.Dropout2d(TOKEN_DROPOUT), _build_layer(token_dim, width, 1))
        self.pixel_layer = _build_layer(3, PIXEL_CHANNELS, CELL_SIZE, CELL_SIZE, padding=0)
        self.color_layer = _build_layer(PIXEL_CHANNELS, width, 2, 2, padding=0)
        self.encoder = nn.ModuleList(_build_layer(width, width, 3, stride) for stride in (1, 2, 2))
        self.decoder = nn.ModuleList(_build_layer(width, width, 3) for _ in range(3))
        self.upsampling = nn.Sequential(_build_layer(width, 4 * CELL_CHANNELS, 1), nn.PixelShuffle(2))
        self.cell_layers = nn.Sequential(
            _build_layer(CELL_CHANNELS + PIXEL_CHANNELS, CELL_CHANNELS, 3),
            _build_layer(CELL_CHANNELS, CELL_CHANNELS, 3),
        )
        self.output_layer = nn.Conv2d(CELL_CHANNELS, 5, 1)
        self.embedding_layer = _build_layer(2 * width, width, 1)
        self.class_layer = nn.Linear(width, class_count)
        nn.init.normal_(self.output_layer.weight, std=0.01)
        initial_logit = math.log(INITIAL_QUALITY / (1 - INITIAL_QUALITY))
        self.output_layer.bias = nn.Parameter(torch.tensor([initial_logit, 0, 0, 0, 0]))

    def forward(self, tokens: Tensor, pixels: Tensor) -> DetectionMaps:
        """Predict the maps.

        Args:
            tokens: (B, rows, columns, token_dim).
            pixels: uint8 RGB (B, 14 × rows, 14 × columns, 3).

        Returns:
            The maps.
        """
        # The square root keeps the contrast of objects in shadow.
        pixel_features = self.pixel_layer((pixels.permute(0, 3, 1, 2).float() / 64).sqrt() - 1)
        local_features = self.token_layer(tokens.permute(0, 3, 1, 2)) + self.color_layer(pixel_features)
        features, skips = local_features, [local_features]
        for layer in self.encoder:
            features = layer(features)
            skips.append(features)
        features = self.decoder[0](skips.pop())
        for layer in self.decoder[1:]:
            skip = skips.pop()
            features = layer(skip + functional.interpolate(features, skip.shape[2:]))
        features = features + local_features
        outputs = self.output_layer(self.cell_layers(torch.cat([self.upsampling(features), pixel_features], dim=1)))
        distances = INITIAL_DISTANCE * outputs[:, 1:].clamp(max=MAX_LOG_DISTANCE).exp()
        return DetectionMaps(outputs[:, 0], distances, self.embedding_layer(torch.cat([features, local_features], 1)))


def _build_layer(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, padding: int | None = None
) -> nn.Module:
    padding = kernel_size // 2 if padding is None else padding
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
