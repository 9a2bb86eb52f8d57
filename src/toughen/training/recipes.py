"""Training recipes: the optimizers, learning rate schedule and default length for each kind of network."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from toughen.models.registry import BACKBONE_SPECS
from toughen.training.muon import Muon

# Bias gradients are typically a few thousandths. But each batch norm multiplies the gradient of a channel that starts
# out constant, as with gray images, by hundreds, and one such step would make training diverge.
_MAX_BIAS_GRADIENT = 0.05
# AdamW's learning rate by the network's normalization layers. Batch norm cancels a change of scale, so it tolerates a
# rate at which other networks diverge.
FINE_TUNING_RATES = {"batch norm": 1.5e-3, "other": 1e-4, "layer norm": 2e-5}
_FINE_TUNING_HEAD_RATE = 3e-3


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters for training one kind of network.

    Attributes:
        batch_size: The default batch size, over all processes.
        compute_step_count: Maps the steps per epoch to the default step count of a run.
        label_smoothing: The label smoothing of the cross-entropy loss, in 0..1.
        create_optimizers: Maps the classifier, the batch size and `--lr`, or None, to the optimizers.
        compute_lr_factor: Maps the completed fraction of the run to a factor on every learning rate.
        view_count: The number of test-time views over which the trained classifier averages.
        adds_mixes: Whether RFC and APR add images, as in their papers, instead of replacing some.
    """

    batch_size: int
    compute_step_count: Callable[[int], int]
    label_smoothing: float
    create_optimizers: Callable[[Any, int, float | None], list[Optimizer]]
    compute_lr_factor: Callable[[float], float]
    view_count: int = 1
    adds_mixes: bool = False


def get_recipe(model: str, pretrained: bool) -> Recipe:
    """Return the recipe that the spec of `model` names, or else the generic one for a `pretrained` or new network."""
    # Only registered specs name a recipe, so a timm model need not be resolved, which may take a request to the hub.
    spec = BACKBONE_SPECS.get(model)
    if spec and spec.recipe_name:
        return RECIPES[spec.recipe_name]
    return RECIPES["fine-tune" if pretrained else "scratch"]


def select_fine_tuning_rate(backbone: nn.Module) -> float:
    """Return the AdamW learning rate for fine-tuning `backbone`, by its normalization and attention layers."""
    layers = list(backbone.modules())
    if any(isinstance(layer, nn.LayerNorm | nn.RMSNorm) for layer in layers):
        rate = FINE_TUNING_RATES["layer norm"]
    elif any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers):
        rate = FINE_TUNING_RATES["batch norm"]
    else:
        rate = FINE_TUNING_RATES["other"]
    has_attention = any("attention" in type(layer).__name__.lower() for layer in layers)
    return min(rate, FINE_TUNING_RATES["other"]) if has_attention else rate


def _create_compact_optimizers(classifier: Any, batch_size: int, lr: float | None) -> list[Optimizer]:
    """Create SGD for the biases and the head, and Muon for the filters. `lr` applies to the filters only."""
    blocks = classifier.backbone.network.blocks
    filters = [parameter for parameter in blocks.parameters() if parameter.ndim == 4]
    biases = [parameter for parameter in blocks.parameters() if parameter.ndim == 1 and parameter.requires_grad]
    batch_scale = max(1, batch_size / 64)
    groups = [
        {"params": parameters, "lr": rate * batch_scale, "weight_decay": 2.5e-4 / rate / batch_scale**0.5}
        for parameters, rate in ((biases, 1.8), ([classifier.head.weight], 24.0))
    ]
    sgd = SGD(groups, momentum=0.85, nesterov=True)
    sgd.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(biases, _MAX_BIAS_GRADIENT))
    return [sgd, Muon(filters, lr=lr or 0.045 * batch_scale**0.5, momentum=0.8)]


def _create_paper_resnet_optimizers(classifier: nn.Module, _batch_size: int, lr: float | None) -> list[Optimizer]:
    return [SGD(classifier.parameters(), lr=lr or 0.1, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)]


