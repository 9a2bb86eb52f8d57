"""The people task: each class is one person, who is recognized by the face."""

import functools
from dataclasses import replace

import numpy as np

from toughen.core.errors import format_truncated_list
from toughen.faces.framing import estimate_framing
from toughen.models.backbones.dlib_resnet import FACE_INPUT_SIZE, MAPS_BLOCK
from toughen.models.backbones.frozen_backbone import MAIN_BLOCK
from toughen.models.heads.person_head import DEFAULT_THRESHOLD, SCORE_PER_Z, PersonHead
from toughen.models.registry import FACE_BACKBONE_NAME, get_backbone_spec
from toughen.ood.detector import DEFAULT_ACCEPT_RATE
from toughen.training.context import TrainingContext, TrainingResult
from toughen.training.faceless_classes import get_person_head, train_people
from toughen.training.head_fitting import HeadConfig
from toughen.training.person_fitting import estimate_threshold, find_duplicate_identities
from toughen.training.presets import Preset
from toughen.training.selection.face_evidence import FaceEvidence
from toughen.training.tasks.task import Task
from toughen.training.thresholds import ThresholdPolicy

# The mean of several images varies less than one image, so that fewer strangers are near it. Held-out images may then
# raise the threshold by up to this much, in units of z-score.
MAX_THRESHOLD_INCREASE = 0.4

PEOPLE = Preset(
    "people",
    reason="The classes are people, so each face is aligned, and rendered in other poses, light, masks and sunglasses.",
    augment="faces",
    model=FACE_BACKBONE_NAME,
    crop="aligned",
    size=FACE_INPUT_SIZE,
    head_candidates=(HeadConfig({MAIN_BLOCK: 1.0, MAPS_BLOCK: 1.0}, shrinkage=2, view_weight=0.6),),
    view_budget=2400,
    views_per_class=96,
    views_per_image=(2, 96),
)


class PeopleTask(Task):
    """Fits a `PersonHead` to face embeddings of the training images and of their 3D renders."""

    name = "people"
    presets = {PEOPLE.name: PEOPLE}  # noqa: RUF012

    def matches_dataset(self) -> bool:
        """Return whether the classes are people."""
        return self._evidence.matches_dataset()

    @property
    def assumption(self) -> str:
        """What `matches_dataset` assumed."""
        return self._evidence.assumption

    def get_defaults(self) -> Preset:
        """Return the preset, with the crop of the face network and the framing of the sampled faces."""
        spec = get_backbone_spec(self.request.options.model or PEOPLE.model)
        preset = replace(PEOPLE, crop=spec.crop, size=spec.default_size) if spec.embeds_faces else PEOPLE
        return replace(preset, framing=estimate_framing(self._evidence.framing_faces, preset.crop))

    @classmethod
    def fit(cls, context: TrainingContext) -> TrainingResult:
        """Return a classifier with a `PersonHead` on the frozen face network of `context`."""
        result = train_people(context)
        _report_duplicate_identities(context, result)
        return result

    @classmethod
    def get_threshold_policy(cls, context: TrainingContext, result: TrainingResult) -> ThresholdPolicy:
        """Return a policy under which held-out images cannot admit many more strangers than the head's margins do."""
        train = context.data.train
        group_count = len(np.unique(train.groups))
        increase = MAX_THRESHOLD_INCREASE * max(0.0, 1 - len(train.images.classes) / group_count)
        return ThresholdPolicy(
            DEFAULT_ACCEPT_RATE,
            estimate_threshold(context.config.accept),
            # Training images from one day are closer to each other than later images will be.
            min_threshold=DEFAULT_THRESHOLD,
            ceiling=DEFAULT_THRESHOLD + SCORE_PER_Z * increase,
        )

    @functools.cached_property
    def _evidence(self) -> FaceEvidence:
        return FaceEvidence(self.request)


def _report_duplicate_identities(context: TrainingContext, result: TrainingResult) -> None:
    head = get_person_head(result.classifier.head)
    assert isinstance(head, PersonHead)
    faceless_classes = context.config.preprocessing.faceless_classes
    names = [name for name in result.classifier.classes if name not in faceless_classes]
    if pairs := [f"{names[first]} = {names[second]}" for first, second in find_duplicate_identities(head)]:
        context.log.record_warning(
            f"These classes are as alike as images of one person: {format_truncated_list(pairs)}. "
            "Merge a pair that is one person, and add images to a pair that is two."
        )
