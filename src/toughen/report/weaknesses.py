"""The report's recommendations on a model's weaknesses: audit results, low recall and overconfidence."""

import numpy as np

from toughen.evaluation.diagnostics import CalibrationBin, ClassMetrics
from toughen.evaluation.robustness.audit_result import AccuracyGrid, AuditResult
from toughen.report.recommendations import ActionFormatter, Priority, Recommendation
from toughen.report.summary import format_count, format_percent
from toughen.runs.migrations import get_task_name

# A corruption belongs to a family if its name contains one of the family's keywords.
KEYWORDS_BY_CORRUPTION_FAMILY = {
    "noise": ("noise",),
    "blur": ("blur",),
    "weather": ("snow", "frost", "fog", "brightness"),
    "digital damage": ("contrast", "elastic", "pixelate", "jpeg"),
}
# For a network that is not frozen, this augmentation measured best in every corruption family.
CORRUPTION_AUGMENTATION = "apr-single+hybrid-single"
CONDITION_TEMPLATE_BY_GRID = {
    "pose": "With the head at a pitch of {row} and a yaw of {column}",
    "light": "With the light at an elevation of {row} and {column} to the side",
    "occlusion": "With {column} of the face covered {row}",
}
# A class is weak if it has at least this many errors, and its recall is below 0.5 or this far below the accuracy.
WEAK_CLASS_MIN_ERRORS = 2
WEAK_CLASS_RECALL_MARGIN = 0.2
# The smallest reported excess of mean confidence over accuracy.
MIN_OVERCONFIDENCE = 0.1


def find_audit_weaknesses(audit: AuditResult, formatter: ActionFormatter) -> list[Recommendation]:
    """Find the corruption families and rendered conditions that lower the accuracy.

    Attacks are excluded: they would always rank first, and no option of toughen defends against them.

    Args:
        audit: The model's audit.
        formatter: Words the actions.

    Returns:
        One recommendation per family or condition with a loss of accuracy.
    """
    recommendations = _summarize_corruption_families(audit, formatter) + _summarize_face_grids(audit, formatter)
    return [recommendation for recommendation in recommendations if recommendation.impact > 0]


def find_weakest_class(
    class_metrics: list[ClassMetrics], accuracy: float, formatter: ActionFormatter
) -> list[Recommendation]:
    """Find the class with the strongest evidence of low recall.

    Args:
        class_metrics: The metrics of each class.
        accuracy: The overall accuracy, in 0..1.
        formatter: Words the actions.

    Returns:
        One recommendation, or none if every prediction is correct.
    """
    classes_with_errors = [metrics for metrics in class_metrics if metrics.error_count > 0]
    if not classes_with_errors:
        return []
    recall_threshold = max(0.5, accuracy - WEAK_CLASS_RECALL_MARGIN)
    weak_classes = [
        metrics
        for metrics in classes_with_errors
        if metrics.error_count >= WEAK_CLASS_MIN_ERRORS and metrics.recall.value < recall_threshold
    ]
    # Among many small classes, the lowest recall is low by chance, so classes are ranked by its upper bound.
    weakest = min(weak_classes or classes_with_errors, key=lambda metrics: metrics.recall.high)
    finding = (
        f"It gets {weakest.recall.value:.0%} of {weakest.name!r} right "
        f"({weakest.image_count - weakest.error_count:,} of {weakest.image_count:,}), "
        f"and most often takes it for {next(iter(weakest.confusion_counts))!r}."
    )
    if len(weak_classes) > 1:
        finding += f" Recall is low in {format_count(len(weak_classes) - 1, 'more class', 'more classes')}."
    has_dominant_confusion = 2 * max(weakest.confusion_counts.values()) >= weakest.error_count
    action = formatter.format_add_images(
        "photos that show how the two differ" if has_dominant_confusion else "more and more varied photos of it"
    )
    if formatter.is_custom_model:
        action += " `toughen.ImageMiner` draws hard images more often."
    priority = Priority.MEASURED if weak_classes else Priority.ROUTINE
    return [Recommendation(priority, 1 - weakest.recall.value, finding, action)]


