"""Training on a frozen backbone: embed each image and view once, select a head, cross-validate it, and fit it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from toughen.core.progress import logger
from toughen.datasets.image_set import ImageSet, compute_round_robin_order
from toughen.datasets.splits import FOLD_COUNT, NEVER_SCORED, assign_folds
from toughen.evaluation.label_issues import find_dataset_label_issues
from toughen.models.classifier import Classifier
from toughen.models.heads.prototype_head import ClosedFormHead
from toughen.ood.calibration import HeldOutPredictions
from toughen.synthesis.pipeline import SynthesisPipeline
from toughen.training.config import RunConfig
from toughen.training.context import HeadFit, TrainingContext, TrainingResult
from toughen.training.feature_extraction import FeatureCache
from toughen.training.head_fitting import FeatureTable, HeadConfig, fit_head
from toughen.training.label_errors import exclude_images, find_faceless_images, find_misfiled_images
from toughen.training.model_selection import CrossValidator, HeadFitter, SelectionResult, select_head_config
from toughen.training.presets import Preset
from toughen.training.training_data import TrainingData

# The temperature when no image can be held out: the median of those fitted on validation tasks.
DEFAULT_TEMPERATURE = 0.08
NOT_TRAINED_ON = "resembles no class, so it is not trained on. If its label is right, add similar images"

HeadFactory = Callable[[FeatureTable, int, Mapping[str, int], HeadConfig], ClosedFormHead]


def train_frozen(
    context: TrainingContext, head_factory: HeadFactory = fit_head, views_require_subject: bool = False
) -> TrainingResult:
    """Fit a head to the features of the frozen backbone.

    Args:
        context: The run. Its `cache` must be set.
        head_factory: Fits a head, given the features, the class count, the feature blocks and a `HeadConfig`.
        views_require_subject: Whether only images with a subject to render get views, if any image has one.

    Returns:
        The classifier and its cross-validated predictions.
    """
    data, config, cache = context.data, context.config, context.cache
    assert cache is not None
    images, feature_blocks = data.train.images, cache.backbone.feature_blocks
    validator = _embed_dataset(context, cache, views_require_subject)

    def fit(table: FeatureTable, head_config: HeadConfig) -> ClosedFormHead:
        return head_factory(table, len(images.classes), feature_blocks, head_config)

    candidates = _list_head_candidates(config, feature_blocks, has_views=bool(validator.table.is_view.any()))
    selection = select_head_config(validator, fit, candidates)
    head_config = candidates[selection.best_index if selection else 0]
    context.log.record_choice(f"Head: {head_config}. {_describe_selection(selection, len(candidates))}")

    fit_with_faces = exclude_images(fit, find_faceless_images(images, len(validator.is_val)))
    is_eligible = ~validator.is_val
    if views_require_subject:
        # A template is unlike the real images of its class, and is never wrong for that reason.
        is_eligible[: len(images)] &= torch.from_numpy(~images.entries["has_subject"])
    is_misfiled = find_misfiled_images(validator, fit_with_faces, head_config, is_eligible)
    misfiled_paths = [images.get_path(index) for index in is_misfiled.nonzero()[:, 0].tolist()]
    context.log.record_file_warnings(misfiled_paths, NOT_TRAINED_ON)
    fit_without_misfiled = exclude_images(fit_with_faces, is_misfiled)

    table = validator.table.select_images(~validator.is_val)
    head = fit_without_misfiled(table, head_config)
    classifier = Classifier(cache.backbone, head, images.classes, images.preprocessing)
    classifier.to(cache.backbone.mean.device).eval().set_temperature(DEFAULT_TEMPERATURE)
    image_indices, held_out = _cross_validate(validator, data, fit_without_misfiled, candidates, selection)
    if held_out:
        is_train = ~validator.is_val[image_indices]
        scored_images = images.select(image_indices[is_train].numpy())
        context.log.suspects = find_dataset_label_issues(scored_images, held_out.logits[is_train])
    head_fit = HeadFit(table, lambda rows: fit_without_misfiled(rows, head_config))
    return TrainingResult(classifier, held_out, image_indices, head_fit)


def compute_view_counts(images: ImageSet, preset: Preset, views_require_subject: bool = False) -> np.ndarray:
    """Distribute the preset's view budget.

    Images of small classes get more views. In a data set that is much larger than the budget, only some get one.

    Args:
        images: The training images.
        preset: The budget and its limits.
        views_require_subject: As in `train_frozen`.

    Returns:
        The number of views of each image.
    """
    has_subject = images.entries["has_subject"]
    if views_require_subject and has_subject.any():
        view_counts = np.zeros(len(images), int)
        # A mesh is in `images` as renders already.
        is_template = has_subject & images.entries["is_real"]
        if is_template.any():
            view_counts[is_template] = compute_view_counts(images.select(is_template), preset)
        return view_counts
    labels = images.entries["label"]
    budget_per_image = round(preset.view_budget / len(images))
    if budget_per_image == 0:
        selected_indices = compute_round_robin_order(labels, images.entries["digest"])[: preset.view_budget // 4]
        return np.bincount(selected_indices, minlength=len(images))
    class_sizes = np.bincount(labels)[labels]
    return np.minimum((preset.views_per_class // class_sizes).clip(*preset.views_per_image), budget_per_image)


def _embed_dataset(context: TrainingContext, cache: FeatureCache, views_require_subject: bool) -> CrossValidator:
    """Return the features of the train images, the val images and the views, in that order, with their folds."""
    data, config = context.data, context.config
    train, val, augmentation = data.train, data.val, config.augmentation
    if augmentation.name == "none":
        view_counts = np.zeros(len(train), int)
    else:
        view_counts = compute_view_counts(train.images, config.preset, views_require_subject)
    source_indices = np.repeat(np.arange(len(train)), view_counts)
    view_indices = np.arange(len(source_indices)) - np.searchsorted(source_indices, source_indices)
    message = f"Features of {len(train):,} images at {cache.backbone.architecture.input_size} px"
    if len(source_indices):
        message += f", and {len(source_indices):,} synthetic views of them from {augmentation.name}"
    context.log.record_choice(f"{message}.")

    pipeline = SynthesisPipeline(train.images, augmentation, always=True, backgrounds=data.backgrounds)
    image_features = [cache.embed_images(train.images), cache.embed_images(val.images, "Embedding val images")]
    view_features, mix_source_digests = cache.embed_views(pipeline, source_indices, view_indices, config.seed)
    image_count = len(train) + len(val)
    if cache.computed_count < image_count + len(source_indices):
        logger.info(f"Embedded {cache.computed_count:,} of them. The others were cached.")

    digests = train.images.entries["digest"].view(np.int64).tolist()
    index_by_digest = {digest: index for index, digest in enumerate(digests)}
    mix_source_indices = [
        index_by_digest.get(digest, source_index)
        for digest, source_index in zip(mix_source_digests.tolist(), source_indices.tolist(), strict=True)
    ]
    image_indices = torch.cat([torch.arange(image_count), torch.from_numpy(source_indices)])
    labels = torch.cat([train.images.labels, val.images.labels])
    groups = torch.from_numpy(np.concatenate([train.groups, val.groups + train.groups.max() + 1]))
    row_indices = torch.arange(len(image_indices))
    table = FeatureTable(
        features=torch.cat([*image_features, view_features]),
        row_indices=row_indices,
        labels=labels[image_indices],
        image_indices=image_indices,
        mix_source_indices=torch.cat([torch.arange(image_count), torch.tensor(mix_source_indices, dtype=torch.int64)]),
        groups=groups[image_indices],
        is_view=row_indices >= image_count,
    )
    folds = np.concatenate([assign_folds(train.images, train.groups), val.groups % FOLD_COUNT])
    return CrossValidator(table, torch.from_numpy(folds), torch.arange(image_count) >= len(train))


def _list_head_candidates(config: RunConfig, feature_blocks: Mapping[str, int], has_views: bool) -> list[HeadConfig]:
    """Return the preset's heads, restricted to `feature_blocks`. Views that the user requested are always used."""
    candidates = []
    for candidate in config.preset.head_candidates:
        if has_views and not candidate.view_weight and not config.is_default_augmentation:
            continue
        block_weights = {name: weight for name, weight in candidate.block_weights.items() if name in feature_blocks}
        candidate = replace(candidate, block_weights=block_weights)
        if not has_views:
            candidate = replace(candidate, view_weight=0, invariance=0)
        if candidate not in candidates:
            candidates.append(candidate)
    if config.upscaled_size:
        # Views remove detail from small images, so a head without views comes first and is the default.
        candidates.sort(key=lambda candidate: candidate.view_weight > 0)
    return candidates


