"""Fitting the part of a `ConditionalPersonHead` that comes from renders."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from toughen.models.heads.person_head import PersonHead, compute_cosines, compute_distances
from toughen.runtime import seeds
from toughen.training.head_fitting import FeatureTable, HeadConfig

CONDITION_COUNT, MIN_VIEWS_PER_CONDITION = 3, 8
CLUSTERING_DIM = 8
REGRESSION_RIDGE = 1.0
# Converts the regression of one-hot conditions to logits.
CONDITION_LOGIT_SCALE = 12.0
# The gate's output is 0 and 1 at these squared displacements from a real image's level, as fractions of the squared
# mean distance between people.
GATE_START, GATE_END = 0.06, 0.18
GATE_FOLD_COUNT = 3
# A new image of an enrolled person gets a gate output between that of the renders' source images and that of people
# whose renders the gate was not fitted to. This is the weight of the latter.
HELD_OUT_LEVEL_WEIGHT = 0.75
# Cosines are measured from the mean of the people, which a few people estimate poorly. With n people, their weight is
# MAX_COSINE_WEIGHT × (n − 2) / (n + 2).
MAX_COSINE_WEIGHT = 0.65
# A condition moves the nearest impostors by this fraction of the mean shift of all impostors.
TAIL_SHIFT_FRACTION = 0.6
MIN_COSINE_STD = 0.02


def fit_conditions(
    table: FeatureTable, means: Tensor, has_images: Tensor, base_head: PersonHead, config: HeadConfig
) -> dict[str, Tensor]:
    """Cluster the renders by condition, and measure how each condition moves the people and their impostors.

    Args:
        table: The training features, with at least one view.
        means: The mean features of each person's real images (C, D).
        has_images: Whether each person has a real image (C,). At least two have.
        base_head: The head that was fitted to the real images.
        config: `shrinkage` regularizes the whitening. `view_weight` is the fraction of a person's own displacement
            that moves the prototype, in addition to the displacement that all people share.

    Returns:
        The buffers that `ConditionalPersonHead` adds to `PersonHead`.
    """
    views = table.select_rows(table.is_view)
    features, labels = views.features[views.row_indices].float(), views.labels
    displacements = features - views.features[views.image_indices].float()
    residuals = features - _compute_class_means(features, labels, len(means))[labels]
    cholesky_factor = _compute_ridge_cholesky(residuals, config.shrinkage)
    identity = torch.eye(features.shape[1])
    whitening = torch.linalg.solve_triangular(cholesky_factor, identity, upper=False).T.contiguous()

    memberships = one_hot(_cluster_rows(residuals)).float()
    centers, prototypes = [], []
    for is_member in memberships.T.bool():
        shared_displacement = displacements[is_member].mean(dim=0)
        own_displacements = _compute_class_means(
            displacements[is_member] - shared_displacement, labels[is_member], len(means), prior_count=1
        )
        whitened_means = (means + shared_displacement + config.view_weight * own_displacements) @ whitening
        centers.append(whitened_means[has_images].mean(dim=0))
        prototypes.append(normalize(whitened_means - centers[-1]) * has_images[:, None])
    tensors = {"whitening": whitening, "condition_centers": torch.stack(centers), "prototypes": torch.stack(prototypes)}

    cosines = compute_cosines(features @ whitening, memberships, tensors["condition_centers"], tensors["prototypes"])
    distances = compute_distances(features, base_head.people, base_head.allowances)
    z_scores = (distances - base_head.impostor_mean) / base_head.impostor_std
    source_distances = compute_distances(features - displacements, base_head.people, base_head.allowances)
    z_shifts = (distances - source_distances) / base_head.impostor_std
    is_impostor = has_images & (labels[:, None] != torch.arange(len(means)))
    statistics = [
        _measure_impostors(*(values[is_impostor & is_member[:, None]] for values in (z_scores, z_shifts, cosines)))
        for is_member in memberships.T.bool()
    ]
    person_count = int(has_images.sum())
    tensors["impostor_statistics"] = torch.tensor(statistics)
    tensors["cosine_weight"] = torch.tensor(MAX_COSINE_WEIGHT * (person_count - 2) / (person_count + 2))

    squared_displacements = displacements[:, : base_head.people.shape[1]].square().sum(dim=1, keepdim=True)
    # Centered per person, or the gate would learn which people render poorly.
    squared_displacements -= _compute_class_means(squared_displacements, labels, len(means))[labels]
    gate_targets = squared_displacements / base_head.impostor_mean**2
    weights, biases = _fit_ridge_regression(features, torch.cat([gate_targets, CONDITION_LOGIT_SCALE * memberships], 1))
    source_level = (means[has_images] @ weights[:, 0] + biases[0]).mean()
    real_level = source_level.lerp(
        _estimate_held_out_level(features, gate_targets, labels, means), HELD_OUT_LEVEL_WEIGHT
    )
    return tensors | {
        "gate": weights[:, 0] / (GATE_END - GATE_START),
        "gate_bias": (biases[0] - real_level - GATE_START) / (GATE_END - GATE_START),
        "condition_weights": weights[:, 1:].contiguous(),
        "condition_biases": biases[1:].clone(),
    }


def _estimate_held_out_level(features: Tensor, targets: Tensor, labels: Tensor, means: Tensor) -> Tensor:
    """Return the gate regression's mean output on real images of people whose renders it was not fitted to."""
    rendered_labels = labels.unique()
    outputs = []
    for fold in range(min(GATE_FOLD_COUNT, len(rendered_labels))):
        held_out_labels = rendered_labels[fold::GATE_FOLD_COUNT]
        is_fitted = ~torch.isin(labels, held_out_labels) | (len(rendered_labels) == 1)
        weights, biases = _fit_ridge_regression(features[is_fitted], targets[is_fitted])
        outputs.append(means[held_out_labels] @ weights + biases)
    return torch.cat(outputs).mean()


