"""The report's per-variant sections, computed from the variant's first seed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from toughen.datasets.image_grid import IMAGE_GRID_LENGTH, ImageGrid
from toughen.datasets.image_set import ImageSet
from toughen.evaluation import diagnostics
from toughen.evaluation.image_source import PooledImages
from toughen.evaluation.label_issues import LabelIssue, find_label_issues, rank_misclassifications
from toughen.evaluation.results import EvaluationResult, Variant
from toughen.evaluation.robustness.audit_result import AuditResult
from toughen.report.recommendations import ActionFormatter, Recommendation
from toughen.report.weaknesses import find_audit_weaknesses, find_overconfidence, find_weakest_class

MAX_CONFUSION_MATRIX_CLASSES = 12


class LabelIssueGrid(NamedTuple):
    """Label issues with thumbnails.

    Attributes:
        label_issues: The issues, the most likely first.
        image_grid: The thumbnails of at most the first IMAGE_GRID_LENGTH issues.
        captions: An additional caption for each thumbnail.
    """

    label_issues: list[LabelIssue]
    image_grid: ImageGrid
    captions: list[str]

    @classmethod
    def from_image_sets(cls, label_issues: list[LabelIssue], image_sets: list[ImageSet]) -> LabelIssueGrid:
        """Return a grid of `label_issues`, with thumbnails only if `image_sets` contain every image to be shown."""
        paths = [issue["path"] for issue in label_issues[:IMAGE_GRID_LENGTH]]
        requested_paths = set(paths)
        location_by_path = {}
        for image_set in image_sets:
            for index in range(len(image_set)):
                path = image_set.get_path(index)
                if path in requested_paths:
                    location_by_path[path] = image_set, index
        if not paths or len(location_by_path) < len(requested_paths):
            return cls(label_issues, ImageGrid("", "png", [], []), [])
        images = PooledImages([location_by_path[path] for path in paths]).load_batch(torch.arange(len(paths)))
        return cls(label_issues, ImageGrid.from_images("", images), [""] * len(images))


@dataclass(frozen=True)
class VariantDetails:
    """The lazily computed diagnostics of one variant.

    Attributes:
        variant: The variant.
        classes: The class names, if known.
        formatter: Words the recommended actions.
        audit: The audit of the first seed, if there is one.
    """

    variant: Variant
    classes: list[str] | None
    formatter: ActionFormatter
    audit: AuditResult | None

    @property
    def result(self) -> EvaluationResult:
        """The result of the first seed."""
        return self.variant.results[0]

    @cached_property
    def class_names(self) -> list[str]:
        """The class names, or the class indices as strings if the names are unknown."""
        return self.classes or [str(label) for label in range(self.result.known.logits.shape[1])]

    @cached_property
    def class_metrics(self) -> list[diagnostics.ClassMetrics]:
        """The metrics of each class, by ascending recall."""
        return diagnostics.compute_class_metrics(self.result, self.class_names)

    @cached_property
    def confusion_matrix(self) -> diagnostics.ConfusionMatrix:
        """The confusion matrix of at most MAX_CONFUSION_MATRIX_CLASSES classes."""
        return diagnostics.build_confusion_matrix(self.class_metrics, self.class_names, MAX_CONFUSION_MATRIX_CLASSES)

    @cached_property
    def operating_points(self) -> list[diagnostics.OperatingPoint]:
        """The effects of the current threshold and of some alternatives."""
        return diagnostics.compute_operating_points(self.result)

    @cached_property
    def calibration_bins(self) -> list[diagnostics.CalibrationBin]:
        """The bins of the reliability diagram."""
        return diagnostics.compute_calibration_bins(self.result.known.logits, self.result.labels)

    @property
    def error_count(self) -> int:
        """The number of misclassified test images."""
        return int((~self.result.correct).sum())

    @cached_property
    def error_grid(self) -> LabelIssueGrid | None:
        """The misclassified test images, or None if there are none or the images were not stored."""
        result, logits = self.result, self.result.known.logits
        if result.images is None or self.error_count == 0:
            return None
        indices = rank_misclassifications(logits, result.labels)[:IMAGE_GRID_LENGTH]
        captions = [f"{confidence:.0%} sure" for confidence in logits[indices].softmax(dim=1).amax(dim=1).tolist()]
        if result.threshold:
            rejections = result.known.find_unknown(*result.threshold)[indices].tolist()
            captions = [
                f"{caption}, but says unknown" if is_rejected else caption
                for caption, is_rejected in zip(captions, rejections, strict=True)
            ]
        label_issues = find_label_issues(result.images, logits, result.labels, self.class_names)
        return LabelIssueGrid(label_issues, ImageGrid.from_images("", result.images.load_batch(indices)), captions)

    @cached_property
    def weaknesses(self) -> list[Recommendation]:
        """The unranked recommendations on recall, confidence and the audit."""
        weaknesses = find_weakest_class(self.class_metrics, float(self.result.correct.mean()), self.formatter)
        weaknesses += find_overconfidence(self.calibration_bins, self.formatter)
        if self.audit:
            weaknesses += find_audit_weaknesses(self.audit, self.formatter)
        return weaknesses

    def as_dict(self) -> dict[str, Any]:
        """Return the fields "classes", "thresholds" and "calibration" of results.json."""
        bins = [
            {"count": image_count, "confidence": confidence, "accuracy": accuracy}
            for image_count, confidence, accuracy in self.calibration_bins
        ]
        return {
            "classes": {metrics.name: metrics.as_dict() for metrics in self.class_metrics},
            "thresholds": [point._asdict() for point in self.operating_points],
            "calibration": {"error": diagnostics.compute_calibration_error(self.calibration_bins), "bins": bins},
        }
