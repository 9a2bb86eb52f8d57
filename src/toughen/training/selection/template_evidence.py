"""Whether the training files are templates of objects, or samples of the images that will be classified."""

import functools
import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from toughen.core.errors import UnreadableImageError
from toughen.imaging.video import parse_frame_path
from toughen.render.cutouts.template import has_plain_background
from toughen.synthesis.config import RENDERERS
from toughen.training.selection.image_properties import ImageProperties
from toughen.training.selection.sampling import group_paths_by_class, sample_classes, sample_paths
from toughen.training.tasks.task import TaskRequest

# With this many templates a class is a category, on which a pretrained backbone beats a network trained on renders.
MIN_CATEGORY_TEMPLATES = 3
# More transparent drawings in a class than this are samples, as of handwriting, and not variants of one design.
MAX_DRAWING_VARIANTS = 4
# Every file of a class with up to MAX_SEARCHED_FILES is checked. Of a larger class, SAMPLED_FILE_COUNT are.
MAX_SEARCHED_FILES, SAMPLED_FILE_COUNT = 12, 5
# Among many files some have a plain background by chance, so most classes must have one.
MIN_TEMPLATE_CLASS_FRACTION = 0.75
SAMPLED_VAL_COUNT = 12
MAX_THUMBNAIL_SIZE = 64
# In gray levels: the bounds of a studio's white background, of a light one and of a dark one.
MIN_WHITE_LEVEL, MIN_PAPER_LEVEL, MAX_DARK_LEVEL = 247, 200, 64
# The median overlaps between the images, above which all classes look like one kind of specimen.
MIN_SPECIMEN_PALETTE_OVERLAP, MIN_SPECIMEN_SILHOUETTE_OVERLAP = 0.85, 0.88
MIN_SPECIMEN_BLOB_COUNT = 4

TEMPLATES_ASSUMPTION = (
    "Assumed: each image is a template of an object that will be photographed in other scenes. "
    "If new images will look like the training images, give --task photos."
)
SAMPLES_ASSUMPTION = (
    "Assumed: new images will look like the training images. "
    "If these are templates of objects that will be photographed in other scenes, give --task objects."
)


class TemplateEvidence:
    """A majority vote of a sample of the classes on whether their files are templates.

    Args:
        request: The data set and the options.

    Attributes:
        assumption: What `matches_dataset` assumed, for the user, or "" if the evidence was clear.
    """

    def __init__(self, request: TaskRequest) -> None:
        self.request = request
        self.assumption = ""
        self._paths_by_class = list(sample_classes(group_paths_by_class(request.index.train)).values())

    def matches_dataset(self) -> bool:
        """Return whether the data set has meshes or templates, and no other augmentation is requested."""
        if self.request.index.meshes or self.is_requested:
            return True
        if self.request.augmentations:
            return False
        if not self._has_few_files and self._templates_by_class is None:
            return False
        is_match = self._are_few_files_templates() if self._has_few_files else self._are_many_files_templates()
        self.assumption = TEMPLATES_ASSUMPTION if is_match else SAMPLES_ASSUMPTION
        return is_match

    @property
    def is_requested(self) -> bool:
        """Whether the options name the objects task or its augmentation."""
        renderers = [augmentation.renderer for augmentation in self.request.augmentations]
        return self.request.options.task == "objects" or RENDERERS["cutouts"] in renderers

    @property
    def has_many_templates(self) -> bool:
        """Whether most classes have at least MIN_CATEGORY_TEMPLATES templates."""
        return _is_majority(len(templates) >= MIN_CATEGORY_TEMPLATES for templates in self._templates_by_class or [])

    @property
    def _has_few_files(self) -> bool:
        return statistics.median_low(map(len, self._paths_by_class or [[]])) < MIN_CATEGORY_TEMPLATES

    def _are_few_files_templates(self) -> bool:
        """With one or two files a class, any design is a template, whatever its background."""
        images_by_class = [list(_iter_images(paths[:MIN_CATEGORY_TEMPLATES])) for paths in self._paths_by_class]
        images_by_class = [images for images in images_by_class if images]
        all_images = list(itertools.chain(*images_by_class))
        if _are_pages(all_images) or _are_specimens(all_images, has_few_files=True):
            return False
        votes_by_class = [[_is_design(image) for image in images] for images in images_by_class]
        votes = list(itertools.chain(*votes_by_class))
        return _is_majority(map(any, votes_by_class)) or 2 * sum(votes) >= max(1, len(votes))

    def _are_many_files_templates(self) -> bool:
        """With more files, only isolated objects are templates, and only if nothing shows that they are samples."""
        templates_by_class = self._templates_by_class or []
        images = list(_iter_images(templates[0] for templates in templates_by_class))
        is_transparent = _is_majority(image.is_transparent for image in images)
        if _are_pages(images):
            return False
        if not self.has_many_templates:
            # One template among real images: a product shot or a drawing, and not a photo of a plain wall.
            return _is_majority(image.is_transparent or image.is_drawing or _is_on_white(image) for image in images)
        val_paths_by_class = group_paths_by_class(self.request.index.evaluation_splits.get("val", []))
        val_paths = sample_paths(val_paths_by_class, SAMPLED_VAL_COUNT)
        if len(val_paths) >= MIN_CATEGORY_TEMPLATES:
            # The val images show what will be classified.
            return not _is_majority(map(_is_isolated, val_paths))
        if self.request.index.typical_image_size <= MAX_THUMBNAIL_SIZE:
            return False
        if _is_majority(image.is_drawing for image in images):
            return is_transparent and statistics.median_low(map(len, templates_by_class)) <= MAX_DRAWING_VARIANTS
        return is_transparent or not _are_specimens(images, has_few_files=False)

    @functools.cached_property
    def _templates_by_class(self) -> list[list[str]] | None:
        """The isolated images of each sampled class that has any, or None if too many classes have none."""
        max_missing_count = (1 - MIN_TEMPLATE_CLASS_FRACTION) * len(self._paths_by_class)
        templates_by_class, missing_count = [], 0
        for paths in self._paths_by_class:
            # With one or two files a class, every file is a template.
            if templates := paths if self._has_few_files else _find_isolated_images(paths):
                templates_by_class.append(templates)
                continue
            missing_count += 1
            if not self.is_requested and missing_count > max_missing_count:
                return None
        return templates_by_class


