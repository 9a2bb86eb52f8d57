"""White-box adversarial attacks with an L-infinity bound."""

import torch
from torch import Tensor

from toughen.ood.model_adapter import Model

PGD_STEPS = 10


def run_fgsm(model: Model, images: Tensor, labels: Tensor, epsilon: float) -> Tensor:
    """Run the fast gradient sign method of Goodfellow et al., "Explaining and Harnessing Adversarial Examples".

    Args:
        model: A differentiable function from images to logits.
        images: Floats in 0..1, shape (B, 3, H, W).
        labels: The true class indices, shape (B,).
        epsilon: The maximum change of each value.

    Returns:
        The adversarial images, in 0..1.
    """
    return run_pgd(model, images, labels, epsilon, steps=1, step_size=epsilon, random_start=False)


def run_pgd(
    model: Model,
    images: Tensor,
    labels: Tensor,
    epsilon: float,
    steps: int = PGD_STEPS,
    step_size: float | None = None,
    random_start: bool = True,
) -> Tensor:
    """Run the PGD attack of Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks".

    Args:
        model: A differentiable function from images to logits.
        images: Floats in 0..1, shape (B, 3, H, W).
        labels: The true class indices, shape (B,).
        epsilon: The maximum change of each value.
        steps: The number of gradient steps.
        step_size: The change of each value per step. The default is `epsilon / 4`.
        random_start: Whether to start from uniform noise within `epsilon` of `images`.

    Returns:
        The adversarial images, in 0..1.
    """
    low, high = (images - epsilon).clamp(min=0), (images + epsilon).clamp(max=1)
    adversarial = images + torch.empty_like(images).uniform_(-epsilon, epsilon) if random_start else images
    for _ in range(steps):
        adversarial = adversarial.clamp(low, high).detach().requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(_compute_error_log_odds(model(adversarial), labels).sum(), adversarial)
        adversarial = adversarial.detach() + (step_size or epsilon / 4) * gradient.sign()
    return adversarial.clamp(low, high)


def _compute_error_log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the log-odds against `labels`.

    The gradient has the direction of the cross-entropy's, but does not underflow where the model is very confident.
    """
    targets = labels.to(logits.device)[:, None]
    return (logits - logits.gather(1, targets)).scatter(1, targets, float("-inf")).logsumexp(dim=1)
