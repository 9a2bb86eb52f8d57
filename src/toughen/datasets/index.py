"""Resolution of a command's DATA argument to samples, before any image is fully decoded.

DATA is a directory of classes or splits, a label table, a zip of either, or the name of a torchvision dataset.
"""

import functools
import os
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError, UnreadableImageError, format_truncated_list
from toughen.core.progress import logger
from toughen.datasets.annotations import discovery
from toughen.datasets.annotations.annotated_images import Annotations
from toughen.datasets.archives import is_archive, resolve_archive_path
from toughen.datasets.directory_layout import DirectoryLayout, find_layout
from toughen.datasets.file_name_classes import list_file_name_samples, make_sample_from_stem
from toughen.datasets.label_table import TABLE_EXTENSIONS, read_table
from toughen.datasets.names import parse_split_name
from toughen.datasets.scanning import IMAGE_AND_VIDEO_EXTENSIONS, DirectoryTree, Sample, scan_directory
from toughen.datasets.skipped_files import describe_skipped_files, warn_about_skipped_files
from toughen.datasets.split_samples import (
    expand_videos,
    find_empty_classes,
    find_tables,
    list_class_samples,
    list_layout_samples,
    make_no_classes_error,
    match_class_case,
    require_readable_classes,
    warn_about_unused_images,
)
from toughen.datasets.torchvision_datasets import TORCHVISION_DATASETS, prepare_torchvision_dataset
from toughen.imaging.decode import open_image
from toughen.imaging.formats import MESH_EXTENSIONS, is_mesh_path

SIZE_SAMPLE_COUNT = 15
# The largest default input size, in pixels.
MAX_TYPICAL_IMAGE_SIZE = 224
# In a zip, a table with such a stem takes precedence over the directory names.
LABEL_TABLE_PATTERN = re.compile(r"^(train(ing)?[\W_]?)?labels?$|^train$|^annotations$", re.IGNORECASE)


@dataclass(frozen=True)
class DatasetIndex:
    """The input files of a training command.

    Attributes:
        source: The DATA argument.
        train: The training images.
        meshes: The training meshes.
        evaluation_splits: The images of "val" and "test", where the dataset has those splits.
        annotation_sources: The COCO or YOLO annotations of "val" and "test", where those hold annotated images.
    """

    source: str
    train: list[Sample]
    meshes: list[Sample]
    evaluation_splits: dict[str, list[Sample]]
    annotation_sources: discovery.SourcesBySplit = field(default_factory=dict)

    @classmethod
    def from_source(cls, data: PathLike, output_directory: Path, with_meshes: bool | None) -> DatasetIndex:
        """List and validate the files of a dataset.

        Args:
            data: The DATA argument.
            output_directory: The command's output directory, which may be inside `data`.
            with_meshes: Whether to train on meshes. None means true if at least two classes have a mesh.

        Returns:
            The index.

        Raises:
            ToughenError: `data` cannot be listed, has fewer than two training classes, or has a class that occurs
                only in an evaluation split.
        """
        if with_meshes is None:
            with_meshes = len({mesh.class_name for mesh in list_meshes(data)}) > 1
        if with_meshes:
            meshes, splits = list_splits_with_meshes(data, output_directory)
        else:
            meshes, splits = [], list_splits(data, output_directory)
        train = get_training_samples(splits, data)
        classes = sorted({sample.class_name for sample in (*meshes, *train)})
        require_two_classes(classes, data)
        evaluation_splits = {split: samples for split, samples in splits.items() if split != "train"}
        for samples in evaluation_splits.values():
            require_known_classes(samples, classes)
        path = _resolve_source(data, expect_multiple_classes=True)
        annotation_sources = _separate_annotations(_scan_with_meshes(path))[1] if path.is_dir() else {}
        return cls(str(data), train, meshes, evaluation_splits, annotation_sources)

    @functools.cached_property
    def annotated_splits(self) -> dict[str, Annotations]:
        """The annotated images of "val" and "test". They are read on first access, which may raise ToughenError."""
        return {split: discovery.read_sources(sources) for split, sources in self.annotation_sources.items()}

    def warn_about_unused_annotations(self) -> None:
        """Log a warning for each annotated split, on behalf of a command that trains no detector."""
        for split, sources in self.annotation_sources.items():
            logger.warning(
                f"Left out the annotated {split} images of {sources[0].path}. Only `toughen train --detect` uses boxes."
            )

    @functools.cached_property
    def typical_image_size(self) -> int:
        """The `estimate_image_size` of the training images, in pixels."""
        return estimate_image_size(self.train)