def _cluster_rows(rows: Tensor) -> Tensor:
    """Return the index of each row's cluster, from k-means on the principal components. No cluster is empty."""
    # Imported lazily, because SciPy is slow to import.
    from scipy.cluster.vq import kmeans, vq

    cluster_count = min(CONDITION_COUNT, len(rows) // MIN_VIEWS_PER_CONDITION)
    if cluster_count < 2:
        return torch.zeros(len(rows), dtype=torch.int64)
    with seeds.seed_torch(0):
        components, singular_values, _ = torch.svd_lowrank(rows, min(CLUSTERING_DIM, *rows.shape), niter=4)
    points = (components * singular_values).numpy()
    centroids, _ = kmeans(points, cluster_count, rng=0)
    return torch.from_numpy(vq(points, centroids)[0]).unique(return_inverse=True)[1]


def _measure_impostors(z_scores: Tensor, z_shifts: Tensor, cosines: Tensor) -> list[float]:
    """Return a row of `impostor_statistics` from one value for each pair of a render and another person."""
    correlation = torch.cosine_similarity(z_scores - z_scores.mean(), cosines.mean() - cosines, dim=0)
    cosine_std = max(MIN_COSINE_STD, float(cosines.std(correction=0)))
    return [TAIL_SHIFT_FRACTION * float(z_shifts.mean()), cosine_std, max(0.0, float(correlation))]


def _compute_class_means(rows: Tensor, labels: Tensor, class_count: int, prior_count: int = 0) -> Tensor:
    """Return each class's mean row (class_count, D), as if it had `prior_count` additional rows of zeros."""
    sums = torch.zeros(class_count, rows.shape[1]).index_add_(0, labels, rows)
    return sums / (labels.bincount(minlength=class_count) + prior_count).clamp(min=1)[:, None]


def _compute_ridge_cholesky(rows: Tensor, ridge: float) -> Tensor:
    """Return the Cholesky factor of the scatter matrix of `rows`, with `ridge` times its mean diagonal added."""
    scatter = rows.T @ rows
    scatter.diagonal().add_(ridge * scatter.diagonal().mean() + 1e-6)
    return torch.linalg.cholesky(scatter)


def _fit_ridge_regression(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights (D, T) and the biases (T,) that map `features` (N, D) to `targets` (N, T)."""
    centered = features - features.mean(dim=0)
    # The dual form has one unknown per row. Its ridge is rescaled to equal that of the primal form.
    cholesky_factor = _compute_ridge_cholesky(centered.T, REGRESSION_RIDGE * len(features) / features.shape[1])
    weights = centered.T @ torch.cholesky_solve(targets - targets.mean(dim=0), cholesky_factor)
    return weights, targets.mean(dim=0) - features.mean(dim=0) @ weights
