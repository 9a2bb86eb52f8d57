"""Training checkpoints, each one safetensors file. No random state is saved, because seeds derive from the step."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from toughen.core.errors import ToughenError
from toughen.runtime.tensor_files import load_tensors, save_tensors, select_by_prefix

RECOVERY_HINT = "Delete it and rerun the command to train from step 0"


def save_checkpoint(
    path: Path, step: int, model: nn.Module, optimizers: list[Optimizer], loader_state: dict[str, Tensor]
) -> None:
    """Write a checkpoint.

    Args:
        path: The file to write.
        step: Number of completed steps.
        model: The model in training.
        optimizers: Its optimizers.
        loader_state: The batch loader's `state`.
    """
    tensors = {"step": torch.tensor(step)}
    tensors |= {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    tensors |= {f"feed/{name}": tensor for name, tensor in loader_state.items()}
    for optimizer_index, optimizer in enumerate(optimizers):
        for parameter_index, state in optimizer.state_dict()["state"].items():
            prefix = f"optimiser{optimizer_index}/{parameter_index}"
            tensors |= {f"{prefix}/{name}": tensor for name, tensor in state.items()}
    save_tensors(path, tensors)


def load_checkpoint(path: Path, model: nn.Module, optimizers: list[Optimizer], loader_state: dict[str, Tensor]) -> int:
    """Restore a checkpoint in place.

    Args:
        path: A file that `save_checkpoint` wrote.
        model: The model to restore.
        optimizers: Its optimizers.
        loader_state: The batch loader's `state`.

    Returns:
        The number of completed steps.

    Raises:
        ToughenError: If the file is corrupt, or its parameter names differ from those of `model`.
    """
    tensors = load_tensors(path, recovery_hint=RECOVERY_HINT)
    model_state = select_by_prefix(tensors, "model/")
    if model_state.keys() != model.state_dict().keys():
        raise ToughenError(f"{path} is from another release of toughen: its parameter names differ. {RECOVERY_HINT}.")
    model.load_state_dict(model_state)
    for name, tensor in select_by_prefix(tensors, "feed/").items():
        loader_state[name].copy_(tensor)
    for optimizer_index, optimizer in enumerate(optimizers):
        _restore_optimizer(optimizer, select_by_prefix(tensors, f"optimiser{optimizer_index}/"))
    return int(tensors["step"])


def _restore_optimizer(optimizer: Optimizer, tensors: dict[str, Tensor]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        index, name = key.split("/")
        parameter = parameters[int(index)]
        # Fused optimizers iterate over raw memory, so a moment needs the same strides as its parameter.
        restored = torch.empty_like(parameter).copy_(tensor) if tensor.shape == parameter.shape else tensor.clone()
        state.setdefault(int(index), {})[name] = restored
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
