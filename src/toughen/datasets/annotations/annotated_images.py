"""Images with their annotated boxes, and the matching of category names to a run's classes."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from toughen.core.errors import ToughenError, UnreadableImageError, format_truncated_list
from toughen.core.progress import logger, track_progress
from toughen.core.threads import map_in_threads
from toughen.datasets.names import normalize_class_name
from toughen.imaging.decode import open_image

type FloatBox = tuple[float, float, float, float]
"""(left, top, right, bottom)."""


class AnnotatedBox(NamedTuple):
    """One annotated object.

    Attributes:
        class_name: The name of its category.
        box: Its position in the pixels of the upright image.
        is_crowd: Whether the box covers a group of objects, in which detections of its class are ignored.
    """

    class_name: str
    box: FloatBox
    is_crowd: bool = False


class AnnotatedImage(NamedTuple):
    """The `path` of an image, and the `boxes` of all its objects."""

    path: str
    boxes: list[AnnotatedBox]


@dataclass(frozen=True)
class Annotations:
    """A set of annotated images.

    Attributes:
        source: The path of the annotations, for messages.
        images: The readable images, including those without objects.
    """

    source: str
    images: list[AnnotatedImage]

    @property
    def paths(self) -> list[str]:
        """The path of each image."""
        return [image.path for image in self.images]

    def count_objects(self) -> Counter[str]:
        """Return the number of boxes of each category, without crowd boxes."""
        return Counter(box.class_name for image in self.images for box in image.boxes if not box.is_crowd)

    def compute_file_hashes(self) -> list[str]:
        """Return a hash of each image's file."""
        return [hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16] for path in self.paths]

    def compute_content_hash(self) -> str:
        """Return a hash of the images' files and boxes, which does not depend on their paths."""
        content = self.compute_file_hashes(), [image.boxes for image in self.images]
        return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]

    def match_classes(self, classes: Sequence[str]) -> Annotations:
        """Rename each category to the class of the same name.

        A name without an exact match may differ in case, in the separators between words, and in leading zeros.

        Args:
            classes: The class names of a run.

        Returns:
            The annotations without the boxes of other categories, which a warning names.

        Raises:
            ToughenError: No box belongs to one of `classes`, or a category matches several.
        """
        categories = sorted({box.class_name for image in self.images for box in image.boxes})
        class_by_category = {name: match for name in categories if (match := self._find_class(name, classes))}
        other_counts = {name: count for name, count in self.count_objects().items() if name not in class_by_category}
        images = [
            AnnotatedImage(
                path,
                [
                    box._replace(class_name=class_by_category[box.class_name])
                    for box in boxes
                    if box.class_name in class_by_category
                ],
            )
            for path, boxes in self.images
        ]
        matched, other_names = replace(self, images=images), format_truncated_list(sorted(other_counts))
        if not matched.count_objects():
            cause = f"Rename its categories, {other_names}, to match" if other_counts else "Annotate some objects"
            raise ToughenError(f"{self.source} has no box of the classes {format_truncated_list(classes)}. {cause}.")
        if other_counts:
            logger.warning(
                f"{self.source} has categories that are not classes of the run: {other_names}. Their boxes "
                f"({sum(other_counts.values()):,}) are left out, so a detection of such an object is a false box."
            )
        return matched

    def _find_class(self, category: str, classes: Sequence[str]) -> str | None:
        key_functions: list[Callable[[str], str]] = [normalize_class_name, _fold_class_name]
        for make_key in key_functions:
            category_key = make_key(category)
            matches = [name for name in classes if make_key(name) == category_key]
            if len(matches) > 1:
                raise ToughenError(
                    f"The category {category!r} of {self.source} matches the classes "
                    f"{format_truncated_list(matches)}. Rename it to one of them."
                )
            if matches:
                return matches[0]
        return None


def read_image_sizes(paths: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Return the upright (width, height) of each readable image of `paths`, and warn about the others."""

    def read_size(path: str) -> tuple[int, int] | None:
        try:
            return open_image(path).size
        except UnreadableImageError as error:
            logger.warning(f"{error} It is left out, with its boxes.")
            return None

    sizes = track_progress(map_in_threads(read_size, paths), "Reading annotated images", len(paths))
    return {path: size for path, size in zip(paths, sizes, strict=True) if size}


def compute_bounding_box(coordinates: Sequence[float]) -> FloatBox:
    """Return the box around the points whose `coordinates` are x1, y1, x2, y2 and so on."""
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def scale_box(box: FloatBox, x_scale: float, y_scale: float) -> FloatBox:
    """Return `box` with its x coordinates multiplied by `x_scale`, and its y coordinates by `y_scale`."""
    left, top, right, bottom = box
    return left * x_scale, top * y_scale, right * x_scale, bottom * y_scale


def _fold_class_name(name: str) -> str:
    """Return a comparison key that is equal for "Stop_Sign" and "stop sign", and for "7" and "007"."""
    # Only a separator between two words: "a-" and "-5" differ from "a" and "5".
    words = re.sub(r"(?<=[^\W_])[ _-]+(?=[^\W_])", " ", normalize_class_name(name).casefold())
    return words.lstrip("0") if words.isdecimal() else words
