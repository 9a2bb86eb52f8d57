"""Training on people together with classes that have no face, such as "nobody" or a pet.

A face network maps every image without a face to nearly the same embedding, so a general network is added for them.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from toughen.datasets.image_set import compute_round_robin_order
from toughen.models.backbones.frozen_backbone import FrozenBackbone
from toughen.models.backbones.paired_backbone import PairedBackbone
from toughen.models.heads.person_head import DEFAULT_THRESHOLD
from toughen.models.heads.prototype_head import ClosedFormHead
from toughen.models.heads.routing_head import GENERAL_SCORE_SCALE, RoutingHead
from toughen.models.registry import create_backbone
from toughen.ood.calibration import MIN_THRESHOLD_SAMPLES, compute_acceptance_threshold
from toughen.runtime import seeds
from toughen.training.config import RunConfig
from toughen.training.context import TrainingContext, TrainingResult
from toughen.training.frozen_training import train_frozen
from toughen.training.head_fitting import FeatureTable, HeadConfig, fit_head
from toughen.training.person_fitting import create_person_head_factory
from toughen.training.presets import DINOV2_SMALL, HEAD_CANDIDATES
from toughen.training.tasks.task import ONE_SHOT_THRESHOLD

GENERAL_INPUT_SIZE = 140
# The number of faces and renders from which the general head learns what a face is.
MAX_FACE_ROWS = 200
# Held-out images may raise the general head's threshold from ONE_SHOT_THRESHOLD to this, which rejects most unrelated
# images still.
MAX_GENERAL_THRESHOLD = 1.7


def adapt_backbone(backbone: FrozenBackbone, config: RunConfig) -> FrozenBackbone:
    """Return `backbone` with a general network if `config` has people and faceless classes, and else without one."""
    needs_pair = config.task == "people" and bool(config.preprocessing.faceless_classes)
    if isinstance(backbone, PairedBackbone):
        return backbone if needs_pair else backbone.members[0]
    if not needs_pair:
        return backbone
    with seeds.seed_torch(0):
        general = create_backbone(DINOV2_SMALL, GENERAL_INPUT_SIZE, pretrained=True, frozen=True)
    assert isinstance(general, FrozenBackbone)
    return PairedBackbone(backbone, general).to(backbone.mean.device)


def get_person_head(head: nn.Module) -> nn.Module:
    """Return the part of a people run's `head` that identifies faces."""
    return head.person if isinstance(head, RoutingHead) else head


def train_people(context: TrainingContext) -> TrainingResult:
    """Fit a person head or, on a `PairedBackbone`, a `RoutingHead` that contains one.

    Args:
        context: The run. Its `cache` must be set.

    Returns:
        The classifier and its cross-validated predictions.
    """
    assert context.cache is not None
    backbone, config = context.cache.backbone, context.config
    face_backbone = backbone.members[0] if isinstance(backbone, PairedBackbone) else backbone
    fit_person_head = create_person_head_factory(face_backbone, config.preprocessing.crop)
    if not isinstance(backbone, PairedBackbone):
        return train_frozen(context, fit_person_head)
    general_backbone = backbone.members[1]
    is_faceless = torch.from_numpy(np.isin(context.data.train.images.classes, config.preprocessing.faceless_classes))
    faceless_count = int(is_faceless.sum())
    class_order = (~is_faceless).argsort(stable=True).argsort()

    def fit(table: FeatureTable, class_count: int, _: Mapping[str, int], head_config: HeadConfig) -> ClosedFormHead:
        face_features, general_features = table.features.tensor_split([face_backbone.feature_dim], dim=1)
        labels, is_person = class_order[table.labels], ~is_faceless[table.labels]
        people = replace(table, features=face_features, labels=labels - faceless_count).select_rows(is_person)
        person_head = fit_person_head(people, class_count - faceless_count, face_backbone.feature_blocks, head_config)
        general_table = replace(table, features=general_features, labels=labels.clamp(max=faceless_count))
        general_table = general_table.select_rows(_select_general_rows(table, is_person))
        general_head = fit_head(general_table, faceless_count + 1, general_backbone.feature_blocks, HEAD_CANDIDATES[0])
        offset = DEFAULT_THRESHOLD - GENERAL_SCORE_SCALE * ONE_SHOT_THRESHOLD
        tensors = {"class_order": class_order, "score_offset": torch.tensor(offset)}
        return RoutingHead(tensors, person_head, general_head)

    result = train_frozen(context, fit)
    _raise_general_threshold(result, is_faceless, config.accept)
    return result


def _select_general_rows(table: FeatureTable, is_person: Tensor) -> Tensor:
    """Return the rows of the faceless classes, and up to MAX_FACE_ROWS of the people with the real images first."""
    person_rows = is_person.nonzero()[:, 0]
    order = compute_round_robin_order(table.labels[person_rows].numpy(), table.is_view[person_rows].numpy())
    return torch.cat([(~is_person).nonzero()[:, 0], person_rows[order[:MAX_FACE_ROWS]]])


def _raise_general_threshold(result: TrainingResult, is_faceless: Tensor, accept: float) -> None:
    """Lower the general head's scores, in `result`'s head and predictions, until they accept the held-out images."""
    head, held_out = result.classifier.head, result.held_out
    assert isinstance(head, RoutingHead)
    if not held_out:
        return
    is_routed = is_faceless[held_out.logits.argmax(dim=1)]
    samples = held_out.select_rows(is_routed & ~held_out.is_misclassified)
    if samples.group_count < MIN_THRESHOLD_SAMPLES:
        return
    scores = (samples.scores["combined"] - float(head.score_offset)) / GENERAL_SCORE_SCALE
    threshold = compute_acceptance_threshold(scores, accept, samples.group_count)
    increase = float(np.clip(threshold, ONE_SHOT_THRESHOLD, MAX_GENERAL_THRESHOLD)) - ONE_SHOT_THRESHOLD
    head.score_offset -= GENERAL_SCORE_SCALE * increase
    held_out.scores["combined"][is_routed] -= GENERAL_SCORE_SCALE * increase