def find_overconfidence(bins: list[CalibrationBin], formatter: ActionFormatter) -> list[Recommendation]:
    """Compare the mean confidence with the accuracy.

    Args:
        bins: The model's calibration bins.
        formatter: Words the actions.

    Returns:
        One recommendation if the confidence is higher by at least MIN_OVERCONFIDENCE, and none otherwise.
    """
    gaps = [calibration_bin.confidence - calibration_bin.accuracy for calibration_bin in bins]
    overconfidence = float(np.average(gaps, weights=[calibration_bin.image_count for calibration_bin in bins]))
    if overconfidence < MIN_OVERCONFIDENCE:
        return []
    finding = f"Its confidence is {format_percent(overconfidence)} points higher than its accuracy."
    return [Recommendation(Priority.MEASURED, overconfidence, finding, formatter.format_calibration("confidence"))]


def _summarize_corruption_families(audit: AuditResult, formatter: ActionFormatter) -> list[Recommendation]:
    clean_accuracy, grid = audit.clean_accuracy.value, audit.grids["corruptions"]
    if formatter.settings.get("freeze"):
        action = formatter.format_add_images("photos with such damage")
    else:
        action = formatter.format_augmentation(CORRUPTION_AUGMENTATION)
    recommendations = []
    for family, keywords in KEYWORDS_BY_CORRUPTION_FAMILY.items():
        indices = [index for index, name in enumerate(grid.rows) if any(keyword in name for keyword in keywords)]
        family_grid = grid._replace(rows=[grid.rows[index] for index in indices], accuracy=grid.accuracy[indices])
        name, severity, min_accuracy = _find_worst_cell(family_grid)
        mean_accuracy = family_grid.accuracy.mean()
        finding = (
            f"Under {family}, accuracy falls from {format_percent(clean_accuracy)}% to "
            f"{format_percent(mean_accuracy)}% on average, and to {min_accuracy:.0%} of {grid.count_per_cell} images "
            f"with {name.replace('_', ' ')} at severity {severity}."
        )
        recommendations.append(Recommendation(Priority.SIMULATED, clean_accuracy - mean_accuracy, finding, action))
    return recommendations


def _summarize_face_grids(audit: AuditResult, formatter: ActionFormatter) -> list[Recommendation]:
    recommendations = []
    for name, template in CONDITION_TEMPLATE_BY_GRID.items():
        if name not in audit.grids:
            continue
        grid = audit.grids[name]
        row, column, min_accuracy = _find_worst_cell(grid)
        finding = (
            f"{template.format(row=row, column=column)}, accuracy on renders is {format_percent(min_accuracy)}%, "
            f"against {format_percent(grid.accuracy.max())}% at best."
        )
        impact = grid.accuracy.max() - grid.accuracy.mean()
        recommendations.append(Recommendation(Priority.SIMULATED, impact, finding, _format_face_action(formatter)))
    return recommendations


def _format_face_action(formatter: ActionFormatter) -> str:
    # On faces, mining measured worse than renders alone, and a trained network far worse than the face network.
    if formatter.is_custom_model or get_task_name(formatter.settings) == "people":
        return formatter.format_augmentation("faces")
    return (
        "If the classes are people, train with no options, which takes a face recognition network and renders. "
        f"Otherwise: {formatter.format_add_images('such photos')}"
    )


def _find_worst_cell(grid: AccuracyGrid) -> tuple[str, str, float]:
    """Return the row name, column name and accuracy of the cell with the lowest accuracy."""
    row, column = np.unravel_index(grid.accuracy.argmin(), grid.accuracy.shape)
    return grid.rows[row], grid.columns[column], float(grid.accuracy.min())
