"""The gradient descent training loop."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from toughen.core.errors import ToughenError
from toughen.core.progress import logger, track_progress
from toughen.models.classifier import Classifier
from toughen.runtime import distributed, seeds
from toughen.runtime.prefetch import get_worker_count
from toughen.synthesis.loaders import BatchLoader, prefetch_batches
from toughen.training.checkpoints import load_checkpoint, save_checkpoint
from toughen.training.recipes import Recipe
from toughen.training.step import TrainingStep

if TYPE_CHECKING:
    from toughen.synthesis.render_loader import RenderBatchLoader

CHECKPOINT_INTERVAL_SECONDS = 10.0
# Saving a large network is slow, so the interval grows to keep saving below this fraction of the training time.
MAX_CHECKPOINT_TIME_FRACTION = 0.02
# The training images stay on a GPU if they need at most this fraction of its free memory.
MAX_IMAGE_MEMORY_FRACTION = 0.1


def train_classifier(
    classifier: Classifier,
    loader: BatchLoader | RenderBatchLoader,
    recipe: Recipe,
    checkpoint_path: Path,
    lr: float | None = None,
) -> None:
    """Train a classifier in place for `loader.step_count` steps, and leave it in eval mode.

    Args:
        classifier: The model to train.
        loader: The source of each step's batch.
        recipe: The optimizers, learning rate schedule and label smoothing.
        checkpoint_path: Where checkpoints are saved. Training resumes from this file if it exists.
        lr: A learning rate that overrides the recipe's.

    Raises:
        ToughenError: If the loss or a weight is not finite, or the checkpoint cannot be loaded.
    """
    device, step_count = distributed.get_device(), loader.step_count
    classifier.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimizers = recipe.create_optimizers(classifier, loader.batch_size, lr)
    start_step = 0
    if checkpoint_path.exists():
        start_step = load_checkpoint(checkpoint_path, classifier, optimizers, loader.state)
        logger.info(f"Continuing from step {start_step:,} of {step_count:,}.")
    model = DistributedDataParallel(classifier) if distributed.get_world_size() > 1 else classifier
    run_step = TrainingStep(model, optimizers, recipe.label_smoothing, loader.loss_weight)
    steps = range(start_step, step_count)
    batches = _iter_batches(loader, steps, device)
    next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    for step in track_progress(steps, "Training", step_count, start_step):
        with seeds.seed_torch(loader.seed, step, distributed.get_rank()):
            images, targets = next(batches)
            loss, logits = run_step(images, targets, recipe.compute_lr_factor(step / step_count))
        if isinstance(loader, BatchLoader) and loader.uses_mining:
            loader.report_losses(nn.functional.cross_entropy(logits.cpu(), targets, reduction="none"))

        # Reading the loss would synchronize a GPU, so there only the weights are checked, before each checkpoint.
        if device.type == "cpu":
            _require_finite(math.isfinite(loss.item()), step)
        if step + 1 == step_count or time.monotonic() >= next_checkpoint_time:
            save_start_time = time.monotonic()
            _require_finite(all(weight.isfinite().all() for weight in classifier.parameters()), step)
            if distributed.is_main_process():
                save_checkpoint(checkpoint_path, step + 1, classifier, optimizers, loader.state)
            min_interval = (time.monotonic() - save_start_time) / MAX_CHECKPOINT_TIME_FRACTION
            next_checkpoint_time = save_start_time + max(CHECKPOINT_INTERVAL_SECONDS, min_interval)
    classifier.eval()


def _iter_batches(
    loader: BatchLoader | RenderBatchLoader, steps: range, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Return the batches of `steps`: for a CUDA GPU, augmented on it if possible, or else prepared by workers."""
    if device.type == "cuda" and isinstance(loader, BatchLoader):
        free_bytes, _ = torch.cuda.mem_get_info(device)
        is_on_device = loader.try_move_to_device(device, int(MAX_IMAGE_MEMORY_FRACTION * free_bytes))
        if not is_on_device and not loader.uses_mining and (worker_count := get_worker_count(device)):
            return prefetch_batches(loader, steps, worker_count)
    return map(loader.get_batch, steps)


def _require_finite(is_finite: bool, step: int) -> None:
    if not is_finite:
        raise ToughenError(
            f"Training stopped at step {step + 1:,} because the loss became NaN or infinite. "
            "Try a lower --lr, a larger --batch-size or another --model, with a new --out."
        )
