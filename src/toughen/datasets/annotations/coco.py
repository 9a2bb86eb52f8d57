"""Reading of a COCO annotation file, as CVAT, Label Studio, Roboflow and `toughen synth` write it."""

import itertools
import json
import math
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from toughen.core.errors import ToughenError, format_truncated_list
from toughen.core.progress import logger
from toughen.datasets.annotations.annotated_images import (
    AnnotatedBox,
    AnnotatedImage,
    FloatBox,
    compute_bounding_box,
    read_image_sizes,
    scale_box,
)
from toughen.datasets.names import parse_split_name
from toughen.datasets.path_resolver import PathResolver
from toughen.datasets.scanning import DirectoryTree, Sample
from toughen.imaging.decode import read_orientation

STANDARD_NAME_PATTERN = re.compile(r"(_?annotations(\.coco)?|instances_.+)\.json", re.IGNORECASE)
# The annotation files in such a directory describe the images under its parent.
ANNOTATION_DIRECTORY_PATTERN = re.compile(r"annotations?|labels", re.IGNORECASE)
# The factor by which resizing may change an aspect ratio through rounding.
MAX_ASPECT_RATIO_CHANGE = 1.03
# How far a box may extend beyond its image and still fit, as a fraction of the image's side.
BORDER_TOLERANCE = 0.02
# A warning names the images if a larger fraction of all boxes does not fit. Some tools annotate the hidden part too.
MAX_OVERHANGING_FRACTION = 0.2
# Whether the transposed image is flipped in x and in y, for each EXIF orientation that swaps width and height.
_FLIPS_BY_ORIENTATION = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}

type _Size = tuple[float, float]


@dataclass
class _ImageEntry:
    """An item of the file's `images`, with `boxes` in the coordinates of its `declared_size`, if it has one."""

    file_name: str
    declared_size: _Size | None
    boxes: list[AnnotatedBox] = field(default_factory=list)

    def count_overhanging_boxes(self, size: _Size) -> int:
        width, height = (side * (1 + BORDER_TOLERANCE) for side in size)
        return sum(right > width or bottom > height for _, (_, _, right, bottom), _ in self.boxes)


