"""Estimates with 95% confidence intervals, which cover both the sampling of test images and the variance of seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, betaincinv, stdtrit

from toughen.evaluation.metrics import FPR_ACCEPTANCE_RATE, compute_fpr95_threshold, compute_fraction_below

TAIL_PROBABILITY = 0.025
# The standard normal quantile at 1 - TAIL_PROBABILITY.
Z_SCORE = 1.959964


class Estimate(NamedTuple):
    """A point estimate `value`, and the bounds `low` and `high` of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def as_fields(self, name: str) -> dict[str, float | list[float]]:
        """Return the JSON fields `<name>`, with the value, and `<name>_interval`, with the two bounds."""
        return {name: self.value, f"{name}_interval": [self.low, self.high]}


def estimate_rate(rate_by_seed: Sequence[float], sample_size: float) -> Estimate:
    """Estimate a proportion with Wilson's interval, widened by the variance between seeds.

    Args:
        rate_by_seed: The observed proportion, in 0..1, for each seed.
        sample_size: The number of independent images that each proportion was measured on.

    Returns:
        The mean over seeds and its interval.
    """
    value = float(np.mean(rate_by_seed))
    denominator = 1 + Z_SCORE**2 / sample_size
    center = (value + Z_SCORE**2 / (2 * sample_size)) / denominator
    margin = Z_SCORE * math.sqrt(value * (1 - value) / sample_size + Z_SCORE**2 / (4 * sample_size**2)) / denominator
    return _build_estimate(rate_by_seed, center - margin, center + margin)


def estimate_grouped_rate(correct: np.ndarray, groups: np.ndarray) -> Estimate:
    """Estimate a proportion of images that are correlated within groups, such as the frames of a burst.

    Args:
        correct: Whether each image is a success, shape (N,).
        groups: The group ID of each image, shape (N,).

    Returns:
        The proportion, with Wilson's interval at the effective sample size.
    """
    return estimate_rate([float(np.mean(correct))], compute_effective_sample_size(groups, correct))


def compute_effective_sample_size(groups: np.ndarray, correct: np.ndarray | None = None) -> float:
    """Compute how many independent images would estimate a rate as precisely as the grouped images do.

    Args:
        groups: The group ID of each image, shape (N,).
        correct: Whether each image is a success, shape (N,). If None, images of a group count as fully correlated.

    Returns:
        N divided by Kish's design effect.
    """
    sums, sizes = _sum_by_group(np.zeros(len(groups)) if correct is None else correct, groups)
    design_effect = _compute_weighted_group_size(sizes)
    if correct is not None:
        sums, sizes = _append_extreme_groups(sums, sizes, 0, 1)
        rate = sums.sum() / sizes.sum()
        observed_effect = _compute_cluster_variance(sums, sizes) * sizes.sum() / (rate * (1 - rate))
        design_effect = min(design_effect, max(1, observed_effect))
    return len(groups) / design_effect


def estimate_mean(values: np.ndarray, limits: tuple[float, float] = (0, 1)) -> Estimate:
    """Estimate a mean over independent images, with a normal interval.

    Args:
        values: Shape (seeds, images).
        limits: The range that the interval is clipped to.

    Returns:
        The mean and its interval.
    """
    mean_by_seed = values.mean(axis=1)
    variance = _compute_cluster_variance(*_sum_by_group(values.mean(axis=0), None))
    value = float(mean_by_seed.mean())
    margin = math.hypot(Z_SCORE * math.sqrt(variance), compute_seed_margin(mean_by_seed.tolist()))
    return Estimate(value, max(limits[0], value - margin), min(limits[1], value + margin))


