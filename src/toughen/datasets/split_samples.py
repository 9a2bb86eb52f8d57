"""The samples in the split directories of a dataset. Whatever is left out is named."""

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from toughen.core.errors import ToughenError, UnreadableImageError, format_truncated_list
from toughen.core.progress import logger
from toughen.core.threads import map_in_threads
from toughen.datasets.directory_layout import DirectoryLayout, is_flat
from toughen.datasets.file_name_classes import find_repeated_prefixes, list_file_name_samples, make_sample_from_stem
from toughen.datasets.label_table import TABLE_EXTENSIONS, read_table
from toughen.datasets.names import REJECTED_MARKER_FILE, UNKNOWN_DIRECTORY
from toughen.datasets.scanning import DirectoryTree, Sample
from toughen.datasets.skipped_files import describe_skipped_files, is_3d_model, make_skipped_classes_error
from toughen.imaging.formats import UNPACK_FIX, find_unsupported_format, is_mesh_path
from toughen.imaging.video import is_video_path, list_frame_paths, make_frame_path
from toughen.runs.file_names import METADATA_FILE

MAX_FRAMES_PER_VIDEO = 32
MAX_NAMED_CLASSES = 50


def list_layout_samples(layout: DirectoryLayout, root: Path, output_directory: Path | None) -> dict[str, list[Sample]]:
    """List the labeled files of each split.

    Args:
        layout: The directories of each split.
        root: The dataset directory.
        output_directory: The command's output directory. Its ancestors are not reported as empty classes.

    Returns:
        The samples of the splits that have labels.

    Raises:
        ToughenError: A training directory has no classes, or has a class in an unsupported format.
    """
    splits: dict[str, list[Sample]] = {}
    for split in ("train", "val", "test"):
        for directory in layout.splits.get(split, []):
            training_classes = None if split == "train" else {sample.class_name for sample in splits.get("train", [])}
            if samples := _list_split_samples(directory, root, output_directory, training_classes):
                splits.setdefault(split, []).extend(samples)
            elif split == "train":
                raise make_no_classes_error(directory, root)
            else:
                logger.warning(
                    f"Left out {directory.path}, as it has no labels: its images are not in class directories. "
                    "Use `toughen predict` to label them. If the directory is itself a class, rename it."
                )
    if layout.excluded:
        names = format_truncated_list([os.path.relpath(directory.path, root) for directory in layout.excluded])
        logger.warning(f"Left out of {root}, as they are neither train, val, test nor classes: {names}.")
    classes = {sample.class_name for sample in splits.get("train", [])}
    return {split: match_class_case(samples, classes) for split, samples in splits.items()}


def match_class_case(samples: list[Sample], classes: Collection[str]) -> list[Sample]:
    """Rename the class of each of `samples` to its unique case-insensitive match in `classes`, as "Cat" to "cat"."""
    folded_counts = Counter(name.casefold() for name in classes)
    class_by_folded_name = {name.casefold(): name for name in classes if folded_counts[name.casefold()] == 1}
    return [Sample(path, class_by_folded_name.get(class_name.casefold(), class_name)) for path, class_name in samples]


def list_class_samples(directory: DirectoryTree) -> list[Sample]:
    """List the files in the class directories of `directory`, without the images that `predict` rejected."""
    return [
        Sample(path, child.name)
        for child in directory.subdirectories
        if not _is_rejected_directory(child)
        for path in child.list_files()
    ]


def expand_videos(samples: list[Sample]) -> list[Sample]:
    """Replace each video by up to `MAX_FRAMES_PER_VIDEO` evenly spaced frames.

    Args:
        samples: Images and videos.

    Returns:
        The samples in order, without the video of a Live Photo, which is a `.mov` file with the stem of an image.
    """
    video_paths = [sample.path for sample in samples if is_video_path(sample.path)]
    if not video_paths:
        return samples
    image_stems = {os.path.splitext(sample.path)[0] for sample in samples if not is_video_path(sample.path)}
    live_photo_paths = {path for path in video_paths if path.lower().endswith(".mov") and path[:-4] in image_stems}
    if live_photo_paths:
        logger.info(f"Left out the videos of {len(live_photo_paths):,} Live Photos, and kept their still images.")
    video_paths = [path for path in video_paths if path not in live_photo_paths]
    frame_paths_by_video = dict(zip(video_paths, map_in_threads(_list_video_frames, video_paths), strict=True))
    return [
        Sample(frame_path, class_name)
        for path, class_name in samples
        if path not in live_photo_paths
        for frame_path in frame_paths_by_video.get(path, [path])
    ]


