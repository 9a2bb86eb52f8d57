"""The parsed form of an `--augment` value such as `rfc+apr`, with all its parameters."""

import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from toughen.core.errors import ToughenError, require_choice

if TYPE_CHECKING:
    from toughen.datasets.image_reader import SubjectFitter
    from toughen.datasets.scanning import Sample
    from toughen.render.scene_ranges import SceneRanges
    from toughen.render.subject import Subject


class RendererSpec(NamedTuple):
    """The properties of one renderer that `--augment` can name.

    Attributes:
        subject_path: Dotted path of the `Subject` class, which is imported on first use.
        default_base: The base transform to apply when `--augment` names none.
        probability: Probability that training replaces an image that has a subject with a render.
        fits_training_images: Whether subjects are fitted to the training images, rather than read from mesh files.
        has_backgrounds: Whether the renderer accepts background images.
        renders_per_class: If set, each class has this fixed number of renders, all of its most frontal image.
        fitter_path: Dotted path of a `SubjectFitter` class that is constructed from all samples, if a subject depends
            on the other files.
    """

    subject_path: str
    default_base: str
    probability: float = 1.0
    fits_training_images: bool = True
    has_backgrounds: bool = False
    renders_per_class: int | None = None
    fitter_path: str | None = None

    @property
    def subject_class(self) -> type[Subject]:
        """The class at `subject_path`."""
        return pkgutil.resolve_name(self.subject_path)

    def create_subject_fitter(self, samples: Sequence[Sample]) -> SubjectFitter:
        """Return the function that fits a subject to each of `samples`."""
        return pkgutil.resolve_name(self.fitter_path)(samples) if self.fitter_path else self.subject_class.fit_file


FACE_CLASS_PATH = "toughen.render.faces.face.Face"
RENDERERS = {
    "faces-paper": RendererSpec(FACE_CLASS_PATH, "flip", renders_per_class=250),
    "faces": RendererSpec(FACE_CLASS_PATH, "standard", probability=0.8),
    # These have no base transform, because the mirror image of an object is a different object.
    "cutouts": RendererSpec(
        "toughen.render.cutouts.cutout.Cutout",
        "none",
        has_backgrounds=True,
        fitter_path="toughen.render.cutouts.template_set.TemplateSet",
    ),
    "mesh": RendererSpec("toughen.render.meshes.mesh.Mesh", "none", fits_training_images=False, has_backgrounds=True),
}
BASES = ("none", "flip", "standard", "strong2d", "camera")
FREQUENCY_MIXES = ("apr-single", "hybrid-single", "rfc", "apr", "hybrid")
LABEL_MIXES = ("mixup", "cutmix")
OUTLIER_EXPOSURE = "unknowns"
MINE = "mine"
AUGMENT_NAMES = (*BASES, *LABEL_MIXES, *FREQUENCY_MIXES, OUTLIER_EXPOSURE, *RENDERERS, MINE)


