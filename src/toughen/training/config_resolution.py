"""Resolves the user's options and a task's defaults into a `RunConfig`."""

import math
from collections.abc import Sequence

from toughen.core.errors import ToughenError, format_truncated_list
from toughen.datasets.index import DatasetIndex
from toughen.faces.alignment import RECOGNITION_CROPS
from toughen.imaging.high_bit_depth import estimate_intensity_levels
from toughen.models.registry import MEDIUM_INPUT_SIZE, SMALL_INPUT_SIZE, get_backbone_spec
from toughen.preprocessing import MIN_SIZE
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.config import MINE, Augmentation
from toughen.synthesis.parameters import add_mining
from toughen.training.config import RunConfig
from toughen.training.options import TrainOptions
from toughen.training.presets import Preset
from toughen.training.selection.face_evidence import find_faceless_classes
from toughen.training.tasks.registry import select_task
from toughen.training.tasks.task import TaskRequest

MOBILENET = "mobilenetv3_large_100.ra_in1k"
# With at least this many small images, a network trained from scratch is more accurate than a fine-tuned one.
MIN_IMAGES_FOR_SCRATCH = 5000
MIN_IMAGES_FOR_WIDE_NETWORK = 25_000
# A frozen backbone is more accurate on a small image the more it is upscaled. These bound the factor and the size.
UPSCALE_FACTOR_LIMITS = (5.25, 7)
UPSCALED_SIZE_LIMITS = (140, 224)
# Within those bounds, a data set is upscaled to this many pixels, which two cores embed in under three minutes.
UPSCALED_PIXEL_BUDGET = 5000 * 168**2


def resolve_config(
    options: TrainOptions,
    index: DatasetIndex,
    augmentations: Sequence[Augmentation],
    mine: bool = False,
    preset: Preset | None = None,
    stored_preprocessing: Preprocessing | None = None,
) -> RunConfig:
    """Select the task, and fill in every option that the user omitted.

    Args:
        options: The requested options.
        index: The files of the data set.
        augmentations: The requested augmentation, one for each variant of a comparison, or none for the default.
        mine: Whether to add hard example mining to the augmentation.
        preset: The defaults to use instead of those that the task would select.
        stored_preprocessing: That of a run to update. Its interpolation is kept, so that no model is looked up.

    Returns:
        The config, with seed 0 and the first of `augmentations`.

    Raises:
        ToughenError: If options conflict.
    """
    requested = [*augmentations, Augmentation.parse(MINE)] if mine else list(augmentations)
    training_reason = options.find_training_reason(requested)
    freeze = training_reason is None
    task, assumption = select_task(TaskRequest(index, options, augmentations, freeze))
    preset = preset or task.get_defaults()

    crop = _resolve_crop(options, preset, freeze)
    has_fixed_framing = crop != "none" or index.meshes
    image_size = options.size or (MEDIUM_INPUT_SIZE if has_fixed_framing else index.typical_image_size)
    choices = [message for message in (preset.reason, assumption) if message]
    if freeze:
        model, pretrained = options.model or preset.model, True
        size = options.size or preset.size or _select_frozen_size(model, image_size)
        choices.append(f"Backbone: {model}, frozen, with a head fitted in closed form.")
    else:
        model = options.model or _select_network(options, len(index.train), image_size)
        spec = get_backbone_spec(model)
        pretrained = spec.is_pretrained and options.pretrained is not False
        size = options.size or spec.select_training_size(max(image_size, MIN_SIZE))
        method = "fine-tuned" if pretrained else "trained from scratch"
        # An update passes the run's resolved values as options, so `training_reason` may name one that was not given.
        cause = "as in the run that is updated" if stored_preprocessing else f"because of {training_reason}"
        choices.append(f"Network: {model}, {method}, {cause}.")

    default_augment = preset.augment if freeze else preset.network_augment
    augmentation = augmentations[0] if augmentations else Augmentation.parse(default_augment)
    levels = estimate_intensity_levels([sample.path for sample in index.train])
    framing = preset.framing if crop == preset.crop else None
    interpolation = (stored_preprocessing or get_backbone_spec(model)).interpolation if freeze else None
    is_pre_cropped = bool(stored_preprocessing.framing if stored_preprocessing else framing)
    faceless_classes = find_faceless_classes(index, is_pre_cropped) if crop != "none" else ()
    if task.name == "people" and faceless_classes:
        if len(faceless_classes) == len({sample.class_name for sample in index.train}):
            raise ToughenError(f"No class of {index.source} shows faces. Give --task photos or --task objects.")
        names = format_truncated_list([repr(name) for name in faceless_classes], 5)
        choices.append(f"No faces were found in most images of {names}, so a general network recognizes these classes.")
    preprocessing = Preprocessing(
        size,
        crop,
        levels,
        framing,
        lanczos=freeze,
        interpolation=interpolation,
        faceless_classes=faceless_classes,
        quick_face_search=stored_preprocessing.quick_face_search if stored_preprocessing else crop != "none",
    )
    return RunConfig(
        options=options,
        task=task.name,
        preset=preset,
        augmentation=add_mining(augmentation) if mine else augmentation,
        model=model,
        pretrained=pretrained,
        freeze=freeze,
        preprocessing=preprocessing,
        choices=tuple(choices),
        is_default_augmentation=not augmentations,
        upscaled_size=_compute_upscaled_size(size, len(index.train)) if freeze and size <= SMALL_INPUT_SIZE else None,
    )


def _resolve_crop(options: TrainOptions, preset: Preset, freeze: bool) -> str:
    if not freeze:
        return options.crop or "none"
    if options.crop == "face" and preset.crop in RECOGNITION_CROPS:
        return preset.crop  # A face embedding network requires the alignment that it was trained with.
    return options.crop or preset.crop


def _select_frozen_size(model: str, image_size: int) -> int:
    if image_size <= SMALL_INPUT_SIZE:
        return max(image_size, MIN_SIZE)
    return get_backbone_spec(model).default_size


def _select_network(options: TrainOptions, image_count: int, image_size: int) -> str:
    if options.pretrained is None:
        from_scratch = image_size <= SMALL_INPUT_SIZE and image_count >= MIN_IMAGES_FOR_SCRATCH
    else:
        from_scratch = not options.pretrained
    if not from_scratch:
        return MOBILENET
    return "compact-wide" if image_count >= MIN_IMAGES_FOR_WIDE_NETWORK else "compact"


def _compute_upscaled_size(image_size: int, image_count: int) -> int:
    (min_factor, max_factor), (min_size, max_size) = UPSCALE_FACTOR_LIMITS, UPSCALED_SIZE_LIMITS
    budget_size = math.isqrt(UPSCALED_PIXEL_BUDGET // max(1, image_count))
    size = min(max(budget_size, min_factor * image_size), max_factor * image_size)
    return round(min(max(size, min_size), max_size))
