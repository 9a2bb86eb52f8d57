"""Assembles the report and writes it as report.html and results.json."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from toughen.core.atomic_files import write_atomically, write_json
from toughen.core.progress import logger
from toughen.datasets.image_grid import ImageGrid
from toughen.datasets.image_reader import FileWarning
from toughen.datasets.image_set import ImageSet
from toughen.evaluation.label_issues import LabelIssue
from toughen.evaluation.results import Variant, count_comparisons, select_baseline
from toughen.evaluation.robustness.audit_result import AuditResult
from toughen.evaluation.robustness.saliency import draw_heatmaps
from toughen.report import charts, recommendations
from toughen.report.bidi import isolate_rtl_text
from toughen.report.details import LabelIssueGrid, VariantDetails
from toughen.report.detection_details import DetectionDetails
from toughen.report.recommendations import ActionFormatter, Recommendation, select_top_recommendations
from toughen.report.summary import (
    describe_task,
    format_count,
    format_interval,
    format_percent,
    select_featured_variant,
    summarize_results,
)
from toughen.runs.file_names import REPORT_FILE, RESULTS_FILE
from toughen.training.run_records import TrainingLog

MAX_SALIENCY_IMAGES = 8


@dataclass(frozen=True)
class Report:
    """The content of a report.

    Attributes:
        variants: The evaluated variants. Empty if there were no test images.
        test_source: "test", "held-out" or "cross-validated".
        settings: The run's settings.
        image_grids: Grids of example images, shown after the results.
        file_warnings: The warnings on individual files.
        audits: The audit of each variant's first seed, by variant name.
        training_log: The choices, warnings and label issues that training recorded.
        classes: The class names, if known.
        logged_warnings: The warnings that the current command logged.
        training_sets: The images that the label issues in `training_log` refer to, if the command has read them.
        is_custom_model: Whether the model is the user's own, not a toughen run.
        custom_task_description: Replaces the generated description of the task.
        summary_prefix: A headline and sentences that precede the generated summary.
        header_grids: Image grids that precede the metrics.
        can_recalibrate: Whether the run stores enough predictions for `calibrate` without `--val`.
        detection: The results of the object detector on annotated images, if it was evaluated.
    """

    variants: list[Variant]
    test_source: str
    settings: dict[str, Any]
    image_grids: list[ImageGrid]
    file_warnings: list[FileWarning]
    audits: dict[str, AuditResult] = field(default_factory=dict)
    training_log: TrainingLog = field(default_factory=TrainingLog)
    classes: list[str] | None = None
    logged_warnings: list[str] = field(default_factory=list)
    training_sets: list[ImageSet] = field(default_factory=list)
    is_custom_model: bool = False
    custom_task_description: str | None = None
    summary_prefix: list[str] = field(default_factory=list)
    header_grids: list[ImageGrid] = field(default_factory=list)
    can_recalibrate: bool = False
    detection: DetectionDetails | None = None

    @property
    def task_description(self) -> str:
        """The sentences that describe the task."""
        if self.detection:
            return self.detection.task_description
        return self.custom_task_description or describe_task(
            self.variants, self.test_source, self.classes, self.settings.get("training_images")
        )

    @cached_property
    def summary(self) -> list[str]:
        """The headline, followed by the other sentences of the summary."""
        if self.detection and not self.variants:
            return self.detection.summary
        sentences = summarize_results(self.variants, self.test_source, self.classes)
        if self.detection:
            return [*self.detection.summary, f"As a classifier of single objects: {sentences[0]}", *sentences[1:]]
        return self.summary_prefix + sentences

    @property
    def warnings(self) -> list[str]:
        """The warnings of training, followed by the current command's other warnings."""
        # A finished run does not log its warnings again, so they always come from the training log.
        stored_warnings = self.training_log.warnings
        new_warnings = [
            text for text in self.logged_warnings if not any(stored.endswith(text) for stored in stored_warnings)
        ]
        return stored_warnings + new_warnings

    @property
    def comparison_count(self) -> int:
        """The number of comparisons that the intervals of gains are corrected for."""
        return count_comparisons(self.variants)

    @property
    def score(self) -> str | None:
        """The name of the OOD score that the metrics use, or None if there were no test images."""
        return self.variants[0].results[0].score if self.variants else None

    @cached_property
    def details(self) -> list[VariantDetails]:
        """The diagnostics of each variant, starting with the featured one."""
        featured = select_featured_variant(self.variants) if self.variants else None
        details = []
        for variant in sorted(self.variants, key=lambda variant: variant is not featured):
            formatter = ActionFormatter(variant.name, self.settings, self.is_custom_model, self.can_recalibrate)
            details.append(VariantDetails(variant, self.classes, formatter, self.audits.get(variant.name)))
        return details

    @cached_property
    def label_issues(self) -> list[LabelIssue]:
        """All label issues. Those of training come first if the command has read the training images."""
        if self.training_sets:
            first_issues, other_issues = self.training_log.suspects, self._get_test_label_issues()
        else:
            first_issues, other_issues = self._get_test_label_issues(), self.training_log.suspects
        return first_issues + [issue for issue in other_issues if issue not in first_issues]

    @cached_property
    def next_steps(self) -> list[Recommendation]:
        """The top recommendations for the detector, or else for the featured variant."""
        if self.detection:
            return select_top_recommendations(self.detection.recommend_steps())
        details = self.details[0] if self.variants else None
        formatter = details.formatter if details else ActionFormatter("", self.settings)
        variant = details.variant if details else None
        image_count = max(self.settings.get("training_images", 0), variant.image_count if variant else 0)
        accuracy = variant.estimate_accuracy().value if variant else 0
        steps = recommendations.recommend_measurements(variant, self.test_source, self.classes, formatter)
        steps += recommendations.recommend_file_review(self.label_issues, self.file_warnings, image_count, accuracy)
        if details:
            steps += details.weaknesses + recommendations.recommend_threshold(details.operating_points, formatter)
        if len(self.variants) > 1:
            steps += recommendations.recommend_variant(self.variants)
        steps += recommendations.recommend_usage(formatter, is_audited=bool(self.audits))
        return select_top_recommendations(steps)

    def as_dict(self) -> dict[str, Any]:
        """Return the content of results.json."""
        metrics: dict[str, Any] = {}
        if len(self.variants) == 1:
            metrics = self._collect_metrics(self.variants[0])
        elif len(self.variants) > 1:
            baseline = select_baseline(self.variants)
            metrics = {"baseline": baseline.name, "seeds": len(baseline.results), "arms": {}}
            for variant in self.variants:
                gain = variant.estimate_accuracy_gain(baseline, self.comparison_count)
                metrics["arms"][variant.name] = self._collect_metrics(variant) | gain.as_fields("gain")
        if self.detection:
            metrics["detection"] = self.detection.result.as_dict()
        return metrics | {
            "task": self.task_description,
            "verdict": " ".join(self.summary + self.training_log.warnings),
            "next_steps": list(map(str, self.next_steps)),
            "warnings": self.warnings,
            "measured_on": self.test_source if self.variants else "test" if self.detection else None,
            "choices": self.training_log.choices,
            "suspects": self.label_issues,
            "score": self.score,
            "settings": self.settings,
            "remarks": [warning._asdict() for warning in self.file_warnings],
        }

    def render_html(self) -> str:
        """Return the report as an HTML page that loads no external resources."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("toughen.report", "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters.update(
            format_percent=format_percent,
            format_interval=format_interval,
            format_count=format_count,
            format_code=_format_code,
        )
        weaknesses_by_variant = {
            details.variant.name: select_top_recommendations(details.weaknesses)
            for details in self.details
            if details.audit
        }
        bins_by_variant = {details.variant.name: details.calibration_bins for details in self.details}
        page = environment.get_template("page.html.jinja").render(
            report=self,
            summary=self.summary,
            baseline=select_baseline(self.variants) if len(self.variants) > 1 else None,
            training_issue_grid=self._build_training_issue_grid(),
            build_score_histogram=charts.build_score_histogram,
            roc_charts=charts.build_roc_charts(self.variants),
            audits=self.audits,
            weaknesses_by_variant=weaknesses_by_variant,
            reliability_chart=charts.build_reliability_chart(bins_by_variant),
            saliency_grids=self._build_saliency_grids(),
        )
        return isolate_rtl_text(page)

    def write(self, output_directory: Path) -> Path:
        """Write results.json and report.html into `output_directory`, and return the path of report.html."""
        report_path = output_directory / REPORT_FILE
        write_json(output_directory / RESULTS_FILE, self.as_dict())
        # File names in the report need not be valid Unicode.
        write_atomically(report_path, self.render_html().encode(errors="backslashreplace"))
        logger.info(f"Report: {report_path}")
        return report_path

    def _collect_metrics(self, variant: Variant) -> dict[str, Any]:
        details = next(details for details in self.details if details.variant is variant)
        metrics = variant.as_dict() | details.as_dict()
        if details.audit:
            metrics |= details.audit.as_dict(self.audits[select_baseline(self.variants).name])
            metrics["weaknesses"] = list(map(str, select_top_recommendations(details.weaknesses)))
        return metrics

    def _get_test_label_issues(self) -> list[LabelIssue]:
        error_grid = self.details[0].error_grid if self.variants else None
        return error_grid.label_issues if error_grid else []

    def _build_training_issue_grid(self) -> LabelIssueGrid | None:
        """Return the label issues of training, or None if the first ten are already shown as test errors."""
        test_issues = self._get_test_label_issues()
        if all(issue in test_issues for issue in self.training_log.suspects[:10]):
            return None
        return LabelIssueGrid.from_image_sets(self.training_log.suspects, self.training_sets)

    def _build_saliency_grids(self) -> list[ImageGrid]:
        """Return a grid of test images, followed by each variant's Grad-CAM overlays of them."""
        heatmaps_by_variant = {
            name: audit.heatmaps[:MAX_SALIENCY_IMAGES]
            for name, audit in self.audits.items()
            if audit.heatmaps is not None
        }
        if not heatmaps_by_variant:
            return []
        images = next(iter(self.audits.values())).saliency_images[:MAX_SALIENCY_IMAGES]
        grids = [ImageGrid.from_images("Test images", images)]
        for name, heatmaps in heatmaps_by_variant.items():
            grids.append(ImageGrid.from_images(name, draw_heatmaps(images, heatmaps)))
        return grids


def _format_code(text: str) -> Markup:
    """Escape `text` and convert backticks to <code>, with one span per word so that no line breaks inside a flag."""

    def format_match(match: re.Match[str]) -> str:
        spans = " ".join(f"<span>{word}</span>" for word in match[1].split())
        return f"<code>{spans}</code>"

    return Markup(re.sub("`([^`]*)`", format_match, str(escape(text))))
