"""The resolved configuration of a run: everything that determines it apart from its images."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from toughen.datasets.image_set import ImageSet
from toughen.models.backbones.backbone import Backbone
from toughen.models.registry import create_backbone
from toughen.ood.detector import DEFAULT_ACCEPT_RATE
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.config import Augmentation
from toughen.synthesis.parameters import get_custom_parameters
from toughen.synthesis.source_images import BackgroundImages
from toughen.training.options import TrainOptions, get_min_batch_size
from toughen.training.presets import Preset
from toughen.training.recipes import Recipe, get_recipe


@dataclass(frozen=True)
class RunConfig:
    """The user's options combined with the defaults of a task.

    Attributes:
        options: The options as the user gave them.
        task: The name of the task.
        preset: The task's defaults for this data set.
        augmentation: The augmentation with its parameters.
        model: The name of the backbone.
        pretrained: Whether the backbone starts from pretrained weights.
        freeze: Whether only a head is fitted.
        preprocessing: The conversion of an image file to the classifier's input.
        choices: Messages that tell the user which values were selected and why.
        seed: The random seed.
        is_default_augmentation: Whether toughen selected `augmentation`, and so may omit its mirroring or its views.
        upscaled_size: The input size in pixels of a frozen backbone, if it is larger than `preprocessing.size`.
    """

    options: TrainOptions
    task: str
    preset: Preset
    augmentation: Augmentation
    model: str
    pretrained: bool
    freeze: bool
    preprocessing: Preprocessing
    choices: tuple[str, ...]
    seed: int = 0
    is_default_augmentation: bool = False
    upscaled_size: int | None = None

    @property
    def accept(self) -> float:
        """The fraction of known images that the unknown threshold is to accept."""
        return self.options.accept or DEFAULT_ACCEPT_RATE

    @property
    def recipe(self) -> Recipe:
        """The optimizers and the schedule for training the backbone."""
        return get_recipe(self.model, self.pretrained)

    @property
    def effective_augmentation(self) -> Augmentation:
        """The augmentation as the recipe applies it."""
        return replace(self.augmentation, adds_mixes=self.recipe.adds_mixes)

    def with_variant(self, augmentation: Augmentation, seed: int) -> RunConfig:
        """Return a copy with the `augmentation` and `seed` of one run in a comparison."""
        return replace(self, augmentation=augmentation, seed=seed)

    def create_backbone(self) -> Backbone:
        """Return a new backbone, with pretrained weights if `pretrained` is set."""
        return create_backbone(self.model, self.upscaled_size or self.preprocessing.size, self.pretrained, self.freeze)

    def compute_schedule(self, image_count: int) -> tuple[int, int]:
        """Return the batch size, summed over all processes, and the step count for `image_count` training images."""
        batch_size = self.options.batch_size or max(self.recipe.batch_size, get_min_batch_size())
        steps_per_epoch = math.ceil(image_count * self.effective_augmentation.epoch_size_factor / batch_size)
        if self.options.epochs:
            return batch_size, self.options.epochs * steps_per_epoch
        return batch_size, self.options.steps or self.recipe.compute_step_count(steps_per_epoch)

    def to_dict(self) -> dict[str, Any]:
        """Return every field as JSON values, for `config.json`."""
        augmentation = {"name": self.augmentation.name, "parameters": get_custom_parameters(self.augmentation)}
        return asdict(self) | {"augmentation": augmentation}

    def to_settings(self, train_images: ImageSet, backgrounds: BackgroundImages | None = None) -> dict[str, Any]:
        """Summarize the run for `toughen.json`. A run is continued only with equal settings.

        Args:
            train_images: The training images.
            backgrounds: The user's background images.

        Returns:
            JSON values. Images appear as content hashes, because this file is shared with the model.
        """
        settings: dict[str, Any] = {
            "augment": self.augmentation.name,
            "augment_parameters": get_custom_parameters(self.augmentation),
            "chose_augment": self.is_default_augmentation,
            "seed": self.seed,
            "task": self.task,
            "preset": self.preset.name,
            "model": self.model,
            "pretrained": self.pretrained,
            "freeze": self.freeze,
            "size": self.preprocessing.size,
            "crop": self.preprocessing.crop,
        }
        if self.preprocessing.levels:
            settings["levels"] = list(self.preprocessing.levels)
        if self.upscaled_size:
            settings["enlarged"] = self.upscaled_size
        if not self.freeze:
            batch_size, step_count = self.compute_schedule(len(train_images))
            settings |= {"batch_size": batch_size, "steps": step_count, "lr": self.options.lr}
        return settings | {
            "accept": self.accept,
            "training_images": len(train_images),
            "data": train_images.compute_content_hash(),
            "backgrounds": backgrounds.content_hash if backgrounds else None,
        }
