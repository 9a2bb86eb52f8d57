"""The base class of the tasks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from toughen.datasets.image_grid import ImageGrid
from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import DatasetIndex
from toughen.synthesis.config import Augmentation
from toughen.training.context import TrainingContext, TrainingResult
from toughen.training.frozen_training import train_frozen
from toughen.training.options import TrainOptions
from toughen.training.presets import Preset
from toughen.training.thresholds import ThresholdPolicy

# The threshold of a prototype head when no image can be held out. On one-image tasks sampled from validation sets, at
# least 95% of the other images of known classes scored below it, and most images of other classes scored above it.
ONE_SHOT_THRESHOLD = 1.45


@dataclass(frozen=True)
class TaskRequest:
    """The inputs from which a task is selected.

    Attributes:
        index: The files of the data set.
        options: The requested options.
        augmentations: The requested augmentations, or none for the default.
        freeze: Whether the options allow a frozen backbone.
    """

    index: DatasetIndex
    options: TrainOptions
    augmentations: Sequence[Augmentation]
    freeze: bool


class Task(ABC):
    """A kind of data set, with its defaults and its training method.

    An instance inspects one data set. The class methods train, and need no instance, since `--update` restores the
    task from its name.

    Args:
        request: The data set and the options.

    Attributes:
        name: The value of `--task`, which a run stores as `settings.task`.
        presets: Every preset that `get_defaults` can return, by name.
    """

    name: ClassVar[str]
    presets: ClassVar[Mapping[str, Preset]]

    def __init__(self, request: TaskRequest) -> None:
        self.request = request

    @abstractmethod
    def matches_dataset(self) -> bool:
        """Return whether this task suits the request, if no task before it in the registry does."""

    @property
    def assumption(self) -> str:
        """What `matches_dataset` assumed and which `--task` overrides it, or "" if the evidence was clear."""
        return ""

    @abstractmethod
    def get_defaults(self) -> Preset:
        """Return the default values for the request, whether or not `matches_dataset` is true."""

    @classmethod
    def fit(cls, context: TrainingContext) -> TrainingResult:
        """Return an uncalibrated classifier on the frozen backbone of `context`."""
        return train_frozen(context)

    @classmethod
    def get_threshold_policy(cls, context: TrainingContext, result: TrainingResult) -> ThresholdPolicy:
        """Return the policy that sets the unknown threshold of `result`, which `fit` returned for `context`."""
        return ThresholdPolicy(context.config.accept, estimate=ONE_SHOT_THRESHOLD)

    @classmethod
    def create_report_grids(cls, images: ImageSet) -> list[ImageGrid]:
        """Return the grids that the report shows for the training `images`, in addition to the synthetic samples."""
        return []
