"""Combines a head on a frozen backbone with a network that is trained on renders, and with keypoints.

Each source is used only where it is reliable, and none needs real images. The network is used for drawings and meshes,
whose renders show all that there is to the object, with a weight from both models' calibration on new renders.
Keypoints add nothing unless they agree with one homography.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.datasets.image_set import ImageSet
from toughen.inference.keypoints import KeypointVerifier, VerificationRule
from toughen.models.backbones.backbone import EnsembleBackbone
from toughen.models.backbones.frozen_backbone import MAIN_BLOCK, PATCHES_BLOCK, TEXTURE_BLOCK
from toughen.models.classifier import Classifier
from toughen.models.heads.prototype_head import EnsembleHead
from toughen.ood.calibration import MIN_NETWORK_TEMPERATURE, MIN_THRESHOLD_SAMPLES, HeldOutPredictions, fit_temperature
from toughen.ood.model_adapter import compute_logits
from toughen.ood.scores import compute_softmax_score
from toughen.synthesis.render_loader import SceneRenderer
from toughen.training.context import TrainingContext, TrainingResult
from toughen.training.frozen_training import train_frozen
from toughen.training.model_selection import select_significantly_best
from toughen.training.render_network import train_render_network
from toughen.training.render_validation import (
    RenderValidation,
    ThresholdRule,
    compute_unrelated_score,
    estimate_threshold,
    validate_on_renders,
)
from toughen.training.run_records import TrainingLog
from toughen.training.training_data import TrainingData

# Candidate multiples of the network's default weight, which are compared on real images. The first is the default.
WEIGHT_FACTORS = (1.0, 0.0, 0.3, 3.0, 10.0)
# The shapes on which a network that is trained on renders is reliable, and the fraction of classes that must have one.
NETWORK_SHAPES = {"flat": 1.0, "scan": 1.0}
MIN_NETWORK_CLASS_FRACTION = 0.25
# The pooled feature says what a drawing depicts. Earlier layers keep the strokes that tell symbols apart.
DRAWING_BLOCKS = {MAIN_BLOCK: 1.0, PATCHES_BLOCK: 0.5, TEXTURE_BLOCK: 1.0}
MAX_KEYPOINT_TEMPLATES_PER_CLASS = 4
# Keypoints are matched if the unknown score exceeds a typical render's, or is within this distance of the threshold.
SCORE_DOUBT = 0.25
# Real images are harder than renders, so their temperature is this multiple of that of renders.
REAL_TEMPERATURE_FACTOR = 1.3


def train_ensemble(context: TrainingContext) -> TrainingResult:
    """Fit a head to the frozen backbone, and add the auxiliary network and the keypoints where they apply.

    Args:
        context: The run. Its augmentation renders objects.

    Returns:
        The combined classifier. If there are enough real held-out images, the held-out predictions are restricted to
        them. Otherwise the classifier has a threshold that is estimated from renders.
    """
    config, images = context.config, context.data.train.images
    renderer = SceneRenderer(images, context.data.backgrounds, config.augmentation.ranges)
    result = train_frozen(_select_default_head(context, renderer), views_require_subject=True)
    head_fit = result.head_fit
    assert head_fit
    is_real = find_real_images(context, result)
    if is_real is not None and result.held_out and result.held_out_indices is not None:
        result = replace(
            result, held_out=result.held_out.select_rows(is_real), held_out_indices=result.held_out_indices[is_real]
        )
    is_mesh_render = torch.from_numpy(~images.entries["is_real"])[head_fit.table.image_indices]
    validation = validate_on_renders(head_fit, head_fit.table.is_view | is_mesh_render)
    if _should_train_network(context, renderer):
        result, validation = _add_network(context, result, renderer, validation, has_real_images=is_real is not None)
    classifier = result.classifier
    classifier.set_temperature(REAL_TEMPERATURE_FACTOR * validation.temperature)
    confident_score = float(validation.known_scores.median())
    if is_real is None:
        unrelated_score = compute_unrelated_score(classifier, renderer)
        threshold, offsets = estimate_threshold(validation, unrelated_score, renderer, config.accept, ThresholdRule())
        classifier.threshold = threshold
        classifier.head.register_buffer("score_offsets", offsets.to(classifier.device))
        confident_score = min(confident_score + float(offsets.max()), threshold - SCORE_DOUBT)
    classifier.keypoints = _create_verifier(images, VerificationRule(confident_score=confident_score))
    if classifier.keypoints:
        context.log.record_choice("Keypoints of the templates are matched with the images that leave doubt.")
    # A held-out template would match its own keypoints.
    return result if is_real is None else _verify_held_out(result, context.data)


def find_real_images(context: TrainingContext, result: TrainingResult) -> Tensor | None:
    """Find the held-out images that are not templates.

    Args:
        context: The run.
        result: A cross-validated classifier.

    Returns:
        A mask over the rows of `result.held_out`, or None if they contain too few real images to set a threshold.
    """
    if not result.held_out:
        return None
    data = context.data
    is_real_image = np.concatenate([~data.train.images.entries["has_subject"], np.ones(len(data.val), bool)])
    is_real = torch.from_numpy(is_real_image)[result.held_out_indices]
    return is_real if len(result.held_out.groups[is_real].unique()) >= MIN_THRESHOLD_SAMPLES else None


def _select_default_head(context: TrainingContext, renderer: SceneRenderer) -> TrainingContext:
    """Return `context`, with `DRAWING_BLOCKS` in its default head if most classes are drawings."""
    if renderer.average_by_class({"flat": 1.0}).mean() <= 0.5:
        return context
    preset = context.config.preset
    default, *others = preset.head_candidates
    preset = replace(preset, head_candidates=(replace(default, block_weights=DRAWING_BLOCKS), *others))
    return replace(context, config=replace(context.config, preset=preset))


def _should_train_network(context: TrainingContext, renderer: SceneRenderer) -> bool:
    config = context.config
    has_every_class = len(renderer.labels.unique()) == len(renderer.classes)
    if config.options.freeze or not has_every_class:
        return False
    return bool(renderer.average_by_class(NETWORK_SHAPES).mean() >= MIN_NETWORK_CLASS_FRACTION)


def _add_network(
    context: TrainingContext,
    result: TrainingResult,
    renderer: SceneRenderer,
    validation: RenderValidation,
    has_real_images: bool,
) -> tuple[TrainingResult, RenderValidation]:
    """Return `result` and `validation` for the ensemble, or as they are if the network does not help on real images."""
    config, frozen, held_out = context.config.preset.render_network, result.classifier, result.held_out
    trained = train_render_network(context, renderer)
    network = trained.classifier
    renders, labels = renderer.render_evenly(
        torch.arange(len(renderer.subjects)), config.validation_render_count, context.config.seed, config.image_size
    )
    render_logits = compute_logits(network, [renders])
    network_temperature = fit_temperature(render_logits, labels, min_temperature=MIN_NETWORK_TEMPERATURE)
    # Each model's logits are divided by its own temperature, so the less accurate one has less say.
    logit_weight = config.logit_weight * validation.temperature / network_temperature
    shape_fractions = renderer.average_by_class(NETWORK_SHAPES)
    class_weights = logit_weight * shape_fractions.clamp(min=shape_fractions.mean())
    score_weights, factor = torch.tensor([1, config.score_weight]), 1.0

    if held_out and result.held_out_indices is not None:
        network_logits = _compute_network_logits(network, context.data, result.held_out_indices)
        weighted_logits = EnsembleHead.average_class_values(held_out.logits, class_weights) * network_logits
        if has_real_images:
            factor, logits = _select_weight_factor(held_out, weighted_logits, context.log)
        else:
            logits = held_out.logits + weighted_logits
        if factor == 0:
            return replace(result, held_out=replace(held_out, logits=logits)), validation
        scores = score_weights @ torch.stack([held_out.scores["combined"], compute_softmax_score(network_logits)])
        held_out = replace(held_out, logits=logits, scores=held_out.scores | {"combined": scores})

    tensors = {
        "logit_weights": torch.tensor([1, factor]),
        "score_weights": score_weights,
        "class_weights": class_weights,
        "template_digests": trained.template_digests,
        "is_fine_tuned": trained.is_fine_tuned,
    }
    head = EnsembleHead(frozen.head.state_dict() | tensors)
    backbone = EnsembleBackbone(frozen.backbone, network.backbone, network.head)  # type: ignore[arg-type]
    classifier = Classifier(backbone, head, frozen.classes, frozen.preprocessing).to(network.device).eval()
    # The two models scored different renders, so each of the head's scores gets the network's typical score.
    network_score = config.score_weight * compute_softmax_score(render_logits).mean()
    # The two models' errors are correlated, so the sum of their calibrated logits would be overconfident.
    temperature = validation.temperature * (1 + factor * config.logit_weight) ** 0.5
    validation = RenderValidation(
        temperature, validation.known_scores + network_score, validation.lookalike_scores + network_score
    )
    return replace(result, classifier=classifier, held_out=held_out), validation


def _create_verifier(images: ImageSet, rule: VerificationRule) -> KeypointVerifier | None:
    """Return a verifier of the templates among `images`. A mesh has no keypoints."""
    templates = images.select(images.entries["has_subject"] & images.entries["is_real"])
    templates = templates.sample_by_class(MAX_KEYPOINT_TEMPLATES_PER_CLASS * len(images.classes))
    template_images = [templates.get_subject(index).image for index in range(len(templates))]
    return KeypointVerifier.from_templates(template_images, templates.labels.tolist(), rule)


def _verify_held_out(result: TrainingResult, data: TrainingData) -> TrainingResult:
    classifier, held_out = result.classifier, result.held_out
    assert held_out
    assert result.held_out_indices is not None
    scored = held_out.apply_temperature(classifier.temperature)
    verified = classifier.verify_keypoints(scored, _iter_batches(data, result.held_out_indices))
    scores = held_out.scores | {"combined": verified.scores["combined"]}
    return replace(result, held_out=replace(held_out, logits=verified.logits * classifier.temperature, scores=scores))


def _iter_batches(data: TrainingData, image_indices: Tensor) -> Iterator[Tensor]:
    """Yield batches of the images at the sorted `image_indices`, which count train followed by val."""
    is_train = image_indices < len(data.train)
    yield from data.train.images.select(image_indices[is_train].numpy()).iter_batches()
    yield from data.val.images.select((image_indices[~is_train] - len(data.train)).numpy()).iter_batches()


def _compute_network_logits(network: Classifier, data: TrainingData, image_indices: Tensor) -> Tensor:
    """Return the logits on images at the frozen backbone's size, which is how the ensemble passes them."""

    def classify(batch: Tensor) -> Tensor:
        return network.head(network.backbone.extract_features(batch.to(network.device)))

    return compute_logits(classify, _iter_batches(data, image_indices))


