"""A model's per-image results, and the metrics that aggregate them over one or more seeds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from toughen.evaluation import intervals
from toughen.evaluation.image_source import IndexedImages
from toughen.evaluation.intervals import Estimate
from toughen.ood.scores import ScoredLogits


class Threshold(NamedTuple):
    """An OOD threshold: an image is unknown if its score named `score` is above `value`."""

    score: str
    value: float


@dataclass(frozen=True)
class EvaluationResult:
    """One model's outputs on a test set and on any OOD sets.

    Attributes:
        labels: The class index of each test image, shape (N,).
        known: The logits and OOD scores of the test images.
        ood: The logits and OOD scores of each OOD set, by name.
        score: The name of the OOD score that the metrics use.
        acceptance_rate: The fraction of test images that the model's threshold accepts, or None without a threshold.
        groups: The near-duplicate group of each test image. If None, the images count as independent.
        ood_acceptance_rates: For each OOD set, the fraction of images that the model's threshold accepts.
        images: The test images, or None if they came from a loader and were not stored.
        threshold: The model's OOD threshold, if it has one.
        ood_groups: The near-duplicate group of each OOD image, by set. The images of other sets count as independent.
    """

    labels: Tensor
    known: ScoredLogits
    ood: dict[str, ScoredLogits]
    score: str
    acceptance_rate: float | None = None
    groups: np.ndarray | None = None
    ood_acceptance_rates: dict[str, float] = field(default_factory=dict)
    images: IndexedImages | None = None
    threshold: Threshold | None = None
    ood_groups: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def correct(self) -> np.ndarray:
        """Whether each test image is classified correctly, bool (N,)."""
        return (self.known.logits.argmax(dim=1) == self.labels).numpy()

    @property
    def known_scores(self) -> np.ndarray:
        """The OOD score of each test image, shape (N,)."""
        return self.known.get_ranking_scores(self.score).numpy()

    @property
    def ood_scores(self) -> dict[str, np.ndarray]:
        """The OOD scores of each OOD set, by name."""
        return {name: outputs.get_ranking_scores(self.score).numpy() for name, outputs in self.ood.items()}


@dataclass(frozen=True)
class Variant:
    """One training configuration and its results.

    Attributes:
        name: The name in the report, usually that of the augmentation.
        results: One result per seed, all on the same images.
        synthetic: Whether training used synthesized images.
    """

    name: str
    results: list[EvaluationResult]
    synthetic: bool = False

    @property
    def image_count(self) -> int:
        """The number of test images."""
        return len(self.results[0].correct)

    @property
    def ood_set_names(self) -> list[str]:
        """The names of the OOD sets."""
        return list(self.results[0].ood_scores)

    @property
    def groups(self) -> np.ndarray:
        """The near-duplicate group of each test image. Independent images have one group each."""
        groups = self.results[0].groups
        return np.arange(self.image_count) if groups is None else groups

    def estimate_accuracy(self) -> Estimate:
        """Return the mean accuracy over seeds, with an interval at the smallest effective sample size of any seed."""
        correct_by_seed = [result.correct for result in self.results]
        sample_size = min(intervals.compute_effective_sample_size(self.groups, correct) for correct in correct_by_seed)
        return intervals.estimate_rate([correct.mean() for correct in correct_by_seed], sample_size)

    def estimate_auroc(self, *set_names: str) -> Estimate:
        """Return the mean AUROC over the OOD sets in `set_names`, or over all sets if none is given."""
        names = set_names or self.ood_set_names
        return intervals.estimate_auroc(*self._compute_auroc_components(names), groups=self._get_groups(names))

    def estimate_fpr95(self, set_name: str) -> Estimate:
        """Return the FPR95 on the OOD set `set_name`, averaged over seeds."""
        known_scores = [result.known_scores for result in self.results]
        ood_scores = [result.ood_scores[set_name] for result in self.results]
        return intervals.estimate_fpr95(known_scores, ood_scores, self._get_groups([set_name]))

    def estimate_accuracy_gain(self, baseline: Variant, comparison_count: int = 1) -> Estimate:
        """Return the accuracy minus that of `baseline`, with an interval corrected for `comparison_count` tests."""
        return self._estimate_gain(baseline, [self._compute_correct_differences(baseline)], comparison_count)

    def is_gain_limited_by_seeds(self, baseline: Variant, comparison_count: int = 1) -> bool:
        """Return whether the seeds add more to the interval of `estimate_accuracy_gain` than the test images do."""
        differences = self._compute_correct_differences(baseline)
        image_only_gain = self._estimate_gain(baseline, [differences.mean(axis=0, keepdims=True)], comparison_count)
        tail_probability = intervals.TAIL_PROBABILITY / comparison_count
        seed_margin = intervals.compute_seed_margin(differences.mean(axis=1).tolist(), tail_probability)
        return seed_margin > (image_only_gain.high - image_only_gain.low) / 2

    def estimate_auroc_gain(self, baseline: Variant, comparison_count: int = 1) -> Estimate:
        """Return the mean AUROC minus that of `baseline`, with an interval corrected for `comparison_count` tests."""
        components = self._compute_auroc_components(self.ood_set_names)
        baseline_components = baseline._compute_auroc_components(self.ood_set_names)
        differences = [
            component - baseline_component
            for component, baseline_component in zip(components, baseline_components, strict=True)
        ]
        return self._estimate_gain(baseline, differences, comparison_count)

    def as_dict(self) -> dict[str, Any]:
        """Return the accuracy, acceptance rates and OOD metrics as fields of results.json."""
        metrics: dict[str, Any] = {**self.estimate_accuracy().as_fields("accuracy"), "count": self.image_count}
        if len(self.results) > 1:
            metrics["accuracy_by_seed"] = [float(result.correct.mean()) for result in self.results]
        if rates := [result.acceptance_rate for result in self.results if result.acceptance_rate is not None]:
            sample_size = intervals.compute_effective_sample_size(self.groups)
            metrics |= intervals.estimate_rate(rates, sample_size).as_fields("accepted")
        metrics["ood"] = {
            name: {
                **self.estimate_auroc(name).as_fields("auroc"),
                **self.estimate_fpr95(name).as_fields("fpr95"),
                "count": len(scores),
            }
            for name, scores in self.results[0].ood_scores.items()
        }
        for name in self.results[0].ood_acceptance_rates:
            rates = [result.ood_acceptance_rates[name] for result in self.results]
            sample_size = intervals.compute_effective_sample_size(self._get_groups([name])[1])
            metrics["ood"][name] |= intervals.estimate_rate(rates, sample_size).as_fields("accepted")
        if self.ood_set_names:
            metrics |= self.estimate_auroc().as_fields("mean_auroc")
            metrics["scores"] = {}
            for score, variant in self.split_by_score().items():
                auroc_by_set = {name: variant.estimate_auroc(name).value for name in variant.ood_set_names}
                metrics["scores"][score] = {**variant.estimate_auroc().as_fields("mean_auroc"), "auroc": auroc_by_set}
        return metrics

    def split_by_score(self) -> dict[str, Variant]:
        """Return, for each OOD score in the results, a copy of this variant whose metrics use that score."""
        return {
            score: replace(self, results=[replace(result, score=score) for result in self.results])
            for score in self.results[0].known.scores
        }

    def _compute_correct_differences(self, baseline: Variant) -> np.ndarray:
        """Return (seeds, images) values: 1 where only this variant is correct, and −1 where only `baseline` is."""
        correct = np.array([result.correct for result in self.results], float)
        return correct - np.array([result.correct for result in baseline.results], float)

    def _estimate_gain(self, baseline: Variant, differences: list[np.ndarray], comparison_count: int) -> Estimate:
        if baseline is self:
            return Estimate(0.0, 0.0, 0.0)
        return intervals.estimate_gain(
            *differences, groups=self._get_groups(self.ood_set_names), comparison_count=comparison_count
        )

    def _get_groups(self, set_names: Iterable[str]) -> list[np.ndarray]:
        """Return the groups of the test images, followed by those of each OOD set in `set_names`."""
        result = self.results[0]
        return [
            self.groups,
            *(result.ood_groups.get(name, np.arange(len(result.ood[name].logits))) for name in set_names),
        ]

    def _compute_auroc_components(self, set_names: Iterable[str]) -> list[np.ndarray]:
        return intervals.compute_auroc_components(
            [result.known_scores for result in self.results],
            [[result.ood_scores[name] for result in self.results] for name in set_names],
        )


def select_baseline(variants: list[Variant]) -> Variant:
    """Return the most accurate of `variants` without synthesis, or the first variant if all use synthesis."""
    candidates = [variant for variant in variants if not variant.synthetic]
    if not candidates:
        return variants[0]
    return max(candidates, key=lambda variant: variant.estimate_accuracy().value)


def count_comparisons(variants: list[Variant]) -> int:
    """Return the number of pairs of `variants` that include a baseline candidate, for the Bonferroni correction."""
    candidate_count = max(1, sum(not variant.synthetic for variant in variants))
    return math.comb(len(variants), 2) - math.comb(len(variants) - candidate_count, 2)