def require_readable_classes(directory: DirectoryTree, output_directory: Path | None, has_file_classes: bool) -> None:
    """Check that no class of a training directory is lost to its format, and warn about empty class directories.

    Args:
        directory: A split directory.
        output_directory: As for `list_layout_samples`.
        has_file_classes: Whether each file directly in `directory` is a class.

    Raises:
        ToughenError: A class has only skipped files or, among meshes, an unsupported 3D model and no mesh.
    """
    empty_paths = set(directory.empty_subdirectories)
    is_mesh_by_child = {
        child.path: any(is_mesh_path(path) for path in child.list_files())
        for child in (directory.subdirectories if directory.skipped_files else [])
    }
    has_meshes = any(is_mesh_by_child.values()) or any(is_mesh_path(path) for path in directory.files)
    paths_by_class: dict[str, list[str]] = {}
    for path in directory.skipped_files:
        unsupported_format = find_unsupported_format(path)
        if unsupported_format and unsupported_format.fix == UNPACK_FIX:
            continue  # An archive is as likely a backup as a class.
        name, *nested_names = Path(path).relative_to(directory.path).parts
        child_path = os.path.join(directory.path, name)
        # The images beside an unsupported 3D model would be its textures.
        lacks_mesh = has_meshes and is_3d_model(path) and is_mesh_by_child.get(child_path) is False
        if child_path in empty_paths or lacks_mesh:
            paths_by_class.setdefault(name, []).append(path)
        elif has_file_classes and not nested_names:
            paths_by_class.setdefault(Path(name).stem, []).append(path)
    if paths_by_class:
        raise make_skipped_classes_error(paths_by_class, directory.path)
    _warn_about_empty_classes(directory, output_directory)


def warn_about_unused_images(directory: DirectoryTree) -> None:
    """Warn about the images beside the meshes of `directory` that are named after no mesh."""
    mesh_stems = tuple(Path(path).stem for path in directory.files if is_mesh_path(path))
    names = [name for name in map(os.path.basename, directory.files) if not name.startswith(mesh_stems)]
    if names:
        logger.warning(
            f"Left out of {directory.path}, unless they are textures: {format_truncated_list(names)}. "
            "Beside meshes, a class of images needs a directory of its own."
        )


def find_empty_classes(directory: DirectoryTree, output_directory: Path | None) -> list[str]:
    """Return the names of the empty subdirectories, except the ancestors of this or any other output directory."""
    names = []
    for path in map(Path, directory.empty_subdirectories):
        contains_output = output_directory is not None and output_directory.resolve().is_relative_to(path.resolve())
        if not contains_output and not any(path.rglob(METADATA_FILE)):
            names.append(path.name)
    return names


def find_tables(directory: Path) -> list[Path]:
    """Return the sorted paths of the tables directly in `directory`, except a competition's sample submission."""
    return [
        path
        for path in sorted(directory.iterdir())
        if path.suffix.lower() in TABLE_EXTENSIONS and "submission" not in path.name.lower() and path.name[0] != "."
    ]


def make_no_classes_error(directory: DirectoryTree, root: Path) -> ToughenError:
    """Build the error for a `directory` without classes, with hints from its files and the tables under `root`."""
    hint = "Put each class's images in a subdirectory named after the class"
    skipped_files = describe_skipped_files(directory.skipped_files, directory.path)
    if not directory.files:
        if any(map(_is_rejected_directory, directory.subdirectories)):
            return ToughenError(f"Every image of {directory.path} was rejected as unknown. {hint}.")
        return ToughenError(f"{directory.path} holds no images. {skipped_files or f'{hint}.'}")

    if len(likely_classes := find_repeated_prefixes(directory.files)) > 1:
        names = format_truncated_list(likely_classes)
        hint = f"The classes seem to be in the file names: {names}. {hint}, or list them in a table"
    else:
        hint += ", or keep one file per class and name it after the class"
    if table_paths := [str(path) for path in _find_ancestor_tables(directory, root)]:
        hint += f". If a table has the labels, pass it instead of the directory: {format_truncated_list(table_paths)}"
    if any(Path(path).with_suffix(".xml").exists() for path in directory.files):
        hint += ". If the XML files have boxes, export them in COCO or YOLO format"
    return ToughenError(f"{directory.path} has images but no class directories. {hint}. {skipped_files}".rstrip())


