"""One step of gradient descent."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from toughen.runtime.transfer import copy_to_device


class TrainingStep:
    """Computes the cross-entropy loss of a batch, and updates the weights.

    Args:
        model: Maps images to logits. It is on its device and in training mode.
        optimizers: Its optimizers, with any checkpoint already loaded, because loading replaces the parameter groups.
        label_smoothing: The label smoothing of the loss, in 0..1.
        loss_weight: The factor on the mean loss.
    """

    def __init__(
        self, model: nn.Module, optimizers: list[Optimizer], label_smoothing: float, loss_weight: float
    ) -> None:
        self._model = model
        self._optimizers = optimizers
        self._label_smoothing = label_smoothing
        self._loss_weight = loss_weight
        self._device = next(model.parameters()).device
        self._parameter_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._base_lrs = [group["lr"] for group in self._parameter_groups]
        self._uses_bfloat16 = should_use_bfloat16(model, self._device)

    def __call__(self, images: Tensor, targets: Tensor, lr_factor: float) -> tuple[Tensor, Tensor]:
        """Run one step.

        Args:
            images: uint8 (B, 3, size, size), on any device.
            targets: Class probabilities (B, classes), on any device.
            lr_factor: The factor on each optimizer's initial learning rate.

        Returns:
            The mean loss and the float32 logits (B, classes), on the model's device. The next call may overwrite them.
        """
        for group, base_lr in zip(self._parameter_groups, self._base_lrs, strict=True):
            group["lr"] = base_lr * lr_factor
        return self._update_weights(copy_to_device(images, self._device), copy_to_device(targets, self._device))

    def _update_weights(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        autocast = torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bfloat16)
        with autocast:
            logits = self._model(images).float()
        loss = nn.functional.cross_entropy(logits, targets, label_smoothing=self._label_smoothing)
        (loss * self._loss_weight).backward()
        with autocast:  # Applies to Muon's matrix products. Weights and optimizer state stay float32.
            for optimizer in self._optimizers:
                optimizer.step()
        self._model.zero_grad()
        return loss.detach(), logits.detach()


def should_use_bfloat16(network: nn.Module, device: torch.device) -> bool:
    """Return whether `network` trains faster on `device` in bfloat16 than in float32.

    Emulated bfloat16 is slower, and so are bfloat16 depthwise convolutions on a CPU.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    has_depthwise = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in network.modules())
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16")) and not has_depthwise
