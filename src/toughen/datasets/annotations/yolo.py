"""Reading of YOLO labels, as Ultralytics, Roboflow, CVAT, Label Studio, LabelImg and `toughen synth` lay them out."""

import codecs
import functools
import itertools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from toughen.core.errors import ToughenError, format_truncated_list
from toughen.core.progress import logger
from toughen.datasets.annotations.annotated_images import (
    AnnotatedBox,
    AnnotatedImage,
    compute_bounding_box,
    read_image_sizes,
    scale_box,
)
from toughen.datasets.archives import find_archive_root
from toughen.datasets.names import SPLIT_BY_WORD, is_container_name, normalize_class_name
from toughen.datasets.scanning import DirectoryTree, scan_directory
from toughen.imaging.decode import IMAGE_EXTENSIONS
from toughen.runs.file_names import IMAGES_DIRECTORY, LABELS_DIRECTORY

YAML_EXTENSIONS = (".yaml", ".yml")
# Text files with one class name per line.
NAME_LIST_PATTERN = re.compile(r"classes\.txt|.+\.names|_darknet\.labels", re.IGNORECASE)
# Rotated boxes and rounding leave 0..1 a little. Pixels leave it by far.
MIN_COORDINATE, MAX_COORDINATE = -0.5, 1.5
# The number of text files that are read to recognize the format.
SAMPLED_FILE_COUNT = 50
_LABEL_LINE_PATTERN = re.compile(r"\s*\d[\d.]*([ \t,]+[-\d.e]+){4}")


@dataclass(frozen=True)
class YoloLabels:
    """Images with YOLO label files that have not been read yet.

    Attributes:
        path: The directory or YAML file that lists the images.
        split: The split that the YAML file gives them, or None.
        image_paths: The images.
    """

    path: Path
    split: str | None
    image_paths: list[str]

    def has_labels(self) -> bool:
        """Return whether any image has a label file in YOLO's format. Other text files may be captions."""
        label_paths = filter(None, self._label_path_by_image.values())
        sampled_paths = itertools.islice((path for path in label_paths if path.stat().st_size), SAMPLED_FILE_COUNT)
        return any(_LABEL_LINE_PATTERN.match(_read_text(path)) for path in sampled_paths)

    def read_images(self) -> list[AnnotatedImage]:
        """Read the class names, the labels and the sizes of the images.

        Returns:
            The readable images. One without a label file has no boxes.

        Raises:
            ToughenError: The class names are missing or ambiguous, or a line of a label file is invalid.
        """
        names_path = self.path if self.path.is_file() else self._find_names_file()
        name_by_index = _read_class_names(names_path)
        has_keypoints = _is_yaml(names_path) and "kpt_shape" in _read_yaml(names_path)
        boxes_by_image = {
            image_path: _read_label_file(label_path, name_by_index, has_keypoints) if label_path else []
            for image_path, label_path in self._label_path_by_image.items()
        }
        self._report_unlabeled_images()
        return [
            AnnotatedImage(path, [box._replace(box=scale_box(box.box, *size)) for box in boxes_by_image[path]])
            for path, size in read_image_sizes(self.image_paths).items()
        ]

    @functools.cached_property
    def _label_path_by_image(self) -> dict[str, Path | None]:
        index_label_files = functools.cache(_index_label_files)
        label_path_by_image = {}
        for path in self.image_paths:
            label_paths = index_label_files(os.path.dirname(path))
            # A large directory without labels needs no keys.
            label_path_by_image[path] = label_paths.get(_make_stem_key(path)) if label_paths else None
        return label_path_by_image

    def _report_unlabeled_images(self) -> None:
        unlabeled_paths = [path for path, label_path in self._label_path_by_image.items() if label_path is None]
        if not unlabeled_paths:
            return
        message = f"Images without a label file count as having no objects: {format_truncated_list(unlabeled_paths)}."
        # A label file that no image uses may be that of a renamed image.
        unused_names = []
        for directory in sorted(set(map(os.path.dirname, unlabeled_paths))):
            stems = {_make_stem_key(path.name) for path in Path(directory).glob("*") if path.suffix.lower() != ".txt"}
            unused_names += [path.name for stem, path in _index_label_files(directory).items() if stem not in stems]
        if unused_names:
            logger.warning(f"{message} These label files have no image: {format_truncated_list(sorted(unused_names))}.")
        else:
            logger.info(message)

    def _find_names_file(self) -> Path:
        """Search from the label files upwards, as far as the directories belong to the dataset."""
        label_path = next(filter(None, self._label_path_by_image.values()))
        for directory in label_path.absolute().parents:
            if paths := [*find_yaml_files(directory), *_find_name_lists(directory)]:
                if any(_read_class_names(path) != _read_class_names(paths[0]) for path in paths[1:]):
                    names = format_truncated_list([path.name for path in paths])
                    raise ToughenError(f"{names} in {directory} list different classes. Keep only one of them.")
                return paths[0]
            is_nested = directory.parent.is_relative_to(self.path.absolute()) or LABELS_DIRECTORY in directory.parts
            if not is_nested and not is_container_name(directory.name):
                break
        raise ToughenError(
            f"The YOLO labels in {label_path.parent} have no class names. Add `classes.txt` to that directory, with "
            "one name per line in the order of the class indices."
        )


