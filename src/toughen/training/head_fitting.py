"""Fitting a `PrototypeHead` in closed form: linear discriminant analysis, then kernel ridge regression."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from toughen.datasets.image_set import compute_round_robin_order
from toughen.models.heads.prototype_head import PrototypeHead, compute_kernel

# With more rows, the regression uses a sample as its basis (Nyström's method), so that its cost grows linearly.
MAX_EXEMPLARS = 3000
# More rows do not improve a regression on `MAX_EXEMPLARS` exemplars. The means and the whitening use all rows.
MAX_REGRESSION_ROWS = 50_000
ROWS_PER_CHUNK = 4096


@dataclass(frozen=True)
class HeadConfig:
    """The hyperparameters of a closed-form head.

    Attributes:
        block_weights: The weight of each of the backbone's feature blocks, by name. Omitted blocks have weight 0.
        shrinkage: The value added to every within-class variance, as a multiple of their mean.
        view_weight: The fraction of a real image's sample weight that goes to its synthetic views.
        centering: The fraction of the mean of the class means to subtract. The component that all classes share
            separates them from OOD images.
        invariance: The weight in the covariance of the differences between each view and its source image.
        margin_weight: The weight of the top logit's lead in the unknown score.
        kernel_ridge: The regularization of the kernel regression.
    """

    block_weights: Mapping[str, float]
    shrinkage: float = 5.0
    view_weight: float = 0.5
    centering: float = 0.0
    invariance: float = 0.0
    margin_weight: float = 0.0
    kernel_ridge: float = 0.3

    def __str__(self) -> str:
        blocks = ", ".join(f"{name} ×{weight:g}" for name, weight in self.block_weights.items())
        views = f"views at {self.view_weight:.0%} of the weight" if self.view_weight else "no views"
        return f"features {blocks}; shrinkage {self.shrinkage:g}; {views}"


@dataclass(frozen=True)
class FeatureTable:
    """The features of real images and their synthetic views. Every field but `features` has shape (N,).

    Attributes:
        features: float16 (M, D), shared by all subsets of a table.
        row_indices: Each row's index into `features`.
        labels: Class indices.
        image_indices: The index of each row's source image, which is also that image's index into `features`.
        mix_source_indices: The index of the second image that was mixed into the row, or else of its source image.
        groups: Near-duplicate groups.
        is_view: Whether each row is a synthetic view.
    """

    features: Tensor
    row_indices: Tensor
    labels: Tensor
    image_indices: Tensor
    mix_source_indices: Tensor
    groups: Tensor
    is_view: Tensor

    def __len__(self) -> int:
        return len(self.row_indices)

    def select_rows(self, rows: Tensor) -> FeatureTable:
        """Return the subset at `rows`, which is a mask or indices."""
        return FeatureTable(
            features=self.features,
            row_indices=self.row_indices[rows],
            labels=self.labels[rows],
            image_indices=self.image_indices[rows],
            mix_source_indices=self.mix_source_indices[rows],
            groups=self.groups[rows],
            is_view=self.is_view[rows],
        )

    def select_images(self, image_mask: Tensor) -> FeatureTable:
        """Return the rows whose source image and mix source are both in `image_mask`."""
        return self.select_rows(image_mask[self.image_indices] & image_mask[self.mix_source_indices])

    def iter_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of up to `ROWS_PER_CHUNK` rows, each with its float32 features."""
        for start in range(0, len(self), ROWS_PER_CHUNK):
            chunk = slice(start, start + ROWS_PER_CHUNK)
            yield chunk, self.features[self.row_indices[chunk]].float()


