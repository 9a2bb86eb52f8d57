"""The options of `train` and `compare`, as the user gave them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError, require_choice, require_range
from toughen.models.registry import is_scratch_only
from toughen.ood.detector import ACCEPT_RATE_LIMITS
from toughen.preprocessing import CROPS, MAX_SIZE, MIN_SIZE
from toughen.runtime import distributed
from toughen.synthesis.config import Augmentation

# Batch normalization computes its statistics within each process.
MIN_BATCH_SIZE_PER_PROCESS = 8
# Any of these options rules out a frozen backbone.
GRADIENT_DESCENT_OPTIONS = ("epochs", "steps", "batch_size", "lr")
OPTION_LIMITS = {
    "size": (MIN_SIZE, MAX_SIZE),
    "epochs": (1, 10**6),
    "steps": (1, 10**9),
    "batch_size": (2, 2**16),
    "lr": (1e-9, 100),
    "holdout": (0, 0.5),
    "accept": ACCEPT_RATE_LIMITS,
}


@dataclass(frozen=True)
class TrainOptions:
    """The requested options. Each field is the argument of `toughen.train` with that name, or None for its default.

    Raises:
        ToughenError: If a value is out of range, or two values conflict.
    """

    task: str | None = None
    model: str | None = None
    pretrained: bool | None = None
    freeze: bool | None = None
    size: int | None = None
    crop: str | None = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    holdout: float | None = None
    accept: float | None = None
    backgrounds: PathLike | None = None
    detect: bool | None = None

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> TrainOptions:
        """Return the options among a command's `arguments`, which map parameter names to values."""
        return cls(**{field.name: arguments.get(field.name) for field in fields(cls)})

    def __post_init__(self) -> None:
        require_choice("crop", self.crop or "none", CROPS)
        for name, (low, high) in OPTION_LIMITS.items():
            value = getattr(self, name)
            if value is not None:
                require_range(name.replace("_", " "), value, low, high)
        if self.epochs and self.steps:
            raise ToughenError("Both --epochs and --steps set the length of a run. Give one of them.")
        if self.batch_size and self.batch_size < get_min_batch_size():
            raise ToughenError(
                f"A batch of {self.batch_size} leaves each of the {distributed.get_world_size()} processes too few "
                f"images for batch normalization. Give a --batch-size of {get_min_batch_size()} or more."
            )
        if self.backgrounds is not None:
            # `--update` may run in another working directory.
            object.__setattr__(self, "backgrounds", os.path.abspath(self.backgrounds))
        if self.detect:
            self._validate_detect()
        if self.model is not None:
            self._validate_model()

    def find_training_reason(self, augmentations: Sequence[Augmentation]) -> str | None:
        """Find an option that rules out a frozen backbone.

        Args:
            augmentations: The requested augmentations.

        Returns:
            The option as it is typed on the command line, or None if the backbone can be frozen.

        Raises:
            ToughenError: If there is such an option and `freeze` is True.
        """
        if self.freeze is False:
            return "--no-freeze"
        flags = [f"--{name.replace('_', '-')}" for name in GRADIENT_DESCENT_OPTIONS if getattr(self, name) is not None]
        if self.model and is_scratch_only(self.model):
            flags.append(f"--model {self.model}")
        if self.pretrained is False:
            flags.append("--no-pretrained")
        flags += [f"--augment {augmentation.name}" for augmentation in augmentations if augmentation.needs_gradients]
        if flags and self.freeze:
            raise ToughenError(f"{flags[0]} applies to a trained network, and --freeze trains none. Remove one.")
        return flags[0] if flags else None

    def _validate_detect(self) -> None:
        if self.task not in (None, "objects") or self.crop not in (None, "none"):
            option = f"--crop {self.crop}" if self.task in (None, "objects") else f"--task {self.task}"
            raise ToughenError(
                f"--detect renders templates or meshes, so it needs a run of the objects task, and not {option}. To "
                "find faces, omit it and use `predict --every-face`."
            )
        object.__setattr__(self, "task", "objects")

    def _validate_model(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise ToughenError(
                f"Expected a model name or directory, got a {type(self.model).__name__}. Train your own module in "
                "your own loop, and score it with toughen.evaluate."
            )
        object.__setattr__(self, "model", str(self.model))
        if self.pretrained and is_scratch_only(str(self.model)):
            raise ToughenError(f"{self.model} has no pretrained weights. Remove --pretrained, or name a timm model.")


def get_min_batch_size() -> int:
    """Return the smallest batch size, summed over all processes, that batch normalization can use."""
    world_size = distributed.get_world_size()
    return MIN_BATCH_SIZE_PER_PROCESS * world_size if world_size > 1 else 2
