"""COCO's average precision, and precision and recall at a threshold, with intervals from a bootstrap over images."""

import contextlib
import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from toughen.core.errors import ToughenError
from toughen.datasets.annotations.annotated_images import AnnotatedBox, Annotations, FloatBox
from toughen.evaluation.intervals import TAIL_PROBABILITY, Estimate, estimate_rate

RESAMPLE_COUNT = 1000
# The bootstrap holds arrays of at most this many resamples times detections.
MAX_CHUNK_ELEMENTS = 2**22
# The 101 recalls at which COCO samples the precision.
RECALL_GRID = Params("bbox").recThrs


class BoxPrediction(Protocol):
    """The fields of a `Prediction` that the metrics read. One whose `box` is None is skipped."""

    @property
    def path(self) -> str | None:
        """The path of the image."""

    @property
    def label(self) -> str:
        """The class name."""

    @property
    def confidence(self) -> float:
        """The score that ranks the boxes."""

    @property
    def box(self) -> FloatBox | None:
        """(left, top, right, bottom) in the pixels of the upright image."""


class Detection(NamedTuple):
    """A plain `BoxPrediction`: the image's `path`, the class `label`, its `confidence` and the `box`."""

    path: str
    label: str
    confidence: float
    box: FloatBox


class AnnotatedObject(NamedTuple):
    """An `annotation` that is no crowd, its image's `path`, and the `confidence` of its match at IoU 0.5, or -inf."""

    path: str
    annotation: AnnotatedBox
    confidence: float


class ClassResult(NamedTuple):
    """The `ap50` of the class `name`, which has `object_count` annotated objects."""

    name: str
    object_count: int
    ap50: float


