"""Random seeds that depend only on explicit keys, such as a job's seed and a step, and not on earlier draws."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from toughen.core.errors import require_range

MAX_SEED = 2**32 - 1


def check_seed(seed: int) -> None:
    """Raise `ToughenError` unless `seed` is from 0 to `MAX_SEED`."""
    require_range("a seed", seed, 0, MAX_SEED)


def derive_seed(*keys: int) -> int:
    """Return a 32-bit seed that is a hash of the non-negative integers `keys`."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])


def draw_seed() -> int:
    """Return a 31-bit seed from torch's default generator, which differs across DataLoader workers and epochs."""
    return int(torch.randint(2**31, ()))


@contextmanager
def seed_torch(*keys: int) -> Iterator[None]:
    """Seed torch's CPU and current CUDA generators from `keys`, and restore their state when the block exits."""
    cuda_devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=cuda_devices):
        torch.default_generator.manual_seed(derive_seed(*keys))
        if cuda_devices:
            torch.cuda.manual_seed(derive_seed(*keys))
        yield
