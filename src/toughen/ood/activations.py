"""A model's intermediate activations. toughen's models return them, and other models are read through hooks."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from toughen.core.errors import ToughenError
from toughen.ood.model_adapter import Model, require_batches, run_in_eval_mode, to_model_input

# Class, distillation and register tokens, which precede the patch tokens.
MAX_PREFIX_TOKENS = 8
MIN_STYLE_MAP_SIZE = 5


class Activations(NamedTuple):
    """The outputs of a model from which OOD scores are computed.

    Attributes:
        logits: Shape (B, classes).
        features: The input of the classification head (B, D).
        style: Per-channel mean and standard deviation of an intermediate feature map (B, 2C), or shape (B, 0) if the
            model has no suitable map.
    """

    logits: Tensor
    features: Tensor
    style: Tensor

    @classmethod
    def concatenate(cls, batches: list[Activations]) -> Activations:
        """Return `batches` concatenated along dimension 0, or raise `ToughenError` if there are none."""
        return cls(*(torch.cat(tensors) for tensors in zip(*require_batches(batches), strict=True)))

    def select_rows(self, rows: Tensor | slice) -> Activations:
        """Return the activations at `rows`, which is a mask, indices or a slice."""
        return Activations(*(tensor[rows] for tensor in self))


@runtime_checkable
class ActivationProvider(Protocol):
    """A model that computes its `Activations` without hooks."""

    def compute_activations(self, images: Tensor) -> Activations:
        """Return the activations of float `images` (B, 3, H, W) in 0..1."""


class FeatureMapReader:
    """Identifies the feature maps among the layer outputs of a convolutional network or a transformer.

    Call it with the output of every layer of one forward pass, in execution order.

    Args:
        images: The input of that pass (B, 3, H, W).
    """

    def __init__(self, images: Tensor) -> None:
        self._batch_size = len(images)
        self._height, self._width = images.shape[2:]
        # Height and width of the most recent convolution output or token grid.
        self._grid_shape: tuple[int, ...] = ()
        self._has_tokens = False

    def __call__(self, layer: nn.Module, output: Tensor) -> Tensor | None:
        """Return a view of `layer`'s `output` as (B, C, H, W), or None if it is not a feature map."""
        if output.shape[:1] != (self._batch_size,):
            return None
        if isinstance(layer, nn.Conv2d):
            # A convolution's output precedes its normalization and activation function.
            self._grid_shape = output.shape[2:]
            return None
        # In a transformer, only normalization layers and the blocks that contain them output feature maps.
        norm_layers = (module for module in layer.modules() if isinstance(module, nn.LayerNorm | nn.RMSNorm))
        is_normalized = any(output.shape[-1:] == norm.normalized_shape for norm in norm_layers)
        if is_normalized or output.ndim == 3:
            token_map = self._reshape_tokens(output)
            if token_map is not None:
                self._has_tokens = True
                self._grid_shape = token_map.shape[2:]
                return token_map if is_normalized else None
        # Attention matrices (B, heads, tokens, tokens) are 4-dimensional too, but never match the grid shape.
        matches_grid = not self._has_tokens or output.shape[2:] == self._grid_shape
        return output if matches_grid and self.has_feature_map_shape(output) else None

    def has_feature_map_shape(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is (B, C, H, W), no taller than the images and of a similar aspect ratio."""
        if tensor.ndim != 4 or len(tensor) != self._batch_size or not 0 < tensor.shape[2] <= self._height:
            return False
        return 0.7 < tensor.shape[3] / tensor.shape[2] * self._height / self._width < 1.4

    def _reshape_tokens(self, tokens: Tensor) -> Tensor | None:
        """Return Swin's (B, H, W, C) or ViT's (B, tokens, C) as (B, C, H, W), or None if `tokens` is neither."""
        if tokens.ndim == 4:
            feature_map = tokens.permute(0, 3, 1, 2)
            return feature_map if self.has_feature_map_shape(feature_map) else None
        if tokens.ndim != 3:
            return None
        for prefix_length in range(min(MAX_PREFIX_TOKENS + 1, tokens.shape[1])):
            patch_count = tokens.shape[1] - prefix_length
            row_count = round(math.sqrt(patch_count * self._height / self._width))
            column_count = round(row_count * self._width / self._height)
            if row_count and row_count * column_count == patch_count:
                return tokens[:, prefix_length:].unflatten(1, (row_count, -1)).permute(0, 3, 1, 2)
        return None


def iter_activations(model: Model, batches: Iterable[Tensor]) -> Iterator[Activations]:
    """Run a model in eval mode on each batch.

    Args:
        model: An `ActivationProvider`, or a module that ends in an `nn.Linear`.
        batches: Images (B, 3, H, W), uint8 or floats in 0..1.

    Yields:
        Each batch's activations, as float32 on the CPU.

    Raises:
        ToughenError: If `model` is neither, or its output is invalid.
    """
    with run_in_eval_mode(model) as forward:
        for images in batches:
            if isinstance(model, ActivationProvider):
                activations = model.compute_activations(to_model_input(images, model))
            else:
                activations = capture_activations(model, forward, images)
            yield Activations(*(tensor.float().cpu() for tensor in activations))


def capture_activations(
    model: Model, forward: Model, images: Tensor, reader_class: type[FeatureMapReader] = FeatureMapReader
) -> Activations:
    """Read a model's activations through forward hooks.

    Args:
        model: The module to register hooks on.
        forward: A function that calls `model`. If it runs several views of the images, their activations are averaged.
        images: The batch (B, 3, H, W).
        reader_class: The class that identifies feature maps.

    Returns:
        The activations. The style comes from the last feature map of at least `get_min_style_map_size` rows.

    Raises:
        ToughenError: If `model` has no `nn.Linear`, or does not call its last one.
    """
    linear_layers = []
    if isinstance(model, nn.Module):
        linear_layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if not isinstance(model, nn.Module) or not linear_layers:
        raise ToughenError(
            "This score reads the input of the model's last nn.Linear, but the model has none. "
            "Pass the nn.Module itself, or choose softmax, max-logit or energy."
        )
    read_feature_map = reader_class(images)
    features: list[Tensor] = []
    styles: list[Tensor] = []
    style_map: Tensor | None = None

    def record_style_map(layer: nn.Module, output: Tensor) -> None:
        nonlocal style_map
        feature_map = read_feature_map(layer, output)
        if feature_map is not None and feature_map.shape[2] >= get_min_style_map_size(images):
            style_map = feature_map

    def record_head_input(_head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features.append(inputs[0].flatten(1).float())
        styles.append(features[-1][:, :0] if style_map is None else compute_style_statistics(style_map.float()))

    with (
        register_output_hooks(model, record_style_map),
        linear_layers[-1].register_forward_pre_hook(_bind_to_current_thread(record_head_input)),
    ):
        logits = forward(images)
    if not features:
        raise ToughenError("The model's last nn.Linear was never called. Choose softmax, max-logit or energy.")
    return Activations(logits, torch.stack(features).mean(dim=0), torch.stack(styles).mean(dim=0))


@contextmanager
def register_output_hooks(model: nn.Module, callback: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
    """Within the context, call `callback(layer, output)` for each layer of `model` that outputs a tensor."""

    def handle_output(layer: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            callback(layer, output)

    with ExitStack() as handles:
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                handles.enter_context(layer.register_forward_hook(_bind_to_current_thread(handle_output)))
        yield


def get_min_style_map_size(images: Tensor) -> int:
    """Return the minimum height of a feature map that can supply the style of `images` (B, 3, H, W)."""
    return max(MIN_STYLE_MAP_SIZE, images.shape[2] // 8)


def compute_style_statistics(feature_map: Tensor) -> Tensor:
    """Return the per-channel means and standard deviations (B, 2C) of `feature_map` (B, C, H, W)."""
    mean = feature_map.mean(dim=(2, 3))
    std = (feature_map - mean[..., None, None]).square().mean(dim=(2, 3)).sqrt()
    return torch.cat([mean, std], dim=1)


def _bind_to_current_thread(hook: Callable[..., None]) -> Callable[..., None]:
    """Wrap `hook` so that other threads skip it, since a server may call one model from many threads."""
    thread_id = threading.get_ident()

    def call_hook(*arguments: Any) -> None:
        if threading.get_ident() == thread_id:
            hook(*arguments)

    return call_hook