@dataclass(frozen=True)
class CocoFile:
    """The `path` of a COCO annotation file that has not been read yet."""

    path: Path

    @property
    def split(self) -> str | None:
        """The split in the file's name, as in `instances_val2017.json`, or None."""
        return parse_split_name(self.path.stem)[0]

    def read_images(self) -> list[AnnotatedImage]:
        """Read the file and the sizes of its images.

        Returns:
            The images that exist and are readable. Warnings name the others.

        Raises:
            ToughenError: The file is not valid COCO, its images are missing or ambiguous, or its boxes are not in
                the pixels of those images.
        """
        entry_by_path = self._resolve_paths(self._parse_entries())
        size_by_path = read_image_sizes(list(entry_by_path))
        entries = {path: entry for path, entry in entry_by_path.items() if path in size_by_path}
        self._make_upright(entries, size_by_path)
        self._check_coordinates(entries, size_by_path)
        images = []
        for path, entry in entries.items():
            width, height = size_by_path[path]
            declared_width, declared_height = entry.declared_size or (width, height)
            scales = width / declared_width, height / declared_height
            images.append(AnnotatedImage(path, [box._replace(box=scale_box(box.box, *scales)) for box in entry.boxes]))
        return images

    def _parse_entries(self) -> list[_ImageEntry]:
        try:
            content = json.loads(self.path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ToughenError(f"{self.path} is not valid JSON ({error}). Export it again.") from error
        for key in ("images", "categories", "annotations"):
            if not isinstance(content, dict) or not isinstance(content.get(key), list):
                raise ToughenError(f"{self.path} has no list {key!r}. Export the annotations in COCO format.")
        name_by_id: dict[str, str] = {}
        entry_by_id: dict[str, _ImageEntry] = {}
        try:
            for index, category in enumerate(content["categories"]):
                location = f"categories[{index}]"
                _insert_unique(name_by_id, category["id"], str(category["name"]))
            for index, image in enumerate(content["images"]):
                location = f"images[{index}]"
                _insert_unique(entry_by_id, image["id"], _ImageEntry(str(image["file_name"]), _parse_size(image)))
            for index, annotation in enumerate(content["annotations"]):
                location = f"annotations[{index}]"
                class_name = _get_referenced(name_by_id, annotation, "category_id")
                box = AnnotatedBox(class_name, _parse_box(annotation), bool(int(annotation.get("iscrowd") or 0)))
                _get_referenced(entry_by_id, annotation, "image_id").boxes.append(box)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ToughenError(f"Cannot read {location} of {self.path}: {cause}. Correct that entry.") from error
        return list(entry_by_id.values())

    def _resolve_paths(self, entries: list[_ImageEntry]) -> dict[str, _ImageEntry]:
        directory = self.path.parent
        if ANNOTATION_DIRECTORY_PATTERN.fullmatch(directory.absolute().name):
            directory = directory.absolute().parent
        resolver, file_names = PathResolver(directory), [entry.file_name for entry in entries]
        matches = resolver.resolve_paths([Sample(name, "") for name in file_names], self.split or "")
        if not any(matches):
            # Label Studio writes the path or URL that an image has on its server.
            base_names = [re.split(r"[/\\]", unquote(name))[-1] for name in file_names]
            matches = resolver.resolve_paths([Sample(name, "") for name in base_names], self.split or "")
        entry_by_path: dict[str, _ImageEntry] = {}
        for entry, paths in zip(entries, matches, strict=True):
            if len(paths) > 1:
                raise ToughenError(
                    f"The image {entry.file_name!r} of {self.path} matches {format_truncated_list(paths)}. "
                    "Put its directory in `file_name`, or remove the other files."
                )
            if paths and entry_by_path.setdefault(paths[0], entry) is not entry:
                raise ToughenError(f"{self.path} lists the image {paths[0]} twice. Merge the two entries.")
        missing_names = [name for name, paths in zip(file_names, matches, strict=True) if not paths]
        if missing_names:
            description = f"of {self.path} that are not under {directory}: {format_truncated_list(missing_names)}"
            if not entry_by_path:
                raise ToughenError(f"Cannot read the images {description}. Copy them into {directory / 'images'}.")
            logger.warning(f"Left out the images ({len(missing_names):,}) {description}.")
        return entry_by_path

    def _make_upright(self, entries: dict[str, _ImageEntry], size_by_path: dict[str, tuple[int, int]]) -> None:
        """Correct the entries whose declared size is that of the image before its EXIF rotation.

        Some tools then also store the boxes before the rotation. That shows only if a box does not fit otherwise.
        """
        transposed_sizes = {
            path: entry.declared_size
            for path, entry in entries.items()
            if entry.declared_size
            and not _has_same_aspect_ratio(entry.declared_size, size_by_path[path])
            and _has_same_aspect_ratio(entry.declared_size[::-1], size_by_path[path])
        }
        upright_overhang_count, stored_overhang_count = (
            sum(entries[path].count_overhanging_boxes((size[x], size[y])) for path, size in transposed_sizes.items())
            for x, y in ((1, 0), (0, 1))
        )
        for path, (width, height) in transposed_sizes.items():
            entry = entries[path]
            entry.declared_size = height, width
            if upright_overhang_count <= stored_overhang_count:
                continue
            flips = _FLIPS_BY_ORIENTATION.get(read_orientation(path))
            if flips is None:
                raise ToughenError(
                    f"{self.path} has boxes for {width:g}×{height:g} pixels, but {path} has been rotated since. "
                    "Use the image that was annotated."
                )
            entry.boxes = [box._replace(box=_transpose_box(box.box, (height, width), *flips)) for box in entry.boxes]
        if transposed_sizes and upright_overhang_count == stored_overhang_count:
            logger.warning(
                f"{self.path} swaps the width and height of {format_truncated_list(transposed_sizes)}. Their boxes "
                "are read in the pixels of the upright image. Check them in the report."
            )

    def _check_coordinates(self, entries: dict[str, _ImageEntry], size_by_path: dict[str, tuple[int, int]]) -> None:
        convention = "`bbox` must be [left, top, width, height] in pixels"
        boxes = [box.box for entry in entries.values() for box in entry.boxes]
        if boxes and max(map(max, boxes)) < 2:
            raise ToughenError(f"The boxes of {self.path} are fractions of the image. {convention}.")
        overhang_counts: Counter[str] = Counter()
        stretched_paths = []
        for path, entry in entries.items():
            width, height = size = entry.declared_size or size_by_path[path]
            for _, (left, top, right, bottom), _ in entry.boxes:
                if left > width or top > height or right < 0 or bottom < 0:
                    raise ToughenError(
                        f"{self.path} has a box at ({left:g}, {top:g}), outside the {width:g}×{height:g} pixels of "
                        f"{path}. {convention}."
                    )
            overhang_counts[path] = entry.count_overhanging_boxes(size)
            if not _has_same_aspect_ratio(size, size_by_path[path]):
                stretched_paths.append(path)
        if overhang_counts.total() > MAX_OVERHANGING_FRACTION * len(boxes):
            names = format_truncated_list(+overhang_counts)
            logger.warning(f"Many boxes of {self.path} extend beyond their images: {names}. {convention}.")
        if stretched_paths:
            logger.warning(
                f"{self.path} has another aspect ratio for {format_truncated_list(stretched_paths)}. Their boxes are "
                "stretched to fit, which is wrong if the images were cropped or padded."
            )


def find_coco_files(directory: DirectoryTree, trusts_names: bool) -> list[CocoFile]:
    """Find the COCO files with boxes in a directory and in its subdirectory `annotations`.

    Args:
        directory: A scanned directory.
        trusts_names: Whether a file with a standard name counts whatever it contains, so that reading reports damage.

    Returns:
        The files. Of several for one split, only those with a standard name, if there are any.
    """
    child_paths = [*directory.empty_subdirectories, *(child.path for child in directory.subdirectories)]
    parents = [path for path in map(Path, child_paths) if ANNOTATION_DIRECTORY_PATTERN.fullmatch(path.name)]
    # Other formats have one JSON file for each image.
    image_stems = {os.path.splitext(os.path.basename(path))[0] for path in directory.files}
    paths = [
        path
        for parent in (Path(directory.path), *parents)
        for path in sorted(parent.glob("[!.]*.json", case_sensitive=False))
        if path.stem not in image_stems and path.is_file() and os.access(path, os.R_OK)
    ]
    standard_paths = [path for path in paths if STANDARD_NAME_PATTERN.fullmatch(path.name)]
    files = [CocoFile(path) for path in paths if (trusts_names and path in standard_paths) or _has_coco_keys(path)]
    standard_splits = {file.split for file in files if file.path in standard_paths}
    return [file for file in files if file.path in standard_paths or file.split not in standard_splits]


def _has_coco_keys(path: Path) -> bool:
    # Without its null bytes, UTF-16 has the same keys as UTF-8.
    content = path.read_bytes().replace(b"\0", b"")
    return b'"categories"' in content and (b'"bbox"' in content or b'"segmentation"' in content)


def _format_id(value: Any) -> str:
    """Return an id as text, so that 7, 7.0 and "7" are equal."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _insert_unique[T](value_by_id: dict[str, T], identifier: Any, value: T) -> None:
    if value_by_id.setdefault(_format_id(identifier), value) != value:
        raise ValueError(f"another entry has the id {identifier!r} too")


def _get_referenced[T](value_by_id: dict[str, T], annotation: dict[str, Any], key: str) -> T:
    identifier = _format_id(annotation[key])
    if identifier not in value_by_id:
        raise ValueError(f"its {key} {annotation[key]!r} is not defined")
    return value_by_id[identifier]


def _parse_size(image: dict[str, Any]) -> _Size | None:
    width, height = (float(image.get(key) or 0) for key in ("width", "height"))
    return (width, height) if 0 < width < math.inf and 0 < height < math.inf else None


def _parse_box(annotation: dict[str, Any]) -> FloatBox:
    polygons = annotation.get("segmentation")
    if not annotation.get("bbox") and polygons and isinstance(polygons, list):
        return compute_bounding_box(list(map(float, itertools.chain.from_iterable(polygons))))
    bbox = annotation["bbox"]
    values = list(map(float, bbox)) if isinstance(bbox, list) else []
    if len(values) != 4 or not all(map(math.isfinite, values)) or min(values[2:]) < 0:
        raise ValueError(f"expected a bbox [left, top, width, height], got {bbox}")
    left, top, width, height = values
    return left, top, left + width, top + height


def _has_same_aspect_ratio(size: _Size, other_size: _Size) -> bool:
    ratio = size[0] * other_size[1] / (size[1] * other_size[0])
    return max(ratio, 1 / ratio) < MAX_ASPECT_RATIO_CHANGE


def _transpose_box(box: FloatBox, upright_size: _Size, flips_x: bool, flips_y: bool) -> FloatBox:
    top, left, bottom, right = box
    width, height = upright_size
    if flips_x:
        left, right = width - right, width - left
    if flips_y:
        top, bottom = height - bottom, height - top
    return left, top, right, bottom
