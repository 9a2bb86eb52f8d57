"""The result types of a robustness audit."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from toughen.evaluation import intervals
from toughen.evaluation.intervals import Estimate
from toughen.evaluation.robustness import saliency


class AccuracyGrid(NamedTuple):
    """The accuracy under each combination of two test conditions.

    Attributes:
        rows: The names of the first condition's values.
        columns: The names of the second condition's values.
        accuracy: Fractions of shape (rows, columns).
        count_per_cell: The number of images behind each accuracy.
    """

    rows: list[str]
    columns: list[str]
    accuracy: np.ndarray
    count_per_cell: int

    def estimate_accuracy(self, row_index: int, column_index: int) -> Estimate:
        """Return the accuracy at `row_index` and `column_index`, with its interval."""
        return intervals.estimate_rate([float(self.accuracy[row_index, column_index])], self.count_per_cell)

    def as_dict(self) -> dict[str, Any]:
        """Return the grid's entry in results.json, keyed by row name and then by column name."""
        accuracies, bounds = {}, {}
        for row_index, row in enumerate(self.rows):
            estimates = {column: self.estimate_accuracy(row_index, index) for index, column in enumerate(self.columns)}
            accuracies[row] = {column: estimate.value for column, estimate in estimates.items()}
            bounds[row] = {column: [estimate.low, estimate.high] for column, estimate in estimates.items()}
        return {"accuracy": accuracies, "accuracy_interval": bounds, "count": self.count_per_cell}


@dataclass(frozen=True)
class AuditResult:
    """The audit of one model.

    Attributes:
        clean_accuracy: The accuracy on the unperturbed sample.
        corruption_source: "toughen" or "CIFAR-10-C".
        corruption_error: The mean error rate over all corruptions and severities.
        grids: The accuracy grids, by their key in results.json.
        saliency_images: The inputs of Grad-CAM, uint8 (B, 3, H, W).
        heatmaps: Their Grad-CAM maps (B, H, W), or None if the model has no feature maps or no gradients.
    """

    clean_accuracy: Estimate
    corruption_source: str
    corruption_error: Estimate
    grids: dict[str, AccuracyGrid]
    saliency_images: Tensor
    heatmaps: Tensor | None

    def as_dict(self, baseline: AuditResult | None = None) -> dict[str, Any]:
        """Return the audit's fields of results.json, including the Grad-CAM agreement with `baseline` if given."""
        metrics: dict[str, Any] = {name: grid.as_dict() for name, grid in self.grids.items()}
        metrics["corruptions"] |= {"source": self.corruption_source, **self.corruption_error.as_fields("mean_error")}
        if saliency_metrics := self.compute_saliency_metrics(baseline):
            metrics["saliency"] = {}
            for name, estimate in saliency_metrics.items():
                metrics["saliency"] |= estimate.as_fields(name)
        return metrics | self.clean_accuracy.as_fields("clean_accuracy")

    def compute_saliency_metrics(self, baseline: AuditResult | None) -> dict[str, Estimate]:
        """Summarize the Grad-CAM maps.

        Args:
            baseline: The audit of another model on the same images, or None.

        Returns:
            "spread" and, if `baseline` has maps too, "agreement". Empty if this audit has no maps.
        """
        if self.heatmaps is None:
            return {}
        metrics = {"spread": intervals.estimate_mean(saliency.compute_spread(self.heatmaps)[None].double().numpy())}
        if baseline is not None and baseline is not self and baseline.heatmaps is not None:
            correlations = saliency.compute_agreement(self.heatmaps, baseline.heatmaps)
            metrics["agreement"] = intervals.estimate_mean(correlations[None].double().numpy(), limits=(-1, 1))
        return metrics
