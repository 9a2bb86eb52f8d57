"""Diagnostics of one evaluation result: per-class metrics, confidence calibration, and threshold operating points."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from toughen.evaluation import intervals
from toughen.evaluation.intervals import Estimate
from toughen.evaluation.results import EvaluationResult

MAX_CALIBRATION_BINS = 10
# The fractions of known images that the alternative thresholds accept.
ACCEPTANCE_RATES = (0.5, 0.8, 0.9, 0.95, 0.99, 1.0)


class ClassMetrics(NamedTuple):
    """A model's metrics on one class.

    Attributes:
        name: The class name.
        image_count: The number of test images of the class.
        recall: The fraction of those images that are predicted as the class.
        precision: The fraction of the predictions of the class that are correct, or None if it is never predicted.
        confusion_counts: How many of its images are predicted as each other class, in descending order.
    """

    name: str
    image_count: int
    recall: Estimate
    precision: Estimate | None
    confusion_counts: dict[str, int]

    @property
    def error_count(self) -> int:
        """The number of misclassified images of the class."""
        return sum(self.confusion_counts.values())

    def as_dict(self) -> dict[str, Any]:
        """Return the class's entry in results.json."""
        precision_fields: dict[str, Any] = {"precision": None, "precision_interval": None}
        if self.precision is not None:
            precision_fields = self.precision.as_fields("precision")
        return {
            **self.recall.as_fields("accuracy"),
            "count": self.image_count,
            **precision_fields,
            "taken_for": self.confusion_counts,
        }


class ConfusionMatrix(NamedTuple):
    """A confusion matrix of K classes, which may be a subset of the model's.

    Attributes:
        class_names: The K class names.
        counts: Shape (K, K + 1), true class by predicted class. The last column sums all classes not in `class_names`.
    """

    class_names: list[str]
    counts: np.ndarray


class CalibrationBin(NamedTuple):
    """One bin of a reliability diagram: its `image_count`, mean `confidence` and `accuracy`."""

    image_count: int
    confidence: float
    accuracy: float


class OperatingPoint(NamedTuple):
    """The effect of one OOD threshold. The field names are keys of results.json.

    Attributes:
        threshold: The highest score that is accepted.
        accepted: The fraction of known images that are accepted.
        accuracy: The accuracy on the accepted known images, or None if there are none.
        unknown_accepted: For each OOD set, the fraction of images that are accepted.
        is_own: Whether this is the model's current threshold.
    """

    threshold: float
    accepted: float
    accuracy: float | None
    unknown_accepted: dict[str, float]
    is_own: bool


def compute_class_metrics(result: EvaluationResult, class_names: list[str]) -> list[ClassMetrics]:
    """Compute the metrics of each class that has test images.

    Args:
        result: The model's outputs.
        class_names: The class names, in the order of the logits.

    Returns:
        The metrics, by ascending recall and then by descending image count.
    """
    labels, predictions, correct = result.labels.numpy(), result.known.logits.argmax(dim=1).numpy(), result.correct
    groups = np.arange(len(labels)) if result.groups is None else result.groups
    indices_by_prediction = _group_indices_by_value(predictions)

    def estimate_accuracy(indices: np.ndarray) -> Estimate:
        return intervals.estimate_grouped_rate(correct[indices], groups[indices])

    class_metrics = []
    for label, indices in _group_indices_by_value(labels).items():
        confusion_counts = Counter(
            class_names[prediction] for prediction in np.sort(predictions[indices]).tolist() if prediction != label
        )
        recall = estimate_accuracy(indices)
        precision = estimate_accuracy(indices_by_prediction[label]) if label in indices_by_prediction else None
        class_metrics.append(
            ClassMetrics(class_names[label], len(indices), recall, precision, dict(confusion_counts.most_common()))
        )
    return sorted(class_metrics, key=lambda metrics: (metrics.recall.value, -metrics.image_count))


