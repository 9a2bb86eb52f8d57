"""The Muon optimizer for convolution filters."""

from collections.abc import Iterable

import torch
from torch import Tensor

# Coefficients of x, x³ and x⁵ in a polynomial that moves every singular value toward 1 (Jordan et al., "Muon: An
# optimizer for hidden layers in neural networks").
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 3


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates.

    It differs from `timm.optim.Muon` and `torch.optim.Muon` in two ways. Those always orthogonalize in bfloat16, which
    is many times slower on a CPU that emulates it, whereas this one uses float32 unless autocast is enabled. And they
    cannot hold weights at a fixed norm. `torch.optim.Muon` also accepts only 2-dimensional parameters.

    Args:
        filters: Weights (out_channels, ...), each treated as a matrix with `out_channels` rows.
        lr: Learning rate.
        momentum: Momentum factor.
        weight_decay: Decoupled weight decay. If None, each weight is instead rescaled to the norm √out_channels
            before its update, which suits layers that precede a batch normalization.
    """

    def __init__(
        self, filters: Iterable[Tensor], lr: float, momentum: float, weight_decay: float | None = None
    ) -> None:
        super().__init__(filters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every weight from its gradient."""
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                velocity = state["velocity"].mul_(group["momentum"]).add_(weight.grad)
                update = weight.grad.add(velocity, alpha=group["momentum"])
                if group["weight_decay"] is None:
                    weight.mul_(len(weight) ** 0.5 / weight.norm())
                else:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(_orthogonalize_matrix(update.flatten(1)).reshape(weight.shape), alpha=group["lr"])


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximate the nearest semi-orthogonal matrix by Newton–Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
