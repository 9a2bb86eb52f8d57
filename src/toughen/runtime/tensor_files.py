"""Named tensors in safetensors files, which load without executing code."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from toughen.core.atomic_files import write_atomically
from toughen.core.errors import ToughenError


def serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    """Return `tensors` in the safetensors format. They may be on any device and may share memory."""
    return safetensors.torch.save(
        {name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    )


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write `tensors` to `path` in the safetensors format, atomically."""
    write_atomically(path, serialize_tensors(tensors))


def load_tensors(path: Path, recovery_hint: str) -> dict[str, Tensor]:
    """Read a safetensors file.

    Args:
        path: The file.
        recovery_hint: The last sentence of an error message, without its period.

    Returns:
        The CPU tensors, by name.

    Raises:
        ToughenError: If the file is missing or damaged.
    """
    try:
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ToughenError(f"{path} is damaged ({error}). {recovery_hint}.") from error
    except FileNotFoundError as error:
        raise ToughenError(f"{path} is missing, so the run is damaged. {recovery_hint}.") from error


def select_by_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the entries of `tensors` whose names start with `prefix`, with that prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
