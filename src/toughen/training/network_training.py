"""Training a network by gradient descent, from scratch or from pretrained weights."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from toughen.augment.orientation import compute_coarse_layouts, find_mirrored_classes
from toughen.datasets.image_reader import FileWarning
from toughen.datasets.image_set import ImageSet
from toughen.evaluation.label_issues import find_dataset_label_issues
from toughen.models.backbones.backbone import Backbone
from toughen.models.classifier import Classifier
from toughen.models.registry import create_linear_head, get_backbone_spec
from toughen.ood.calibration import MIN_THRESHOLD_SAMPLES, compute_acceptance_threshold
from toughen.ood.detector import Detector
from toughen.ood.model_adapter import compute_logits
from toughen.ood.statistics import MIN_REFERENCE_IMAGES
from toughen.runtime import distributed, seeds
from toughen.synthesis.config import Augmentation
from toughen.synthesis.loaders import BatchLoader
from toughen.synthesis.pipeline import SynthesisPipeline
from toughen.training.context import TrainingContext, TrainingResult
from toughen.training.head_fitting import FeatureTable, HeadConfig, fit_head
from toughen.training.loop import train_classifier
from toughen.training.run_records import TrainingLog
from toughen.training.thresholds import ThresholdPolicy, replace_val_predictions
from toughen.training.training_data import Split

WHITENING_PIXEL_COUNT = 2_000_000
REFERENCE_IMAGE_COUNT, MIN_REFERENCES_PER_CLASS = 5000, 20
MIRROR_CHECK_IMAGE_COUNT = 3000
FROZEN_CHECK_IMAGE_COUNT = 1000
THRESHOLD_VIEW_COUNT = 100
# Fine-tuning has failed if its accuracy is more than this below that of a head on the frozen backbone.
MAX_ACCURACY_DROP = 0.1
NEVER_LEARNED = "never learnt, so its label may be wrong"


def train_network(context: TrainingContext) -> TrainingResult:
    """Train the backbone and a linear head, and fit the unknown scores.

    Args:
        context: The run.

    Returns:
        The classifier and, in the main process, its predictions on the val images.
    """
    train, val = context.data.train, context.data.val
    classifier = _fit_network(context)
    if not distributed.is_main_process():
        return TrainingResult(classifier)
    if len(train) >= MIN_REFERENCE_IMAGES:
        references = select_reference_images(train.images)
        loader = zip(references.iter_batches(), references.get_label_batches(), strict=True)
        detector = Detector(classifier).fit(loader, val.images.sample(REFERENCE_IMAGE_COUNT).iter_batches())
        classifier.references = detector.references  # type: ignore[assignment]
    held_out = replace_val_predictions(None, classifier, val, is_user_val=context.data.has_user_val)
    if held_out:
        context.log.suspects = find_dataset_label_issues(val.images, held_out.logits)
    if context.config.pretrained:
        _compare_with_frozen_backbone(classifier, context)
    return TrainingResult(classifier, held_out)


def get_network_threshold_policy(context: TrainingContext, result: TrainingResult) -> ThresholdPolicy:
    """Return the threshold policy of a trained network.

    Args:
        context: The run.
        result: The output of `train_network`.

    Returns:
        The policy. With too few val images, its estimate is from `camera` views of the training images.
    """
    images, classifier, accept = context.data.train.images, result.classifier, context.config.accept
    if len(np.unique(context.data.val.groups)) >= MIN_THRESHOLD_SAMPLES:
        return ThresholdPolicy(accept)
    pipeline = SynthesisPipeline(images, Augmentation.parse("camera"), always=True)
    with seeds.seed_torch(0):
        indices = torch.randperm(max(THRESHOLD_VIEW_COUNT, len(images)))[:THRESHOLD_VIEW_COUNT] % len(images)
        scored = classifier.detector().score_batches(pipeline(chunk).images for chunk in indices.split(10))
    return ThresholdPolicy(accept, compute_acceptance_threshold(scored.scores[classifier.score], accept))


def select_reference_images(train_images: ImageSet) -> ImageSet:
    """Return the class-balanced sample of `train_images` to which the unknown scores are fitted."""
    class_count = len(train_images.classes)
    return train_images.sample_by_class(max(REFERENCE_IMAGE_COUNT, MIN_REFERENCES_PER_CLASS * class_count))


def _fit_network(context: TrainingContext) -> Classifier:
    data, config, log = context.data, context.config, context.log
    images, augmentation = data.train.images, config.effective_augmentation
    if config.is_default_augmentation and augmentation.base != "none":
        augmentation = _disable_unsafe_mirroring(augmentation, data.train, log)
    batch_size, step_count = config.compute_schedule(len(images))
    loader = BatchLoader(images, augmentation, batch_size, step_count, config.seed, data.backgrounds)
    log.record_choice(
        f"Training with {augmentation.name}, seed {config.seed}: {len(images):,} images at "
        f"{images.preprocessing.size} px, {step_count:,} steps."
    )
    if augmentation.uses_outlier_exposure and not loader.generates_ood:
        log.record_choice("The images have no canonical orientation, so rotated copies are not used as unknowns.")
    with seeds.seed_torch(config.seed):
        backbone = config.create_backbone()
        head = create_linear_head(backbone, len(images.classes), config.pretrained)
        if get_backbone_spec(config.model).needs_whitening:
            indices = torch.randperm(len(images))[: 1 + WHITENING_PIXEL_COUNT // images.preprocessing.size**2]
            backbone.network.fit_whitening(backbone.normalize(images.load_batch(indices) / 255))  # type: ignore[operator]
    classifier = Classifier(backbone, head, images.classes, images.preprocessing)
    train_classifier(classifier, loader, config.recipe, context.checkpoint_path, config.options.lr)
    # Test-time augmentation mirrors images, which is valid only if training did.
    trains_on_mirrors = augmentation.mirror and augmentation.base not in ("none", "camera")
    classifier.views = config.recipe.view_count if trains_on_mirrors else 1
    log.remarks += [FileWarning(images.get_path(index), NEVER_LEARNED) for index in loader.find_label_issues()]
    return classifier


def _disable_unsafe_mirroring(augmentation: Augmentation, train: Split, log: TrainingLog) -> Augmentation:
    images = train.sample_by_class(MIRROR_CHECK_IMAGE_COUNT).images
    layouts = torch.cat([compute_coarse_layouts(batch) for batch in images.iter_batches()])
    mirrored_labels = find_mirrored_classes(layouts, images.labels)
    if mirrored_labels is None:
        return augmentation
    first_class, second_class = (images.classes[label] for label in mirrored_labels)
    log.record_choice(f"No image is mirrored, since the mirror image of {first_class!r} resembles {second_class!r}.")
    return replace(augmentation, mirror=False)


def _compare_with_frozen_backbone(classifier: Classifier, context: TrainingContext) -> None:
    """Warn if fine-tuning reduced the accuracy. Without val images, a collapse still shows on the training images."""
    data, class_count = context.data, len(classifier.classes)
    train = data.train.sample_by_class(max(FROZEN_CHECK_IMAGE_COUNT, 2 * class_count))
    test_images = data.val.images.sample_by_class(FROZEN_CHECK_IMAGE_COUNT) if len(data.val) else train.images
    with seeds.seed_torch(0):
        backbone = context.config.create_backbone().to(distributed.get_device()).eval()
    indices, is_view = torch.arange(len(train)), torch.zeros(len(train), dtype=torch.bool)
    features, groups = _extract_features(backbone, train.images), torch.from_numpy(train.groups)
    table = FeatureTable(features, indices, train.images.labels, indices, indices, groups, is_view)
    head = fit_head(table, class_count, {"all": backbone.feature_dim}, HeadConfig({"all": 1}))
    frozen_accuracy = _compute_accuracy(head(_extract_features(backbone, test_images)), test_images)
    tuned_accuracy = _compute_accuracy(compute_logits(classifier, test_images.iter_batches()), test_images)
    if tuned_accuracy < frozen_accuracy - MAX_ACCURACY_DROP:
        split_name = "held-out" if len(data.val) else "training"
        context.log.record_warning(
            f"Fine-tuning did harm: its accuracy on {len(test_images):,} {split_name} images is {tuned_accuracy:.0%}, "
            f"and that of the frozen backbone is {frozen_accuracy:.0%}. Train with --freeze, a lower --lr or more "
            "--steps."
        )


@torch.no_grad()
def _extract_features(backbone: Backbone, images: ImageSet) -> Tensor:
    device = backbone.mean.device
    return torch.cat([backbone.extract_features(batch.to(device) / 255).cpu() for batch in images.iter_batches()])


def _compute_accuracy(logits: Tensor, images: ImageSet) -> float:
    return float((logits.argmax(dim=1) == images.labels).float().mean())
