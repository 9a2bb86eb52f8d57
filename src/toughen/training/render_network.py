"""The auxiliary network, which is trained on renders only. An update fine-tunes the run's network for new classes."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from toughen.core.errors import ToughenError
from toughen.models.classifier import Classifier
from toughen.models.registry import create_backbone, create_linear_head
from toughen.models.serialization import is_finished
from toughen.runs.file_names import WEIGHTS_FILE
from toughen.runtime import distributed, seeds
from toughen.runtime.image_tensors import Preprocessing
from toughen.runtime.tensor_files import load_tensors, select_by_prefix
from toughen.synthesis.render_loader import RenderBatchLoader, SceneRenderer
from toughen.training.context import TrainingContext
from toughen.training.loop import train_classifier
from toughen.training.recipes import get_recipe

WHITENING_BATCH_COUNT = 4
# The network is trained from scratch once more than this fraction of its classes would come from fine-tuning.
MAX_FINE_TUNED_FRACTION = 0.25
FINE_TUNING_LR_FACTOR = 0.3
# In fine-tuning, a new class is sampled this many times as often as an existing one.
NEW_CLASS_WEIGHT = 4.0
IMPRINTING_RENDER_COUNT = 32


class RenderNetwork(NamedTuple):
    """A trained network, with what the next update needs. The ensemble's head stores the two tensors by these names.

    Attributes:
        classifier: The network.
        template_digests: A hash of the templates of each class, int64 (class count,).
        is_fine_tuned: Whether each class was added after the last training from scratch, (class count,).
    """

    classifier: Classifier
    template_digests: Tensor
    is_fine_tuned: Tensor


def train_render_network(context: TrainingContext, renderer: SceneRenderer) -> RenderNetwork:
    """Train the network from scratch, or adapt that of the run that is being updated.

    Args:
        context: The run.
        renderer: The source of labeled renders. It has a subject of every class.

    Returns:
        The trained network.
    """
    config = context.config.preset.render_network
    with seeds.seed_torch(context.config.seed):
        backbone = create_backbone(config.model, config.image_size)
        head = create_linear_head(backbone, len(renderer.classes))
    network = Classifier(backbone, head, renderer.classes, Preprocessing(config.image_size))
    digests = _compute_template_digests(context)
    if updated := _update_stored_network(context, renderer, network, digests):
        return updated

    min_steps, max_steps = config.step_limits
    step_count = min(max(config.steps_per_class * len(renderer.classes), min_steps), max_steps)
    context.log.record_choice(
        f"Auxiliary network: {config.model}, trained on renders at {config.image_size} px for {step_count:,} steps."
    )
    loader = _create_loader(context, renderer, torch.ones(len(digests)), step_count)
    with seeds.seed_torch(context.config.seed):
        images = torch.cat([loader.get_batch(step)[0] for step in range(WHITENING_BATCH_COUNT)])
        backbone.network.fit_whitening(backbone.normalize(images / 255))  # type: ignore[operator]
    train_classifier(network, loader, get_recipe(config.model, pretrained=False), context.checkpoint_path)
    return RenderNetwork(network, digests, torch.zeros(len(digests), dtype=torch.bool))


def _compute_template_digests(context: TrainingContext) -> Tensor:
    """Return a hash for each class of the pixels from which its renders are made."""
    images, backgrounds = context.data.train.images, context.data.backgrounds
    entries = images.entries[images.entries["has_subject"]]
    digests = np.full(len(images.classes), int(backgrounds.content_hash, 16) if backgrounds else 0, np.uint64)
    np.add.at(digests, entries["label"], entries["digest"])
    return torch.from_numpy(digests.view(np.int64))


def _read_stored_weights(context: TrainingContext) -> dict[str, Tensor]:
    """Return the weights of the run that is being updated, or none if there is no such run or it is damaged."""
    run_directory = context.checkpoint_path.parent
    if is_finished(run_directory):
        with suppress(ToughenError):
            return load_tensors(run_directory / WEIGHTS_FILE, "")
    return {}


def _update_stored_network(
    context: TrainingContext, renderer: SceneRenderer, network: Classifier, digests: Tensor
) -> RenderNetwork | None:
    """Load the stored weights into `network` and fine-tune them. Return None if it must be trained from scratch."""
    stored = _read_stored_weights(context)
    # The main process replaces the stored weights when it finishes.
    distributed.wait_at_barrier()
    if "head.template_digests" not in stored:
        return None
    is_known, stored_rows = (digests[:, None] == stored["head.template_digests"]).max(dim=1)
    is_fine_tuned = ~is_known | stored["head.is_fine_tuned"][stored_rows]
    if not is_known.all() and is_fine_tuned.sum() > MAX_FINE_TUNED_FRACTION * len(digests):
        return None
    network.backbone.load_state_dict(select_by_prefix(stored, "backbone.trained."))
    network.head.load_state_dict({"weight": stored["backbone.trained_head.weight"][stored_rows]})
    network.to(distributed.get_device()).eval()
    if is_known.all():
        context.log.record_choice("Auxiliary network: kept, since no template was added.")
        return RenderNetwork(network, digests, is_fine_tuned)

    config, new_count = context.config.preset.render_network, int((~is_known).sum())
    step_count = config.fine_tuning_steps + config.steps_per_class * (new_count - 1)
    context.log.record_choice(f"Auxiliary network: fine-tuned on renders for {step_count:,} steps.")
    _imprint_classes(network, renderer, is_known)
    recipe = get_recipe(config.model, pretrained=False)
    train_classifier(
        network,
        _create_loader(context, renderer, torch.where(is_known, 1, NEW_CLASS_WEIGHT), step_count),
        replace(recipe, compute_lr_factor=lambda progress: FINE_TUNING_LR_FACTOR * recipe.compute_lr_factor(progress)),
        context.checkpoint_path,
    )
    return RenderNetwork(network, digests, is_fine_tuned)


@torch.no_grad()
def _imprint_classes(network: Classifier, renderer: SceneRenderer, is_known: Tensor) -> None:
    """Point each new class's weights at its mean feature.

    Qi, Brown and Lowe, "Low-Shot Learning with Imprinted Weights".
    """

    def compute_mean_feature(is_selected: Tensor) -> Tensor:
        subject_indices = is_selected[renderer.labels].nonzero()[:, 0]
        images = renderer.render_evenly(subject_indices, IMPRINTING_RENDER_COUNT, 0, network.preprocessing.size)[0]
        return network.backbone.extract_features(images.to(network.device) / 255).mean(dim=0)

    weight = network.head.get_parameter("weight")
    known_weights, known_mean = weight[is_known], compute_mean_feature(is_known)
    center = known_weights.mean(dim=0)
    radius = (known_weights - center).norm(dim=1).mean()
    for label in (~is_known).nonzero()[:, 0].tolist():
        direction = compute_mean_feature(torch.arange(len(weight)) == label) - known_mean
        weight[label] = center + radius * direction / direction.norm().clamp(min=1e-6)


def _create_loader(
    context: TrainingContext, renderer: SceneRenderer, class_weights: Tensor, step_count: int
) -> RenderBatchLoader:
    config = context.config.preset.render_network
    return RenderBatchLoader(
        renderer,
        (class_weights / renderer.labels.bincount())[renderer.labels].tolist(),
        config.image_size,
        get_recipe(config.model, pretrained=False).batch_size,
        step_count,
        context.config.seed,
        config.repeat_count,
        config.ood_fraction,
    )