def find_yolo_labels(directory: DirectoryTree) -> list[YoloLabels]:
    """Return the splits of the YAML file in `directory`, or else its images if they have labels, or else nothing."""
    for yaml_path in find_yaml_files(Path(directory.path)):
        with suppress(ToughenError):  # A damaged file is reported if its class names are needed.
            if splits := list_yaml_splits(yaml_path):
                return splits
    paths = directory.files
    for child in directory.subdirectories:
        # Splits inside `images` are separate sets.
        if child.name.casefold() == IMAGES_DIRECTORY and not child.get_subdirectory_names() & SPLIT_BY_WORD.keys():
            paths = child.list_files()
    image_paths = [path for path in paths if path.lower().endswith(IMAGE_EXTENSIONS)]
    labels = YoloLabels(Path(directory.path), None, image_paths)
    return [labels] if labels.has_labels() else []


def find_yaml_files(directory: Path) -> list[Path]:
    """Return the YAML files in `directory` that have the key `names`: only `data.yaml`, if that is one of them."""
    paths = [
        path
        for path in sorted(directory.glob("[!.]*"))
        if _is_yaml(path) and re.search(r"\bnames[\"']?\s*:", _read_text(path))
    ]
    return [path for path in paths if path.stem == "data"] or paths


def list_yaml_splits(yaml_path: Path) -> list[YoloLabels]:
    """List the images that a dataset's YAML file names under `train`, `val` and `test`.

    Args:
        yaml_path: The file. Each entry is a directory, a text file of image paths, or a list of either.

    Returns:
        The splits that exist and have labels.

    Raises:
        ToughenError: The file is not a YAML mapping.
    """
    content = _read_yaml(yaml_path)
    roots = [_find_path(str(content.get("path", "")), [yaml_path.parent]) or yaml_path.parent, yaml_path.parent]
    splits = []
    for key, entries in content.items():
        if key not in SPLIT_BY_WORD:
            continue
        image_paths: list[str] = []
        for entry in entries if isinstance(entries, list) else [entries]:
            path = _find_path(str(entry), roots)
            if path and path.is_dir():
                tree = scan_directory(path)
                # Beside `images` there may be masks and previews.
                images = [child for child in tree.subdirectories if child.name == IMAGES_DIRECTORY]
                image_paths += (images[0] if images else tree).list_files()
            elif path:
                lines = filter(None, map(str.strip, _read_text(path).splitlines()))
                for line in lines:
                    # A missing image is reported when it is read.
                    image_path = _find_path(line, [path.parent, *roots]) or path.parent.joinpath(*_split_entry(line))
                    image_paths.append(str(image_path))
        splits.append(YoloLabels(yaml_path, SPLIT_BY_WORD[key], image_paths))
    return [labels for labels in splits if labels.has_labels()]


