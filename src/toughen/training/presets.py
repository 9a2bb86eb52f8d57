"""The default values that a task supplies for the options that the user omits."""

from dataclasses import dataclass, field

from toughen.faces.framing import Framing
from toughen.models.backbones.frozen_backbone import COLOR_BLOCK, MAIN_BLOCK, PATCHES_BLOCK, TEXTURE_BLOCK
from toughen.training.head_fitting import HeadConfig

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"

_SHAPE_BLOCKS = {MAIN_BLOCK: 1.0, PATCHES_BLOCK: 0.5}
HEAD_CANDIDATES = (
    HeadConfig(_SHAPE_BLOCKS, invariance=3),
    HeadConfig(_SHAPE_BLOCKS, view_weight=0),
    HeadConfig({MAIN_BLOCK: 1.0}, shrinkage=30),
    HeadConfig(_SHAPE_BLOCKS | {PATCHES_BLOCK: 1, TEXTURE_BLOCK: 1.5}, shrinkage=2, invariance=3),
    # Without centering, a color cast alone would make an image unknown.
    HeadConfig(_SHAPE_BLOCKS | {COLOR_BLOCK: 0.7}, centering=0.6, invariance=3),
    HeadConfig(_SHAPE_BLOCKS | {PATCHES_BLOCK: 1, COLOR_BLOCK: 1.2}, shrinkage=2, centering=0.6, invariance=3),
    HeadConfig(_SHAPE_BLOCKS | {PATCHES_BLOCK: 1, COLOR_BLOCK: 2}, shrinkage=1, centering=0.6, invariance=3),
)


@dataclass(frozen=True)
class RenderNetworkConfig:
    """The auxiliary network, which is trained on renders only and forms an ensemble with the frozen backbone.

    Attributes:
        model: The name of its backbone.
        image_size: Its input size in pixels.
        steps_per_class: The number of training steps for each class.
        step_limits: The minimum and maximum total number of steps.
        fine_tuning_steps: The number of steps in which an update adds one class.
        repeat_count: The number of steps in which each render is used.
        ood_fraction: The fraction of the renders that show no class.
        validation_render_count: The number of new renders on which its temperature is fitted.
        logit_weight: The weight of its calibrated logits, relative to the head's calibrated logits.
        score_weight: The weight of its softmax score in the unknown score.
    """

    model: str = "compact-small"
    image_size: int = 48
    steps_per_class: int = 35
    step_limits: tuple[int, int] = (1200, 1800)
    fine_tuning_steps: int = 80
    repeat_count: int = 3
    ood_fraction: float = 0.04
    validation_render_count: int = 256
    logit_weight: float = 1.5
    score_weight: float = 0.05


@dataclass(frozen=True)
class Preset:
    """A set of default values.

    Attributes:
        name: The name that a run stores as `settings.preset`.
        reason: The message that explains the selection to the user, or "" for none.
        augment: The augmentation for a frozen backbone.
        network_augment: The augmentation for a network that is trained end to end.
        model: The frozen backbone.
        crop: The crop for a frozen backbone.
        size: The image size in pixels, or None to derive it from the images.
        head_candidates: The heads to compare. The first is used unless another is significantly better.
        view_budget: The approximate total number of synthetic views to embed.
        views_per_class: The target number of views for each class.
        views_per_image: The minimum and maximum number of views of one image, if `view_budget` allows them.
        framing: The face position shared by the training images, if they are crops with a fixed framing.
        render_network: The auxiliary network of the objects task.
    """

    name: str
    reason: str
    augment: str
    network_augment: str = "unknowns"
    model: str = DINOV2_SMALL
    crop: str = "none"
    size: int | None = None
    head_candidates: tuple[HeadConfig, ...] = HEAD_CANDIDATES
    view_budget: int = 800
    views_per_class: int = 16
    views_per_image: tuple[int, int] = (4, 8)
    framing: Framing | None = None
    render_network: RenderNetworkConfig = field(default_factory=RenderNetworkConfig)