def _list_split_samples(
    directory: DirectoryTree, root: Path, output_directory: Path | None, training_classes: set[str] | None
) -> list[Sample]:
    """List the labeled files of one split directory. `training_classes` is None for the training split itself."""
    # Roboflow exports label each split with this table.
    table_path = Path(directory.path, "_classes.csv")
    if is_flat(directory) and table_path.is_file():
        return [sample for samples in read_table(table_path).values() for sample in samples]
    file_samples = _list_file_samples(directory, root, training_classes)
    samples = file_samples + list_class_samples(directory)
    if not samples:
        return []
    if training_classes is None:
        require_readable_classes(directory, output_directory, has_file_classes=bool(file_samples))
    else:
        _warn_about_empty_classes(directory, output_directory)
    if unlabeled_paths := sorted(set(directory.files) - {sample.path for sample in file_samples}):
        names = format_truncated_list([os.path.basename(path) for path in unlabeled_paths])
        logger.warning(f"Left out of {directory.path}, as they are in no class directory: {names}.")
    for child in filter(_is_rejected_directory, directory.subdirectories):
        logger.warning(
            f"Left out the {child.count_files():,} images of {child.path}, which `predict` rejected. "
            "Move them to their classes, or rename the directory to make it a class."
        )
    if training_classes is None and any(sample.class_name == UNKNOWN_DIRECTORY for sample in samples):
        logger.warning(f"{UNKNOWN_DIRECTORY!r} is a class. If it holds images that `predict` rejected, move it out.")
    return samples


def _list_file_samples(directory: DirectoryTree, root: Path, training_classes: set[str] | None) -> list[Sample]:
    """List the files directly in `directory` whose stems are class names."""
    if not is_flat(directory):
        return []
    if training_classes is not None:
        folded_classes = {name.casefold() for name in training_classes}
        samples = [make_sample_from_stem(path) for path in directory.files]
        # An unlabeled test set is often numbered, and so are the classes of many datasets.
        match_count = sum(sample.class_name.casefold() in folded_classes for sample in samples)
        is_labeled = 2 * match_count > len(samples) and not all(sample.class_name.isdigit() for sample in samples)
        return samples if is_labeled else []
    samples = list_file_name_samples(directory.files, directory.name)
    if not samples or any(_are_labeled_by_table(samples, path) for path in _find_ancestor_tables(directory, root)):
        return []
    logger.info(f"Each of the {len(samples):,} files in {directory.path} is a class, named after the file.")
    return samples


def _are_labeled_by_table(samples: list[Sample], table_path: Path) -> bool:
    """Return whether the table at `table_path` is a valid label table for most of `samples`."""
    try:
        splits = read_table(table_path)
    except ToughenError:
        return False
    labeled_paths = {sample.path for split_samples in splits.values() for sample in split_samples}
    return 2 * sum(os.path.normpath(sample.path) in labeled_paths for sample in samples) > len(samples)


def _find_ancestor_tables(directory: DirectoryTree, root: Path) -> list[Path]:
    ancestors = Path(directory.path), *Path(directory.path).parents
    return [path for ancestor in ancestors if ancestor.is_relative_to(root) for path in find_tables(ancestor)]


def _warn_about_empty_classes(directory: DirectoryTree, output_directory: Path | None) -> None:
    if empty_classes := find_empty_classes(directory, output_directory):
        names = format_truncated_list(empty_classes, MAX_NAMED_CLASSES)
        logger.warning(f"Left out of {directory.path}, as they hold no images: the class directories {names}.")


def _is_rejected_directory(directory: DirectoryTree) -> bool:
    return directory.name == UNKNOWN_DIRECTORY and Path(directory.path).with_name(REJECTED_MARKER_FILE).exists()


def _list_video_frames(path: str) -> list[str]:
    try:
        return list_frame_paths(path, MAX_FRAMES_PER_VIDEO)
    except UnreadableImageError:  # Reported later, when all images are decoded.
        return [make_frame_path(path, 0)]
