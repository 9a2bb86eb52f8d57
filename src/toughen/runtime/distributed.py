"""The device and the `torchrun` process group of this process. Without a group, the rank is 0 and the world size 1."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from toughen.core.errors import ToughenError

# The other processes wait while the main process evaluates a run, which takes hours on a large test set.
PROCESS_GROUP_TIMEOUT = timedelta(hours=12)

_device_name: ContextVar[str | None] = ContextVar("device", default=None)


def get_rank() -> int:
    """Return the rank of this process, from 0."""
    return dist.get_rank() if _is_initialized() else 0


def get_world_size() -> int:
    """Return the number of processes in the group."""
    return dist.get_world_size() if _is_initialized() else 1


def is_main_process() -> bool:
    """Return whether this process has rank 0."""
    return get_rank() == 0


def wait_at_barrier() -> None:
    """Block until every process of the group has made this call."""
    if _is_initialized():
        dist.barrier()


def gather_objects[T](value: T) -> list[T]:
    """Return the picklable `value` of every process, in rank order."""
    values = [value] * get_world_size()
    if _is_initialized():
        dist.all_gather_object(values, value)
    return values


def get_device(name: str | None = None) -> torch.device:
    """Resolve a device name.

    Args:
        name: A torch device name. Defaults to the name passed to `join_process_group`, else to this process's GPU,
            else to the CPU.

    Returns:
        The device, with an explicit index unless it is the CPU.

    Raises:
        ToughenError: If the device is unknown, unsupported or unavailable, or there are more processes than GPUs.
    """
    name = name or _device_name.get() or ("cuda" if _has_supported_gpu() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ToughenError(f"Unknown device {name!r}. Choose cpu, cuda or cuda:INDEX.") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise ToughenError(f"The device {name!r} is not supported. Choose cpu, cuda or cuda:INDEX.")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if 0 < device_count < _get_local_world_size():
        raise ToughenError(
            f"There are {_get_local_world_size()} processes on this machine for {device_count} GPUs. "
            f"Use --nproc-per-node {device_count}."
        )
    if device.index is not None and _get_local_world_size() > 1:
        raise ToughenError(f"With --device {name}, all processes would share one GPU. Give --device {device.type}.")
    if (device.index or 0) >= device_count:
        raise ToughenError(f"This machine has no device {name!r} that torch can use. Choose --device cpu.")
    if device.index is None:
        return torch.device(device.type, int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index())))
    return device


@contextmanager
def join_process_group(device_name: str | None = None) -> Iterator[None]:
    """Set the default of `get_device` and, under `torchrun`, initialize the process group, until the block exits.

    Args:
        device_name: A torch device name, or None for the current default.

    Raises:
        ToughenError: If `get_device` rejects `device_name`.
    """
    device = get_device(device_name)
    token = _device_name.set(device_name or _device_name.get())
    should_initialize = not _is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1
    try:
        # Seeding and capability queries refer to the current GPU. A negative index selects none.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            if should_initialize:
                _share_cores()
                dist.init_process_group("gloo" if device.type == "cpu" else None, timeout=PROCESS_GROUP_TIMEOUT)
            yield
    finally:
        _device_name.reset(token)
        if should_initialize and _is_initialized():
            dist.destroy_process_group()


def _has_supported_gpu() -> bool:
    """Return whether there is a CUDA GPU that is no older than the oldest architecture in this build of torch."""
    if not torch.cuda.is_available():
        return False
    major, minor = torch.cuda.get_device_capability()
    architectures = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    return 10 * major + minor >= min(architectures, default=0)


def _share_cores() -> None:
    """Divide the cores among the local processes, unless the user has set OMP_NUM_THREADS."""
    if "OMP_NUM_THREADS" not in os.environ or _is_torchrun_thread_default():
        from joblib import cpu_count  # It respects the CPU affinity and cgroup quotas.

        torch.set_num_threads(max(1, cpu_count() // _get_local_world_size()))


def _is_torchrun_thread_default() -> bool:
    """Return whether OMP_NUM_THREADS is the 1 that torchrun sets if the variable is missing.

    Only the environment with which torchrun was started shows that. Without Linux's /proc, the result is false.
    """
    if os.environ["OMP_NUM_THREADS"] != "1" or not dist.is_torchelastic_launched():
        return False
    try:
        initial_environment = Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:
        return False
    return not any(entry.startswith(b"OMP_NUM_THREADS=") for entry in initial_environment.split(b"\0"))


def _get_local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()
