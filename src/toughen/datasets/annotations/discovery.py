"""Finding the annotated images of a dataset, and separating them from its class directories."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from toughen.core.errors import ToughenError, format_truncated_list
from toughen.core.progress import logger
from toughen.datasets.annotations.annotated_images import AnnotatedImage, Annotations
from toughen.datasets.annotations.coco import CocoFile, find_coco_files
from toughen.datasets.annotations.yolo import YAML_EXTENSIONS, YoloLabels, find_yolo_labels, list_yaml_splits
from toughen.datasets.names import is_container_name, match_split_name, normalize_class_name, parse_split_name
from toughen.datasets.scanning import DirectoryTree, scan_directory

EVALUATION_SPLITS = ("val", "test")
ANNOTATION_FILE_EXTENSIONS = (".json", *YAML_EXTENSIONS)

type AnnotationSource = CocoFile | YoloLabels
type SourcesBySplit = dict[str, list[AnnotationSource]]


def is_annotation_file(path: Path) -> bool:
    """Return whether `path` is an existing file with the extension of COCO's JSON or YOLO's YAML."""
    return path.suffix.lower() in ANNOTATION_FILE_EXTENSIONS and path.is_file()


def list_file_sources(path: Path) -> SourcesBySplit:
    """List the annotations of one file.

    Args:
        path: A COCO file, or the YAML file of a YOLO dataset.

    Returns:
        The sources by split. One without a split is under "train".

    Raises:
        ToughenError: The YAML file is invalid, or has no labeled images.
    """
    if path.suffix.lower() not in YAML_EXTENSIONS:
        return {"train": [CocoFile(path)]}
    sources_by_split: SourcesBySplit = {}
    for labels in list_yaml_splits(path):
        sources_by_split.setdefault(labels.split or "train", []).append(labels)
    if not sources_by_split:
        # The file has only the class names, or the paths of another machine.
        for split, sources in find_sources(scan_directory(path.parent), set()).items():
            if yolo_sources := [source for source in sources if isinstance(source, YoloLabels)]:
                sources_by_split[split] = [replace(source, path=path) for source in yolo_sources]
    if not sources_by_split:
        raise ToughenError(
            f"Found no images with label files for {path}. Set its `val` to a directory `images` beside `labels`."
        )
    return sources_by_split


def find_sources(root: DirectoryTree, class_names: Collection[str]) -> SourcesBySplit:
    """Find the annotations in a directory, in its splits and in the levels between, without reading them.

    Args:
        root: The scanned dataset directory.
        class_names: The result of `fold_class_names`. Such directories are not searched.

    Returns:
        The sources by split. Those outside any split are under "train", as class directories are.
    """
    sources_by_split: SourcesBySplit = {}
    for split, source in _iter_sources(root, "train", class_names):
        sources_by_split.setdefault(split, []).append(source)
    return sources_by_split


def remove_annotated_images(
    directory: DirectoryTree, annotated_splits: Collection[str], class_names: Collection[str], split: str = "train"
) -> DirectoryTree:
    """Return `directory` with only the class directories left in its annotated splits.

    Args:
        directory: A scanned directory.
        annotated_splits: The keys of the result of `find_sources`.
        class_names: As for `find_sources`.
        split: The split of `directory` itself.
    """
    is_annotated = split in annotated_splits
    has_class_children = not directory.get_subdirectory_names().isdisjoint(class_names)
    children = []
    for child in directory.subdirectories:
        child_split = _get_child_split(child, split, class_names)
        if child_split == split and not is_container_name(child.name) and has_class_children:
            children.append(child)
            continue
        child = remove_annotated_images(child, annotated_splits, class_names, child_split)
        if child.count_files():
            children.append(child)
    empty_paths = [path for path in directory.empty_subdirectories if not is_container_name(os.path.basename(path))]
    files = [] if is_annotated else directory.files
    return replace(directory, files=files, subdirectories=children, empty_subdirectories=empty_paths)


def fold_class_names(names: Collection[str]) -> set[str]:
    """Return the case-folded `names`, without those such as "images", which do not show that a directory is a class."""
    return {name.casefold() for name in map(normalize_class_name, names) if not is_container_name(name)}


def list_training_names(directory: DirectoryTree, depth: int = 3) -> list[str]:
    """Return the names that may be training classes, down to `depth` levels below `directory`."""
    children = [child for child in directory.subdirectories if parse_split_name(child.name)[0] not in EVALUATION_SPLITS]
    # A wrapper is no class, and most files are classes only where there are no directories.
    names = [child.name for child in children if len(children) > 1]
    if len(children) <= 1:
        names += [Path(path).stem for path in directory.files]
    for child in children:
        if depth > 1 and (len(children) == 1 or is_container_name(child.name) or parse_split_name(child.name)[0]):
            names += list_training_names(child, depth - 1)
    return names


def read_sources(sources: Sequence[AnnotationSource]) -> Annotations:
    """Read the annotations of one split.

    Args:
        sources: A value of the result of `find_sources`.

    Returns:
        The images of all sources, without the boxes that have no area.

    Raises:
        ToughenError: A source is invalid or has no readable image, or two COCO files compete for the same images.
    """
    coco_files = [source for source in sources if isinstance(source, CocoFile)]
    if len({(file.path.parent, file.split) for file in coco_files}) < len(coco_files):
        names = format_truncated_list([str(file.path) for file in coco_files])
        raise ToughenError(f"Expected one COCO file, got {names}. Pass the path of one, or move the others out.")
    name = " and ".join(dict.fromkeys(str(source.path) for source in sources))
    boxes_by_path = {path: boxes for source in sources for path, boxes in source.read_images()}
    if not boxes_by_path:
        raise ToughenError(f"{name} has no readable image. Export the annotations again, with their images.")
    images, degenerate_paths = [], []
    for path, boxes in boxes_by_path.items():
        valid_boxes = [box for box in boxes if box.box[2] > box.box[0] and box.box[3] > box.box[1]]
        images.append(AnnotatedImage(path, valid_boxes))
        if len(valid_boxes) < len(boxes):
            degenerate_paths.append(path)
    if degenerate_paths:
        logger.warning(f"Left out the boxes without width or height on {format_truncated_list(degenerate_paths)}.")
    return Annotations(name, images)


def _iter_sources(
    directory: DirectoryTree, split: str, class_names: Collection[str]
) -> Iterator[tuple[str, AnnotationSource]]:
    # Beside classes, `annotations.json` may have any format.
    trusts_names = not _has_class_directory(directory, class_names)
    found_splits = set()
    for source in find_coco_files(directory, trusts_names) or find_yolo_labels(directory):
        source_split = split if split in EVALUATION_SPLITS else source.split or split
        found_splits.add(source_split)
        yield source_split, source
    for child in directory.subdirectories:
        child_split = _get_child_split(child, split, class_names)
        is_wrapper = len(directory.subdirectories) == 1 and child.name.casefold() not in class_names
        if child_split not in found_splits and (child_split != split or is_wrapper or is_container_name(child.name)):
            for source_split, source in _iter_sources(child, child_split, class_names):
                if source_split not in found_splits:
                    yield source_split, source


def _get_child_split(child: DirectoryTree, parent_split: str, class_names: Collection[str]) -> str:
    """Return the split of a directory. Everything inside `val` or `test` belongs to that split."""
    if parent_split in EVALUATION_SPLITS or child.name.casefold() in class_names:
        return parent_split
    # "test_tube" is a class, but not if it has a directory `images`.
    is_split = (
        match_split_name(child.name) or is_container_name(child.name) or "images" in child.get_subdirectory_names()
    )
    return (parse_split_name(child.name)[0] if is_split else None) or parent_split


def _has_class_directory(directory: DirectoryTree, class_names: Collection[str]) -> bool:
    return any(
        child.name.casefold() in class_names or _has_class_directory(child, class_names)
        for child in directory.subdirectories
    )