def _select_weight_factor(
    held_out: HeldOutPredictions, weighted_logits: Tensor, log: TrainingLog
) -> tuple[float, Tensor]:
    """Return the best of WEIGHT_FACTORS, and the logits of each half of the images with the other half's best."""
    labels = held_out.labels
    candidate_logits = torch.stack([held_out.logits + factor * weighted_logits for factor in WEIGHT_FACTORS])
    temperatures = torch.tensor([fit_temperature(logits, labels) for logits in candidate_logits])
    candidate_logits = candidate_logits / temperatures[:, None, None]
    losses = torch.stack([cross_entropy(logits, labels, reduction="none") for logits in candidate_logits])
    accuracies = (candidate_logits.argmax(dim=2) == labels).float().mean(dim=1)
    best_index = select_significantly_best(losses)

    message = f"On {len(labels):,} real images the frozen backbone gets {accuracies[WEIGHT_FACTORS.index(0)]:.1%}"
    if WEIGHT_FACTORS[best_index]:
        log.record_choice(f"{message}, and the ensemble {accuracies[best_index]:.1%}.")
    else:
        log.record_choice(f"{message}. The auxiliary network adds nothing, so it is removed.")
    halves = held_out.groups.unique(return_inverse=True)[1] % 2
    best_index_by_half = torch.tensor([select_significantly_best(losses[:, halves != half]) for half in (0, 1)])
    logits = candidate_logits[best_index_by_half[halves], torch.arange(len(labels))]
    return WEIGHT_FACTORS[best_index], logits * temperatures[best_index]
