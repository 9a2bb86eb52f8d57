"""Prepares batches in forked worker processes, so that a GPU does not wait for them."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

MAX_WORKER_COUNT = 8


def get_worker_count(device: torch.device) -> int:
    """Return the number of workers for `device`: 0 unless it is a CUDA GPU and processes can fork.

    A spawned worker would rerun a user's script that has no main guard.
    """
    if device.type != "cuda" or "fork" not in multiprocessing.get_all_start_methods():
        return 0
    return min(torch.get_num_threads() - 1, MAX_WORKER_COUNT)


def map_in_workers[T, R](function: Callable[[T], R], items: Sequence[T], worker_count: int) -> Iterator[R]:
    """Apply a function ahead of its consumer.

    Args:
        function: A function that runs on the CPU. It should return arrays, which are pickled. Tensors would use
            shared memory, which containers limit tightly.
        items: Its arguments.
        worker_count: The number of processes. With 0, each result is computed in this process when it is requested.

    Returns:
        The results, in the order of `items`.
    """
    if worker_count == 0 or len(items) < 2:
        return map(function, items)
    loader: DataLoader = DataLoader(
        _MappedDataset(function, items),
        batch_size=None,
        num_workers=worker_count,
        collate_fn=_return_unchanged,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    return iter(loader)


class _MappedDataset(Dataset):
    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self._function = function
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._function(self._items[index])


def _return_unchanged(value: Any) -> Any:
    return value
