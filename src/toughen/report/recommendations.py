"""The report's recommendations on the data, the threshold and the measurement."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from toughen.core.errors import format_truncated_list
from toughen.datasets.image_reader import FileWarning
from toughen.evaluation.diagnostics import OperatingPoint
from toughen.evaluation.label_issues import MAX_LABEL_ISSUES, LabelIssue
from toughen.evaluation.results import Variant, count_comparisons, select_baseline
from toughen.report.summary import (
    MIN_GROUPS_FOR_ESTIMATE,
    find_unscored_classes,
    format_count,
    format_percent,
    has_estimate,
    select_featured_variant,
)
from toughen.synthesis.config import RENDERERS

MAX_RECOMMENDATIONS = 3
# How far the acceptance rate of known images may fall below the requested rate before recalibration is recommended.
ACCEPTANCE_RATE_TOLERANCE = 0.1
# If a larger fraction of an OOD set is accepted, a threshold at STRICT_ACCEPTANCE_RATE is recommended.
MAX_OOD_ACCEPTANCE_RATE = 0.2
STRICT_ACCEPTANCE_RATE = 0.8
# Below this accuracy, most disagreements between the model and a label are errors of the model.
MIN_ACCURACY_FOR_LABEL_ISSUES = 0.75
# Student's quantile falls from 12.7 at 2 seeds to 2.8 at 5.
MIN_RECOMMENDED_SEEDS = 5
NEW_RUN_COMMAND = "toughen train DATA --out NEW_RUN OPTIONS"


class Priority(IntEnum):
    """The primary sort key of recommendations. Higher values are shown first."""

    ROUTINE = 0
    SIMULATED = 1
    """A failure under simulated conditions, which may never occur in the user's images."""
    MEASURED = 2
    """A failure on the user's images."""
    NO_ESTIMATE = 3


class Recommendation(NamedTuple):
    """A finding and the action that addresses it.

    Attributes:
        priority: The primary sort key.
        impact: The secondary sort key: approximately the fraction of images affected.
        finding: What was observed.
        action: What to do, with code between backticks. It must not include user-supplied names, which can contain
            backticks too.
    """

    priority: Priority
    impact: float
    finding: str
    action: str

    def __str__(self) -> str:
        return f"{self.finding} {self.action}"


@dataclass(frozen=True)
class ActionFormatter:
    """Words actions as commands for a toughen run, and as Python calls for a custom model.

    Attributes:
        augment: The run's `--augment` value.
        settings: The run's settings.
        is_custom_model: Whether the model is the user's own, not a toughen run.
        can_recalibrate: Whether the run stores enough predictions for `calibrate` without `--val`.
    """

    augment: str
    settings: dict[str, Any]
    is_custom_model: bool = False
    can_recalibrate: bool = False

    def select_text(self, command_text: str, python_text: str) -> str:
        """Return `python_text` for a custom model, and `command_text` otherwise."""
        return python_text if self.is_custom_model else command_text

    def format_add_images(self, description: str) -> str:
        """Return the action of adding the images in `description` and retraining."""
        retrain = self.select_text("run `toughen train DATA --out RUN --update`.", "train again.")
        return f"Add {description}, and {retrain}"

    def format_augmentation(self, augment: str) -> str:
        """Return the action of training with `augment`, or an alternative if the run already uses it."""
        if self.is_custom_model:
            return f'Train on `toughen.SynthDataset(DATA, augment="{augment}")`.'
        current_names, names = self.augment.partition(",")[0].split("+"), augment.split("+")
        if not set(current_names).issuperset(names):
            # A run of meshes or templates has no images to learn from without its renderer.
            if RENDERERS.keys().isdisjoint(names):
                names = [*(name for name in current_names if name in RENDERERS), *names]
            return f"Run `{NEW_RUN_COMMAND} --augment {'+'.join(names)}`."
        if self.settings.get("freeze"):
            return f"This run is trained with {augment} already. {self.format_add_images('such photos')}"
        mining = (
            "" if "mine" in current_names else f"run `{NEW_RUN_COMMAND} --augment {'+'.join(current_names)} --mine`, "
        )
        return f"This run is trained with {augment} already: {mining}train for longer, or add such photos."

    def format_calibration(self, target: str) -> str:
        """Return the action of calibrating `target`, which is "threshold" or "confidence"."""
        return self.select_text(
            f"Set the {target} on photos like these: `toughen calibrate RUN --val DIR`.",
            "Divide its logits by a temperature that is fitted on held-out images like these.",
        )

    def format_acceptance_rate(self, accept: float) -> str:
        """Return the command that sets the threshold to accept the fraction `accept` of known images."""
        val_option = "" if self.can_recalibrate else " --val DIR"
        return f"`toughen calibrate RUN --accept {accept}{val_option}`"

    def format_evaluation(self, with_ood: bool = False) -> str:
        """Return the code that evaluates the model, including an OOD set if `with_ood`."""
        if with_ood:
            return self.select_text(
                "`toughen evaluate RUN --test DIR --ood DIR`", "`toughen.evaluate(model, test, ood=unknowns)`"
            )
        return self.select_text("`toughen evaluate RUN --test DIR`", "`toughen.evaluate(model, test)`")


