"""Brightening dark faces before a face recognition network embeds them."""

import math

from torch import Tensor
from torch.nn import functional

# A dark face is brightened until its brightest patch and its geometric mean reach these levels, in 0..1.
_TARGET_PEAK, _TARGET_GEOMETRIC_MEAN = 0.7, 0.38
_MIN_PEAK, _MIN_GAMMA = 0.04, 0.35


def correct_exposure(faces: Tensor, rows: slice, columns: slice) -> Tensor:
    """Apply gain and then gamma to dark `faces` (B, 3, H, W) in 0..1, which are metered in `rows` and `columns`."""
    patches = functional.avg_pool2d(faces[:, :, rows, columns], 5)
    gain = (_TARGET_PEAK / patches.amax((1, 2, 3), keepdim=True).clamp(min=_MIN_PEAK)).clamp(min=1)
    mean_log = (gain * patches + 0.01).clamp(max=0.9).log().mean((1, 2, 3), keepdim=True)
    # The ONNX exporter fails on a clamp whose bounds differ in type.
    gamma = (math.log(_TARGET_GEOMETRIC_MEAN) / mean_log).clamp(_MIN_GAMMA, 1.0)
    # The lower bound is positive, because a root has no gradient at zero and the audit's attacks need one.
    return ((gain * faces).clamp(1e-6, 1.0).log() * gamma).exp()