def estimate_auroc(*components: np.ndarray, groups: Sequence[np.ndarray] | None = None) -> Estimate:
    """Estimate a mean AUROC, with an interval that keeps its coverage on few or perfectly separated images.

    DeLong's variance, with each set padded by one best and one worst group, gives an effective sample size. The
    interval is Clopper and Pearson's at that size, as in Korn and Graubard's interval for a proportion.

    Args:
        *components: The output of `compute_auroc_components`.
        groups: For each component, the group ID of each image. If None, all images are independent.

    Returns:
        The mean over OOD sets and seeds, and its interval.
    """
    set_count = len(components) - 1
    padded_means, variances, group_counts = np.empty((3, len(components)))
    for index, component in enumerate(components):
        values = component.mean(axis=0) * (set_count if index else 1)
        sums, sizes = _sum_by_group(values, groups[index] if groups else None)
        group_counts[index] = sizes.sum() / _compute_weighted_group_size(sizes)
        sums, sizes = _append_extreme_groups(sums, sizes, 0, 1)
        padded_means[index] = sums.sum() / sizes.sum()
        # The padding must not count as observations.
        variances[index] = _compute_cluster_variance(sums, sizes) * (1 + 1 / group_counts[index])
    known_mean, ood_mean = padded_means[0], padded_means[1:].mean()
    inverse_size = variances[0] / (known_mean * (1 - known_mean))
    inverse_size += variances[1:].sum() / set_count**2 / (ood_mean * (1 - ood_mean))
    # An AUROC never varies more than a proportion of its smallest set does.
    sample_size = max(1 / inverse_size, group_counts.min())
    auroc_by_seed = components[0].mean(axis=1).tolist()
    return _build_estimate(auroc_by_seed, *_compute_exact_bounds(float(np.mean(auroc_by_seed)), sample_size))


def estimate_fpr95(
    known_scores: Sequence[np.ndarray], ood_scores: Sequence[np.ndarray], groups: Sequence[np.ndarray]
) -> Estimate:
    """Estimate the FPR95, with an interval that covers the sampling of the OOD images and of the threshold.

    The threshold lies between two order statistics of the known scores, whatever their distribution. Fewer than 72
    known groups do not bound it from above, so the interval then reaches 1.

    Args:
        known_scores: The scores of the known images, one array per seed.
        ood_scores: The scores of the OOD images, one array per seed.
        groups: The group ID of each known image, and of each OOD image.

    Returns:
        The mean over seeds and its interval.
    """
    known_size = int(compute_effective_sample_size(groups[0]) + 1e-9)
    cumulative_probabilities = bdtr(np.arange(known_size + 1), known_size, FPR_ACCEPTANCE_RATE)
    ranks = np.searchsorted(cumulative_probabilities, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]) + np.array([0, 1])
    rates, bounds = [], []
    for known, ood in zip(known_scores, ood_scores, strict=True):
        padded_scores = np.concatenate([[-np.inf], np.sort(known), [np.inf]])
        thresholds = padded_scores[np.minimum(np.ceil(ranks * len(known) / known_size).astype(int), len(known) + 1)]
        low_rate, high_rate = (ood <= thresholds[:, None]).mean(axis=1)
        is_accepted = ood <= compute_fpr95_threshold(known)
        rate = float(is_accepted.mean())
        low, high = _compute_exact_bounds(rate, compute_effective_sample_size(groups[1], is_accepted))
        rates.append(rate)
        bounds.append(
            (rate - math.hypot(rate - low, rate - low_rate), rate + math.hypot(high - rate, high_rate - rate))
        )
    return _build_estimate(rates, *np.mean(bounds, axis=0).tolist())


def estimate_gain(
    *differences: np.ndarray, groups: Sequence[np.ndarray] | None = None, comparison_count: int = 1
) -> Estimate:
    """Estimate the mean of paired differences, with an interval that keeps its coverage on few images.

    Each array is padded with one win and one loss, as in Bonett and Price's interval for paired proportions, and uses
    Student's quantile.

    Args:
        *differences: Arrays of shape (seeds, images), whose images all add their variance. The first is in −1..1.
            The others divide that range equally, as those of `compute_auroc_components` do.
        groups: For each array, the group ID of each image. If None, all images are independent.
        comparison_count: The number of simultaneous comparisons. The Bonferroni correction keeps the interval valid for
            a gain that was selected as the largest of them.

    Returns:
        The mean of the first array and its interval, in −1..1.
    """
    gain_by_seed, tail_probability = differences[0].mean(axis=1), TAIL_PROBABILITY / comparison_count
    group_totals = []
    for index, difference in enumerate(differences):
        bound = 1 / (len(differences) - 1) if index else 1
        sums, sizes = _sum_by_group(difference.mean(axis=0), groups[index] if groups else None)
        group_totals.append(_append_extreme_groups(sums, sizes, -bound, bound))
    margins = []
    for sums, sizes in group_totals:
        degrees_of_freedom = sizes.sum() / _compute_weighted_group_size(sizes) - 1
        standard_error = math.sqrt(_compute_cluster_variance(sums, sizes))
        margins.append(stdtrit(degrees_of_freedom, 1 - tail_probability) * standard_error)
    sums, sizes = group_totals[0]
    # Without McNemar's continuity correction, the interval excludes 0 where the exact sign test is not significant.
    continuity_correction = _compute_weighted_group_size(sizes) / sizes.sum()
    margin = math.hypot(*margins, compute_seed_margin(gain_by_seed.tolist(), tail_probability)) + continuity_correction
    value, center = float(gain_by_seed.mean()), sums.sum() / sizes.sum()
    return Estimate(value, float(max(-1, min(value, center - margin))), float(min(1, max(value, center + margin))))


