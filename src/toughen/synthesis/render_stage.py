"""The pipeline stage that replaces images of a batch with renders of their subjects."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from toughen.augment.pairing import ClassIndex
from toughen.core.errors import NoFaceError, ToughenError
from toughen.core.threads import map_in_threads
from toughen.datasets.image_set import ImageSet
from toughen.render.scene import Scene
from toughen.render.scene_ranges import SceneRanges
from toughen.render.subject import SceneAssets, Subject
from toughen.runtime import seeds
from toughen.synthesis.config import Augmentation
from toughen.synthesis.mining import SceneMiner
from toughen.synthesis.source_images import BackgroundImages

MIX_SOURCE_CANDIDATE_COUNT = 3


class _RenderJob(NamedTuple):
    """The inputs of one render. The indices refer to the image set."""

    source_index: int
    subject: Subject
    scene: Scene
    donor_index: int | None = None
    twin_index: int | None = None


class RenderStage:
    """Renders images that have a subject, in a newly drawn scene each time.

    Args:
        images: The source images and their subjects.
        augmentation: An augmentation that has a renderer.
        always: Render every image that has a subject, instead of with the renderer's probability.
        miner: The sampler of scenes, or None to draw them at random.
        backgrounds: Background images, used if the renderer accepts them.

    Raises:
        NoFaceError: If the renderer needs faces and no image has one.
        ToughenError: If the renderer needs objects and no image has one.
    """

    def __init__(
        self,
        images: ImageSet,
        augmentation: Augmentation,
        always: bool,
        miner: SceneMiner | None,
        backgrounds: BackgroundImages | None,
    ) -> None:
        assert augmentation.renderer
        self._images = images
        self._always = always
        self._miner = miner
        self._renderer = augmentation.renderer
        self._ranges = augmentation.ranges
        self._backgrounds = backgrounds if self._renderer.has_backgrounds else None
        self._renderable_indices = np.flatnonzero(images.entries["has_subject"])
        if len(self._renderable_indices) == 0:
            error_type, subject_name = (NoFaceError, "face") if augmentation.renders_faces else (ToughenError, "object")
            other_images = " or any other image" if len(images) > 1 else ""
            raise error_type(
                f"Found no {subject_name} in {images.get_path(0)!r}{other_images}. "
                f"Use images in which the {subject_name} is clearly visible, or another --augment."
            )
        self._labels = images.entries["label"]
        self._class_sizes = np.bincount(self._labels)[self._labels]
        self._poses = np.zeros((len(images), 2))
        self._poses[self._renderable_indices] = [
            images.get_subject(index).pose for index in self._renderable_indices.tolist()
        ]
        renderable_labels = images.labels[self._renderable_indices]
        self._same_class_index = ClassIndex(renderable_labels)
        self._any_class_index = ClassIndex(torch.zeros_like(renderable_labels))

    def iter_renders(self, indices: Tensor) -> Iterator[tuple[int, Tensor, dict[str, Any]]]:
        """Draw which images of a batch to replace, and render them in parallel.

        Args:
            indices: The batch's indices into the image set (B,).

        Yields:
            A position in the batch, its uint8 render (3, size, size) and its entry for `Batch.origins`.
        """
        job_by_position = {}
        for position, index in enumerate(indices.tolist()):
            if job := self._sample_job(index):
                job_by_position[position] = job
        renders = map_in_threads(self._render_job, list(job_by_position.values()))
        for (position, job), image in zip(job_by_position.items(), renders, strict=True):
            yield position, image, self._describe_origin(job)

    def _sample_job(self, index: int) -> _RenderJob | None:
        """Return the render that replaces image `index`, or None to keep the real image."""
        is_drawn = self._always or torch.rand(()) < self._renderer.probability
        if not (is_drawn and self._images.entries["has_subject"][index]):
            return None
        subject = self._images.get_subject(index)
        ranges = self._ranges or subject.ranges(int(self._class_sizes[index]))
        (scene,) = self._miner.sample(ranges, 1) if self._miner else ranges.sample(1)
        donor_index = self._sample_mix_source(index, self._any_class_index) if scene.surroundings else None
        twin_index = self._sample_mix_source(index, self._same_class_index) if scene.blend else None
        return _RenderJob(index, subject, scene, donor_index, twin_index)

    def _sample_mix_source(self, index: int, class_index: ClassIndex) -> int | None:
        """Draw candidates from `class_index`, and return the closest in yaw to image `index`, unless that is itself."""
        query = torch.full((MIX_SOURCE_CANDIDATE_COUNT,), int(self._renderable_indices.searchsorted(index)))
        candidates = self._renderable_indices[class_index.sample_mix_sources(query).numpy()]
        closest_index = int(candidates[np.abs(self._poses[candidates, 0] - self._poses[index, 0]).argmin()])
        return None if closest_index == index else closest_index

    def _render_job(self, job: _RenderJob) -> Tensor:
        donor = None if job.donor_index is None else self._images.get_subject(job.donor_index)
        twin = None if job.twin_index is None else self._images.get_subject(job.twin_index)
        background = self._backgrounds.get_image(job.scene.seed) if self._backgrounds else None
        return job.subject.render_sample(job.scene, self._images.preprocessing, SceneAssets(donor, twin, background))

    def _describe_origin(self, job: _RenderJob) -> dict[str, Any]:
        index_by_role = {"source": job.source_index, "donor": job.donor_index, "twin": job.twin_index}
        origin: dict[str, Any] = {
            role: self._images.get_path(index) for role, index in index_by_role.items() if index is not None
        }
        if self._backgrounds:
            origin["background"] = self._backgrounds.get_path(job.scene.seed)
        origin["scene"] = job.scene
        return origin


class FixedRenderStage(RenderStage):
    """Ohnishi and Zen's training set: a class's images, their mirror images, and fixed renders of its most frontal one.

    The arguments are those of `RenderStage`.
    """

    def _sample_job(self, index: int) -> _RenderJob | None:
        label = self._labels[index]
        render_count = self._renderer.renders_per_class
        assert render_count
        class_indices = self._renderable_indices[self._labels[self._renderable_indices] == label]
        if len(class_indices) == 0:
            return None
        render_probability = render_count / (render_count + 2 * self._class_sizes[index])
        if not (self._always or torch.rand(()) < render_probability):
            return None
        frontal_index = int(class_indices[np.hypot(*self._poses[class_indices].T).argmin()])
        seed = None if self._always else seeds.derive_seed(label, seeds.draw_seed() % render_count)
        subject = self._images.get_subject(frontal_index)
        (scene,) = (self._ranges or SceneRanges.paper()).sample(1, seed)
        return _RenderJob(frontal_index, subject, scene)