class AnnotatedSplit(NamedTuple):
    """The `annotation_sources` of a split, and the `samples` in any class directories that it has too."""

    annotation_sources: list[discovery.AnnotationSource]
    samples: list[Sample]

    def read_annotations(self) -> Annotations:
        """Return the annotated images. Raise a ToughenError if the annotations are invalid."""
        return discovery.read_sources(self.annotation_sources)


def estimate_image_size(samples: Sequence[Sample]) -> int:
    """Return the median shorter side of a subsample of `samples`, in pixels, up to MAX_TYPICAL_IMAGE_SIZE."""
    sizes = []
    for sample in samples[:: max(1, len(samples) // SIZE_SAMPLE_COUNT)]:
        with suppress(UnreadableImageError):  # Reported later, when all images are decoded.
            sizes.append(min(*open_image(sample.path, min_size=MAX_TYPICAL_IMAGE_SIZE).size, MAX_TYPICAL_IMAGE_SIZE))
    return statistics.median_low(sizes or [MAX_TYPICAL_IMAGE_SIZE])


def require_two_classes(classes: list[str], data: PathLike) -> None:
    """Raise a ToughenError that names `data` if `classes` has only one item."""
    if len(classes) < 2:
        raise ToughenError(
            f"{data} has only one class, {classes[0]!r}, and a classifier needs at least two. "
            "Pass the directory that contains one subdirectory per class."
        )


def require_known_classes(samples: Sequence[Sample], classes: list[str]) -> None:
    """Raise a ToughenError if the class of any of `samples` is not in `classes`."""
    if unknown_classes := sorted({sample.class_name for sample in samples} - set(classes)):
        raise ToughenError(
            f"The evaluation images have classes that training lacks: {format_truncated_list(unknown_classes)}. "
            f"Rename them to match ({format_truncated_list(classes, 3)}), or move them out and pass them with --ood."
        )


def list_splits(data: PathLike, output_directory: Path | None = None) -> dict[str, list[Sample]]:
    """List the labeled images of a dataset.

    Args:
        data: The DATA argument.
        output_directory: The command's output directory. Its ancestors are not reported as empty classes.

    Returns:
        The samples of "train", "val" and "test", for the splits that the dataset has.

    Raises:
        ToughenError: `data` is missing, ambiguous or has no labeled images.
    """
    return _list_splits(data, output_directory, expect_multiple_classes=True)


def list_test_images(data: PathLike) -> list[Sample]:
    """List the images to evaluate on.

    Args:
        data: A dataset as for `list_splits`, which may have a single class.

    Returns:
        The test split if there is one, else the validation split, else all images.

    Raises:
        ToughenError: `data` is missing, ambiguous or has no labeled images.
    """
    splits = _list_splits(data, None, expect_multiple_classes=False)
    return splits.get("test") or splits.get("val") or splits["train"]


def find_annotated_split(
    data: PathLike, classes: Sequence[str] | None, split_order: Sequence[str] = ("test", "val", "train")
) -> AnnotatedSplit | None:
    """Find the COCO or YOLO annotations to evaluate or calibrate on.

    Args:
        data: A directory, a zip, a COCO file or the YAML file of a YOLO dataset.
        classes: The class names of the model, which identify class directories beside the annotated images. If None,
            they are inferred from the directory names.
        split_order: The splits in order of preference. Images outside any split belong to "train".

    Returns:
        The first split that has annotations or class directories, or None if that split has no annotations.

    Raises:
        ToughenError: `data` cannot be listed.
    """
    path, layout = resolve_archive_path(data), DirectoryLayout()
    if discovery.is_annotation_file(path):
        sources = discovery.list_file_sources(path)
    elif path.is_dir():
        root = scan_directory(path, IMAGE_AND_VIDEO_EXTENSIONS)
        class_names = discovery.fold_class_names(classes or discovery.list_training_names(root))
        sources = discovery.find_sources(root, class_names)
        if sources:
            layout = find_layout(discovery.remove_annotated_images(root, sources, class_names), False)
    else:
        return None
    for split in split_order:
        samples = [sample for directory in layout.splits.get(split, []) for sample in list_class_samples(directory)]
        if split in sources:
            return AnnotatedSplit(sources[split], expand_videos(match_class_case(samples, classes or ())))
        if samples:
            break
    return None


def list_synthesis_sources(source: PathLike, output_directory: Path) -> list[Sample]:
    """List the images to synthesize from.

    Args:
        source: A dataset as for `list_splits`, or one image, video or flat directory of numbered images, which
            becomes a single class.
        output_directory: As for `list_splits`.

    Returns:
        The training samples.

    Raises:
        ToughenError: `source` is missing, ambiguous or has no training images.
    """
    path = _resolve_source(source, expect_multiple_classes=True)
    if is_single_file(path):
        return expand_videos([make_sample_from_stem(str(path))])
    if path.is_dir():
        root, _ = _separate_annotations(scan_directory(path, IMAGE_AND_VIDEO_EXTENSIONS))
        has_classes = root.subdirectories or list_file_name_samples(root.files, root.name)
        if root.files and not has_classes and not find_empty_classes(root, output_directory):
            warn_about_skipped_files(root.skipped_files, root.path)
            return expand_videos([Sample(file_path, root.name) for file_path in root.files])
    return get_training_samples(list_splits(source, output_directory), source)


def list_meshes(data: PathLike) -> list[Sample]:
    """List the training meshes.

    Args:
        data: One mesh file, a directory or a zip. The class of a mesh outside any class directory is its file stem.

    Returns:
        The meshes sorted by path, or an empty list.

    Raises:
        ToughenError: The directory cannot be listed, or its splits are ambiguous.
    """
    path = _resolve_source(data, expect_multiple_classes=True)
    if not path.is_dir():
        return [make_sample_from_stem(str(path))] if is_mesh_path(str(path)) else []
    root = _scan_with_meshes(path)
    if not any(map(is_mesh_path, root.list_files())):
        return []
    root, _ = _separate_annotations(root)
    samples: list[Sample] = []
    for directory in find_layout(root, expect_multiple_classes=False).splits.get("train", []):
        samples += map(make_sample_from_stem, directory.files)
        samples += list_class_samples(directory)
    return sorted(sample for sample in samples if is_mesh_path(sample.path))


def list_splits_with_meshes(data: PathLike, output_directory: Path) -> tuple[list[Sample], dict[str, list[Sample]]]:
    """List the meshes and the images of a dataset.

    Args:
        data: As for `list_meshes`.
        output_directory: As for `list_splits`.

    Returns:
        The meshes, and the images by split. "train" may be empty, and includes the textures of the meshes.

    Raises:
        ToughenError: `data` has no mesh, or its splits are ambiguous.
    """
    meshes, path = list_meshes(data), _resolve_source(data, expect_multiple_classes=True)
    if not meshes:
        skipped_files = _scan_with_meshes(path).skipped_files if path.is_dir() else [str(path)]
        fix = describe_skipped_files(skipped_files, str(path if path.is_dir() else path.parent))
        fix = fix or "Add an STL, 3MF, OBJ, GLB or PLY file for each class, or change --augment."
        raise ToughenError(f"{data} holds no meshes. {fix}")
    if not path.is_dir():
        return meshes, {"train": []}
    root, _ = _separate_annotations(_scan_with_meshes(path))
    layout = find_layout(root, expect_multiple_classes=False)
    train = []
    for directory in layout.splits.pop("train"):
        require_readable_classes(directory, output_directory, has_file_classes=any(map(is_mesh_path, directory.files)))
        warn_about_unused_images(directory)
        train += list_class_samples(directory)
    splits = {"train": train, **list_layout_samples(layout, path, output_directory)}
    warn_about_skipped_files(root.skipped_files, root.path)
    return meshes, {
        split: expand_videos([sample for sample in samples if not is_mesh_path(sample.path)])
        for split, samples in splits.items()
    }


def get_training_samples(splits: dict[str, list[Sample]], data: PathLike) -> list[Sample]:
    """Return `splits["train"]`, or raise a ToughenError that names `data` if that split is missing."""
    if "train" not in splits:
        hint = "Add a directory `train` of class directories" if not _is_table(Path(data)) else "Mark some rows `train`"
        raise ToughenError(f"{data} lists no training images. {hint}.")
    return splits["train"]


def is_single_file(source: PathLike) -> bool:
    """Return whether `source` is an existing file other than a label table or a zip."""
    return Path(source).is_file() and not _is_table(Path(source)) and not is_archive(source)


def _list_splits(
    data: PathLike, output_directory: Path | None, expect_multiple_classes: bool
) -> dict[str, list[Sample]]:
    path = _resolve_source(data, expect_multiple_classes)
    if str(data) in TORCHVISION_DATASETS and not path.exists():
        path = prepare_torchvision_dataset(str(data))
    if _is_table(path):
        splits = read_table(path)
    else:
        scanned_root = scan_directory(path, IMAGE_AND_VIDEO_EXTENSIONS)
        root, _ = _separate_annotations(scanned_root)
        layout = find_layout(root, expect_multiple_classes)
        if all(len(directory.subdirectories) < 2 for directory in layout.splits.get("train", [])):
            _reject_annotated_training_images(scanned_root)
        splits = list_layout_samples(layout, path, output_directory)
        if not splits:
            raise make_no_classes_error(next(iter(layout.splits.values()))[0], path)
        warn_about_skipped_files(root.skipped_files, root.path)
    return {split: expand_videos(samples) for split, samples in splits.items()}


def _separate_annotations(root: DirectoryTree) -> tuple[DirectoryTree, discovery.SourcesBySplit]:
    """Return `root` without the annotated images of its "val" and "test" splits, and the annotations of those."""
    class_names = discovery.fold_class_names(discovery.list_training_names(root))
    sources = discovery.find_sources(root, class_names)
    sources.pop("train", None)
    return (discovery.remove_annotated_images(root, sources, class_names) if sources else root), sources


def _reject_annotated_training_images(root: DirectoryTree) -> None:
    """Raise a ToughenError if the training split of `root`, which has no class directories, has annotations."""
    if sources := discovery.find_sources(root, set()).get("train"):
        raise ToughenError(
            f"{sources[0].path} has boxes on the training images, but toughen learns from templates or meshes of each "
            "class. Put those in `train`, and the annotated images with their annotations in `val` or `test`."
        )


def _resolve_source(data: PathLike, expect_multiple_classes: bool) -> Path:
    """Return `data` or, for a zip, the extracted directory or label table that a user would pass after unpacking."""
    path = resolve_archive_path(data)
    if not is_archive(data):
        return path
    directory = _scan_with_meshes(path)
    # Compressing a directory adds it as a level. Only a test set may consist of one class directory.
    while len(directory.subdirectories) == 1 and not directory.files and not find_tables(Path(directory.path)):
        child = directory.subdirectories[0]
        may_be_class = not expect_multiple_classes and not child.subdirectories and not find_tables(Path(child.path))
        has_other_classes = any(not file.startswith(child.path + os.sep) for file in directory.skipped_files)
        if may_be_class or has_other_classes:
            break
        directory = child
    tables = [
        table for table in find_tables(Path(directory.path)) if parse_split_name(table.stem)[0] in (None, "train")
    ]
    label_tables = [table for table in tables if LABEL_TABLE_PATTERN.search(table.stem)]
    has_class_directories = any(
        len(split_directory.subdirectories) > 1
        for split_directory in find_layout(directory, expect_multiple_classes).splits.get("train", [])
    )
    candidates = label_tables or ([] if has_class_directories else tables)
    has_meshes = any(map(is_mesh_path, directory.list_files()))
    return candidates[0] if len(candidates) == 1 and not has_meshes else Path(directory.path)


def _scan_with_meshes(path: Path) -> DirectoryTree:
    return scan_directory(path, (*MESH_EXTENSIONS, *IMAGE_AND_VIDEO_EXTENSIONS))


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_EXTENSIONS and not path.is_dir()