@dataclass(frozen=True)
class Augmentation:
    """The stages of an augmentation and their parameters.

    Stages run in the order of the fields, regardless of their order in `--augment`.

    Attributes:
        renderer: The renderer, or None to use real images only.
        base: Name of the base transform, from `BASES`.
        frequency_mixes: Names from `FREQUENCY_MIXES`. All are applied.
        label_mixes: Names from `LABEL_MIXES`. One is drawn per batch.
        uses_outlier_exposure: Whether some images are rotated and given a uniform target.
        uses_mining: Whether losses steer the sampling of images and scenes.
        name: The canonical spelling of this combination of stages.
        mirror: Whether the base transform may mirror an image.
        aligned: Whether the base transform omits its shift, because test images are aligned like the renders.
        ranges: Scene ranges that override each subject's defaults.
        rfc_radius: RFC's cutoff radius, as a fraction of the image size.
        mix_probability: If set, overrides each frequency mix's probability of changing an image.
        unmixed_final_fraction: Final fraction of training without RFC and APR, to converge on realistic images.
        adds_mixes: Follow the papers: RFC's mixes extend the data set, APR's extend the batch, and both stay
            enabled until the last step.
        ood_fraction: Expected fraction of a batch that outlier exposure rotates.
        mines_images: Whether mining applies to real images, in addition to scenes.
        mined_scene_fraction: Fraction of scenes that are mined.
        scene_candidate_count: Number of candidates drawn for each mined scene.
    """

    renderer: RendererSpec | None
    base: str
    frequency_mixes: tuple[str, ...]
    label_mixes: tuple[str, ...]
    uses_outlier_exposure: bool
    uses_mining: bool
    name: str

    mirror: bool = True
    aligned: bool = False
    ranges: SceneRanges | None = None
    rfc_radius: float = 1 / 8
    mix_probability: float | None = None
    unmixed_final_fraction: float = 0.25
    adds_mixes: bool = False
    ood_fraction: float = 3 / 16
    mines_images: bool = True
    mined_scene_fraction: float = 0.6
    scene_candidate_count: int = 4

    @classmethod
    def parse(cls, augment: str | Augmentation, omit_default_base: bool = False, **parameters: Any) -> Augmentation:
        """Parse an `--augment` value.

        Args:
            augment: Names from `AUGMENT_NAMES` joined by `+`, or an `Augmentation` to copy.
            omit_default_base: Do not add a renderer's default base, so that a scene alone reproduces its image.
            **parameters: Field values that override the defaults.

        Returns:
            The augmentation.

        Raises:
            ToughenError: If `augment` has the wrong type, an unknown name, two renderers or two bases.
        """
        if isinstance(augment, Augmentation):
            return replace(augment, **parameters)
        if not isinstance(augment, str):
            raise ToughenError(
                f"Expected an augmentation's name, such as 'rfc+apr', got a {type(augment).__name__}. "
                "Apply a custom transform in your own training loop."
            )
        names = [name.strip().lower() for name in augment.split("+")]
        for name in names:
            require_choice("augmentation", name, AUGMENT_NAMES)
        renderer_names = _filter_names(RENDERERS, names)
        base_names = _filter_names(BASES, names)
        frequency_mixes = _filter_names(FREQUENCY_MIXES, names)
        label_mixes = _filter_names(LABEL_MIXES, names)
        for stage, stage_names in (("renderer", renderer_names), ("base transform", base_names)):
            if len(stage_names) > 1:
                raise ToughenError(f"Expected at most one {stage}, got {' and '.join(stage_names)}. Keep one.")

        renderer = RENDERERS[renderer_names[0]] if renderer_names else None
        default_base = renderer.default_base if renderer else "standard"
        if base_names:
            base = base_names[0]
        elif renderer and omit_default_base:
            base = "none"
        else:
            base = default_base

        canonical_names = list(renderer_names)
        has_other_stages = renderer or frequency_mixes or label_mixes or OUTLIER_EXPOSURE in names
        if base != default_base or not has_other_stages:
            canonical_names.append(base)
        canonical_names += [*frequency_mixes, *label_mixes, *_filter_names((OUTLIER_EXPOSURE, MINE), names)]
        return cls(
            renderer=renderer,
            base=base,
            frequency_mixes=frequency_mixes,
            label_mixes=label_mixes,
            uses_outlier_exposure=OUTLIER_EXPOSURE in names,
            uses_mining=MINE in names,
            name="+".join(canonical_names),
            **parameters,
        )

    def with_crop(self, crop: str) -> Augmentation:
        """Return a copy with `aligned` set for the preprocessing mode `crop`.

        Scenes already vary the framing of a cropped subject, and an additional shift lowers accuracy.
        """
        uses_default_base = self.renderer is not None and self.base == self.renderer.default_base
        return replace(self, aligned=crop != "none" and uses_default_base)

    @property
    def epoch_size_factor(self) -> int:
        """Samples per epoch for each real image. RFC yields two mixes from each pair of same-class images."""
        return 2 if self.adds_mixes and "rfc" in self.frequency_mixes else 1

    @property
    def adds_apr(self) -> bool:
        """Whether APR's mixes are appended to the batch instead of replacing images."""
        return self.adds_mixes and "apr" in self.frequency_mixes

    @property
    def is_synthetic(self) -> bool:
        """Whether any stage goes beyond the conventional 2D transforms."""
        return bool(
            self.renderer
            or self.frequency_mixes
            or self.label_mixes
            or self.uses_outlier_exposure
            or self.base == "camera"
        )

    @property
    def needs_gradients(self) -> bool:
        """Whether a stage uses soft targets or losses, which a closed-form head does not support."""
        return bool(self.label_mixes or self.uses_outlier_exposure or self.uses_mining)

    @property
    def reads_meshes(self) -> bool:
        """Whether the renderer reads its subjects from mesh files."""
        return self.renderer is not None and not self.renderer.fits_training_images

    @property
    def renders_faces(self) -> bool:
        """Whether the renderer's subjects are faces."""
        return self.renderer is not None and self.renderer.subject_path == FACE_CLASS_PATH


def _filter_names(stage_names: Iterable[str], requested_names: list[str]) -> tuple[str, ...]:
    """Return the `stage_names` that occur in `requested_names`, in the order of `stage_names`."""
    return tuple(name for name in stage_names if name in requested_names)
