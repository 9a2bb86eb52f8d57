"""The photos task: the training images are samples of the images that will be classified."""

from dataclasses import replace

from toughen.models.backbones.frozen_backbone import COLOR_BLOCK
from toughen.models.backbones.siglip2 import SIGLIP2_NAME
from toughen.models.registry import MEDIUM_INPUT_SIZE, SMALL_INPUT_SIZE
from toughen.training.context import TrainingContext, TrainingResult
from toughen.training.head_fitting import HeadConfig
from toughen.training.presets import HEAD_CANDIDATES, Preset
from toughen.training.tasks.task import Task
from toughen.training.thresholds import ThresholdPolicy

# SigLIP 2's features vary about half as much within a class as DINOv2's, so the color histogram is scaled to match.
SIGLIP2_COLOR_FACTOR = 0.5
# They also share a large component, without whose removal unrelated images score almost like known ones.
SIGLIP2_CENTERING = 0.6
# The counterpart of `ONE_SHOT_THRESHOLD`. On one-image tasks from training sets, known images scored up to 0.92,
# and four fifths of unrelated images above 1.28.
SIGLIP2_ONE_SHOT_THRESHOLD = 1.15


def _adapt_to_siglip2(head: HeadConfig) -> HeadConfig:
    block_weights = dict(head.block_weights)
    if COLOR_BLOCK in block_weights:
        block_weights[COLOR_BLOCK] *= SIGLIP2_COLOR_FACTOR
    return replace(head, block_weights=block_weights, centering=SIGLIP2_CENTERING)


PHOTOS = Preset("photos", reason="", augment="camera")
SIGLIP2_PHOTOS = replace(
    PHOTOS,
    name="photos-siglip2",
    model=SIGLIP2_NAME,
    head_candidates=tuple(map(_adapt_to_siglip2, HEAD_CANDIDATES)),
    view_budget=400,
)


class PhotosTask(Task):
    """Fits a head to the features of the training images and of their `camera` views."""

    name = "photos"
    presets = {preset.name: preset for preset in (PHOTOS, SIGLIP2_PHOTOS)}  # noqa: RUF012

    def matches_dataset(self) -> bool:
        """Return True, since this task assumes nothing about the images."""
        return True

    def get_defaults(self) -> Preset:
        """Return the preset for SigLIP 2, unless the images or `--size` are small, where DINOv2 is as accurate."""
        options = self.request.options
        if options.model or not self.request.freeze:
            return SIGLIP2_PHOTOS if options.model == SIGLIP2_NAME else PHOTOS
        has_small_input = options.size is not None and options.size <= MEDIUM_INPUT_SIZE
        has_small_images = self.request.index.typical_image_size <= SMALL_INPUT_SIZE
        return PHOTOS if has_small_input or has_small_images else SIGLIP2_PHOTOS

    @classmethod
    def get_threshold_policy(cls, context: TrainingContext, result: TrainingResult) -> ThresholdPolicy:
        """Return the default policy, with the estimate for the scale of the backbone's scores."""
        policy = super().get_threshold_policy(context, result)
        is_siglip2 = context.config.preset.name == SIGLIP2_PHOTOS.name
        return replace(policy, estimate=SIGLIP2_ONE_SHOT_THRESHOLD) if is_siglip2 else policy