def select_top_recommendations(recommendations: list[Recommendation]) -> list[Recommendation]:
    """Return the MAX_RECOMMENDATIONS `recommendations` with the highest priority, and then the highest impact."""
    return sorted(recommendations, key=lambda item: (item.priority, item.impact), reverse=True)[:MAX_RECOMMENDATIONS]


def recommend_measurements(
    variant: Variant | None, test_source: str, classes: list[str] | None, formatter: ActionFormatter
) -> list[Recommendation]:
    """Recommend the evaluations that are missing.

    Args:
        variant: The evaluated variant, or None if there were no test images.
        test_source: "test", "held-out" or "cross-validated".
        classes: The class names, if known.
        formatter: Words the actions.

    Returns:
        Recommendations on the size and source of the test set, on unscored classes, and on OOD images.
    """
    evaluation_code = formatter.format_evaluation()
    recommendations = []
    if variant is None or not has_estimate(variant):
        finding = "There is no real estimate of its accuracy."
        action = (
            f"Score it on at least {MIN_GROUPS_FOR_ESTIMATE} new photos, taken where it will be used: "
            f"{evaluation_code}."
        )
        recommendations.append(Recommendation(Priority.NO_ESTIMATE, 1, finding, action))
    elif test_source != "test":
        finding = "It was scored only on photos like the training ones."
        action = f"Score it on photos taken where it will be used: {evaluation_code}."
        recommendations.append(Recommendation(Priority.ROUTINE, 0.6, finding, action))
    if variant and classes and (unscored_classes := find_unscored_classes(variant, classes)):
        finding = f"No photo of {format_truncated_list(unscored_classes, 3)} was scored."
        action = "Add some to the test images." if test_source == "test" else formatter.format_add_images("more photos")
        recommendations.append(Recommendation(Priority.MEASURED, len(unscored_classes) / len(classes), finding, action))
    if variant is None or not variant.ood_set_names:
        finding = "It was not tried on images of other things."
        action = f"Try it on photos of what it should refuse: {formatter.format_evaluation(with_ood=True)}."
        recommendations.append(Recommendation(Priority.ROUTINE, 0.5, finding, action))
    return recommendations


def recommend_threshold(points: list[OperatingPoint], formatter: ActionFormatter) -> list[Recommendation]:
    """Recommend a change to the OOD threshold.

    Args:
        points: The operating points, by ascending threshold.
        formatter: Words the actions.

    Returns:
        One recommendation if the threshold is missing, too strict or too lenient, and none otherwise.
    """
    current = next((point for point in points if point.is_own), None)
    if current is None:
        finding = "It has no threshold, so it names a class for any image."
        action = formatter.select_text(
            "Give it one: `toughen calibrate RUN --val DIR`.",
            '`toughen.Detector(model, "energy").calibrate(known)` sets one.',
        )
        return [Recommendation(Priority.ROUTINE, 0.4, finding, action)]
    if current.accepted < formatter.settings.get("accept", 0.95) - ACCEPTANCE_RATE_TOLERANCE:
        rejection_rate = 1 - current.accepted
        finding = f"It calls {format_percent(rejection_rate)}% of the images of known classes unknown."
        return [Recommendation(Priority.MEASURED, rejection_rate, finding, formatter.format_calibration("threshold"))]
    set_name, ood_rate = max(current.unknown_accepted.items(), key=lambda item: item[1], default=("", 0))
    if ood_rate <= MAX_OOD_ACCEPTANCE_RATE:
        return []
    finding = f"{format_percent(ood_rate)}% of {set_name!r} get past the threshold."
    action = formatter.format_add_images("them as a class")
    stricter = next((point for point in points if point.accepted >= STRICT_ACCEPTANCE_RATE), current)
    if stricter.unknown_accepted[set_name] < ood_rate:
        finding += (
            f" One that accepts {stricter.accepted:.0%} of the known images lets "
            f"{format_percent(stricter.unknown_accepted[set_name])}% through."
        )
        action = (
            f"Move it with {formatter.format_acceptance_rate(STRICT_ACCEPTANCE_RATE)}, or add such photos as a class."
        )
    return [Recommendation(Priority.MEASURED, ood_rate / 2, finding, action)]


