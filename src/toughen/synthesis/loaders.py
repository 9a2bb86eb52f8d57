"""Training batches by step number: sampling, synthesis, mining feedback and prefetching."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from toughen.datasets.image_set import ImageSet
from toughen.runtime import distributed, seeds
from toughen.runtime.prefetch import map_in_workers
from toughen.synthesis.config import Augmentation
from toughen.synthesis.mining import CANDIDATES_PER_IMAGE, ImageMiner, SceneMiner
from toughen.synthesis.pipeline import SynthesisPipeline
from toughen.synthesis.source_images import BackgroundImages


class BalancedBatchSampler:
    """Consecutive shuffled epochs, with random access by step so that a run can resume.

    Each image of a class with 1/k² as many images as the largest class occurs k times per epoch.

    Args:
        labels: The class index of each image (N,).
        batch_size: Number of indices per step, over all processes.
        seed: Seed of the permutations.
    """

    def __init__(self, labels: Tensor, batch_size: int, seed: int) -> None:
        class_sizes = np.bincount(labels.numpy())[labels.numpy()]
        repeat_counts = np.sqrt(class_sizes.max() / class_sizes).round().astype(int)
        self._indices = np.repeat(np.arange(len(labels)), repeat_counts)
        self._batch_size = batch_size
        self._seed = seed
        self._cached_epoch = -1
        self._cached_permutation = self._indices

    def __call__(self, step: int) -> Tensor:
        """Return the image indices of this process's shard of the batch at `step`."""
        positions = np.arange(step * self._batch_size, (step + 1) * self._batch_size)
        local_positions = positions[distributed.get_rank() :: distributed.get_world_size()]
        epochs, offsets = np.divmod(local_positions, len(self._indices))
        chunks = [self._get_permutation(int(epoch))[offsets[epochs == epoch]] for epoch in np.unique(epochs)]
        return torch.from_numpy(np.concatenate(chunks))

    def _get_permutation(self, epoch: int) -> np.ndarray:
        if epoch != self._cached_epoch:
            rng = np.random.default_rng(seeds.derive_seed(self._seed, epoch))
            self._cached_epoch = epoch
            self._cached_permutation = rng.permutation(self._indices)
        return self._cached_permutation


class BatchLoader:
    """The source of each training step's batch. With mining, reported losses affect later batches.

    Args:
        images: The training images.
        augmentation: The stages to apply.
        batch_size: Number of images per step, over all processes.
        step_count: Total number of training steps.
        seed: Seed of the sampling order.
        backgrounds: Background images for renders.

    Attributes:
        uses_mining: Whether the training loop must call `report_losses`.
        loss_weight: Factor on the mean loss. It is 2 when APR extends the batch: APR's authors sum the losses of the
            original and the mixed batch, and double the original's loss in steps without a mixed batch.
    """

    def __init__(
        self,
        images: ImageSet,
        augmentation: Augmentation,
        batch_size: int,
        step_count: int,
        seed: int,
        backgrounds: BackgroundImages | None = None,
    ) -> None:
        self.batch_size = batch_size
        self.step_count = step_count
        self.seed = seed
        self.uses_mining = augmentation.uses_mining
        self.loss_weight = 2 if augmentation.adds_apr else 1
        chance_loss = math.log(len(images.classes))
        self._image_miner = None
        if self.uses_mining and augmentation.mines_images:
            self._image_miner = ImageMiner(len(images), chance_loss)
        self._scene_miner = None
        if self.uses_mining and augmentation.renderer:
            self._scene_miner = SceneMiner(
                chance_loss, augmentation.mined_scene_fraction, augmentation.scene_candidate_count
            )
        self._pipeline = SynthesisPipeline(images, augmentation, miner=self._scene_miner, backgrounds=backgrounds)
        candidate_count = batch_size * CANDIDATES_PER_IMAGE if self._image_miner else batch_size
        self._sampler = BalancedBatchSampler(images.labels, candidate_count, seed)

    @property
    def generates_ood(self) -> bool:
        """Whether batches contain rotated images with uniform targets."""
        return self._pipeline.generates_ood

    @property
    def state(self) -> dict[str, Tensor]:
        """The miners' tensors, which a checkpoint must save and restore in place."""
        tensors: dict[str, Tensor] = {}
        for prefix, miner in (("images", self._image_miner), ("scenes", self._scene_miner)):
            if miner:
                tensors |= {f"{prefix}/{name}": tensor for name, tensor in miner.state.items()}
        return tensors

    def try_move_to_device(self, device: torch.device, max_bytes: int) -> bool:
        """Keep the images on a device and augment them there, if they are small enough and every stage supports it.

        Args:
            device: The device on which `get_batch` is to return its images. The targets stay on the CPU.
            max_bytes: The largest allowed size of all images together.

        Returns:
            Whether the images were moved.
        """
        images = self._pipeline.images
        if not self._pipeline.supports_gpu or 3 * images.preprocessing.size**2 * len(images) > max_bytes:
            return False
        self._pipeline.move_to_device(device)
        return True

    def get_batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Return the uint8 images (B, 3, size, size) and class probabilities (B, classes) for `step`."""
        indices = self._sampler(step)
        self._last_indices = self._image_miner.select_indices(indices) if self._image_miner else indices
        self._last_batch = self._pipeline(self._last_indices, progress=step / self.step_count)
        return self._last_batch.images, self._last_batch.targets

    def report_losses(self, losses: Tensor) -> None:
        """Update the miners. All processes must call this together.

        Args:
            losses: The unsmoothed cross-entropy of each image of the last batch (B,).
        """
        # The loss of a label mix or of an OOD image does not measure the difficulty of its source image.
        has_one_hot_target = (self._last_batch.targets.amax(dim=1) == 1).tolist()
        # Images that APR appended have no index, so the non-strict zip drops them.
        rows = zip(
            self._last_indices.tolist(), self._last_batch.origins, losses.tolist(), has_one_hot_target, strict=False
        )
        local_records = [(index, origin.get("scene"), loss) for index, origin, loss, is_one_hot in rows if is_one_hot]
        records = [record for shard in distributed.gather_objects(local_records) for record in shard]
        if self._image_miner:
            self._image_miner.report([index for index, _, _ in records], [loss for _, _, loss in records])
        if self._scene_miner:
            renders = [(scene, loss) for _, scene, loss in records if scene]
            self._scene_miner.report([scene for scene, _ in renders], [loss for _, loss in renders])

    def find_label_issues(self) -> list[int]:
        """Return the indices of the images that are probably mislabeled, or [] without image mining."""
        return self._image_miner.suspects() if self._image_miner else []


def prefetch_batches(loader: BatchLoader, steps: range, worker_count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Prepare batches in forked workers.

    Args:
        loader: The source of batches. It must not use mining, because workers receive no losses.
        steps: The steps to prepare.
        worker_count: Number of worker processes.

    Returns:
        An iterator over `loader.get_batch(step)`, each evaluated under its step's seed.
    """
    rank = distributed.get_rank()

    def prepare_batch(step: int) -> list[np.ndarray]:
        with seeds.seed_torch(loader.seed, step, rank):
            return [tensor.numpy() for tensor in loader.get_batch(step)]

    batches = map_in_workers(prepare_batch, steps, worker_count)
    return ((torch.from_numpy(images), torch.from_numpy(targets)) for images, targets in batches)
