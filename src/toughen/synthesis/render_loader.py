"""Batches that consist of renders only, for training a network without real images."""

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from toughen.core.threads import map_in_threads
from toughen.datasets.image_set import ImageSet
from toughen.render.cutouts.negative_objects import NEGATIVE_OBJECT_COUNT, get_negative_object
from toughen.render.placement import Placement
from toughen.render.scene_ranges import SceneRanges
from toughen.render.subject import SceneAssets
from toughen.runtime import distributed, seeds
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.drawing_augmentation import augment_drawings
from toughen.synthesis.source_images import BackgroundImages

OOD_INDEX = -1
# Subjects are held in memory. The limit rises to one per class where there are more classes.
MAX_SUBJECT_COUNT = 400


class SceneRenderer:
    """Renders the subjects of an image set. Each render is a function of its seed.

    Args:
        images: The source images and their subjects.
        backgrounds: Background images, or None for generated backgrounds.
        ranges: Scene ranges that override each subject's defaults.

    Attributes:
        classes: Class names.
        subjects: The subjects, sampled by class if there are more than `MAX_SUBJECT_COUNT`.
        labels: The class index of each subject.
    """

    def __init__(
        self, images: ImageSet, backgrounds: BackgroundImages | None, ranges: SceneRanges | None = None
    ) -> None:
        max_count = max(MAX_SUBJECT_COUNT, len(images.classes))
        renderable = images.select(images.entries["has_subject"]).sample_by_class(max_count)
        self.classes = images.classes
        self.labels = renderable.labels
        self.subjects: list[Any] = [renderable.get_subject(index) for index in range(len(renderable))]
        self._backgrounds = backgrounds
        self._ranges = ranges

    def render(self, index: int, seed: int, size: int) -> Tensor:
        """Render one image.

        Args:
            index: Index into `subjects`, or `OOD_INDEX` for a negative object or an empty scene.
            seed: Seed of the scene.
            size: Height and width in pixels.

        Returns:
            uint8 (3, size, size).
        """
        rng = random.Random(seed)
        subject = rng.choice(self.subjects) if index == OOD_INDEX else self.subjects[index]
        (scene,) = (self._ranges or subject.ranges(1)).sample(1, seed)
        donor = None
        if index != OOD_INDEX:
            donor = rng.choice(self.subjects)
        elif rng.random() < 0.5:
            subject = get_negative_object(rng.randrange(NEGATIVE_OBJECT_COUNT))
        else:
            scene = replace(scene, placement=replace(scene.placement or Placement(), layout="empty"))
        background = self._backgrounds.get_image(scene.seed) if self._backgrounds else None
        return subject.render_sample(scene, Preprocessing(size), SceneAssets(donor, None, background))

    def average_by_class(self, value_by_shape: Mapping[str, float]) -> Tensor:
        """Return the mean of `value_by_shape` over each class's subjects, (class count,). Other shapes count as 0."""
        values = torch.tensor([value_by_shape.get(subject.shape, 0.0) for subject in self.subjects])
        subject_counts = self.labels.bincount(minlength=len(self.classes))
        return self.labels.bincount(values, len(self.classes)) / subject_counts.clamp(min=1)

    def render_evenly(self, subject_indices: Tensor, count: int, seed: int, size: int) -> tuple[Tensor, Tensor]:
        """Render subjects equally often.

        Args:
            subject_indices: Indices into `subjects`.
            count: The total number of renders.
            seed: Seed of the scenes.
            size: Height and width in pixels.

        Returns:
            uint8 images (count, 3, size, size) and their class indices (count,).
        """
        indices = subject_indices[torch.arange(count) * len(subject_indices) // count]
        jobs = [(index, seeds.derive_seed(seed, position)) for position, index in enumerate(indices.tolist())]
        return torch.stack(list(map_in_threads(lambda job: self.render(*job, size), jobs))), self.labels[indices]


class RenderBatchLoader:
    """A source of rendered batches, with the interface of `BatchLoader`.

    Rendering a batch costs as much as a training step, so each batch is cached and reused with a random shift. Renders
    of drawings also pass through `augment_drawings` at each use, except logos, which are printed in other inks.

    Args:
        renderer: The source of renders.
        subject_weights: The relative sampling weight of each of `renderer.subjects`.
        image_size: Height and width in pixels.
        batch_size: Number of images per step, over all processes.
        step_count: Total number of training steps.
        seed: Seed of the renders.
        repeat_count: Number of times each batch is used, at evenly spaced steps.
        ood_fraction: Expected fraction of images that belong to no class.
    """

    loss_weight = 1

    def __init__(
        self,
        renderer: SceneRenderer,
        subject_weights: list[float],
        image_size: int,
        batch_size: int,
        step_count: int,
        seed: int,
        repeat_count: int,
        ood_fraction: float,
    ) -> None:
        self.batch_size = batch_size
        self.step_count = step_count
        self.seed = seed
        self.state: dict[str, Tensor] = {}
        self._renderer = renderer
        self._subject_weights = subject_weights
        self._image_size = image_size
        self._ood_fraction = ood_fraction
        self._distinct_batch_count = max(1, step_count // repeat_count)
        self._batch_cache: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._subject_flags = torch.tensor(list(map(_get_augmentation_flags, renderer.subjects)))

    def get_batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Return the uint8 images (B, 3, size, size) and class probabilities (B, classes) for `step`.

        An image that belongs to no class has a uniform target.
        """
        batch_index = step % self._distinct_batch_count
        if batch_index not in self._batch_cache:
            self._batch_cache[batch_index] = self._render_batch(batch_index)
        images, targets, flags = self._batch_cache[batch_index]
        max_shift = self._image_size // 16
        top, left = torch.randint(2 * max_shift + 1, (2,)).tolist()
        padded = torch.nn.functional.pad(images, [max_shift] * 4, mode="replicate")
        shifted = padded[..., top : top + self._image_size, left : left + self._image_size]
        is_drawing = flags[:, 0]
        if is_drawing.any():
            shifted[is_drawing] = augment_drawings(images[is_drawing], *flags[is_drawing, 1:].T)
        return shifted, targets

    def _render_batch(self, batch_index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images, their targets, and their `_get_augmentation_flags` (B, 3)."""
        rng = random.Random(seeds.derive_seed(self.seed, batch_index, distributed.get_rank()))
        local_batch_size = self.batch_size // distributed.get_world_size()
        jobs = []
        sampled_indices = rng.choices(range(len(self._subject_weights)), self._subject_weights, k=local_batch_size)
        for index in sampled_indices:
            is_ood = rng.random() < self._ood_fraction
            jobs.append((OOD_INDEX if is_ood else index, rng.getrandbits(31)))
        images = torch.stack(list(map_in_threads(lambda job: self._renderer.render(*job, self._image_size), jobs)))
        subject_indices = torch.tensor([index for index, _ in jobs])
        class_count = len(self._renderer.classes)
        targets = torch.nn.functional.one_hot(self._renderer.labels[subject_indices], class_count).float()
        targets[subject_indices == OOD_INDEX] = 1 / class_count
        # An image of no class is augmented like the subject that it replaces, so that augmentation is no cue.
        return images, targets, self._subject_flags[sampled_indices]


def _get_augmentation_flags(subject: Any) -> tuple[bool, bool, bool]:
    """Return whether `augment_drawings` applies to `subject`, and whether it may turn and recolor it."""
    if subject.shape != "flat" or subject.is_logo:
        return False, False, False
    return True, subject.constraints.can_turn, subject.constraints.can_recolor