def _is_majority(votes: Iterable[bool]) -> bool:
    return sum(1 if vote else -1 for vote in votes) > 0


def _iter_images(paths: Iterable[str]) -> Iterator[ImageProperties]:
    for path in paths:
        with suppress(UnreadableImageError):  # It is reported when the data set is read.
            yield ImageProperties(path)


def _is_isolated(path: str) -> bool:
    with suppress(UnreadableImageError):
        return has_plain_background(path)
    return False


def _find_isolated_images(paths: list[str]) -> list[str]:
    if len(paths) <= MAX_SEARCHED_FILES:
        return list(filter(_is_isolated, paths))
    templates = list(filter(_is_isolated, paths[:SAMPLED_FILE_COUNT]))
    # The sampled templates are repeated to represent the files that were not checked.
    return templates * MIN_CATEGORY_TEMPLATES if 2 * len(templates) > SAMPLED_FILE_COUNT else []


def _is_design(image: ImageProperties) -> bool:
    if image.is_gray and not image.is_transparent and MAX_DARK_LEVEL < image.background.mean() < MIN_PAPER_LEVEL:
        return image.is_drawing  # A mark on a surface looks like an isolated object.
    if parse_frame_path(image.path):
        return image.is_isolated  # Print in a video is part of a filmed scene.
    return image.is_isolated or image.is_drawing or image.is_cropped or image.has_text


def _is_on_white(image: ImageProperties) -> bool:
    return bool(image.background.min() >= MIN_WHITE_LEVEL)


def _are_pages(images: Sequence[ImageProperties]) -> bool:
    return 2 * sum(image.is_page for image in images) >= max(1, len(images))


def _are_specimens(images: Sequence[ImageProperties], has_few_files: bool) -> bool:
    """Return whether `images` are from an instrument that isolates what it images, as MRI does.

    Such classes share their hues, whereas products differ in hue or, on a studio background, in outline.
    """
    specimens = list(filter(_may_be_specimen, images))
    if len(specimens) < 2 or 2 * len(specimens) <= len(images):
        return False
    is_dark = _is_majority(image.background.max() <= MAX_DARK_LEVEL for image in specimens)
    if is_dark and not has_few_files:
        return True
    if _compute_median_overlap([image.compute_palette() for image in specimens]) < MIN_SPECIMEN_PALETTE_OVERLAP:
        return False
    has_many_blobs = _is_majority(image.blob_count >= MIN_SPECIMEN_BLOB_COUNT for image in specimens)
    if (is_dark or has_many_blobs) and not _is_majority(image.is_drawing for image in specimens):
        return True
    if has_few_files and _is_majority(_is_on_white(image) and not image.is_gray for image in specimens):
        return False  # Product shots of one range, such as varieties of apples, are alike too.
    silhouettes = [image.compute_silhouette() for image in specimens]
    return _compute_median_overlap(silhouettes) >= MIN_SPECIMEN_SILHOUETTE_OVERLAP


def _may_be_specimen(image: ImageProperties) -> bool:
    """Return whether `image` is isolated and has continuous tones, or is gray on black like a thresholded scan."""
    if image.is_transparent or not image.is_isolated:
        return False
    return not image.is_drawing or (image.is_gray and image.background.max() <= MAX_DARK_LEVEL)


def _compute_median_overlap(unit_vectors: list[np.ndarray]) -> float:
    return float(np.median([first @ second for first, second in itertools.combinations(unit_vectors, 2)]))