def _find_path(entry: str, roots: Sequence[Path]) -> Path | None:
    """Resolve `entry` under one of `roots`, or else its longest suffix, since datasets move between machines.

    `..` is dropped first, because Roboflow writes `../test/images` for `test/images`. No path leaves an archive.
    """
    components = _split_entry(entry)
    candidates = [root.joinpath(*components[start:]) for start in range(len(components)) for root in roots]
    if entry and not find_archive_root(roots[-1]):
        candidates[len(roots) : len(roots)] = [root / entry.replace("\\", "/") for root in roots]
    return next((Path(os.path.normpath(path)) for path in candidates if os.path.exists(path)), None)


def _split_entry(entry: str) -> list[str]:
    """Return the components of a path from any system, without its drive, `.` and `..`."""
    return [component for component in re.split(r"^[a-zA-Z]:|[/\\]", entry) if component not in ("", ".", "..")]


def _index_label_files(image_directory: str) -> dict[str, Path]:
    """Return the text files that may label the images of a directory, by `_make_stem_key`."""
    directory = Path(os.path.abspath(image_directory))
    label_directories = [directory, directory / LABELS_DIRECTORY]
    # The labels mirror the images, with `labels` in place of the last `images` in their path.
    for ancestor in (directory, *directory.parents):
        if ancestor.name.casefold() == IMAGES_DIRECTORY:
            siblings = ancestor.parent.glob(LABELS_DIRECTORY, case_sensitive=False)
            label_directories += [sibling / directory.relative_to(ancestor) for sibling in siblings]
            break
    return {
        _make_stem_key(path.name): path
        for label_directory in label_directories
        for path in label_directory.glob("*.txt", case_sensitive=False)
        if path.is_file() and not NAME_LIST_PATTERN.fullmatch(path.name)
    }


def _make_stem_key(path: str) -> str:
    return normalize_class_name(Path(path).stem)


def _find_name_lists(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.glob("[!.]*")) if NAME_LIST_PATTERN.fullmatch(path.name)]


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in YAML_EXTENSIONS and path.is_file()


def _read_text(path: Path) -> str:
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        # This loader leaves every scalar as text. Others read the class names `010` as 8, and `no` as False.
        content = yaml.load(_read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ToughenError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from error
    if not isinstance(content, dict) or "names" not in content:
        raise ToughenError(f"{path} has no key `names`. List the class names there, in the order of their indices.")
    return content


def _read_class_names(path: Path) -> dict[int, str]:
    names = _read_yaml(path)["names"] if _is_yaml(path) else _read_text(path).splitlines()
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(key.isdecimal() and isinstance(names[key], str) for key in names):
        raise ToughenError(f"Expected `names` in {path} to be a list of names, or a mapping from indices to names.")
    return {int(key): name.strip() for key, name in names.items() if name.strip()}


def _read_label_file(path: Path, name_by_index: dict[int, str], has_keypoints: bool) -> list[AnnotatedBox]:
    """Return the boxes in fractions of the image's width and height."""
    boxes = []
    for line_number, line in enumerate(_read_text(path).splitlines(), 1):
        try:
            if fields := line.split():
                boxes.append(_parse_label(fields[:5] if has_keypoints else fields, name_by_index))
        except ValueError as error:
            raise ToughenError(
                f"Cannot read line {line_number} of {path}: {error}. A line is `CLASS_INDEX X_CENTER Y_CENTER WIDTH "
                "HEIGHT`, or a class index and the points of a polygon, in fractions of the image."
            ) from error
    return boxes


def _parse_label(fields: list[str], name_by_index: dict[int, str]) -> AnnotatedBox:
    # A sixth field is the confidence of a saved prediction, or a track id.
    class_index, *values = map(float, fields[:5] if len(fields) == 6 else fields)
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"it has {len(fields)} values")
    if class_index not in name_by_index:
        raise ValueError(f"the class index {fields[0]} is not among the {len(name_by_index):,} names, counted from 0")
    if not all(MIN_COORDINATE <= value <= MAX_COORDINATE for value in values):
        raise ValueError("its coordinates are not in 0..1")
    if len(values) == 4:
        x, y, width, height = values
        if min(width, height) < 0:
            raise ValueError("its width or height is negative")
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return AnnotatedBox(name_by_index[int(class_index)], compute_bounding_box(values))
