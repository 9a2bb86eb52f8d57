"""The `toughen synth` command."""

from pathlib import Path

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError, require_choice, require_range
from toughen.runs.output_directory import require_usable_output_directory
from toughen.runtime import distributed
from toughen.runtime.seeds import check_seed
from toughen.synthesis.config import Augmentation
from toughen.synthesis.dataset import create_pipeline
from toughen.synthesis.dataset_writer import write_synthetic_dataset
from toughen.synthesis.source_images import BackgroundImages

MAX_COUNT = 10_000_000


def synth(
    source: PathLike,
    out: PathLike,
    augment: str | Augmentation | None = None,
    *,
    format: str | None = None,
    count: int = 250,
    size: int | None = None,
    seed: int = 0,
    crop: str | None = None,
    backgrounds: PathLike | None = None,
) -> Path:
    """Write synthetic images into one directory per class, with a manifest of how each was generated.

    With `format`, write scenes with many objects and their boxes and masks instead. A second call with the same
    arguments resumes an interrupted one, and writes the same files.

    Args:
        source: One image or mesh, which is then one class, or labeled data in any form that `train` takes.
        out: The output directory: new, empty, or that of an interrupted call.
        augment: `--augment` names joined with "+", or a parsed augmentation. It is required without `format`.
        format: "coco" or "yolo", for a detection data set from templates or meshes.
        count: The number of images per class, or of scenes with `format`, from 1 to 10,000,000.
        size: The width and height of the images in pixels. By default it depends on the data. A scene has 640.
        seed: The random seed, 0 or more.
        crop: "face" or "none". By default a single image's renders are cropped to the face, and those of a directory
            keep their framing.
        backgrounds: A directory of images to put behind meshes and cut-outs.

    Returns:
        The path of `manifest.jsonl`, which has one line per image.

    Raises:
        ToughenError: If an argument is invalid, `source` has no usable image, or `out` holds other files.
    """
    output_directory = Path(out)
    require_range("a count", count, 1, MAX_COUNT)
    check_seed(seed)
    if format is not None:
        if augment not in (None, "cutouts", "mesh") or crop not in (None, "none"):
            raise ToughenError("--format renders whole scenes of cut-outs and meshes. Remove --augment and --crop.")
        return _synthesize_scenes(source, output_directory, format, count, size, seed, backgrounds)
    if augment is None:
        raise ToughenError("Pass --augment, such as --augment cutouts, or --format coco or yolo for scenes with boxes.")
    augmentation = Augmentation.parse(augment, omit_default_base=True)
    if augmentation.uses_outlier_exposure or augmentation.uses_mining:
        raise ToughenError("'unknowns' and 'mine' apply only during training. Remove them from synth's --augment.")
    with distributed.join_process_group("cpu"):
        require_usable_output_directory(output_directory, "synth")
        pipeline = create_pipeline(
            source, augmentation, size, crop, backgrounds, always=True, output_directory=output_directory
        )
        return write_synthetic_dataset(pipeline, augmentation, output_directory, count, seed)


def _synthesize_scenes(
    source: PathLike,
    output_directory: Path,
    annotation_format: str,
    count: int,
    size: int | None,
    seed: int,
    backgrounds: PathLike | None,
) -> Path:
    # These modules import numba, which the augmentations without a renderer do not need.
    from toughen.synthesis.detection_objects import read_objects
    from toughen.synthesis.detection_scenes import DetectionSceneConfig, DetectionSceneGenerator
    from toughen.synthesis.detection_writer import ANNOTATION_FORMATS, write_detection_dataset

    require_choice("--format", annotation_format, ANNOTATION_FORMATS)
    config = DetectionSceneConfig() if size is None else DetectionSceneConfig(size)
    with distributed.join_process_group():
        require_usable_output_directory(output_directory, "synth")
        background_images = None if backgrounds is None else BackgroundImages(backgrounds, config.size)
        objects = read_objects(source, config.size, output_directory)
        generator = DetectionSceneGenerator(objects.objects, objects.labels, config, background_images)
        return write_detection_dataset(generator, objects, annotation_format, output_directory, count, seed)
