"""Gradient descent on the detection head."""

from collections.abc import Callable, Sequence

import torch
from torch.utils.data import default_collate

from toughen.core.progress import track_progress
from toughen.models.heads.detection_head import DetectionHead
from toughen.training.detection.loss import compute_detection_loss
from toughen.training.detection.samples import DetectionSample
from toughen.training.muon import Muon

BATCH_SIZE = 4
FILTER_LR, FILTER_MOMENTUM, OTHER_LR = 0.12, 0.8, 6e-3
WARMUP_FRACTION, BOOTSTRAPPING_FRACTION = 0.05, 0.4
# The range of the factor on the pixels of each sample. It varies what the tokens, which are cached, cannot.
EXPOSURE_RANGE, MAX_COLOR_CAST = (0.6, 1.2), 0.08


def train_head(
    head: DetectionHead,
    samples: Sequence[DetectionSample],
    step_count: int,
    find_hard_negatives: Callable[[], list[DetectionSample]],
) -> None:
    """Train `head` in place with torch's random state, and leave it in eval mode.

    Args:
        head: The head.
        samples: The samples, which are drawn in epochs.
        step_count: The number of steps.
        find_hard_negatives: Called once, after `BOOTSTRAPPING_FRACTION` of the steps and with `head` in eval mode. Its
            samples join the others.
    """
    head.to(memory_format=torch.channels_last).train()
    output_weights = {head.output_layer.weight, head.class_layer.weight}
    filters = {weight for weight in head.parameters() if weight.ndim > 1} - output_weights
    optimizers = [
        Muon([weight for weight in head.parameters() if weight in filters], FILTER_LR, FILTER_MOMENTUM),
        torch.optim.Adam([weight for weight in head.parameters() if weight not in filters], OTHER_LR),
    ]

    def get_lr_factor(step: int) -> float:
        return min((step + 1) / (WARMUP_FRACTION * step_count + 1), 1 - step / step_count)

    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, get_lr_factor) for optimizer in optimizers]
    queue: list[DetectionSample] = []
    for step in track_progress(range(step_count), "Training the detector", step_count):
        if step == int(BOOTSTRAPPING_FRACTION * step_count):
            head.eval()
            samples = [*samples, *find_hard_negatives()]
            head.train()
        while len(queue) < BATCH_SIZE:
            queue += [samples[index] for index in torch.randperm(len(samples)).tolist()]
        batch, queue = queue[:BATCH_SIZE], queue[BATCH_SIZE:]
        tokens, pixels, targets = default_collate(batch)
        gains = torch.empty(BATCH_SIZE, 1, 1, 1).uniform_(*EXPOSURE_RANGE)
        gains = gains * torch.empty(BATCH_SIZE, 1, 1, 3).uniform_(1 - MAX_COLOR_CAST, 1 + MAX_COLOR_CAST)
        maps = head(tokens.float(), (pixels * gains).clamp_(max=255))
        head.zero_grad()
        compute_detection_loss(head, maps, targets).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
    head.eval()
