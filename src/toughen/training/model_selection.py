"""Selecting a head's hyperparameters by grouped cross-validation, without biasing the reported accuracy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.datasets.splits import FOLD_COUNT, NEVER_SCORED
from toughen.models.heads.prototype_head import ClosedFormHead, HeadOutput
from toughen.ood.calibration import fit_temperature, get_calibration_mask
from toughen.training.head_fitting import FeatureTable, HeadConfig

# Candidates are compared on about this many rows at most.
MAX_SELECTION_ROWS = 2000
# The weight of held-out synthetic views in the loss. It penalizes a head that depends on one camera.
VIEW_LOSS_WEIGHT = 0.25

HeadFitter = Callable[[FeatureTable, HeadConfig], ClosedFormHead]


@dataclass(frozen=True)
class CrossValidator:
    """Grouped cross-validation over the training images. Val images form an extra fold that is never fitted to.

    Attributes:
        table: The features. Val images follow the training images.
        folds: The fold of each real image, or `NEVER_SCORED`.
        is_val: Whether each real image is from the val split.
    """

    table: FeatureTable
    folds: Tensor
    is_val: Tensor

    def sample_groups(self) -> CrossValidator:
        """Return a subset of about `MAX_SELECTION_ROWS` training rows at most.

        It samples classes and complete near-duplicate groups, which preserves the difficulty of the task.
        """
        is_val_row = self.is_val[self.table.image_indices]
        train = self.table.select_rows(~is_val_row)
        if len(train) <= MAX_SELECTION_ROWS:
            return self
        class_count = min(int(train.labels.max()) + 1, MAX_SELECTION_ROWS // (2 * FOLD_COUNT))
        rows_per_class = MAX_SELECTION_ROWS // class_count
        labels = train.labels.unique()
        image_mask = torch.zeros_like(self.is_val)
        for label in labels[torch.linspace(0, len(labels) - 1, class_count).long()].tolist():
            class_table = train.select_rows(train.labels == label)
            groups, group_sizes = class_table.groups.unique(return_counts=True)
            order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))
            group_count = max(FOLD_COUNT, int((group_sizes[order].cumsum(0) <= rows_per_class).sum()))
            is_sampled = torch.isin(class_table.groups, groups[order[:group_count]])
            image_mask[class_table.image_indices[is_sampled]] = True
        has_sampled_class = torch.isin(self.table.labels, self.table.select_images(image_mask).labels)
        image_mask[self.table.image_indices[has_sampled_class & is_val_row][:MAX_SELECTION_ROWS]] = True
        return CrossValidator(self.table.select_images(image_mask), self.folds, self.is_val)

    def iter_splits(self, row_mask: Tensor | None = None) -> Iterator[tuple[FeatureTable, Tensor]]:
        """Iterate over the folds that have rows to score.

        Args:
            row_mask: The rows of `table` to score. Defaults to all.

        Yields:
            The rows to fit to, and the indices into `table` of the held-out rows.
        """
        fold_masks = [(self.folds == fold) & ~self.is_val for fold in range(FOLD_COUNT)]
        for image_mask in (*fold_masks, self.is_val):
            is_held_out = image_mask[self.table.image_indices]
            if row_mask is not None:
                is_held_out = is_held_out & row_mask
            if is_held_out.any():
                yield self.table.select_images(~image_mask & ~self.is_val), is_held_out.nonzero()[:, 0]

    def predict(
        self, fit: HeadFitter, config: HeadConfig, row_mask: Tensor | None = None
    ) -> tuple[Tensor, HeadOutput] | None:
        """Compute out-of-fold predictions.

        Args:
            fit: The function that fits a head.
            config: Its hyperparameters.
            row_mask: The rows of `table` to score. Defaults to all.

        Returns:
            The sorted indices of the scored rows and their outputs, or None if no row can be scored.
        """
        rows_by_fold = []
        outputs = []
        for train, held_out_rows in self.iter_splits(row_mask):
            head = fit(train, config)
            rows_by_fold.append(held_out_rows)
            for _, features in self.table.select_rows(held_out_rows).iter_chunks():
                outputs.append(head.compute_logits_and_scores(features))
        if not rows_by_fold:
            return None
        rows, order = torch.cat(rows_by_fold).sort()
        logits = torch.cat([output.logits for output in outputs])[order]
        scores = {name: torch.cat([output.scores[name] for output in outputs])[order] for name in outputs[0].scores}
        return rows, HeadOutput(logits, scores)


class SelectionResult(NamedTuple):
    """The result of `select_head_config`. Indices refer to its candidates.

    Attributes:
        best_index: The candidate selected on all folds.
        best_index_by_fold: For each fold, the candidate selected on the other folds. Scoring each fold with that
            candidate keeps selection bias out of the reported accuracy.
        accuracies: Each candidate's accuracy on held-out real images.
        temperatures: Each candidate's fitted temperature.
    """

    best_index: int
    best_index_by_fold: list[int]
    accuracies: list[float]
    temperatures: list[float]


def select_head_config(
    validator: CrossValidator, fit: HeadFitter, candidates: Sequence[HeadConfig]
) -> SelectionResult | None:
    """Select the candidate with the lowest held-out loss, if it is significantly better than the first.

    Args:
        validator: The features and folds.
        fit: The function that fits a head.
        candidates: The hyperparameters to compare, with the default first.

    Returns:
        The selection, or None with fewer than 2 candidates or no rows to score.
    """
    validator = validator.sample_groups()
    table = validator.table
    is_scorable = validator.folds[table.image_indices] != NEVER_SCORED
    if len(candidates) < 2 or not is_scorable.any():
        return None
    row_mask = is_scorable.clone()
    row_mask[is_scorable] = get_calibration_mask(
        table.labels[is_scorable], table.groups[is_scorable], validator.is_val[table.image_indices][is_scorable]
    )
    held_out = table.select_rows(row_mask)
    labels, is_real = held_out.labels, ~held_out.is_view
    groups, group_indices = held_out.groups.unique(return_inverse=True)

    losses, errors, accuracies, temperatures = [], [], [], []
    for config in candidates:
        prediction = validator.predict(fit, config, row_mask)
        assert prediction
        logits = prediction[1].logits
        is_correct = logits.argmax(dim=1) == labels
        temperature = fit_temperature(logits[is_real], labels[is_real], len(groups))
        temperatures.append(temperature)
        losses.append(_compute_group_means(cross_entropy(logits / temperature, labels, reduction="none"), held_out))
        errors.append(_compute_group_means((~is_correct & is_real).float(), held_out))
        accuracies.append(float(is_correct[is_real].float().mean()))
    group_losses, group_errors = torch.stack(losses), torch.stack(errors)
    group_folds = torch.zeros(len(groups), dtype=torch.int64)
    group_folds.index_copy_(0, group_indices, validator.folds[held_out.image_indices])

    def select_on_groups(group_mask: Tensor) -> int:
        # A candidate must make fewer errors than the first. Higher confidence alone indicates a tighter fit to these
        # images, so such a candidate is assigned the first candidate's losses.
        error_sums = group_errors[:, group_mask].sum(dim=1, keepdim=True)
        has_fewer_errors = error_sums < error_sums[0] - 1e-6
        return select_significantly_best(
            group_losses[:, group_mask].where(has_fewer_errors, group_losses[:1, group_mask])
        )

    best_index_by_fold = [select_on_groups(group_folds != fold) for fold in range(FOLD_COUNT)]
    return SelectionResult(select_on_groups(group_folds >= 0), best_index_by_fold, accuracies, temperatures)


def select_significantly_best(losses: Tensor) -> int:
    """Select a candidate by a paired comparison with the first.

    Args:
        losses: Shape (candidates, groups).

    Returns:
        The index of the candidate whose mean improvement exceeds its standard error by the most, or 0 if none does.
    """
    group_count = losses.shape[1]
    if group_count < 2:
        return 0
    differences = losses - losses[0]
    return int((differences.mean(dim=1) + differences.std(dim=1) / group_count**0.5).argmin())


def _compute_group_means(values: Tensor, table: FeatureTable) -> Tensor:
    """Average `values` (N,) over each group of `table`, with `VIEW_LOSS_WEIGHT` of the weight on its views."""
    group_indices = table.groups.unique(return_inverse=True)[1]
    bins = 2 * group_indices + table.is_view
    weights = torch.where(table.is_view, VIEW_LOSS_WEIGHT, 1 - VIEW_LOSS_WEIGHT) / bins.bincount()[bins]
    return group_indices.bincount(weights * values) / group_indices.bincount(weights)
