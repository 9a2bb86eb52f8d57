"""The summary sentences at the top of a report, and the formatting of numbers."""

import numpy as np

from toughen.core.errors import format_truncated_list
from toughen.evaluation.diagnostics import compute_current_operating_point
from toughen.evaluation.intervals import Estimate
from toughen.evaluation.results import Variant, count_comparisons, select_baseline

# With fewer near-duplicate groups in the test set, the headline gives no accuracy.
MIN_GROUPS_FOR_ESTIMATE = 20
# The summary mentions near-duplicates when the ratio of groups to images is below this.
GROUP_RATIO_THRESHOLD = 0.9
TEST_SOURCE_DESCRIPTIONS = {
    "test": "The figures are measured on the test images.",
    "held-out": "The figures are measured on images that were held out of training.",
    "cross-validated": "The figures come from cross-validation: each photo is judged by a model that learnt neither "
    "from it nor from its near-duplicates.",
}


def describe_task(
    variants: list[Variant], test_source: str, classes: list[str] | None, training_image_count: int | None
) -> str:
    """Describe the classification task and how it was measured.

    Args:
        variants: The evaluated variants. Empty if there were no test images.
        test_source: A key of TEST_SOURCE_DESCRIPTIONS.
        classes: The class names, if known.
        training_image_count: The size of the training set, if known.

    Returns:
        One to three sentences.
    """
    if classes:
        class_count = len(classes)
        examples = f": {format_truncated_list(classes, 3 if class_count > 5 else 5)}"
    else:
        class_count = variants[0].results[0].known.logits.shape[1] if variants else 0
        examples = ""
    sentences = [f"The task is to say which of {class_count:,} classes an image shows{examples}."]
    if training_image_count:
        sentences.append(f"It is learnt from {training_image_count:,} images.")
    if variants:
        sentences.append(TEST_SOURCE_DESCRIPTIONS[test_source])
    return " ".join(sentences)


def summarize_results(variants: list[Variant], test_source: str, classes: list[str] | None = None) -> list[str]:
    """Summarize the results of one variant, or the comparison of several.

    Args:
        variants: The evaluated variants. Empty if there were no test images.
        test_source: A key of TEST_SOURCE_DESCRIPTIONS.
        classes: The class names, if known.

    Returns:
        The headline, followed by the other sentences.
    """
    if not variants:
        return [
            "Trained, but not tested.",
            "No photo could be held out, so there is no real estimate of its accuracy. "
            "Score the run on other photos with `toughen evaluate RUN --test DIR`.",
        ]
    test_set = f"{variants[0].image_count:,} {test_source} images"
    if len(variants) == 1:
        return _summarize_variant(variants[0], test_set) + _describe_limitations(variants[0], test_source, classes)
    baseline, featured = select_baseline(variants), select_featured_variant(variants)
    comparison_count = count_comparisons(variants)
    gain = featured.estimate_accuracy_gain(baseline, comparison_count)
    sentences = [
        f"{_describe_comparison(featured.name, baseline.name, gain, 'accuracy')}.",
        f"{featured.name} gets {format_percent(featured.estimate_accuracy().value)}% of {test_set} right and "
        f"{baseline.name} {format_percent(baseline.estimate_accuracy().value)}%: {format_gain(gain)}.",
    ]
    if featured.ood_set_names:
        gain = featured.estimate_auroc_gain(baseline, comparison_count)
        comparison = _describe_comparison(featured.name, baseline.name, gain, "mean AUROC")
        sentences.append(f"{comparison}: {format_gain(gain)}.")
    sentences += _describe_rejections(featured, featured.name)
    if comparison_count > 1:
        sentences.append(f"These intervals allow for picking the pair from {len(variants)} arms.")
    if len(featured.results) == 1:
        sentences.append("With one seed, the intervals leave out how runs vary: compare --seeds 3 includes that.")
    elif featured.is_gain_limited_by_seeds(baseline, comparison_count):
        sentences.append(
            f"Most of the interval's width comes from having only {len(featured.results)} seeds, not from the images."
        )
    return sentences + _describe_limitations(featured, test_source, classes)


def select_featured_variant(variants: list[Variant]) -> Variant:
    """Return the most accurate of `variants` other than the baseline, preferring those with synthesis."""
    baseline = select_baseline(variants)
    candidates = [variant for variant in variants if variant is not baseline] or variants
    synthetic_candidates = [variant for variant in candidates if variant.synthetic]
    return max(synthetic_candidates or candidates, key=lambda variant: variant.estimate_accuracy().value)


def has_estimate(variant: Variant) -> bool:
    """Return whether the test set of `variant` has at least MIN_GROUPS_FOR_ESTIMATE near-duplicate groups."""
    return len(np.unique(variant.groups)) >= MIN_GROUPS_FOR_ESTIMATE


def find_unscored_classes(variant: Variant, classes: list[str] | None) -> list[str]:
    """Return the names in `classes` that have no image in the test set of `variant`."""
    scored_labels = set(variant.results[0].labels.tolist())
    return [name for label, name in enumerate(classes or ()) if label not in scored_labels]


