"""The base classes of backbones, which map images to feature vectors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from toughen.ood.activations import compute_style_statistics, get_min_style_map_size


@dataclass(frozen=True)
class Architecture:
    """Everything but the weights that is needed to rebuild a backbone. A run stores these fields.

    Attributes:
        name: A name in the registry, or the name of a timm architecture.
        input_size: The side in pixels to which images of another size are resized.
        frozen: Whether the weights are excluded from training.
        arguments: Keyword arguments for `timm.create_model`.
    """

    name: str
    input_size: int
    frozen: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)


class Backbone(nn.Module):
    """A network that ends in pooled features, with its input normalization.

    Args:
        architecture: The description from which the backbone can be rebuilt.
        network: Maps normalized images (B, 3, S, S) to `feature_dim` values per image.
        feature_dim: The length of a feature vector.
        mean: The mean of each RGB channel, for pixels in 0..1.
        std: The standard deviation of each RGB channel, for pixels in 0..1.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        architecture: Architecture,
        network: nn.Module,
        feature_dim: int,
        mean: tuple[float, ...] = (0.48, 0.46, 0.43),
        std: tuple[float, ...] = (0.25, 0.25, 0.25),
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.network = network
        self.feature_dim = feature_dim
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the features (B, feature_dim) of `images`, floats (B, 3, H, W) in 0..1."""
        return self.network(self.normalize(images)).flatten(1)

    def extract_features_and_style(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the style statistics of `images`, floats (B, 3, H, W) in 0..1.

        The style of a pretrained network has no columns, so that another camera alone does not make an image unknown.
        """
        features = self.extract_features(images)
        return features, features[:, :0]

    def forward_features(self, images: Tensor) -> Tensor | None:
        """Compute the last spatial feature map, before pooling.

        This implementation reads networks that have timm's `forward_features`.

        Args:
            images: Floats (B, 3, H, W) in 0..1.

        Returns:
            The map (B, channels, rows, columns), or None if the network has none.
        """
        network: Any = self.network
        if not hasattr(network, "forward_features"):
            return None
        output = network.forward_features(self.normalize(images))
        if not isinstance(output, Tensor):
            return None
        if output.ndim == 3:
            return convert_tokens_to_map(output[:, getattr(network, "num_prefix_tokens", 0) :])
        if output.ndim != 4:
            return None
        return output.permute(0, 3, 1, 2) if getattr(network, "output_fmt", None) == "NHWC" else output

    def normalize(self, images: Tensor) -> Tensor:
        """Return `images`, floats (B, 3, H, W) in 0..1, resized to the input size and standardized per channel."""
        size = self.architecture.input_size
        if images.shape[2:] != (size, size):
            is_downscaling = images.shape[2] > size
            images = nn.functional.interpolate(
                images, size, mode="bilinear" if is_downscaling else "bicubic", antialias=is_downscaling
            )
        return (images.contiguous(memory_format=torch.channels_last) - self.mean) / self.std


class ScratchBackbone(Backbone):
    """A backbone whose network is an `nn.Sequential` that is trained from scratch."""

    def extract_features_and_style(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of `images`, and the style statistics of the last activated map that is large enough."""
        activations = style_map = self.normalize(images)
        for layer in _iter_layers(self.network):
            activations = layer(activations)
            if (
                activations.ndim == 4
                and activations.shape[2] >= get_min_style_map_size(images)
                and not isinstance(layer, nn.Conv2d)
            ):
                style_map = activations
        return activations, compute_style_statistics(style_map)

    def forward_features(self, images: Tensor) -> Tensor | None:
        """Return the map (B, channels, rows, columns) of `images` that enters the global pooling or the flattening."""
        feature_map = self.normalize(images)
        for layer in _iter_layers(self.network):
            output = layer(feature_map)
            if output.ndim != 4 or isinstance(layer, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d):
                break
            feature_map = output
        return feature_map


class StandardizingBackbone(ScratchBackbone):
    """A scratch backbone that is invariant to each image's brightness and contrast."""

    def normalize(self, images: Tensor) -> Tensor:
        """Return `images` resized to the input size, each with zero mean and about unit variance."""
        values = super().normalize(images)
        centered = values - values.mean(dim=(1, 2, 3), keepdim=True)
        return centered / (centered.square().mean(dim=(1, 2, 3), keepdim=True) + 1e-3).sqrt()


class EnsembleBackbone(nn.Module):
    """Concatenates a frozen backbone's features and the logits of a network that was trained on the same classes.

    Args:
        frozen: The frozen backbone.
        trained: The backbone of the trained network.
        trained_head: Maps the features of `trained` to logits.
    """

    def __init__(self, frozen: Backbone, trained: Backbone, trained_head: nn.Module) -> None:
        super().__init__()
        self.frozen = frozen
        self.trained = trained
        self.trained_head = trained_head

    def extract_features(self, images: Tensor) -> Tensor:
        """Return (B, frozen.feature_dim + class count) values for `images`, floats (B, 3, H, W) in 0..1."""
        return self.append_network_logits(self.frozen.extract_features(images), images)

    def append_network_logits(self, frozen_features: Tensor, images: Tensor) -> Tensor:
        """Return the result of `extract_features` for `images`, whose `frozen_features` are already computed."""
        network_logits = self.trained_head(self.trained.extract_features(images))
        return torch.cat([frozen_features, network_logits], dim=1)

    def extract_features_and_style(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of `images`, and style statistics with no columns."""
        features = self.extract_features(images)
        return features, features[:, :0]

    def forward_features(self, images: Tensor) -> Tensor | None:
        """Return the frozen backbone's spatial map of `images`, or None if it has none."""
        return self.frozen.forward_features(images)


def convert_tokens_to_map(patch_tokens: Tensor) -> Tensor | None:
    """Return `patch_tokens` (B, N, C) as a square map (B, C, √N, √N), or None if N is not a square."""
    grid_size = math.isqrt(patch_tokens.shape[1])
    if grid_size**2 != patch_tokens.shape[1]:
        return None
    return patch_tokens.mT.unflatten(2, (grid_size, grid_size))


def _iter_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the leaves of nested `nn.Sequential` modules in the order of execution."""
    if isinstance(module, nn.Sequential):
        for child in module:
            yield from _iter_layers(child)
    else:
        yield module