def build_confusion_matrix(
    class_metrics: list[ClassMetrics], class_names: list[str], max_classes: int
) -> ConfusionMatrix:
    """Build a confusion matrix of limited size.

    Args:
        class_metrics: The output of `compute_class_metrics`.
        class_names: All class names.
        max_classes: The maximum number of rows.

    Returns:
        The matrix of all classes or, if there are more than `max_classes`, of those in the most confused pairs.
    """
    if len(class_names) > max_classes:
        confused_names = (name for pair in _rank_confused_pairs(class_metrics) for name in pair)
        class_names = list(dict.fromkeys(confused_names))[:max_classes]
    index_by_name = {name: index for index, name in enumerate(class_names)}
    counts = np.zeros((len(class_names), len(class_names) + 1), int)
    for metrics in class_metrics:
        if metrics.name in index_by_name:
            row = index_by_name[metrics.name]
            counts[row, row] = metrics.image_count - metrics.error_count
            for predicted_name, count in metrics.confusion_counts.items():
                counts[row, index_by_name.get(predicted_name, -1)] += count
    return ConfusionMatrix(class_names, counts)


def compute_calibration_bins(logits: Tensor, labels: Tensor) -> list[CalibrationBin]:
    """Split the images into bins of equal size by softmax confidence.

    Args:
        logits: Shape (N, classes).
        labels: Class indices, shape (N,).

    Returns:
        At most MAX_CALIBRATION_BINS bins, by ascending confidence.
    """
    confidences, predictions = logits.softmax(dim=1).max(dim=1)
    correct = (predictions == labels).float()
    bin_count = min(MAX_CALIBRATION_BINS, 1 + len(labels) // 20)
    return [
        CalibrationBin(len(indices), float(confidences[indices].mean()), float(correct[indices].mean()))
        for indices in confidences.argsort().tensor_split(bin_count)
    ]


def compute_calibration_error(bins: list[CalibrationBin]) -> float:
    """Return the expected calibration error: the mean of |confidence − accuracy| over `bins`, weighted by size."""
    total_error = sum(image_count * abs(confidence - accuracy) for image_count, confidence, accuracy in bins)
    return total_error / sum(calibration_bin.image_count for calibration_bin in bins)


def compute_current_operating_point(result: EvaluationResult) -> OperatingPoint | None:
    """Return the operating point of the threshold in `result`, or None if the model has no threshold."""
    if result.threshold is None:
        return None
    return _compute_operating_point(result, result.threshold.value, is_current=True)


def compute_operating_points(result: EvaluationResult) -> list[OperatingPoint]:
    """Return the operating points of `result` at its threshold and at ACCEPTANCE_RATES, by ascending threshold."""
    scores = result.known.get_ranking_scores(get_threshold_score_name(result)).double().numpy()
    thresholds = np.unique(np.quantile(scores, ACCEPTANCE_RATES, method="inverted_cdf")).tolist()
    points = [_compute_operating_point(result, threshold) for threshold in thresholds if np.isfinite(threshold)]
    if current := compute_current_operating_point(result):
        current_rates = current.accepted, current.unknown_accepted
        points = [current, *(point for point in points if (point.accepted, point.unknown_accepted) != current_rates)]
    return sorted(points, key=lambda point: point.threshold)


def get_threshold_score_name(result: EvaluationResult) -> str:
    """Return the name of the score that the threshold of `result` applies to, which can differ from `result.score`."""
    return result.threshold.score if result.threshold else result.score


def _compute_operating_point(result: EvaluationResult, threshold: float, is_current: bool = False) -> OperatingPoint:
    score_name = get_threshold_score_name(result)
    is_accepted = ~result.known.find_unknown(score_name, threshold).numpy()
    ood_acceptance_rates = {
        name: (~outputs.find_unknown(score_name, threshold)).double().mean().item()
        for name, outputs in result.ood.items()
    }
    accuracy = float(result.correct[is_accepted].mean()) if is_accepted.any() else None
    return OperatingPoint(threshold, float(is_accepted.mean()), accuracy, ood_acceptance_rates, is_current)


def _rank_confused_pairs(class_metrics: list[ClassMetrics]) -> list[tuple[str, ...]]:
    """Return the pairs of class names, by descending number of confusions in either direction."""
    pair_counts: Counter[tuple[str, ...]] = Counter()
    for metrics in class_metrics:
        for predicted_name, count in metrics.confusion_counts.items():
            pair_counts[tuple(sorted((metrics.name, predicted_name)))] += count
    return [pair for pair, _ in pair_counts.most_common()]


def _group_indices_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(values, stable=True)
    unique_values, starts = np.unique(values[order], return_index=True)
    return dict(zip(unique_values.tolist(), np.split(order, starts[1:]), strict=True))