def _describe_selection(selection: SelectionResult | None, candidate_count: int) -> str:
    if candidate_count == 1:
        return "It is the default."
    if selection is None:
        return "It is the default, since no image can be held out to compare others on."
    if selection.best_index == 0:
        return f"None of {candidate_count - 1} others was significantly better on held-out images."
    return (
        f"It was the best of {candidate_count} on held-out images: {selection.accuracies[selection.best_index]:.1%} "
        f"correct, against {selection.accuracies[0]:.1%} for the default."
    )


def _cross_validate(
    validator: CrossValidator,
    data: TrainingData,
    fit: HeadFitter,
    candidates: list[HeadConfig],
    selection: SelectionResult | None,
) -> tuple[Tensor, HeldOutPredictions | None]:
    """Return the indices of the images that can be held out, and their out-of-fold predictions."""
    table, best_index = validator.table, selection.best_index if selection else 0
    folds = validator.folds[table.image_indices].where(~table.is_view, NEVER_SCORED)
    predictions = validator.predict(fit, candidates[best_index], folds != NEVER_SCORED)
    if predictions is None:
        return torch.zeros(0, dtype=torch.int64), None
    image_indices, (logits, scores) = predictions
    if selection:
        # Each fold is scored with the head that the other folds select, so that selection does not bias the accuracy.
        for fold, candidate_index in enumerate(selection.best_index_by_fold):
            if candidate_index == best_index:
                continue
            fold_predictions = validator.predict(fit, candidates[candidate_index], folds == fold)
            if fold_predictions:
                fold_indices, output = fold_predictions
                scale = selection.temperatures[best_index] / selection.temperatures[candidate_index]
                logits[torch.searchsorted(image_indices, fold_indices)] = output.logits * scale
    digests = np.concatenate([split.images.entries["digest"] for split in (data.train, data.val)]).view(np.int64)
    lacks_face = np.concatenate([split.images.entries["lacks_face"] for split in (data.train, data.val)])
    images = data.train.images
    is_rejected = images.preprocessing.find_rejected(
        lacks_face[image_indices.numpy()], logits.argmax(dim=1).numpy(), images.classes
    )
    return image_indices, HeldOutPredictions(
        logits=logits,
        scores=dict(sorted(scores.items())),
        labels=table.labels[image_indices],
        groups=table.groups[image_indices],
        digests=torch.from_numpy(digests)[image_indices],
        is_val=(validator.is_val & data.has_user_val)[image_indices],
        is_rejected=torch.from_numpy(is_rejected),
    )