def compute_auroc_components(
    known_scores: Sequence[np.ndarray], ood_sets: Sequence[Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """Compute each image's contribution to the mean AUROC over several OOD sets, by DeLong's method.

    Args:
        known_scores: The scores of the known images, one array per seed.
        ood_sets: For each OOD set, its scores, one array per seed.

    Returns:
        Arrays of shape (seeds, images): one for the known images, then one per OOD set.
    """
    known_components, ood_components = [], []
    for ood_scores in ood_sets:
        pairs = list(zip(known_scores, ood_scores, strict=True))
        known_components.append([1 - compute_fraction_below(ood, known) for known, ood in pairs])
        ood_components.append(np.array([compute_fraction_below(known, ood) for known, ood in pairs]) / len(ood_sets))
    return [np.mean(known_components, axis=0), *ood_components]


def compute_seed_margin(value_by_seed: Sequence[float], tail_probability: float = TAIL_PROBABILITY) -> float:
    """Return the half-width of Student's interval for the mean over seeds, or 0 for a single seed."""
    seed_count = len(value_by_seed)
    if seed_count < 2:
        return 0.0
    return float(stdtrit(seed_count - 1, 1 - tail_probability) * np.std(value_by_seed, ddof=1) / math.sqrt(seed_count))


def _compute_exact_bounds(rate: float, sample_size: float) -> tuple[float, float]:
    """Return Clopper and Pearson's interval for `rate`, at a `sample_size` that need not be an integer."""
    successes, failures = rate * sample_size, (1 - rate) * sample_size
    low = betaincinv(successes, failures + 1, TAIL_PROBABILITY) if successes > 1e-9 else 0
    high = betaincinv(successes + 1, failures, 1 - TAIL_PROBABILITY) if failures > 1e-9 else 1
    return float(low), float(high)


def _build_estimate(value_by_seed: Sequence[float], low: float, high: float) -> Estimate:
    """Return the mean over seeds, with the interval from `low` to `high` widened by their variance, within 0..1."""
    value, seed_margin = float(np.mean(value_by_seed)), compute_seed_margin(value_by_seed)
    lower_margin, upper_margin = math.hypot(value - low, seed_margin), math.hypot(high - value, seed_margin)
    return Estimate(value, max(0.0, value - lower_margin), min(1.0, value + upper_margin))


def _sum_by_group(values: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of `values` in each group, and each group's size. If `groups` is None, each image is a group."""
    group_indices = np.arange(len(values)) if groups is None else np.unique(groups, return_inverse=True)[1]
    return np.bincount(group_indices, values), np.bincount(group_indices)


def _compute_weighted_group_size(sizes: np.ndarray) -> float:
    """Return the mean over images of the size of the image's group."""
    return float(sizes @ sizes / sizes.sum())


def _append_extreme_groups(
    sums: np.ndarray, sizes: np.ndarray, low: float, high: float
) -> tuple[np.ndarray, np.ndarray]:
    """Append one pseudo-group at `low` and one at `high`, so that a few equal values do not give zero variance."""
    size = _compute_weighted_group_size(sizes)
    return np.append(sums, [low * size, high * size]), np.append(sizes, [size, size])


def _compute_cluster_variance(sums: np.ndarray, sizes: np.ndarray) -> float:
    """Return the variance of the mean over images, when groups are sampled independently."""
    residuals = sums - sizes * sums.sum() / sizes.sum()
    return float(residuals @ residuals / sizes.sum() ** 2 * len(sizes) / max(1, len(sizes) - 1))