def recommend_file_review(
    label_issues: list[LabelIssue], file_warnings: list[FileWarning], image_count: int, accuracy: float
) -> list[Recommendation]:
    """Recommend a review of probably mislabeled files and of files with warnings.

    Args:
        label_issues: The label issues, the most likely first.
        file_warnings: The warnings on individual files.
        image_count: The size of the dataset, which scales the impact of the warnings.
        accuracy: The model's accuracy, in 0..1, which sets the priority of the label issues.

    Returns:
        At most one recommendation on the labels and one on the most frequent warning.
    """
    recommendations = []
    if label_issues:
        top_issue = label_issues[0]
        prefix = "At least " if len(label_issues) >= MAX_LABEL_ISSUES else ""
        finding = (
            f"{prefix}{format_count(len(label_issues), 'image looks', 'images look')} more like another class than "
            f"like the label. The most doubtful is {top_issue['path']}, labelled {top_issue['label']!r} and taken for "
            f"{top_issue['suggested']!r}."
        )
        action = "Look at the pictures below, and move any whose label is wrong."
        priority = Priority.MEASURED if accuracy >= MIN_ACCURACY_FOR_LABEL_ISSUES else Priority.ROUTINE
        recommendations.append(Recommendation(priority, 0.1, finding, action))
    if file_warnings:
        text, count = Counter(warning.text for warning in file_warnings).most_common(1)[0]
        finding = f"{format_count(count, 'file needs', 'files need')} a look: {text}."
        impact = count / max(count, image_count)
        recommendations.append(Recommendation(Priority.MEASURED, impact, finding, "They are listed at the end."))
    return recommendations


def recommend_variant(variants: list[Variant]) -> list[Recommendation]:
    """Return a recommendation of the winner among `variants`, or of more seeds or test images if there is none."""
    featured, baseline = select_featured_variant(variants), select_baseline(variants)
    comparison_count, seed_count = count_comparisons(variants), len(featured.results)
    gain = featured.estimate_accuracy_gain(baseline, comparison_count)
    if gain.low > 0 or gain.high < 0:
        winner = featured if gain.low > 0 else baseline
        finding = f"{winner.name} is the more accurate on these images."
        if "," in winner.name:  # The name includes parameters, which have no command-line option.
            action = "Give that variant's `toughen.Augmentation` to `toughen.train`, with the same options."
        else:
            action = f"Run `{NEW_RUN_COMMAND} --augment {winner.name}`."
    elif featured.is_gain_limited_by_seeds(baseline, comparison_count):
        finding = f"{seed_count} seeds are too few to tell {featured.name} from {baseline.name}."
        action = f"Repeat this comparison with `--seeds {max(MIN_RECOMMENDED_SEEDS, 2 * seed_count)}`."
    else:
        seeds_clause = ", and repeating it with `--seeds 3` shows how runs vary" if seed_count == 1 else ""
        finding = f"These images do not tell {featured.name} from {baseline.name}."
        action = f"More test images would narrow this comparison's interval{seeds_clause}."
    return [Recommendation(Priority.MEASURED, 1, finding, action)]


def recommend_usage(formatter: ActionFormatter, is_audited: bool) -> list[Recommendation]:
    """Recommend routine steps, which fill the list for a model with few problems.

    Args:
        formatter: Words the actions.
        is_audited: Whether the report already has an audit.

    Returns:
        Recommendations of the lowest priority and impact.
    """
    action = formatter.select_text(
        "`toughen predict RUN PHOTOS` labels them, and `toughen export RUN --out MODEL.onnx` writes ONNX.",
        "`toughen.Detector` refuses those of no known class.",
    )
    recommendations = [Recommendation(Priority.ROUTINE, 0.02, "Try it on new photos.", action)]
    if not is_audited:
        finding = "It was not tried under blur, noise or weather."
        action = formatter.select_text(
            "Run `toughen evaluate RUN --test DIR --audit`.", "Pass `audit=True` to `toughen.evaluate`."
        )
        recommendations.append(Recommendation(Priority.ROUTINE, 0.01, finding, action))
    action = formatter.format_add_images("them to the training data")
    recommendations.append(Recommendation(Priority.ROUTINE, 0, "Keep the photos that it gets wrong.", action))
    return recommendations
