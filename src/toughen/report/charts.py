"""The geometry of the report's charts, in a square from 0 to 100 with y down. The templates draw it as SVG."""

import math
from typing import NamedTuple

import numpy as np

from toughen.core.unknowns import decide_unknown
from toughen.evaluation.diagnostics import CalibrationBin, compute_calibration_error, get_threshold_score_name
from toughen.evaluation.metrics import roc_curve
from toughen.evaluation.results import EvaluationResult, Variant

MIN_HISTOGRAM_BINS, MAX_HISTOGRAM_BINS = 8, 32
MAX_POINTS_PER_LINE = 250
MAX_TICKS = 6
CORRECT_LABEL, INCORRECT_LABEL = "right answers", "wrong answers"


class Axis(NamedTuple):
    """An axis with its `label` and its `ticks`, which map each tick's text to its distance from the origin."""

    label: str
    ticks: dict[str, float]


class Chart(NamedTuple):
    """A line chart or histogram.

    Attributes:
        title: The caption.
        lines: The SVG `points` attribute of each line, by name.
        x: The horizontal axis.
        y: The vertical axis.
        markers: The marked [x, y] points of each line. On a ROC curve, the marker is the threshold.
        is_histogram: Whether the lines are filled.
        threshold: The x coordinate of the threshold in a histogram.
        has_diagonal: Whether the chart has a line from the bottom left to the top right.
    """

    title: str
    lines: dict[str, str]
    x: Axis
    y: Axis
    markers: dict[str, list[list[float]]]
    is_histogram: bool = False
    threshold: float | None = None
    has_diagonal: bool = True


def build_score_histogram(title: str, result: EvaluationResult) -> Chart:
    """Return a histogram, captioned `title`, of the score in `result` that the threshold applies to."""
    score_name = get_threshold_score_name(result)
    positive_scores, negative_sets = _split_scores(result, score_name)
    score_sets = {"known images" if result.ood else CORRECT_LABEL: positive_scores, **negative_sets}
    finite_sets = {name: scores[np.isfinite(scores)].astype(float).round(6) for name, scores in score_sets.items()}
    thresholds = [result.threshold.value] if result.threshold else []
    bin_count = int(np.clip(math.sqrt(2 * len(positive_scores)), MIN_HISTOGRAM_BINS, MAX_HISTOGRAM_BINS))
    edges = np.histogram_bin_edges(np.concatenate([*finite_sets.values(), thresholds]), bin_count)
    histograms = {
        name: np.histogram(scores, edges)[0] / len(scores) for name, scores in finite_sets.items() if len(scores) > 0
    }
    y_max = 1.1 * max((histogram.max() for histogram in histograms.values()), default=1)
    half_bin_width = (edges[1] - edges[0]) / 2
    x_min, x_max = edges[0] - half_bin_width, edges[-1] + half_bin_width
    xs = ((edges - x_min) / (x_max - x_min)).repeat(2)
    return Chart(
        title,
        {name: _format_points(xs, np.pad(histogram.repeat(2), 1) / y_max) for name, histogram in histograms.items()},
        _build_axis(f"{score_name} score: higher is more unknown", x_min, x_max),
        _build_axis("share of each group", 0, 100 * y_max, "%"),
        markers={},
        is_histogram=True,
        has_diagonal=False,
        threshold=round(100 * (thresholds[0] - x_min) / (x_max - x_min), 1) if thresholds else None,
    )


def build_roc_charts(variants: list[Variant]) -> list[Chart]:
    """Build the ROC curves of each variant's first seed.

    Args:
        variants: The evaluated variants.

    Returns:
        For one variant, one chart with a line per OOD set. For several, one chart per set with a line per variant.
    """
    chart_by_title: dict[str, Chart] = {}
    for variant in variants:
        result = variant.results[0]
        positive_scores, negative_sets = _split_scores(result, result.score)
        if result.ood:
            positive_label, negative_label = "known images", "unknown images"
        else:
            positive_label, negative_label = CORRECT_LABEL, INCORRECT_LABEL
        x_axis = _build_axis(f"{negative_label} accepted", 0, 100, "%")
        y_axis = _build_axis(f"{positive_label} accepted", 0, 100, "%")
        for set_name, negative_scores in negative_sets.items():
            if len(positive_scores) == 0 or len(negative_scores) == 0:
                continue
            if len(variants) == 1:
                title, line_name = "ROC curve", set_name
            else:
                title, line_name = f"ROC curves: {set_name}", variant.name
            chart = chart_by_title.setdefault(title, Chart(title, {}, x_axis, y_axis, markers={}))
            chart.lines[line_name] = _format_points(*roc_curve(positive_scores, negative_scores))
            if result.threshold and result.threshold.score == result.score:
                false_positive_rate = float(1 - decide_unknown(negative_scores, result.threshold.value).mean())
                true_positive_rate = float(1 - decide_unknown(positive_scores, result.threshold.value).mean())
                chart.markers[line_name] = [[100 * false_positive_rate, 100 - 100 * true_positive_rate]]
    return list(chart_by_title.values())


