"""The pipeline that turns indices into an image set into an augmented batch."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from toughen.augment import baselines
from toughen.augment.frequency import APR, RFC, FrequencyMix, Hybrid
from toughen.augment.orientation import compute_orientation_features, has_canonical_orientation, rotate_randomly
from toughen.augment.pairing import ClassIndex
from toughen.core.errors import ToughenError
from toughen.datasets.image_set import ImageSet
from toughen.runtime.transfer import copy_to_device
from toughen.synthesis.config import Augmentation
from toughen.synthesis.source_images import BackgroundImages

if TYPE_CHECKING:
    from toughen.synthesis.mining import SceneMiner

# The other mixes stay enabled: their purpose is robustness, which training without them would erode.
MIXES_DISABLED_IN_FINAL_PHASE = ("rfc", "apr")
APR_APPEND_PROBABILITY = 0.6
ORIENTATION_SAMPLE_SIZE = 1000
# The other base transforms process one image at a time, which is slow on a GPU.
BATCHED_BASES = ("none", "flip", "standard")


@dataclass
class Batch:
    """The data that the stages of a pipeline modify in place.

    Attributes:
        images: uint8 (B, 3, size, size), on the pipeline's device.
        targets: Class probabilities (B, classes), on the CPU.
        origins: For each image, its `source` path and the parameters of each stage that changed it.
    """

    images: Tensor
    targets: Tensor
    origins: list[dict[str, Any]]

    def get_mix_source(self, index: int) -> str | None:
        """Return the path of the same-class image that was mixed into the image at `index`, if any."""
        origin = self.origins[index]
        return origin.get("twin") or origin.get("rfc", {}).get("partner")


class SynthesisPipeline:
    """Applies an augmentation to an image set. Seed torch's global generator to reproduce a batch.

    Args:
        images: The source images.
        augmentation: The stages to apply.
        always: Apply the renderer and the frequency mixes to every image, instead of with their probabilities.
        miner: The sampler of scenes, or None to draw them at random.
        backgrounds: Background images for renders.

    Attributes:
        generates_ood: Whether outlier exposure is active. It requires images with a canonical orientation.

    Raises:
        ToughenError: If `images` has too few images for a mix, or no subject for the renderer.
    """

    def __init__(
        self,
        images: ImageSet,
        augmentation: Augmentation,
        always: bool = False,
        miner: SceneMiner | None = None,
        backgrounds: BackgroundImages | None = None,
    ) -> None:
        augmentation = augmentation.with_crop(images.preprocessing.crop)
        self.images = images
        self.augmentation = augmentation
        self.backgrounds = backgrounds
        self._always = always
        self._labels = images.labels
        self._device_images: Tensor | None = None
        base_name = "flip" if augmentation.aligned and augmentation.base == "standard" else augmentation.base
        self._base_transform = functools.partial(baselines.BASE_TRANSFORMS[base_name], mirror=augmentation.mirror)
        self._frequency_mixes = _create_frequency_mixes(augmentation, images.preprocessing.size)
        self._same_class_index = ClassIndex(self._labels)
        self._any_class_index = ClassIndex(torch.zeros_like(self._labels))
        self._require_mix_sources()

        self._render_stage = None
        if augmentation.renderer:
            # Imported lazily, because the renderer depends on numba, which takes a second to import.
            from toughen.synthesis.render_stage import FixedRenderStage, RenderStage

            stage_class = FixedRenderStage if augmentation.renderer.renders_per_class else RenderStage
            self._render_stage = stage_class(images, augmentation, always, miner, backgrounds)

        self.generates_ood = False
        if augmentation.uses_outlier_exposure:
            sample_batches = images.sample(ORIENTATION_SAMPLE_SIZE).iter_batches()
            orientation_features = torch.cat([compute_orientation_features(batch) for batch in sample_batches])
            self.generates_ood = has_canonical_orientation(orientation_features)

    @property
    def supports_gpu(self) -> bool:
        """Whether every stage consists of operations on whole batches, so that `move_to_device` saves time."""
        mixes_single_images = any(mix.single for mix in self._frequency_mixes.values())
        return self.augmentation.base in BATCHED_BASES and not self._render_stage and not mixes_single_images

    def move_to_device(self, device: torch.device) -> None:
        """Copy all images to `device`, and augment later batches there. This requires `supports_gpu`.

        Random parameters are still drawn on the CPU, so a seed gives the same batch on every device, up to rounding.
        """
        size = self.images.preprocessing.size
        shape = len(self.images), 3, size, size
        device_images = torch.empty(shape, dtype=torch.uint8, device=device, memory_format=torch.channels_last)
        start = 0
        for images in self.images.iter_batches():
            device_images[start : start + len(images)] = images
            start += len(images)
        self._device_images = device_images

    def __call__(self, indices: Tensor, progress: float = 0.0) -> Batch:
        """Load and augment a batch.

        Args:
            indices: Indices into `images` (B,).
            progress: The completed fraction of training, from 0 to 1.

        Returns:
            B images, or 2B when APR appends its mixes.
        """
        augmentation = self.augmentation
        batch = Batch(
            self._load_images(indices),
            torch.nn.functional.one_hot(self._labels[indices], len(self.images.classes)).float(),
            [{"source": self.images.get_path(index)} for index in indices.tolist()],
        )
        if self._render_stage:
            for position, image, origin in self._render_stage.iter_renders(indices):
                batch.images[position] = image
                batch.origins[position] = origin
        batch.images, base_parameters = self._base_transform(batch.images)
        for origin, parameters in zip(batch.origins, base_parameters, strict=True):
            origin.update(parameters)
        is_final_phase = not augmentation.adds_mixes and progress >= 1 - augmentation.unmixed_final_fraction
        for name, mix in self._frequency_mixes.items():
            if name == "apr" and augmentation.adds_apr and not self._always:
                _append_apr_mixes(batch, mix)
            elif not (is_final_phase and name in MIXES_DISABLED_IN_FINAL_PHASE):
                self._mix_frequencies(batch, indices, name, mix)
        if augmentation.label_mixes:
            self._mix_labels(batch)
        if self.generates_ood:
            self._apply_outlier_exposure(batch)
        return batch

    def _load_images(self, indices: Tensor) -> Tensor:
        if self._device_images is None:
            return self.images.load_batch(indices)
        return self._device_images[copy_to_device(indices, self._device_images.device)]

    def _require_mix_sources(self) -> None:
        if "rfc" in self._frequency_mixes and len(self._labels.unique()) == len(self.images):
            raise ToughenError(
                "rfc needs two images of the same class, but every class has one. Choose another --augment."
            )
        mixes_pairs = any(not mix.single for mix in self._frequency_mixes.values())
        if (mixes_pairs or self.augmentation.label_mixes) and len(self.images) < 2:
            raise ToughenError(
                f"{self.augmentation.name} needs at least 2 images, got {len(self.images)}. Pass a directory of images."
            )

    def _mix_frequencies(self, batch: Batch, indices: Tensor, name: str, mix: FrequencyMix) -> None:
        class_index = self._same_class_index if isinstance(mix, RFC) else self._any_class_index
        mix_source_indices = class_index.sample_mix_sources(indices)
        is_drawn = torch.rand(len(indices)) < (1 if self._always else mix.p)
        can_mix = (mix_source_indices != indices) | mix.single
        positions = (is_drawn & can_mix).nonzero()[:, 0]
        if len(positions) == 0:
            return
        device_positions = copy_to_device(positions, batch.images.device)
        images = batch.images[device_positions]
        if mix.single:
            mix_sources, mix_parameters = baselines.apply_identity(images)
        else:
            mix_sources, mix_parameters = self._base_transform(self._load_images(mix_source_indices[positions]))
            for parameters, index in zip(mix_parameters, mix_source_indices[positions].tolist(), strict=True):
                parameters["partner"] = self.images.get_path(index)
        batch.images[device_positions] = mix.mix(images, mix_sources)
        shared_parameters = {"radius": mix.radius} if isinstance(mix, RFC) else {}
        for position, parameters in zip(positions.tolist(), mix_parameters, strict=True):
            batch.origins[position][name] = parameters | shared_parameters

    def _mix_labels(self, batch: Batch) -> None:
        mix_names = self.augmentation.label_mixes
        name = mix_names[int(torch.randint(len(mix_names), ()))]
        batch.images, mix_weights = baselines.apply_label_mix(name, batch.images)
        batch.targets = mix_weights @ batch.targets
        for position, origin in enumerate(batch.origins):
            # torchvision mixes each image with its predecessor in the batch.
            mix_source_path = batch.origins[position - 1]["source"]
            origin[name] = {"partner": mix_source_path, "own_share": round(float(mix_weights[position, position]), 4)}

    def _apply_outlier_exposure(self, batch: Batch) -> None:
        """Rotate a random subset of `batch`, and make its targets uniform."""
        positions = (torch.rand(len(batch.images)) < self.augmentation.ood_fraction).nonzero()[:, 0]
        if len(positions) == 0:
            return
        device_positions = copy_to_device(positions, batch.images.device)
        batch.images[device_positions], angles = rotate_randomly(batch.images[device_positions])
        batch.targets[positions] = 1 / len(self.images.classes)
        for position, angle in zip(positions.tolist(), angles, strict=True):
            batch.origins[position]["turned"] = angle


def _append_apr_mixes(batch: Batch, mix: FrequencyMix) -> None:
    """With probability `APR_APPEND_PROBABILITY`, append a copy of `batch` whose amplitude spectra are permuted."""
    if torch.rand(()) >= APR_APPEND_PROBABILITY:
        return
    permutation = torch.randperm(len(batch.images))
    mix_sources = batch.images[copy_to_device(permutation, batch.images.device)]
    batch.images = torch.cat([batch.images, mix.mix(batch.images, mix_sources)])
    batch.targets = batch.targets.repeat(2, 1)
    mix_source_paths = [batch.origins[position]["source"] for position in permutation.tolist()]
    batch.origins += [
        origin | {"apr": {"partner": path}} for origin, path in zip(batch.origins, mix_source_paths, strict=True)
    ]


def _create_frequency_mixes(augmentation: Augmentation, image_size: int) -> dict[str, FrequencyMix]:
    mixes = {
        "rfc": RFC(radius=image_size * augmentation.rfc_radius),
        "apr": APR(),
        "apr-single": APR(0.5, single=True),
        "hybrid": Hybrid(),
        "hybrid-single": Hybrid(single=True),
    }
    if augmentation.mix_probability is not None:
        for mix in mixes.values():
            mix.p = augmentation.mix_probability
    return {name: mixes[name] for name in augmentation.frequency_mixes}
