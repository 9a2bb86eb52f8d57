"""Calling any model for inference: input conversion, output validation and restoring its training mode."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from toughen.core.errors import ToughenError

Model = Callable[[Tensor], Tensor]
"""Maps float images (B, 3, H, W) in 0..1 to logits (B, classes)."""


@contextmanager
def run_in_eval_mode(model: Model) -> Iterator[Model]:
    """Disable gradients and put `model` in eval mode. On exit, restore the mode of each submodule.

    Args:
        model: A module or a function.

    Yields:
        A function from uint8 or float images on any device to float32 logits on the CPU. It raises `ToughenError` if
        the model's output has the wrong shape or contains NaN.
    """
    training_by_module = {}
    if isinstance(model, nn.Module):
        training_by_module = {module: module.training for module in model.modules()}
        model.eval()
    try:
        with torch.no_grad():
            yield lambda images: _validate_logits(model(to_model_input(images, model)), len(images))
    finally:
        for module, training in training_by_module.items():
            module.training = training


def compute_logits(model: Model, batches: Iterable[Tensor]) -> Tensor:
    """Run a model on all batches.

    Args:
        model: A module or a function.
        batches: Images (B, 3, H, W), uint8 or floats in 0..1.

    Returns:
        float32 logits (N, classes) on the CPU.

    Raises:
        ToughenError: If `batches` is empty, or the model's output is invalid.
    """
    with run_in_eval_mode(model) as forward:
        return torch.cat(require_batches([forward(images) for images in batches]))


def require_batches[T](batches: list[T]) -> list[T]:
    """Return `batches` unchanged, or raise `ToughenError` if it is empty."""
    if not batches:
        raise ToughenError("Expected at least one batch of images to score, got none. Pass a non-empty loader.")
    return batches


def to_model_input(images: Tensor, model: Model) -> Tensor:
    """Return `images` as floats in 0..1, with the dtype and device of `model`'s first floating-point tensor."""
    tensors = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    reference = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(()))
    # Contiguous, because users' models often call .view on their input or features.
    images = images.to(reference.device).contiguous()
    if images.dtype == torch.uint8:
        images = images / 255
    return images.to(reference.dtype)


def _validate_logits(logits: Tensor, batch_size: int) -> Tensor:
    """Return `logits` as float32 on the CPU, after checking their shape and values."""
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != batch_size or logits.shape[1] < 2:
        actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ToughenError(
            f"Expected the model to return logits of shape ({batch_size}, classes), got {actual}. "
            "Wrap it in a function that returns one logit per class."
        )
    if logits.isnan().any():
        raise ToughenError("The model returned NaN logits. Check its weights, and that it accepts floats in 0..1.")
    return logits.float().cpu()