@dataclass(frozen=True)
class DetectionMatches:
    """pycocotools' assignment of D detections to the annotated objects, at its ten IoU thresholds from 0.5 to 0.95.

    Attributes:
        annotations: The annotated images.
        detections: The detections in descending order of confidence, with the paths of `annotations`.
        image_indices: The index of each detection's image, shape (D,).
        is_correct: Whether a detection matches an object of its class, bool (10, D).
        is_false: Whether it matches neither such an object nor a crowd box, bool (10, D).
        objects: The annotated objects.
        precision_by_class: For each class with objects, the precision at each point of `RECALL_GRID`, (10, 101).
    """

    annotations: Annotations
    detections: list[Detection]
    image_indices: np.ndarray
    is_correct: np.ndarray
    is_false: np.ndarray
    objects: list[AnnotatedObject]
    precision_by_class: dict[str, np.ndarray]

    @cached_property
    def confidences(self) -> np.ndarray:
        """The confidence of each detection, shape (D,)."""
        return np.array([detection.confidence for detection in self.detections], float)

    def count_outcomes(self, min_confidences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of correct and of false boxes at IoU 0.5, for each threshold of `min_confidences`."""
        kept_counts = np.searchsorted(-self.confidences, -min_confidences, side="right")
        correct_counts, false_counts = (np.append(0, mask[0].cumsum()) for mask in (self.is_correct, self.is_false))
        return correct_counts[kept_counts], false_counts[kept_counts]


@dataclass(frozen=True)
class DetectionResult:
    """The metrics of a detector, as fractions.

    Attributes:
        matches: The detections and the objects that they match.
        min_confidence: The threshold at which `precision` and `recall` are measured.
        ap: COCO's average precision: the mean over the classes with objects, and over IoU 0.5 to 0.95.
        ap50: The same at IoU 0.5.
        precision: The fraction of the boxes that match an object of their class at IoU 0.5. It is 0 without boxes.
        recall: The fraction of the objects that such a box matches.
    """

    matches: DetectionMatches
    min_confidence: float
    ap: Estimate
    ap50: Estimate
    precision: Estimate
    recall: Estimate

    @cached_property
    def classes(self) -> list[ClassResult]:
        """The classes with objects, in ascending order of AP50."""
        object_counts = self.matches.annotations.count_objects()
        results = [
            ClassResult(name, object_counts[name], float(precisions[0].mean()))
            for name, precisions in self.matches.precision_by_class.items()
        ]
        return sorted(results, key=lambda result: (result.ap50, -result.object_count))

    @property
    def missed_objects(self) -> list[AnnotatedObject]:
        """The objects that no box matches at `min_confidence`."""
        return [item for item in self.matches.objects if item.confidence < self.min_confidence]

    @property
    def false_boxes(self) -> list[Detection]:
        """The false boxes at `min_confidence`, in descending order of confidence."""
        is_false = self.matches.is_false[0] & (self.matches.confidences >= self.min_confidence)
        return [self.matches.detections[index] for index in np.flatnonzero(is_false)]

    def as_dict(self) -> dict[str, Any]:
        """Return the value of `detection` in results.json."""
        return {
            **self.ap.as_fields("ap"),
            **self.ap50.as_fields("ap50"),
            **self.precision.as_fields("precision"),
            **self.recall.as_fields("recall"),
            "min_confidence": self.min_confidence,
            "image_count": len(self.matches.annotations.images),
            "object_count": len(self.matches.objects),
            "missed_count": len(self.missed_objects),
            "false_box_count": len(self.false_boxes),
            "classes": {name: {"ap50": ap50, "object_count": count} for name, count, ap50 in self.classes},
        }


def evaluate_detections(
    predictions: Iterable[BoxPrediction], annotations: Annotations, min_confidence: float
) -> DetectionResult:
    """Measure a detector's boxes against annotations.

    Args:
        predictions: All candidate boxes, also those below `min_confidence`, since AP covers every threshold.
        annotations: The annotated images, with the class names of `predictions`.
        min_confidence: The threshold at which to measure precision and recall.

    Returns:
        The metrics. Each interval covers both a percentile bootstrap over images and Wilson's interval over the
        boxes, since the bootstrap has no width if all images give the same value.

    Raises:
        ToughenError: As for `match_detections`.
    """
    matches = match_detections(predictions, annotations)
    image_count, object_count = len(annotations.images), len(matches.objects)
    weights = np.random.default_rng(0).multinomial(image_count, np.full(image_count, 1 / image_count), RESAMPLE_COUNT)
    precisions = np.stack(list(matches.precision_by_class.values()))
    resampled_aps = compute_weighted_aps(matches, weights)

    is_kept = matches.confidences >= min_confidence
    correct_counts, false_counts = (
        np.bincount(matches.image_indices[mask[0] & is_kept], minlength=image_count)
        for mask in (matches.is_correct, matches.is_false)
    )
    object_counts = np.array([sum(not box.is_crowd for box in image.boxes) for image in annotations.images])
    return DetectionResult(
        matches,
        min_confidence,
        ap=_build_estimate(float(precisions.mean()), resampled_aps.mean(axis=1), object_count),
        ap50=_build_estimate(float(precisions[:, 0].mean()), resampled_aps[:, 0], object_count),
        precision=_estimate_ratio(correct_counts, correct_counts + false_counts, weights),
        recall=_estimate_ratio(correct_counts, object_counts, weights),
    )


def match_detections(predictions: Iterable[BoxPrediction], annotations: Annotations) -> DetectionMatches:
    """Match boxes to objects with pycocotools, without its limit of 100 boxes per image.

    Args:
        predictions: The boxes. An image may have none.
        annotations: The annotated images, with the class names of `predictions`.

    Returns:
        The matches. Those of the boxes above any threshold do not depend on the boxes below it.

    Raises:
        ToughenError: `annotations` has no object, or a box is on an image that it does not have.
    """
    object_counts, paths = annotations.count_objects(), annotations.paths
    if not object_counts:
        raise ToughenError(f"{annotations.source} has no boxes to measure against. Annotate some objects.")
    index_by_path = {os.path.abspath(path): index for index, path in enumerate(paths)}
    indexed_detections = []
    for prediction in predictions:
        if prediction.box is not None:
            index = index_by_path.get(os.path.abspath(prediction.path or ""))
            if index is None:
                raise ToughenError(f"{prediction.path} has a prediction, but is not in {annotations.source}.")
            detection = Detection(paths[index], prediction.label, float(prediction.confidence), prediction.box)
            indexed_detections.append((index, detection))
    # pycocotools breaks ties in this order.
    indexed_detections.sort(key=lambda item: (-item[1].confidence, item[0]))
    detections = [detection for _, detection in indexed_detections]
    indexed_boxes = [(index, box) for index, image in enumerate(annotations.images) for box in image.boxes]
    class_names = sorted({box.class_name for _, box in indexed_boxes} | {item.label for item in detections})
    evaluator = _run_cocoeval(len(paths), class_names, indexed_boxes, indexed_detections)

    is_correct, is_false = np.zeros((2, len(evaluator.params.iouThrs), len(detections)), bool)
    match_confidences = np.full(len(indexed_boxes), -np.inf)
    for record in filter(None, evaluator.evalImgs):
        indices = np.array(record["dtIds"], int) - 1
        is_matched, is_counted = record["dtMatches"] > 0, ~record["dtIgnore"].astype(bool)
        is_correct[:, indices], is_false[:, indices] = is_matched & is_counted, ~is_matched & is_counted
        for box_id, detection_id in zip(record["gtIds"], record["gtMatches"][0].astype(int), strict=True):
            if detection_id:
                match_confidences[box_id - 1] = detections[detection_id - 1].confidence
    objects = [
        AnnotatedObject(paths[index], box, confidence)
        for (index, box), confidence in zip(indexed_boxes, match_confidences.tolist(), strict=True)
        if not box.is_crowd
    ]
    precision_by_class = {
        name: evaluator.eval["precision"][:, :, label, 0, 0]
        for label, name in enumerate(class_names)
        if object_counts[name]
    }
    image_indices = np.array([index for index, _ in indexed_detections], int)
    return DetectionMatches(annotations, detections, image_indices, is_correct, is_false, objects, precision_by_class)


def compute_weighted_aps(matches: DetectionMatches, weights: np.ndarray) -> np.ndarray:
    """Compute what pycocotools would accumulate if each image were repeated, for many resamples at once.

    Args:
        matches: The matches on N images.
        weights: How often each of B resamples has each image, shape (B, N).

    Returns:
        The mean AP over the classes that have objects in the resample, at each IoU threshold, shape (B, 10). It is
        NaN for a resample without objects.
    """
    index_by_path = {path: index for index, path in enumerate(matches.annotations.paths)}
    object_indices_by_class: dict[str, list[int]] = {}
    for path, annotation, _ in matches.objects:
        object_indices_by_class.setdefault(annotation.class_name, []).append(index_by_path[path])
    labels = np.array([detection.label for detection in matches.detections], object)
    ap_sums, class_counts = np.zeros((len(weights), len(matches.is_correct))), np.zeros((len(weights), 1))
    for name, object_image_indices in object_indices_by_class.items():
        object_counts = weights @ np.bincount(object_image_indices, minlength=weights.shape[1])
        class_counts[:, 0] += object_counts > 0
        indices = np.flatnonzero(labels == name)
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // max(1, len(indices)))
        for start in range(0, len(weights), chunk_size):
            rows = slice(start, start + chunk_size)
            detection_weights = weights[rows][:, matches.image_indices[indices]]
            masks = zip(matches.is_correct[:, indices], matches.is_false[:, indices], strict=True)
            for iou_index, (is_correct, is_false) in enumerate(masks):
                ap_sums[rows, iou_index] += _compute_aps(detection_weights, is_correct, is_false, object_counts[rows])
    return ap_sums / np.where(class_counts > 0, class_counts, np.nan)


def _compute_aps(
    weights: np.ndarray, is_correct: np.ndarray, is_false: np.ndarray, object_counts: np.ndarray
) -> np.ndarray:
    """Return the AP (B,) of one class from the `weights` (B, D) of its ranked detections."""
    # The interpolated precision changes only at correct detections.
    correct_counts = weights[:, is_correct].cumsum(axis=1)
    false_counts = (weights * is_false).cumsum(axis=1)[:, is_correct]
    precisions = correct_counts / np.maximum(correct_counts + false_counts, 1)
    precisions = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    recalls = correct_counts / np.maximum(object_counts, 1)[:, None]
    grid_point_counts = np.diff(np.searchsorted(RECALL_GRID, recalls, side="right"), prepend=0, axis=1)
    return (precisions * grid_point_counts).sum(axis=1) / len(RECALL_GRID)


def _run_cocoeval(
    image_count: int,
    class_names: Sequence[str],
    boxes: Sequence[tuple[int, AnnotatedBox]],
    detections: Sequence[tuple[int, Detection]],
) -> COCOeval:
    """Evaluate boxes with their image indices. A box's id is its index plus 1, because 0 stands for no match."""
    label_by_name = {name: label for label, name in enumerate(class_names)}

    def build_dataset(rows: Iterable[tuple[int, str, FloatBox, dict[str, Any]]]) -> COCO:
        records = []
        for index, (image_index, name, (left, top, right, bottom), fields) in enumerate(rows):
            ids = {"id": index + 1, "image_id": image_index, "category_id": label_by_name[name]}
            bbox = [float(value) for value in (left, top, right - left, bottom - top)]
            records.append(ids | {"bbox": bbox, "area": bbox[2] * bbox[3]} | fields)
        dataset = COCO()
        dataset.dataset = {
            "images": [{"id": index} for index in range(image_count)],
            "categories": [{"id": label} for label in label_by_name.values()],
            "annotations": records,
        }
        dataset.createIndex()
        return dataset

    # pycocotools prints its progress.
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(
            build_dataset((index, box.class_name, box.box, {"iscrowd": box.is_crowd}) for index, box in boxes),
            build_dataset((index, item.label, item.box, {"score": item.confidence}) for index, item in detections),
            "bbox",
        )
        evaluator.params.maxDets, evaluator.params.areaRng = [max(1, len(detections))], [[0, np.inf]]
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator


def _estimate_ratio(numerators: np.ndarray, denominators: np.ndarray, weights: np.ndarray) -> Estimate:
    total = int(denominators.sum())
    if not total:
        return Estimate(0.0, 0.0, 1.0)
    resampled_totals = weights @ denominators
    resampled_values = weights @ numerators / np.where(resampled_totals > 0, resampled_totals, np.nan)
    return _build_estimate(int(numerators.sum()) / total, resampled_values, total)


def _build_estimate(value: float, resampled_values: np.ndarray, box_count: int) -> Estimate:
    low, high = np.nanquantile(resampled_values, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).tolist()
    wilson = estimate_rate([value], box_count)
    return Estimate(value, min(low, wilson.low, value), max(high, wilson.high, value))