def fit_head(
    table: FeatureTable, class_count: int, block_widths: Mapping[str, int], config: HeadConfig
) -> PrototypeHead:
    """Fit a head to precomputed features.

    Args:
        table: The training features.
        class_count: Number of classes, including any without rows in `table`.
        block_widths: The width of each of the backbone's feature blocks, by name and in column order.
        config: The hyperparameters.

    Returns:
        The fitted head.
    """
    if not config.view_weight:
        table = table.select_rows(~table.is_view)
    labels = table.labels
    weights = _compute_sample_weights(table, config.view_weight)
    column_scales = torch.cat(
        [torch.full((width,), float(config.block_weights.get(name, 0))) for name, width in block_widths.items()]
    )
    class_weights = torch.zeros(class_count).index_add_(0, labels, weights)
    class_sums = torch.zeros(class_count, len(column_scales))
    for chunk, features in table.iter_chunks():
        class_sums.index_add_(0, labels[chunk], features * weights[chunk, None])
    means = class_sums / class_weights[:, None]
    center = config.centering * means[class_weights > 0].mean(dim=0)
    means = torch.where(class_weights[:, None] > 0, means, center)
    whitening = _compute_whitening(table, weights, means, column_scales, config)

    def project_features(features: Tensor) -> Tensor:
        return normalize((features - center) @ whitening)

    # Round-robin order over the classes keeps rare classes among the exemplars.
    order = torch.from_numpy(compute_round_robin_order(labels.numpy(), _compute_sort_keys(table).numpy()))
    exemplar_rows = order[: max(MAX_EXEMPLARS, class_count)]
    regression_rows = order[: max(MAX_REGRESSION_ROWS, class_count)]
    exemplars = torch.cat(
        [project_features(features) for _, features in table.select_rows(exemplar_rows).iter_chunks()]
    )
    system_matrix = compute_kernel(exemplars @ exemplars.T)
    # Rescaled so that a real image has full weight, regardless of `config.view_weight`.
    weights = weights / weights.max()
    if len(exemplar_rows) == len(table):
        system_matrix.diagonal().add_(config.kernel_ridge / weights[exemplar_rows])
        targets = torch.zeros(len(exemplar_rows), class_count).scatter_(1, labels[exemplar_rows, None], 1)
    else:
        system_matrix = config.kernel_ridge * system_matrix.double()
        system_matrix.diagonal().add_(1e-4)  # Duplicate exemplars would make the matrix singular.
        targets = torch.zeros(len(exemplar_rows), class_count, dtype=torch.float64)
        for chunk, features in table.select_rows(regression_rows).iter_chunks():
            sqrt_weights = weights[regression_rows[chunk], None].double().sqrt()
            kernel_rows = compute_kernel(project_features(features) @ exemplars.T).double() * sqrt_weights
            system_matrix.addmm_(kernel_rows.T, kernel_rows)
            targets.T.index_add_(0, labels[regression_rows[chunk]], kernel_rows * sqrt_weights)
    coefficients = torch.cholesky_solve(targets, torch.linalg.cholesky(system_matrix)).float()
    tensors = {
        "centre": center,
        "whitening": whitening,
        "means": project_features(means),
        "exemplars": exemplars,
        "coefficients": coefficients,
    }
    if config.margin_weight:
        tensors["margin_weight"] = torch.tensor(config.margin_weight)
    return PrototypeHead(tensors)


def _compute_sample_weights(table: FeatureTable, view_weight: float) -> Tensor:
    """Return row weights that sum to 1 per near-duplicate group, with `view_weight` of that on its views."""
    # Bin 2g holds the real images of group g, and bin 2g + 1 its views.
    bins = 2 * table.groups + table.is_view
    bin_sizes = bins.bincount(minlength=2 * int(table.groups.max()) + 2)
    bin_weights = torch.where(table.is_view, view_weight, 1 - view_weight)
    has_both_bins = bin_sizes[2 * table.groups + ~table.is_view] > 0
    return torch.where(has_both_bins, bin_weights, 1).clamp(min=1e-6) / bin_sizes[bins]


def _compute_sort_keys(table: FeatureTable) -> Tensor:
    """Return pseudorandom keys that depend on the features but not on row order. Real images sort before views."""
    return table.features[table.row_indices, :8].float().sum(dim=1).mul(4096).frac().abs() + table.is_view


def _compute_whitening(
    table: FeatureTable, weights: Tensor, means: Tensor, column_scales: Tensor, config: HeadConfig
) -> Tensor:
    """Return the matrix (D, D′) that scales the D′ columns with nonzero scale, and whitens them within classes."""
    columns = column_scales.nonzero()[:, 0]
    scales = column_scales[columns]
    covariance = torch.zeros(len(columns), len(columns))
    for chunk, features in table.iter_chunks():
        residuals = (features - means[table.labels[chunk]])[:, columns] * scales * weights[chunk, None].sqrt()
        covariance.addmm_(residuals.T, residuals, alpha=1 / float(weights.sum()))
    covariance.diagonal().add_(config.shrinkage * covariance.diagonal().mean() + 1e-7)
    if config.invariance:
        views = table.select_rows(table.is_view)
        for chunk, features in views.iter_chunks():
            differences = (features - views.features[views.image_indices[chunk]])[:, columns] * scales
            covariance.addmm_(differences.T, differences, alpha=config.invariance / len(views))
    inverse_factor = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), torch.diag(scales), upper=False)
    return torch.zeros(len(column_scales), len(columns)).index_copy_(0, columns, inverse_factor.T)
