"""The deterministic operations behind `RFC`, `APR` and `Hybrid`."""

from toughen.augment.functional import hybrid, low_pass, recombine, swap_bands

__all__ = ["hybrid", "low_pass", "recombine", "swap_bands"]
