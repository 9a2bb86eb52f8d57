"""The input and the output of a training method."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from toughen.models.classifier import Classifier
from toughen.models.heads.prototype_head import ClosedFormHead
from toughen.ood.calibration import HeldOutPredictions
from toughen.training.config import RunConfig
from toughen.training.feature_extraction import FeatureCache
from toughen.training.head_fitting import FeatureTable
from toughen.training.run_records import TrainingLog
from toughen.training.training_data import TrainingData


@dataclass(frozen=True)
class TrainingContext:
    """Everything that one training run uses.

    Attributes:
        data: The decoded images.
        config: The resolved config.
        cache: The frozen backbone with its cached features, or None if `config.freeze` is False.
        checkpoint_path: The file in which gradient descent saves its state.
        log: The record of choices and warnings for the report.
    """

    data: TrainingData
    config: RunConfig
    cache: FeatureCache | None
    checkpoint_path: Path
    log: TrainingLog


class HeadFit(NamedTuple):
    """The `table` that a closed-form head was fitted to, and `fit`, which fits the same head to a subset of it."""

    table: FeatureTable
    fit: Callable[[FeatureTable], ClosedFormHead]


@dataclass(frozen=True)
class TrainingResult:
    """A classifier that is not yet calibrated.

    Attributes:
        classifier: The classifier.
        held_out: Its predictions on images that it was not fitted to, or None if there are no such images.
        held_out_indices: After cross-validation, the index of each row of `held_out` in train followed by val.
        head_fit: The inputs of the head, if the backbone is frozen.
    """

    classifier: Classifier
    held_out: HeldOutPredictions | None = None
    held_out_indices: Tensor | None = None
    head_fit: HeadFit | None = None
