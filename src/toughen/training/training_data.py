"""The user's images, decoded once, grouped into near-duplicates, and split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from toughen.core.errors import format_truncated_list
from toughen.core.progress import logger
from toughen.datasets.image_reader import FileWarning
from toughen.datasets.image_set import ImageSet, compute_round_robin_order
from toughen.datasets.index import DatasetIndex, require_two_classes
from toughen.datasets.near_duplicates.grouping import FingerprintSet, compute_fingerprints, find_duplicates, find_groups
from toughen.datasets.splits import select_holdout
from toughen.synthesis.config import Augmentation
from toughen.synthesis.source_images import BackgroundImages, get_shared_renderer, read_backgrounds, read_source_images
from toughen.training.config import RunConfig
from toughen.training.face_matching import match_faces_to_classes

MAX_LOGGED_CLASSES = 12
DUPLICATE_ACROSS_CLASSES = "the same picture is in another class"


@dataclass(frozen=True)
class Split:
    """The images of one split.

    Attributes:
        images: The decoded images.
        fingerprints: The thumbnail of each image, from which near-duplicates are found.
        groups: The index of each image's group of near-duplicates.
        is_lookalike: Whether each image is one of many almost equal images that the labels show to be separate samples.
    """

    images: ImageSet
    fingerprints: np.ndarray
    groups: np.ndarray
    is_lookalike: np.ndarray

    @classmethod
    def from_images(cls, images: ImageSet) -> Split:
        """Return a split of `images`, with their fingerprints and groups computed."""
        fingerprints = compute_fingerprints(images)
        return cls(images, fingerprints, *find_groups(images, fingerprints))

    @property
    def fingerprint_set(self) -> FingerprintSet:
        """The data by which duplicates of these images are found."""
        return FingerprintSet(self.fingerprints, self.images.entries["label"], self.is_lookalike)

    def __len__(self) -> int:
        return len(self.images)

    def select(self, selection: np.ndarray) -> Split:
        """Return the images that `selection`, a mask or indices, selects, with their groups renumbered from 0."""
        groups = np.unique(self.groups[selection], return_inverse=True)[1]
        return Split(self.images.select(selection), self.fingerprints[selection], groups, self.is_lookalike[selection])

    def sample_by_class(self, count: int) -> Split:
        """Return up to `count` images, taken from the classes in round-robin order."""
        entries = self.images.entries
        return self.select(compute_round_robin_order(entries["label"], entries["digest"])[:count])

    def find_duplicates(self, other: Split) -> np.ndarray:
        """Return a mask of the images that are near-duplicates of an image in `other`."""
        return find_duplicates(self.fingerprint_set, other.fingerprint_set) >= 0


@dataclass(frozen=True)
class TrainingData:
    """All images of a training run.

    Attributes:
        train: The images to fit to.
        val: The user's val images without duplicates of training images, or else the holdout. It may be empty.
        test: The user's test images.
        has_user_val: Whether the data set has a val split.
        backgrounds: The user's background images.
        file_warnings: Problems with single files.
    """

    train: Split
    val: Split
    test: Split | None
    has_user_val: bool
    backgrounds: BackgroundImages | None
    file_warnings: list[FileWarning]

    @classmethod
    def read(cls, index: DatasetIndex, config: RunConfig, augmentations: Sequence[Augmentation]) -> TrainingData:
        """Decode and split a data set.

        Args:
            index: The files.
            config: The preprocessing, the holdout fraction and the backgrounds.
            augmentations: The augmentations that will be applied, for which subjects are fitted.

        Returns:
            The data.

        Raises:
            ToughenError: If fewer than two classes have a readable image.
        """
        preprocessing, options, renderer = config.preprocessing, config.options, get_shared_renderer(augmentations)
        backgrounds = read_backgrounds(options.backgrounds, renderer, preprocessing.size)
        images = read_source_images(index.train, index.meshes, preprocessing, renderer, backgrounds)
        if config.task == "people" and not index.meshes:
            images = match_faces_to_classes(images, renderer.subject_class.fit_file if renderer else None)
        train = Split.from_images(images)
        require_two_classes(train.images.classes, index.source)
        # Images that are scored are decoded as `predict` will decode them.
        test_preprocessing = replace(train.images.preprocessing, full_decode=True)
        splits = {}
        for name, samples in index.evaluation_splits.items():
            images = ImageSet.read(samples, test_preprocessing, f"Reading {name} images", train.images.classes)
            splits[name] = Split.from_images(images)
        _log_summary(train, splits)

        file_warnings = [warning for split in (train, *splits.values()) for warning in split.images.file_warnings]
        file_warnings += _report_duplicates_across_classes(train)
        test, user_val = splits.get("test"), splits.get("val")
        if test:
            file_warnings += report_duplicates(test.images, test.find_duplicates(train), "test")
        if user_val:
            is_duplicate = user_val.find_duplicates(train)
            file_warnings += report_duplicates(user_val.images, is_duplicate, "val")
            if test:
                file_warnings += report_duplicates(test.images, test.find_duplicates(user_val), "test", "val")
            val = user_val.select(~is_duplicate)
        else:
            # By default a frozen backbone is cross-validated, and has no holdout.
            holdout_fraction = (options.holdout or 0) if config.freeze else options.holdout
            is_held_out = select_holdout(train.images, train.groups, holdout_fraction, for_report=test is None)
            train, val = train.select(~is_held_out), train.select(is_held_out)
        return cls(train, val, test, user_val is not None, backgrounds, file_warnings)


def find_ood_groups(ood_datasets: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Return the near-duplicate groups of each of `ood_datasets` that is an `ImageSet`, by name."""
    image_sets = {name: images for name, images in ood_datasets.items() if isinstance(images, ImageSet)}
    return {name: Split.from_images(images).groups for name, images in image_sets.items()}


