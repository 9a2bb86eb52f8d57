"""The registry of backbones: one `BackboneSpec` for each value of `--model`.

To add a backbone, write a module in `backbones/` with a function from an `Architecture` to a `Backbone`, and add its
spec to `BACKBONE_SPECS`. Any other name is resolved through timm, which is slow to import and is imported on demand.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from toughen.core.errors import ToughenError
from toughen.faces.alignment import FIVE_POINT_SIZE
from toughen.models.backbones.backbone import Architecture, Backbone
from toughen.models.backbones.compact import CompactHead, build_compact_backbone
from toughen.models.backbones.dinov2 import Dinov2Backbone, is_native_dinov2
from toughen.models.backbones.dlib_resnet import FACE_INPUT_SIZE, MAPS_BLOCK, FaceBackbone
from toughen.models.backbones.frozen_backbone import COLOR_BLOCK, MAIN_BLOCK
from toughen.models.backbones.onnx_face import ONNX_FACE_CROP, ONNX_FACE_NAME, OnnxFaceBackbone
from toughen.models.backbones.paper_networks import build_paper_cnn, build_paper_resnet18
from toughen.models.backbones.siglip2 import SIGLIP2_NAME, Siglip2Backbone, make_siglip2_architecture
from toughen.models.backbones.transformer import TRANSFORMER_FEATURE_BLOCKS
from toughen.preprocessing import INTERPOLATIONS

FACE_BACKBONE_NAME = "dlib-face-resnet"
SMALL_INPUT_SIZE, MEDIUM_INPUT_SIZE, LARGE_INPUT_SIZE = 64, 112, 224
_PERMISSIVE_LICENSE = re.compile(r"apache-2\.0|mit|bsd.*|cc0.*|cc-by-[\d.]+", re.IGNORECASE)
# The licenses of Apple's research models and of SEER allow research only, which their identifiers do not show.
_NON_COMMERCIAL_LICENSE = re.compile(r"\bnc\b|non-?commercial|apple-amlr|seer-license", re.IGNORECASE)


@dataclass(frozen=True)
class BackboneSpec:
    """Everything that toughen needs to know about a model.

    Attributes:
        name: The value of `--model`.
        constructor: Builds the backbone without pretrained weights, for training from scratch or for loading a run.
        pretrained_constructor: Builds the backbone with pretrained weights. None if the model is only trained from
            scratch.
        architecture_factory: Maps an input size and the frozen flag to the `Architecture` that a run stores. With
            None, the architecture has `name` and the input size as requested.
        head_constructor: Maps the feature count and the class count to the head that is trained with the backbone.
        default_size: The input side in pixels when the backbone is frozen or `has_fixed_size` is set.
        has_fixed_size: Whether the network was designed for `default_size`, so that training defaults to it too.
        max_native_size: If set, training defaults to the images' own side, up to this many pixels.
        interpolation: The resize filter that the pretrained weights expect, for `ArrayPreprocessing.interpolation`.
        license: The identifier of the pretrained weights' license, if their publisher gives one.
        crop: The `--crop` that the pretrained weights expect.
        feature_blocks: The names of the feature blocks of the frozen backbone, in order. Empty if it is never frozen.
        recipe_name: A key of `training.recipes.RECIPES`. With None, the generic recipe for fine-tuning or for
            training from scratch applies.
        needs_whitening: Whether `backbone.network.fit_whitening` must be called before training.
        is_frozen_only: Whether the backbone cannot be trained.
        embeds_faces: Whether the features are a face recognition embedding, for a `PersonHead`.
    """

    name: str
    constructor: Callable[[Architecture], Backbone]
    pretrained_constructor: Callable[[Architecture], Backbone] | None = None
    architecture_factory: Callable[[int, bool], Architecture] | None = None
    head_constructor: Callable[[int, int], nn.Module] = nn.Linear
    default_size: int = LARGE_INPUT_SIZE
    has_fixed_size: bool = False
    max_native_size: int | None = None
    interpolation: str | None = None
    license: str | None = None
    crop: str = "none"
    feature_blocks: tuple[str, ...] = ()
    recipe_name: str | None = None
    needs_whitening: bool = False
    is_frozen_only: bool = False
    embeds_faces: bool = False

    @property
    def is_pretrained(self) -> bool:
        """Whether the model can start from pretrained weights. One that cannot is never frozen."""
        return self.pretrained_constructor is not None

    def describe_license_restriction(self) -> str | None:
        """Return a warning if the pretrained weights have a license that is not a standard permissive one."""
        if not self.license or _PERMISSIVE_LICENSE.fullmatch(self.license):
            return None
        is_non_commercial = _NON_COMMERCIAL_LICENSE.search(self.license)
        terms = "which allows non-commercial use only" if is_non_commercial else "whose terms may restrict your use"
        return f"The weights of {self.name} have the license {self.license!r}, {terms}. The run is derived from them."

    def select_training_size(self, image_size: int) -> int:
        """Return the default input side in pixels for training on images whose typical side is `image_size`."""
        if self.has_fixed_size:
            return self.default_size
        if self.max_native_size is not None:
            return min(image_size, self.max_native_size)
        if image_size >= LARGE_INPUT_SIZE:
            return LARGE_INPUT_SIZE
        return MEDIUM_INPUT_SIZE if image_size > SMALL_INPUT_SIZE else SMALL_INPUT_SIZE


def _make_compact_spec(
    name: str, block_channels: tuple[int, ...], recipe_name: str, standardizes: bool = False
) -> BackboneSpec:
    return BackboneSpec(
        name,
        partial(build_compact_backbone, block_channels=block_channels, standardizes=standardizes),
        head_constructor=CompactHead,
        max_native_size=SMALL_INPUT_SIZE,
        recipe_name=recipe_name,
        needs_whitening=True,
    )


def _make_paper_resnet_spec(name: str, stem_channels: int) -> BackboneSpec:
    constructor = partial(build_paper_resnet18, stem_channels=stem_channels)
    return BackboneSpec(name, constructor, default_size=32, has_fixed_size=True, recipe_name="paper-resnet18")


BACKBONE_SPECS = {
    spec.name: spec
    for spec in (
        _make_compact_spec("compact", (32, 128, 128), "compact"),
        _make_compact_spec("compact-wide", (96, 320, 320), "compact-wide"),
        _make_compact_spec("compact-small", (32, 64, 128), "compact", standardizes=True),
        _make_paper_resnet_spec("paper-resnet18", 64),
        _make_paper_resnet_spec("paper-resnet18-half", 32),
        _make_paper_resnet_spec("paper-resnet18-quarter", 16),
        BackboneSpec("paper-cnn", build_paper_cnn, default_size=120, has_fixed_size=True, recipe_name="paper-cnn"),
        BackboneSpec(
            SIGLIP2_NAME,
            Siglip2Backbone,
            pretrained_constructor=partial(Siglip2Backbone, pretrained=True),
            architecture_factory=make_siglip2_architecture,
            has_fixed_size=True,
            feature_blocks=TRANSFORMER_FEATURE_BLOCKS,
            is_frozen_only=True,
        ),
        BackboneSpec(
            FACE_BACKBONE_NAME,
            FaceBackbone,
            pretrained_constructor=partial(FaceBackbone, pretrained=True),
            default_size=FACE_INPUT_SIZE,
            has_fixed_size=True,
            crop="aligned",
            feature_blocks=(MAIN_BLOCK, MAPS_BLOCK),
            is_frozen_only=True,
            embeds_faces=True,
        ),
    )
}


def get_backbone_spec(name: str) -> BackboneSpec:
    """Look up a model's spec, or make one for a timm model or an ONNX face network.

    Args:
        name: A key of `BACKBONE_SPECS`, a name from timm, `hf-hub:OWNER/NAME`, a directory that timm saved, or the
            path of an ONNX file.

    Returns:
        The spec.

    Raises:
        ToughenError: If `name` is unknown, or its configuration cannot be read.
    """
    if name.lower().endswith(".onnx"):
        return _make_onnx_face_spec(name)
    return BACKBONE_SPECS.get(name) or _make_timm_spec(name)


def is_scratch_only(name: str) -> bool:
    """Return whether the model `name` has no pretrained form. Unlike `get_backbone_spec`, this needs no network."""
    return name in BACKBONE_SPECS and not BACKBONE_SPECS[name].is_pretrained


def create_backbone(model: str, size: int, pretrained: bool = False, frozen: bool = False) -> Backbone:
    """Create the backbone for a new run.

    Args:
        model: A name that `get_backbone_spec` accepts.
        size: The requested input side in pixels. The backbone's architecture has the one that it uses.
        pretrained: Whether to load pretrained weights. A model without any ignores this and `frozen`.
        frozen: Whether the weights are excluded from training.

    Returns:
        The backbone.

    Raises:
        ToughenError: If `model` is unknown, cannot be trained or cannot take `size`, or its weights are unavailable.
    """
    spec = get_backbone_spec(model)
    if spec.is_frozen_only and not frozen:
        raise ToughenError(f"{model} cannot be trained. Remove the training options, or choose another --model.")
    if spec.architecture_factory:
        architecture = spec.architecture_factory(size, frozen)
    else:
        architecture = Architecture(spec.name, size, frozen and spec.is_pretrained)
    if pretrained and spec.pretrained_constructor:
        return spec.pretrained_constructor(architecture)
    return spec.constructor(architecture)


def build_backbone(architecture: Architecture) -> Backbone:
    """Return a backbone of a stored `architecture`, whose weights are still to be loaded. It downloads nothing."""
    if spec := BACKBONE_SPECS.get(architecture.name):
        return spec.constructor(architecture)
    if architecture.name == ONNX_FACE_NAME:
        return OnnxFaceBackbone(architecture)
    if is_native_dinov2(architecture):
        return Dinov2Backbone(architecture)
    from toughen.models.backbones.timm_networks import build_timm_backbone

    return build_timm_backbone(architecture)


def create_linear_head(backbone: Backbone, class_count: int, pretrained: bool = False) -> nn.Module:
    """Create the head that is trained together with a backbone.

    Args:
        backbone: The backbone whose features the head takes.
        class_count: The number of logits.
        pretrained: Whether the backbone is pretrained. The head then starts at zero, because a random head would
            backpropagate noise into the pretrained features in the first steps.

    Returns:
        A module from features (B, backbone.feature_dim) to logits (B, class_count).
    """
    spec = BACKBONE_SPECS.get(backbone.architecture.name)
    head_constructor = spec.head_constructor if spec else nn.Linear
    head = head_constructor(backbone.feature_dim, class_count)
    if pretrained:
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
    return head


def _make_onnx_face_spec(path: str) -> BackboneSpec:
    return BackboneSpec(
        path,
        OnnxFaceBackbone,
        pretrained_constructor=lambda _: OnnxFaceBackbone.from_file(path),
        default_size=FIVE_POINT_SIZE,
        has_fixed_size=True,
        crop=ONNX_FACE_CROP,
        feature_blocks=(MAIN_BLOCK,),
        is_frozen_only=True,
        embeds_faces=True,
    )


def _make_timm_spec(name: str) -> BackboneSpec:
    from toughen.models.backbones import timm_networks

    source = timm_networks.resolve_timm_source(name, tuple(BACKBONE_SPECS))
    # DINOv2 was trained at 518 px, and is nearly as accurate at 224 px for a fifth of the cost.
    is_dinov2 = "dinov2" in source.architecture_name
    default_size = LARGE_INPUT_SIZE if is_dinov2 else source.input_size
    # The heads and thresholds for DINOv2 were measured with toughen's own filters.
    interpolation = None if is_dinov2 else source.config.get("interpolation")
    frozen_architecture = Architecture(source.architecture_name, default_size, True, source.get_arguments(default_size))
    is_native = is_native_dinov2(frozen_architecture)
    return BackboneSpec(
        name,
        build_backbone,
        pretrained_constructor=partial(timm_networks.build_timm_backbone, pretrained_source=source),
        architecture_factory=partial(timm_networks.make_timm_architecture, source),
        default_size=default_size,
        has_fixed_size=source.fixed_size is not None,
        interpolation=interpolation if interpolation in INTERPOLATIONS else None,
        license=source.config.get("license"),
        feature_blocks=TRANSFORMER_FEATURE_BLOCKS if is_native else (MAIN_BLOCK, COLOR_BLOCK),
    )
