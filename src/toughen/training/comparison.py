"""Resolve and validate the configuration that all variants of `toughen compare` share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from toughen.core.errors import ToughenError
from toughen.datasets.index import DatasetIndex
from toughen.datasets.splits import NEVER_SCORED, assign_folds
from toughen.ood.scores import LOGIT_SCORES
from toughen.ood.statistics import MIN_REFERENCE_IMAGES
from toughen.synthesis.config import Augmentation
from toughen.synthesis.parameters import format_variant_name
from toughen.synthesis.pipeline import SynthesisPipeline
from toughen.training.config import RunConfig
from toughen.training.config_resolution import resolve_config
from toughen.training.options import TrainOptions
from toughen.training.training_data import TrainingData

# An audit runs the model on modified images, which cross-validation cannot do.
AUDIT_HOLDOUT_FRACTION = 0.2


def parse_variants(augment: Sequence[str | Augmentation]) -> list[Augmentation]:
    """Parse the augmentations to compare.

    Args:
        augment: An `--augment` name or a parsed augmentation for each variant.

    Returns:
        The augmentations in the given order, without those that repeat both the name and the parameters of another.

    Raises:
        ToughenError: If a name is invalid, or there are fewer than two distinct names.
    """
    requested = augment if isinstance(augment, Iterable) and not isinstance(augment, str) else [augment]
    augmentation_by_name = {format_variant_name(variant): variant for variant in map(Augmentation.parse, requested)}
    if len(augmentation_by_name) < 2:
        raise ToughenError(
            f"compare needs at least two different augmentations, got {len(augmentation_by_name)}. "
            "Repeat the option, as in --augment standard --augment rfc."
        )
    return list(augmentation_by_name.values())


def resolve_shared_config(
    options: TrainOptions, dataset_index: DatasetIndex, augmentations: list[Augmentation], audit: bool
) -> RunConfig:
    """Resolve one configuration for all variants.

    Args:
        options: The user's options.
        dataset_index: The files of each split.
        augmentations: The augmentation of each variant.
        audit: Whether the models will be audited, which needs a holdout if there is no val or test split.

    Returns:
        The configuration, to which `RunConfig.with_variant` adds an augmentation and a seed.
    """
    config = resolve_config(options, dataset_index, augmentations)
    if not config.freeze:
        return config
    holdout = options.holdout
    if audit and not dataset_index.evaluation_splits and holdout is None:
        holdout = AUDIT_HOLDOUT_FRACTION
    # An explicit freeze=True disables the auxiliary network. In only some variants it would confound the comparison.
    return replace(config, options=replace(options, freeze=True, holdout=holdout))


def validate_variants(
    data: TrainingData, config: RunConfig, augmentations: list[Augmentation], score: str | None, audit: bool
) -> None:
    """Check that every variant can be trained and evaluated, before the first one trains for hours.

    Args:
        data: The decoded splits.
        config: The shared configuration.
        augmentations: The augmentation of each variant.
        score: The name of the requested OOD score.
        audit: Whether the models will be audited, which rules out cross-validation.

    Raises:
        ToughenError: If there are no images to evaluate on, an augmentation cannot be applied to the training images,
            or there are too few of them for `score`.
    """
    can_cross_validate = (
        config.freeze and not audit and (assign_folds(data.train.images, data.train.groups) != NEVER_SCORED).any()
    )
    if not (data.test or data.val or can_cross_validate):
        raise ToughenError(
            f"{len(data.train)} training images are too few to hold some out for testing. Add a test/ directory."
        )
    for augmentation in augmentations:
        SynthesisPipeline(data.train.images, augmentation)  # The constructor validates the images.
    if not config.freeze and score not in (None, *LOGIT_SCORES) and len(data.train) < MIN_REFERENCE_IMAGES:
        raise ToughenError(
            f"The {score} score needs {MIN_REFERENCE_IMAGES} training images, got {len(data.train)}. "
            "Choose another --score."
        )
