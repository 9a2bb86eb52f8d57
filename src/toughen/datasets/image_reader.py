"""Parallel decoding of many images in a single pass. Only `ImageReader.iter_batches` imports torch."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from toughen.core.errors import UnreadableImageError, format_truncated_list
from toughen.core.progress import logger, track_progress
from toughen.core.threads import map_in_threads
from toughen.imaging.decode import ImageSource
from toughen.preprocessing import ArrayPreprocessing, PreparedImage, compute_batch_size

if TYPE_CHECKING:
    import torch


# Files below both limits are decoded in one thread.
THUMBNAIL_BYTES, MAX_THUMBNAIL_SIZE = 16_000, 64
MAX_LOGGED_FAILURES = 10
# Runs store these texts with their file warnings.
UNREADABLE_WARNING = "unreadable, so left out"
NO_SUBJECT_WARNING = "nothing found to render, so used as it is"

SubjectFitter = Callable[[str, Any, PreparedImage], Any]
"""A `Subject.fit_file`, called with the path, the reader's preprocessing and the prepared image."""


class FileWarning(NamedTuple):
    """A warning `text` about the input file at `path`. Runs store both field names."""

    path: str
    text: str


class DecodedImage(NamedTuple):
    """The result of decoding one source.

    Attributes:
        pixels: uint8 (size, size, 3).
        subject: The fitted subject, or None.
        warning: The text of a warning about the source, or None.
    """

    pixels: np.ndarray
    subject: Any
    warning: str | None


class ImageReader:
    """A single-use iterable that decodes images in threads and yields them in order.

    Unreadable sources are skipped and logged. If none is readable, iteration raises `UnreadableImageError`.

    Args:
        sources: Paths or in-memory images.
        preprocessing: The crop and resize to apply.
        title: The label of the progress bar.
        fit_subject: Fits a subject to each image, if given.

    Attributes:
        readable_indices: The indices into `sources` of the images yielded so far.
        file_warnings: The warnings collected so far.
    """

    def __init__(
        self,
        sources: Sequence[ImageSource],
        preprocessing: ArrayPreprocessing,
        title: str,
        fit_subject: SubjectFitter | None = None,
    ) -> None:
        self._sources = sources
        self._preprocessing = preprocessing
        self._title = title
        self._fit_subject = fit_subject
        self.readable_indices: list[int] = []
        self.file_warnings: list[FileWarning] = []

    @property
    def paths(self) -> list[str | None]:
        """The path of each image yielded so far, or None for an in-memory image."""
        return [_get_path(self._sources[index]) for index in self.readable_indices]

    def __iter__(self) -> Iterator[DecodedImage]:
        failures: list[UnreadableImageError] = []
        paths_by_warning: dict[str, list[str]] = {}
        results: Iterator[DecodedImage | UnreadableImageError]
        # Decoding a tiny file is mostly Python code, so threads would only contend for the GIL.
        if self._are_thumbnails():
            results = map(self._try_decode, self._sources)
        else:
            results = map_in_threads(self._try_decode, self._sources)
        for index, result in enumerate(track_progress(results, self._title, len(self._sources))):
            path = _get_path(self._sources[index]) or f"image {index}"
            if isinstance(result, UnreadableImageError):
                failures.append(result)
                self.file_warnings.append(FileWarning(path, UNREADABLE_WARNING))
                continue
            if result.warning:
                paths_by_warning.setdefault(result.warning, []).append(path)
                self.file_warnings.append(FileWarning(path, result.warning))
            self.readable_indices.append(index)
            yield result
        if failures and not self.readable_indices:
            detail = f" The other {len(failures) - 1:,} cannot be read either." if len(failures) > 1 else ""
            raise UnreadableImageError(f"{failures[0]}{detail}")
        self._log_warnings(failures, paths_by_warning)

    def iter_batches(self) -> Iterator[torch.Tensor]:
        """Yield the readable images as uint8 (B, 3, size, size) tensors."""
        from toughen.runtime.image_tensors import stack_images

        for batch in itertools.batched(self, compute_batch_size(self._preprocessing.size), strict=False):
            yield stack_images([image.pixels for image in batch])

    def _log_warnings(self, failures: list[UnreadableImageError], paths_by_warning: dict[str, list[str]]) -> None:
        source_count = len(self._sources)
        for failure in failures[:MAX_LOGGED_FAILURES]:
            logger.warning(str(failure))
        if failures:
            logger.warning(f"Left out {len(failures):,} of {source_count:,} files as unreadable.")
        for warning, paths in paths_by_warning.items():
            logger.warning(f"{len(paths):,} of {source_count:,} images: {warning} ({format_truncated_list(paths, 2)}).")

    def _are_thumbnails(self) -> bool:
        """Return whether a subsample of the sources consists of tiny files that need only a resize."""
        if self._fit_subject or self._preprocessing.crop != "none" or self._preprocessing.size > MAX_THUMBNAIL_SIZE:
            return False
        paths = map(_get_path, self._sources[:: 1 + len(self._sources) // 8])
        return all(path and os.path.isfile(path) and os.path.getsize(path) < THUMBNAIL_BYTES for path in paths)

    def _try_decode(self, source: ImageSource) -> DecodedImage | UnreadableImageError:
        try:
            return self._decode(source)
        except UnreadableImageError as error:
            # A new exception has no traceback, which would keep the partly decoded image in memory.
            return UnreadableImageError(str(error))

    def _decode(self, source: ImageSource) -> DecodedImage:
        """Decode one source in a worker thread. Subclasses may override this."""
        prepared = self._preprocessing.prepare(source)
        if self._fit_subject is None:
            return DecodedImage(prepared.pixels, None, prepared.warning)
        subject = self._fit_subject(str(source), self._preprocessing, prepared)
        warning = prepared.warning
        if not warning and not subject:
            warning = NO_SUBJECT_WARNING
        return DecodedImage(prepared.pixels, subject, warning)


def _get_path(source: ImageSource) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None