def report_duplicates(
    images: ImageSet, is_duplicate: np.ndarray, split_name: str, other_split_name: str = "train"
) -> list[FileWarning]:
    """Log a warning about the images that also occur in another split.

    Args:
        images: The images of one split.
        is_duplicate: A mask over `images`.
        split_name: The name of their split.
        other_split_name: The name of the split that contains their duplicates.

    Returns:
        A warning for each duplicate.
    """
    paths = [images.get_path(index) for index in np.flatnonzero(is_duplicate).tolist()]
    if paths:
        logger.warning(
            f"{len(paths):,} {split_name} images are copies or near-duplicates of {other_split_name} images, so they "
            f"do not measure the accuracy on new images: {format_truncated_list(paths, 3)}. Remove one copy of each."
        )
    return [FileWarning(path, f"in both {other_split_name} and {split_name}") for path in paths]


def _report_duplicates_across_classes(train: Split) -> list[FileWarning]:
    group_label_pairs = np.unique(np.stack([train.groups, train.images.entries["label"]]), axis=1)
    class_count_by_group = np.bincount(group_label_pairs[0])
    indices = np.flatnonzero(class_count_by_group[train.groups] > 1)
    indices = indices[np.argsort(train.groups[indices], stable=True)]
    paths = [train.images.get_path(index) for index in indices.tolist()]
    if paths:
        logger.warning(
            f"{len(paths):,} images have a duplicate in another class: {format_truncated_list(paths, 10)}. Keep one."
        )
    return [FileWarning(path, DUPLICATE_ACROSS_CLASSES) for path in dict.fromkeys(paths)]


def _log_summary(train: Split, evaluation_splits: dict[str, Split]) -> None:
    classes, entries = train.images.classes, train.images.entries
    file_counts = Counter(entries["label"][entries["is_real"]].tolist())
    # A mesh counts as one file, although several renders represent it.
    render_indices = np.flatnonzero(~entries["is_real"]).tolist()
    meshes = {(int(entries["label"][index]), train.images.get_path(index)) for index in render_indices}
    file_counts.update(label for label, _ in meshes)

    summary = ", ".join(f"{name!r} {file_counts[label]:,}" for label, name in enumerate(classes[:MAX_LOGGED_CLASSES]))
    other_counts = [file_counts[label] for label in range(MAX_LOGGED_CLASSES, len(classes))]
    if other_counts:
        low, high = min(other_counts), max(other_counts)
        count_range = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        summary += f" and {len(other_counts):,} more with {count_range} each"
    split_sizes = "".join(f" {len(split):,} {name} images." for name, split in evaluation_splits.items())
    logger.info(f"Found {file_counts.total():,} training files in {len(classes):,} classes: {summary}.{split_sizes}")
    group_count = len(np.unique(train.groups))
    if group_count < file_counts.total():
        logger.info(f"Near-duplicates count as one, which leaves {group_count:,} distinct images.")
