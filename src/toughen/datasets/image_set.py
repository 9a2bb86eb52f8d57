"""A labeled set of images that are decoded once and support random access."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from toughen.core.errors import format_truncated_list
from toughen.core.progress import logger
from toughen.datasets.disk_list import DiskList
from toughen.datasets.image_reader import DecodedImage, FileWarning, ImageReader, SubjectFitter
from toughen.datasets.index import require_known_classes
from toughen.datasets.scanning import Sample
from toughen.preprocessing import NO_FACE, compute_batch_size
from toughen.runtime.image_tensors import Preprocessing, stack_images

ENTRY_DTYPE = np.dtype(
    [
        ("row", np.int64),  # The index into the storage, which subsets share.
        ("label", np.int64),
        ("digest", np.uint64),
        ("has_subject", bool),
        ("is_real", bool),  # False for a render.
        ("lacks_face", bool),  # The preprocessing searched for a face, and used the full image instead.
    ]
)
DIGEST_BYTES = 8


@dataclass(frozen=True)
class ImageSet:
    """Preprocessed images on disk, with their labels and fitted subjects.

    Attributes:
        classes: The class names, indexed by label.
        preprocessing: The preprocessing that produced the pixels.
        file_warnings: The warnings from decoding.
        entries: One record of `ENTRY_DTYPE` per image.
    """

    classes: list[str]
    preprocessing: Preprocessing
    file_warnings: list[FileWarning]
    entries: np.ndarray
    _paths: list[str]
    _pixels: DiskList[np.ndarray]
    _subjects: DiskList[Any]
    # These stay in memory, because many rows share each subject.
    _render_subject_by_row: dict[int, Any]

    @classmethod
    def read(
        cls,
        samples: Sequence[Sample],
        preprocessing: Preprocessing,
        title: str,
        classes: list[str] | None = None,
        fit_subject: SubjectFitter | None = None,
    ) -> ImageSet:
        """Decode image files, skipping the unreadable ones.

        Args:
            samples: The files and their class names.
            preprocessing: The crop and resize to apply.
            title: The label of the progress bar.
            classes: The class names that labels index. By default, the sorted classes with a readable image.
            fit_subject: Fits a subject to each image, if given.

        Returns:
            The readable images, in the order of `samples`.

        Raises:
            ToughenError: A sample's class is not in `classes`.
            UnreadableImageError: No file is readable.
        """
        if classes is not None:
            require_known_classes(samples, classes)
        reader = ImageReader([sample.path for sample in samples], preprocessing, title, fit_subject)
        pixels: DiskList[np.ndarray] = DiskList()
        subjects: DiskList[Any] = DiskList()
        entries = np.zeros(len(samples), ENTRY_DTYPE)
        for row, image in enumerate(reader):
            pixels.append(image.pixels)
            if fit_subject:
                subjects.append(image.subject)
            has_subject, lacks_face = image.subject is not None, image.warning == NO_FACE
            entries[row] = row, 0, compute_digest(image.pixels), has_subject, True, lacks_face
        readable_samples = [samples[index] for index in reader.readable_indices]
        readable_classes = {sample.class_name for sample in readable_samples}
        if missing_classes := sorted({sample.class_name for sample in samples} - readable_classes):
            logger.warning(f"No image of these classes is readable: {format_truncated_list(missing_classes, 50)}.")
        classes = classes or sorted(readable_classes)
        label_by_class = {class_name: label for label, class_name in enumerate(classes)}
        entries = entries[: len(readable_samples)]
        entries["label"] = [label_by_class[sample.class_name] for sample in readable_samples]
        paths = [sample.path for sample in readable_samples]
        return cls(classes, preprocessing, reader.file_warnings, entries, paths, pixels, subjects, {})

    def with_renders(self, renders: Iterable[tuple[Sample, Any, torch.Tensor]]) -> ImageSet:
        """Append renders that substitute for real images.

        Args:
            renders: For each render, the subject's file and class, the subject, and a uint8 (3, size, size) image.

        Returns:
            A new set that shares this set's storage.
        """
        entries = []
        for (path, class_name), subject, image in renders:
            row, pixels = len(self._paths), image.permute(1, 2, 0).numpy()
            entries.append((row, self.classes.index(class_name), compute_digest(pixels), True, False, False))
            self._pixels.append(pixels)
            self._paths.append(path)
            self._render_subject_by_row[row] = subject
        return replace(self, entries=np.concatenate([self.entries, np.array(entries, ENTRY_DTYPE)]))

    def with_replacements(self, image_by_index: Mapping[int, DecodedImage]) -> ImageSet:
        """Replace the pixels, subjects and warnings of some images.

        Args:
            image_by_index: The new content by index. This set must be the result of `read`.

        Returns:
            A new set that shares this set's storage.
        """
        entries, warning_by_path = self.entries.copy(), {}
        for index, image in image_by_index.items():
            path, label = self.get_path(index), entries["label"][index]
            entries[index] = (
                len(self._paths),
                label,
                compute_digest(image.pixels),
                image.subject is not None,
                True,
                False,
            )
            self._paths.append(path)
            self._pixels.append(image.pixels)
            if len(self._subjects):
                self._subjects.append(image.subject)
            warning_by_path[path] = image.warning
        file_warnings = [FileWarning(path, warning_by_path.get(path) or text) for path, text in self.file_warnings]
        return replace(self, entries=entries, file_warnings=file_warnings)

    def resize(self, size: int) -> ImageSet:
        """Return the set with its images resampled to `size` × `size` pixels, and the same subjects and digests."""
        if size == self.preprocessing.size:
            return self
        pixels: DiskList[np.ndarray] = DiskList()
        for row in range(len(self._pixels)):
            image = Image.fromarray(self._pixels[row]).resize((size, size), Image.Resampling.BILINEAR)
            pixels.append(np.asarray(image))
        return replace(self, preprocessing=replace(self.preprocessing, size=size), _pixels=pixels)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def labels(self) -> torch.Tensor:
        """The labels as a new int64 (N,) tensor."""
        return torch.from_numpy(self.entries["label"].copy())

    def select(self, selection: np.ndarray) -> ImageSet:
        """Return the subset for `selection`, an index array or a boolean mask, without copying pixels."""
        return replace(self, entries=self.entries[selection])

    def sample(self, count: int) -> ImageSet:
        """Return a deterministic pseudo-random subset of at most `count` images: those with the lowest digests."""
        return self.select(np.argsort(self.entries["digest"], stable=True)[:count])

    def sample_by_class(self, count: int) -> ImageSet:
        """Return at most `count` images like `sample`, but round-robin by class, so that rare classes are included."""
        return self.select(compute_round_robin_order(self.entries["label"], self.entries["digest"])[:count])

    def get_path(self, index: int) -> str:
        """Return the source path of the image at `index`."""
        return self._paths[self.entries["row"][index]]

    def get_subject(self, index: int) -> Any:
        """Return the `Subject` of the image at `index`, whose entry must have `has_subject` set."""
        row = int(self.entries["row"][index])
        return self._render_subject_by_row.get(row) or self._subjects[row]

    def load_batch(self, indices: torch.Tensor) -> torch.Tensor:
        """Return the images at the (B,) `indices` as uint8 (B, 3, size, size)."""
        return stack_images([self._pixels[row] for row in self.entries["row"][indices.numpy()].tolist()])

    def iter_batches(self) -> Iterator[torch.Tensor]:
        """Return an iterator over all images in order, as uint8 (B, 3, size, size) batches."""
        index_batches = torch.arange(len(self)).split(compute_batch_size(self.preprocessing.size))
        return (self.load_batch(indices) for indices in index_batches if len(indices))

    def get_label_batches(self) -> Sequence[torch.Tensor]:
        """Return the labels of each batch of `iter_batches`."""
        return self.labels.split(compute_batch_size(self.preprocessing.size)) if len(self) else ()

    def compute_content_hash(self) -> str:
        """Return 16 hex digits that depend on the pixels, labels and class names, and not on the paths."""
        content = repr(self.classes).encode() + self.entries["digest"].tobytes() + self.entries["label"].tobytes()
        return hashlib.sha256(content).hexdigest()[:16]


def compute_digest(pixels: np.ndarray) -> int:
    """Return the first 64 bits of the SHA-256 of `pixels`, as an unsigned integer."""
    return int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:DIGEST_BYTES])


def compute_round_robin_order(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Interleave the classes.

    Args:
        labels: (N,) class indices.
        keys: (N,) sort keys.

    Returns:
        (N,) indices: the item with the lowest key of each class, then each one's second lowest, and so on.
    """
    class_order = np.lexsort((keys, labels))
    ranks_in_class = np.arange(len(labels)) - np.searchsorted(labels[class_order], labels[class_order])
    return class_order[np.lexsort((keys[class_order], ranks_in_class))]