def format_count(count: int, singular: str, plural: str) -> str:
    """Return `count` followed by `singular` or `plural`, such as "1,200 images"."""
    return f"{count:,} {singular if count == 1 else plural}"


def format_percent(fraction: float, signed: bool = False) -> str:
    """Return `fraction` in percent, with one decimal and no unit. If `signed`, a positive value starts with "+"."""
    sign_option = "+" if signed else ""
    return f"{100 * fraction:{sign_option}.1f}".replace("-", "−")


def format_interval(estimate: Estimate, signed: bool = False) -> str:
    """Return the bounds of `estimate` in percent, such as "70.5 to 79.0". `signed` is as in `format_percent`."""
    return f"{format_percent(estimate.low, signed)} to {format_percent(estimate.high, signed)}"


def format_gain(gain: Estimate) -> str:
    """Return `gain` in signed percentage points, with its interval."""
    return f"{format_percent(gain.value, signed=True)} points (95% interval {format_interval(gain, signed=True)})"


def _summarize_variant(variant: Variant, test_set: str) -> list[str]:
    accuracy = variant.estimate_accuracy()
    if has_estimate(variant):
        sentences = [
            f"{format_percent(accuracy.value)}% accuracy on {test_set}.",
            f"95% interval: {format_interval(accuracy)}.",
        ]
    else:
        sentences = [
            "Too few images for a real estimate.",
            f"It got {round(accuracy.value * variant.image_count):,} of {test_set} right, so its accuracy may be "
            f"anywhere from {format_interval(accuracy)}%.",
        ]
    group_count = len(np.unique(variant.groups))
    if group_count < GROUP_RATIO_THRESHOLD * variant.image_count:
        sentences.append(f"Near-duplicates count as one in the interval, which leaves {group_count:,} pictures.")
    sentences += _describe_rejections(variant, "It")
    if variant.ood_set_names:
        auroc = variant.estimate_auroc()
        sentences.append(
            f"It tells unknown images from known ones with a mean AUROC of {format_percent(auroc.value)} "
            f"({format_interval(auroc)}), where 50 is chance."
        )
        if not variant.results[0].threshold:
            hardest_set = min(variant.ood_set_names, key=lambda name: variant.estimate_auroc(name).value)
            fpr95 = format_percent(variant.estimate_fpr95(hardest_set).value)
            sentences.append(f"When 95% of known images are accepted, so are {fpr95}% of {hardest_set!r}.")
    return sentences


def _describe_rejections(variant: Variant, subject: str) -> list[str]:
    """Describe the effect of the model's threshold, averaged over seeds. `subject` starts the first sentence."""
    points = [point for point in map(compute_current_operating_point, variant.results) if point is not None]
    if not points:
        return [f"{subject} has no threshold, so it never says unknown."]
    acceptance_rate = float(np.mean([point.accepted for point in points]))
    if not has_estimate(variant):
        rejected_count = round((1 - acceptance_rate) * variant.image_count)
        sentences = [f"{subject} says unknown to {rejected_count:,} of those images."]
    elif acceptance_rate > 0:
        accuracy = float(np.mean([point.accepted * (point.accuracy or 0) for point in points]) / acceptance_rate)
        clause = f", and is right on {format_percent(accuracy)}% of the rest" if acceptance_rate < 1 else ""
        sentences = [f"{subject} says unknown to {format_percent(1 - acceptance_rate)}% of those images{clause}."]
    else:
        sentences = [f"{subject} says unknown to every one of those images."]
    ood_rates = {
        name: float(np.mean([point.unknown_accepted[name] for point in points])) for name in variant.ood_set_names
    }
    if ood_rates:
        hardest_set = max(ood_rates, key=lambda name: ood_rates[name])
        clause = f", the hardest of {len(ood_rates)} sets" if len(ood_rates) > 1 else ""
        sentences.append(
            f"Of the unknown images in {hardest_set!r}{clause}, {format_percent(ood_rates[hardest_set])}% get past its "
            "threshold."
        )
    return sentences


def _describe_limitations(variant: Variant, test_source: str, classes: list[str] | None) -> list[str]:
    """Describe the classes and conditions that the accuracy does not cover."""
    sentences = []
    unscored_classes = find_unscored_classes(variant, classes)
    if classes and unscored_classes:
        sentences.append(
            f"The figure covers {len(classes) - len(unscored_classes):,} of {len(classes):,} classes. There is no real "
            f"estimate for {format_truncated_list(unscored_classes)}, of which no photo could be scored."
        )
    if test_source != "test":
        sentences.append("It holds for photos like the training ones. From another place, day or camera, expect less.")
    return sentences


def _describe_comparison(name: str, baseline_name: str, gain: Estimate, metric_name: str) -> str:
    """Return a clause that claims a difference only if the interval of `gain` excludes 0."""
    if gain.low > 0:
        return f"{name} beats {baseline_name} in {metric_name}"
    if gain.high < 0:
        return f"{name} loses to {baseline_name} in {metric_name}"
    return f"No clear difference in {metric_name} between {name} and {baseline_name}"
