"""The prediction pipeline: list the images and videos, propose regions, and classify the regions in batches."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toughen.core.errors import ToughenError, UnreadableImageError
from toughen.core.progress import logger, track_progress
from toughen.core.threads import get_thread_count, map_in_threads
from toughen.datasets.archives import is_archive, resolve_archive_path
from toughen.datasets.image_reader import DecodedImage, ImageReader
from toughen.datasets.scanning import list_images, scan_directory
from toughen.datasets.skipped_files import warn_about_skipped_files
from toughen.imaging.decode import ImageSource
from toughen.imaging.video import VIDEO_EXTENSIONS, is_video_path, iter_frames, read_video_header
from toughen.inference.backend import Backend, BackendOutput
from toughen.inference.box_voting import Candidate, find_distinct_boxes
from toughen.inference.object_detector import ObjectDetector
from toughen.inference.prediction import DEFAULT_FPS, Box, ClassConfidence, Prediction, Row
from toughen.inference.regions import EveryObjectProposer, Region, RegionProposer, select_region_proposer
from toughen.preprocessing import compute_batch_size

TOP_CLASS_COUNT = 5
NO_OBJECT_REASON = "no object found"


class _Origin(NamedTuple):
    """The index of an image's source in the caller's list, and the fields of its predictions that identify it."""

    source_index: int
    path: str | None
    frame: int | None = None
    time: float | None = None


class _RegionRecord(NamedTuple):
    """A `Region` without its pixels, so that memory does not grow with them."""

    origin: _Origin
    box: Box | None
    unknown_reason: str | None
    lacks_face: bool
    candidate: Candidate | None


type _ProposedImage = tuple[_Origin, list[Region]]


class PredictionPipeline:
    """Classifies the regions that a proposer finds in images. A run and a MODEL.zip differ only in the backend.

    Args:
        region_proposer: Chooses and preprocesses the regions of each image.
        backend: Classifies the regions.
    """

    def __init__(self, region_proposer: RegionProposer, backend: Backend) -> None:
        self.region_proposer = region_proposer
        self.backend = backend

    @classmethod
    def from_backend(
        cls, backend: Backend, every_face: bool = False, every_object: bool = False, min_confidence: float | None = None
    ) -> PredictionPipeline:
        """Return the pipeline for `backend`, with the proposer that `select_region_proposer` selects."""
        return cls(select_region_proposer(backend, every_face, every_object, min_confidence), backend)

    def predict(self, images: ImageSource | Iterable[ImageSource], fps: float = DEFAULT_FPS) -> list[Prediction]:
        """Predict the class of each region of each image, and of each sampled frame of each video.

        Args:
            images: One source or an iterable of sources. A source is the path of an image, a video or a directory,
                or a PIL image, a tensor, an array, bytes or an open file.
            fps: The maximum number of frames to classify per second of video.

        Returns:
            A prediction for each region, in the order of `images`. An unreadable path is logged and skipped.

        Raises:
            UnreadableImageError: If no source is readable, or an image without a path is unreadable.
            ToughenError: If a directory contains no images or videos, or `fps` is not positive.
        """
        if not fps > 0:
            raise ToughenError(f"Expected a positive --fps, got {fps}.")
        sources = expand_directories(to_source_list(images))
        if not sources:
            return []
        return self._classify_regions(self._iter_proposals(sources, fps))

    def predict_image(self, image: ImageSource, path: str | None = None) -> list[Prediction]:
        """Predict the class of each region of one `image`, without logging. `path` is only copied into the result."""
        return self._classify_regions([(_Origin(0, path), self.region_proposer.propose(image).regions)])

    def to_rows(self, predictions: Iterable[Prediction]) -> list[Row]:
        """Return `predictions` as rows, with the optional keys that the region proposer fills."""
        return [prediction.to_row(self.region_proposer.optional_row_keys) for prediction in predictions]

    def _iter_proposals(self, sources: list[ImageSource], fps: float) -> Iterator[_ProposedImage]:
        """Yield the regions of all images, and then those of each video."""
        video_indices = [index for index, source in enumerate(sources) if is_video_path(source)]
        image_indices = sorted(set(range(len(sources))).difference(video_indices))
        groups = [self._iter_image_proposals(sources, image_indices)] if image_indices else []
        groups += [self._iter_video_proposals(index, str(_get_path(sources[index])), fps) for index in video_indices]
        failures, read_indices = [], set()
        for group in groups:
            try:
                for origin, regions in group:
                    read_indices.add(origin.source_index)
                    yield origin, regions
            except UnreadableImageError as error:
                failures.append(error)
        if not read_indices:
            raise UnreadableImageError(" ".join(map(str, failures[:2])))
        for failure in failures:
            logger.warning(str(failure))
        for index in image_indices:
            # The caller could not tell which prediction is missing.
            if index not in read_indices and _get_path(sources[index]) is None:
                raise UnreadableImageError(
                    f"Cannot read image {index} of the list. Remove it, or pass each on its own."
                )

    def _iter_image_proposals(self, sources: list[ImageSource], indices: list[int]) -> Iterator[_ProposedImage]:
        reader = _RegionReader([sources[index] for index in indices], self.region_proposer)
        for decoded in reader:
            index = indices[reader.readable_indices[-1]]
            yield _Origin(index, _get_path(sources[index])), decoded.subject

    def _iter_video_proposals(self, source_index: int, path: str, fps: float) -> Iterator[_ProposedImage]:
        header = read_video_header(path)
        # The header's count is an estimate, and may be 0.
        expected_count = max(1, math.ceil(header.frame_count * min(1, fps / header.frame_rate)))
        frames = track_progress(iter_frames(path, interval=1 / fps), "Predicting frames", expected_count)
        # Only one chunk of decoded frames is in memory at a time.
        for chunk in itertools.batched(frames, 2 * get_thread_count(), strict=False):
            proposals = map_in_threads(self.region_proposer.propose, [frame.image for frame in chunk])
            for frame, proposal in zip(chunk, proposals, strict=True):
                yield _Origin(source_index, path, frame.frame_index, frame.time), proposal.regions

    def _classify_regions(self, proposed_images: Iterable[_ProposedImage]) -> list[Prediction]:
        records: list[_RegionRecord] = []

        def iter_pixels() -> Iterator[np.ndarray]:
            for origin, regions in proposed_images:
                for region in regions:
                    records.append(_RegionRecord(origin, *region[1:]))
                    yield region.pixels

        preprocessing = self.region_proposer.preprocessing
        batches = itertools.batched(iter_pixels(), compute_batch_size(preprocessing.size), strict=False)
        output = self.backend.classify_batches(map(np.stack, batches))
        order = sorted(range(len(records)), key=lambda index: records[index].origin.source_index)
        if isinstance(self.region_proposer, EveryObjectProposer):
            detector = self.region_proposer.detector
            groups = itertools.groupby(order, key=lambda index: records[index].origin)
            return [
                prediction
                for _, indices in groups
                for prediction in self._name_objects(detector, records, output, list(indices))
            ]
        lacks_face = np.array([record.lacks_face for record in records])
        is_rejected = preprocessing.find_rejected(lacks_face, output.probabilities.argmax(axis=1), self.backend.classes)
        is_unknown = (output.is_unknown | is_rejected).tolist()
        columns = records, output.probabilities, output.scores, is_unknown
        predictions = list(map(self._create_prediction, *columns, strict=True))
        return [predictions[index] for index in order]

    def _name_objects(
        self, detector: ObjectDetector, records: list[_RegionRecord], output: BackendOutput, indices: list[int]
    ) -> list[Prediction]:
        """Return the objects among the regions at `indices`, which are those of one image, or else one unknown."""
        predictions = []
        for index in indices:
            record, score, confidences = records[index], output.scores[index], output.probabilities[index]
            if record.candidate:
                confidences = detector.rule.compute_confidences(record.candidate, confidences, score)
            predictions.append(self._create_prediction(record, confidences, score, is_unknown=False))
        predictions.sort(key=lambda prediction: -prediction.confidence)
        objects = [entry for entry in predictions if entry.box and entry.confidence >= detector.min_confidence]
        if not objects:
            return [replace(predictions[0], unknown=True, box=None, reason=NO_OBJECT_REASON)]
        boxes, labels = np.array([entry.box for entry in objects]), np.array([entry.label for entry in objects])
        return [objects[index] for index in find_distinct_boxes(boxes, labels)]

    def _create_prediction(
        self, record: _RegionRecord, confidences: np.ndarray, score: float, is_unknown: bool
    ) -> Prediction:
        # The sort is stable, so that the first class wins a tie, as it does with argmax.
        ranking = np.argsort(-confidences, kind="stable")[:TOP_CLASS_COUNT].tolist()
        top = tuple(ClassConfidence(self.backend.classes[label], float(confidences[label])) for label in ranking)
        return Prediction(
            path=record.origin.path,
            label=top[0].label,
            confidence=top[0].confidence,
            unknown=is_unknown,
            score=float(score),
            top=top,
            box=record.box,
            reason=record.unknown_reason if is_unknown else None,
            frame=record.origin.frame,
            time=record.origin.time,
        )


def to_source_list(images: Any) -> list[ImageSource]:
    """Return `images`, one image or an iterable of images, as a list.

    A string, bytes, an open file and an array of two or three dimensions are iterable, but count as one image.
    """
    is_single_image = isinstance(images, str | bytes) or hasattr(images, "read") or getattr(images, "ndim", 0) in (2, 3)
    return [images] if is_single_image or not isinstance(images, Iterable) else list(images)


def expand_directories(sources: list[ImageSource]) -> list[ImageSource]:
    """Return `sources` with each directory or zip file replaced by the result of `list_media_files`."""
    expanded: list[ImageSource] = []
    for source in sources:
        if isinstance(source, str | os.PathLike) and (Path(source).is_dir() or is_archive(source)):
            expanded += list_media_files(Path(source))
        else:
            expanded.append(source)
    return expanded


def list_media_files(directory: Path) -> list[str]:
    """List the files that a directory stands for: its images at any depth, or its videos if it has no image.

    A phone stores a short video beside each photo, which must not add rows.

    Args:
        directory: The root of the scan, or a zip file.

    Returns:
        The paths, sorted by name.

    Raises:
        ToughenError: If `directory` cannot be scanned, or contains neither.
    """
    try:
        return list_images(directory)
    except ToughenError:
        tree = scan_directory(resolve_archive_path(directory), VIDEO_EXTENSIONS)
        if video_paths := tree.list_files():
            warn_about_skipped_files(tree.skipped_files, tree.path)
            return video_paths
        raise


class _RegionReader(ImageReader):
    """An `ImageReader` whose decoded images have the proposed regions as their `subject`."""

    def __init__(self, sources: Sequence[ImageSource], region_proposer: RegionProposer) -> None:
        super().__init__(sources, region_proposer.preprocessing, "Predicting")
        self._region_proposer = region_proposer

    def _decode(self, source: ImageSource) -> DecodedImage:
        regions, warning = self._region_proposer.propose(source)
        return DecodedImage(regions[0].pixels, regions, warning)


def _get_path(source: ImageSource) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None