def _create_paper_cnn_optimizers(classifier: nn.Module, _batch_size: int, lr: float | None) -> list[Optimizer]:
    filters = [parameter for parameter in classifier.parameters() if parameter.ndim == 4]
    other_parameters = [parameter for parameter in classifier.parameters() if parameter.ndim < 4]
    return [
        Muon(filters, lr=lr or 0.03, momentum=0.9, weight_decay=0.03),
        AdamW(other_parameters, lr=1e-3, weight_decay=0.05),
    ]


def _create_fine_tuning_optimizers(classifier: Any, _batch_size: int, lr: float | None) -> list[Optimizer]:
    return [_create_adamw(classifier, lr or select_fine_tuning_rate(classifier.backbone), _FINE_TUNING_HEAD_RATE)]


def _create_scratch_optimizers(classifier: Any, _batch_size: int, lr: float | None) -> list[Optimizer]:
    return [_create_adamw(classifier, lr or 1e-3, lr or 1e-3)]


def _create_adamw(classifier: Any, backbone_rate: float, head_rate: float) -> Optimizer:
    """Create AdamW with weight decay on matrices and filters, and none on biases and normalization parameters."""
    groups = []
    for module, rate in ((classifier.backbone, backbone_rate), (classifier.head, head_rate)):
        matrices = [parameter for parameter in module.parameters() if parameter.ndim > 1]
        vectors = [parameter for parameter in module.parameters() if parameter.ndim <= 1]
        for parameters, weight_decay in ((matrices, 0.05), (vectors, 0.0)):
            if parameters:
                groups.append({"params": parameters, "lr": rate, "weight_decay": weight_decay})
    return AdamW(groups, fused=True)


def _compute_linear_decay(progress: float) -> float:
    return 1 - progress


def _compute_warmup_cosine_decay(progress: float) -> float:
    return min(1, 0.02 + progress / 0.05) * (1 + math.cos(math.pi * progress)) / 2


def _compute_paper_step_decay(progress: float) -> float:
    """Multiply by 0.2 every 60 of 200 epochs. A run of another length keeps these proportions."""
    return 0.2 ** int(progress * 200 / 60)


def _compute_fine_tuning_step_count(steps_per_epoch: int) -> int:
    """Give a small data set the many epochs that synthesis needs to help, and a large one 10."""
    return max(400, min(50 * steps_per_epoch, 1600), 10 * steps_per_epoch)


RECIPES = {
    "compact": Recipe(
        batch_size=64,
        compute_step_count=lambda steps_per_epoch: max(600, 7 * steps_per_epoch),
        label_smoothing=0.2,
        create_optimizers=_create_compact_optimizers,
        compute_lr_factor=_compute_linear_decay,
    ),
    "compact-wide": Recipe(
        batch_size=256,
        compute_step_count=lambda steps_per_epoch: max(600, 22 * steps_per_epoch),
        label_smoothing=0.2,
        create_optimizers=_create_compact_optimizers,
        compute_lr_factor=_compute_linear_decay,
        view_count=6,
    ),
    "paper-resnet18": Recipe(
        batch_size=128,
        compute_step_count=lambda steps_per_epoch: 200 * steps_per_epoch,
        label_smoothing=0.0,
        create_optimizers=_create_paper_resnet_optimizers,
        compute_lr_factor=_compute_paper_step_decay,
        adds_mixes=True,
    ),
    "paper-cnn": Recipe(
        batch_size=64,
        compute_step_count=lambda steps_per_epoch: max(600, 25 * steps_per_epoch),
        label_smoothing=0.1,
        create_optimizers=_create_paper_cnn_optimizers,
        compute_lr_factor=_compute_warmup_cosine_decay,
    ),
    "fine-tune": Recipe(
        batch_size=32,
        compute_step_count=_compute_fine_tuning_step_count,
        label_smoothing=0.1,
        create_optimizers=_create_fine_tuning_optimizers,
        compute_lr_factor=_compute_warmup_cosine_decay,
    ),
    "scratch": Recipe(
        batch_size=64,
        compute_step_count=lambda steps_per_epoch: max(1000, 50 * steps_per_epoch),
        label_smoothing=0.1,
        create_optimizers=_create_scratch_optimizers,
        compute_lr_factor=_compute_warmup_cosine_decay,
    ),
}
