"""Copies from the host to a device."""

import torch
from torch import Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`, without waiting for the work that a CUDA GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        # Only a copy from pinned memory is guaranteed to be asynchronous.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