def build_reliability_chart(bins_by_variant: dict[str, list[CalibrationBin]]) -> Chart:
    """Return a reliability diagram with one line per entry of `bins_by_variant`."""
    x_axis, y_axis = _build_axis("confidence", 0, 100, "%"), _build_axis("accuracy", 0, 100, "%")
    chart = Chart("Images, in groups by confidence", {}, x_axis, y_axis, markers={})
    for name, bins in bins_by_variant.items():
        line_name = f"{name}: {compute_calibration_error(bins):.1%} off on average"
        _, confidences, accuracies = np.array(bins).T
        chart.lines[line_name] = _format_points(confidences, accuracies)
        chart.markers[line_name] = [[100 * confidence, 100 - 100 * accuracy] for _, confidence, accuracy in bins]
    return chart


def build_precision_recall_chart(recalls: np.ndarray, precisions: np.ndarray, recall: float, precision: float) -> Chart:
    """Return the curve through `recalls` and `precisions`, with the threshold's marker at `recall` and `precision`."""
    x_axis, y_axis = _build_axis("recall", 0, 100, "%"), _build_axis("precision", 0, 100, "%")
    # Most boxes are false ones of low confidence. Only the ends of each vertical segment are drawn.
    is_corner = (np.diff(recalls, prepend=-1) > 0) | (np.diff(recalls, append=2) > 0)
    line_name = "all classes, at IoU 0.5; the dot is this run's threshold"
    lines = {line_name: _format_points(recalls[is_corner], precisions[is_corner])}
    markers = {line_name: [[100 * recall, 100 - 100 * precision]]}
    return Chart("Precision-recall curve", lines, x_axis, y_axis, markers, has_diagonal=False)


def _build_axis(label: str, low: float, high: float, unit: str = "") -> Axis:
    """Return an axis from `low` to `high`, with ticks at round values."""
    magnitude = 10.0 ** math.floor(math.log10((high - low) / MAX_TICKS))
    candidate_steps = [magnitude * factor for factor in (1, 2, 2.5, 5, 10)]
    step = next(step for step in candidate_steps if (high - low) / step < MAX_TICKS)
    values = step * np.arange(math.ceil(low / step), math.floor(high / step) + 1)
    texts = [f"{value:.8g}{unit}".replace("-", "−") for value in values]
    positions = (100 * (values - low) / (high - low)).round(1).tolist()
    return Axis(label, dict(zip(texts, positions, strict=True)))


def _split_scores(result: EvaluationResult, score_name: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the scores that should be accepted, and the named sets of scores that should be rejected.

    Without OOD sets, these are the scores of the correct and of the incorrect predictions.
    """
    known_scores = result.known.get_ranking_scores(score_name).numpy()
    if result.ood:
        return known_scores, {
            name: outputs.get_ranking_scores(score_name).numpy() for name, outputs in result.ood.items()
        }
    return known_scores[result.correct], {INCORRECT_LABEL: known_scores[~result.correct]}


def _format_points(xs: np.ndarray, ys: np.ndarray) -> str:
    """Return an SVG `points` attribute for coordinates in 0..1, subsampled to MAX_POINTS_PER_LINE."""
    indices = np.linspace(0, len(xs) - 1, min(len(xs), MAX_POINTS_PER_LINE)).round().astype(int)
    return " ".join(f"{100 * xs[index]:.1f},{100 - 100 * ys[index]:.1f}" for index in indices)
