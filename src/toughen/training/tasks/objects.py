"""The objects task: the training files are templates, such as product shots, drawings and meshes."""

import functools
from dataclasses import replace

import torch

from toughen.datasets.image_grid import ImageGrid
from toughen.datasets.image_set import ImageSet
from toughen.models.backbones.frozen_backbone import COLOR_BLOCK, MAIN_BLOCK
from toughen.models.backbones.siglip2 import SIGLIP2_NAME
from toughen.training.context import TrainingContext, TrainingResult
from toughen.training.frozen_training import train_frozen
from toughen.training.head_fitting import HeadConfig
from toughen.training.presets import HEAD_CANDIDATES, Preset
from toughen.training.selection.template_evidence import TemplateEvidence
from toughen.training.tasks.task import Task
from toughen.training.thresholds import ThresholdPolicy

MAX_REPORTED_CUTOUTS = 120
MARGIN_WEIGHT = 0.5

TEMPLATES = Preset(
    "templates",
    reason="The images are templates, so their objects are rendered in scenes.",
    augment="cutouts",
    network_augment="cutouts",
    model=SIGLIP2_NAME,
    size=224,
    head_candidates=(
        # The details that separate the renders of similar classes rarely hold for real images, hence the strong ridge.
        HeadConfig(
            {MAIN_BLOCK: 1.0, COLOR_BLOCK: 0.3},
            shrinkage=3,
            centering=0.9,
            margin_weight=MARGIN_WEIGHT,
            kernel_ridge=1.5,
        ),
        *(replace(candidate, margin_weight=MARGIN_WEIGHT) for candidate in HEAD_CANDIDATES if candidate.view_weight),
    ),
    view_budget=2000,
    views_per_class=8,
    views_per_image=(4, 8),
)
# Runs of earlier releases store one of these preset names, which an update keeps.
_STORED_PRESET_NAMES = ("cutouts", "drawings", "kinds", "views", "meshes")


class ObjectsTask(Task):
    """Fits a head to the features of renders, and adds keypoints and a small network that is trained on renders."""

    name = "objects"
    presets = {name: replace(TEMPLATES, name=name) for name in (TEMPLATES.name, *_STORED_PRESET_NAMES)}  # noqa: RUF012

    def matches_dataset(self) -> bool:
        """Return whether the training files are templates."""
        return self._evidence.matches_dataset()

    @property
    def assumption(self) -> str:
        """What `matches_dataset` assumed."""
        return self._evidence.assumption

    def get_defaults(self) -> Preset:
        """Return the one preset, with the renderer for the type of the files."""
        if self.request.index.meshes:
            reason = "The data contains 3D models, so it trains on renders of them."
            return replace(TEMPLATES, reason=reason, augment="mesh", network_augment="mesh")
        return replace(TEMPLATES, reason="") if self._evidence.is_requested else TEMPLATES

    @classmethod
    def fit(cls, context: TrainingContext) -> TrainingResult:
        """Return a head on the frozen backbone of `context`, combined with the keypoints and the auxiliary network."""
        if not context.config.augmentation.renderer:
            return train_frozen(context)
        from toughen.training.ensemble import train_ensemble  # Imports numba.

        return train_ensemble(context)

    @classmethod
    def get_threshold_policy(cls, context: TrainingContext, result: TrainingResult) -> ThresholdPolicy:
        """Return a policy that uses the real images that `result` held out or, without enough of them, new renders."""
        policy = super().get_threshold_policy(context, result)
        estimate = result.classifier.threshold
        if estimate is None:
            return policy
        context.log.record_choice(
            "There are no real images to validate on, so the threshold is estimated from renders. "
            "Put a few images of each class in val/."
        )
        return ThresholdPolicy(policy.accept, estimate, min_threshold=estimate, has_synthetic_samples=True)

    @classmethod
    def create_report_grids(cls, images: ImageSet) -> list[ImageGrid]:
        """Return a grid of the cut-outs among `images`, in which the user can spot a wrong mask or shape."""
        samples = images.select(images.entries["has_subject"]).sample_by_class(MAX_REPORTED_CUTOUTS)
        if not len(samples) or not hasattr(samples.get_subject(0), "render_preview"):
            return []
        previews, captions = [], []
        for index in samples.labels.argsort(stable=True).tolist():
            cutout = samples.get_subject(index)
            previews.append(cutout.render_preview())
            captions.append(f"{cutout.shape}: {samples.classes[samples.labels[index]]}")
        return [ImageGrid.from_images("Cut-outs and their shapes", torch.stack(previews), captions)]

    @functools.cached_property
    def _evidence(self) -> TemplateEvidence:
        return TemplateEvidence(self.request)
