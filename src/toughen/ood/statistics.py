"""OOD scores that compare an image's features with statistics of the training images."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.core.errors import ToughenError
from toughen.ood.activations import Activations
from toughen.ood.scores import compute_max_logit_score

MIN_REFERENCE_IMAGES = 50
# Held-out images needed to standardize the components of the combined score.
MIN_STANDARDIZATION_IMAGES = 20
MAX_NEIGHBOR_RANK = 50
CLASS_IMAGES_PER_NEIGHBOR = 10
# Weights of the max-logit, mahalanobis and knn z-scores in the combined score.
COMPONENT_WEIGHTS = (1.0, 0.5, 0.25)
# The style distance contributes from about this z-score up. Within its normal range it does not indicate the class.
STYLE_Z_SCORE_OFFSET = 1.0


class Gaussians(NamedTuple):
    """One Gaussian per class, with a shared covariance. Runs store the field names.

    Attributes:
        origin: The mean of all features (D,).
        whitening: The transposed inverse Cholesky factor of the covariance (D, D).
        centres: The class means after centering and whitening (classes, D).
    """

    origin: Tensor
    whitening: Tensor
    centres: Tensor

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, ridge: float) -> Gaussians:
        """Return Gaussians fitted to `features` (N, D) and `labels` (N,), with `ridge` added to every variance."""
        origin = features.mean(dim=0)
        means, residuals = _compute_means_and_residuals(features - origin, labels)
        identity = torch.eye(features.shape[1], dtype=torch.float64)
        # NumPy detects that the product is symmetric, and computes only half of it.
        residual_array = residuals.double().numpy()
        covariance = torch.from_numpy(residual_array.T @ residual_array) / len(features)
        cholesky_factor = torch.linalg.cholesky(covariance + ridge * identity)
        whitening = torch.linalg.solve_triangular(cholesky_factor, identity, upper=False).T.float().contiguous()
        return cls(origin, whitening, means @ whitening)

    def compute_distances(self, features: Tensor) -> Tensor:
        """Return the squared Mahalanobis distance (B,) from `features` to the nearest mean (Lee et al., 2018)."""
        whitened = (features - self.origin) @ self.whitening
        nearest_mean_terms = (self.centres.square().sum(dim=1) - 2 * whitened @ self.centres.T).amin(dim=1)
        return (whitened.square().sum(dim=1) + nearest_mean_terms).clamp(min=0)


@dataclass(frozen=True)
class ReferenceStatistics:
    """The statistics of the training images behind the `knn`, `mahalanobis` and `combined` scores.

    Attributes:
        feature_bank: The L2-normalized features of the training images (N, D).
        class_gaussians: Per-class Gaussians of the features.
        global_gaussian: One Gaussian of the features of all classes.
        style_gaussians: Per-class Gaussians of the style statistics.
        component_moments: Mean and standard deviation (2, 4) of the combined score's components on known images.
        max_neighbor_rank: Half the size of the smallest class in `feature_bank`.
    """

    feature_bank: Tensor
    class_gaussians: Gaussians
    global_gaussian: Gaussians
    style_gaussians: Gaussians
    component_moments: Tensor
    max_neighbor_rank: int = MAX_NEIGHBOR_RANK

    @classmethod
    def fit(cls, train: Activations, labels: Tensor, held_out: Activations | None = None) -> ReferenceStatistics:
        """Compute the statistics.

        Args:
            train: Activations of N training images.
            labels: Their class indices (N,).
            held_out: Activations of known images that the model was not trained on. With fewer than
                `MIN_STANDARDIZATION_IMAGES`, a subset of `train` is held out instead.

        Returns:
            The statistics.

        Raises:
            ToughenError: If N is less than `MIN_REFERENCE_IMAGES`.
        """
        if len(labels) < MIN_REFERENCE_IMAGES:
            raise ToughenError(
                f"This score needs at least {MIN_REFERENCE_IMAGES} training images, got {len(labels)}. "
                "Add images, or choose softmax, max-logit or energy."
            )
        if held_out is None or len(held_out.logits) < MIN_STANDARDIZATION_IMAGES:
            held_out_count = max(MIN_STANDARDIZATION_IMAGES, len(labels) // 20)
            is_held_out = torch.zeros(len(labels), dtype=torch.bool)
            is_held_out[torch.linspace(0, len(labels) - 1, held_out_count).long()] = True
            # A class that is held out entirely stays in the references, or its images would always be rejected.
            is_reference = ~is_held_out | ~torch.isin(labels, labels[~is_held_out])
            held_out = train.select_rows(is_held_out)
            train, labels = train.select_rows(is_reference), labels[is_reference]
        # The class and global Gaussians share one ridge, so that directions unrelated to the class cancel.
        ridge = _estimate_ridge(train.features, labels)
        min_class_size = int(labels.unique(return_counts=True)[1].min())
        statistics = cls(
            feature_bank=torch.nn.functional.normalize(train.features),
            class_gaussians=Gaussians.fit(train.features, labels, ridge),
            global_gaussian=Gaussians.fit(train.features, torch.zeros_like(labels), ridge),
            style_gaussians=Gaussians.fit(train.style, labels, _estimate_ridge(train.style, labels)),
            component_moments=torch.zeros(0),
            max_neighbor_rank=max(1, min_class_size // 2),
        )
        components = statistics._compute_components(held_out)
        moments = torch.stack([components.mean(dim=0), components.std(dim=0) + 1e-6])
        return replace(statistics, component_moments=moments)

    @property
    def neighbor_rank(self) -> int:
        """The k of the `knn` score: about a tenth of the mean class size, and at most `max_neighbor_rank`."""
        class_count = len(self.class_gaussians.centres)
        rank = 1 + len(self.feature_bank) // (CLASS_IMAGES_PER_NEIGHBOR * class_count)
        return min(rank, MAX_NEIGHBOR_RANK, self.max_neighbor_rank)

    def compute_scores(self, activations: Activations) -> dict[str, Tensor]:
        """Return the `knn`, `mahalanobis` and `combined` scores (B,) of `activations`, by name."""
        components = self._compute_components(activations)
        z_scores = (components - self.component_moments[0]) / self.component_moments[1]
        style_penalty = torch.nn.functional.softplus(2 * (z_scores[:, 3] - STYLE_Z_SCORE_OFFSET)) / 2
        combined = (z_scores[:, :3] * torch.tensor(COMPONENT_WEIGHTS)).sum(dim=1) + style_penalty
        return {"knn": components[:, 2], "mahalanobis": components[:, 1], "combined": combined}

    def to_tensors(self) -> dict[str, Tensor]:
        """Return all fields, under the keys that a run stores."""
        tensors = {
            "bank": self.feature_bank,
            "scales": self.component_moments,
            "rarest_class": torch.tensor(self.max_neighbor_rank),
        }
        gaussians_by_prefix = {
            "classes": self.class_gaussians,
            "everything": self.global_gaussian,
            "styles": self.style_gaussians,
        }
        for prefix, gaussians in gaussians_by_prefix.items():
            tensors |= {f"{prefix}/{name}": tensor for name, tensor in gaussians._asdict().items()}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> ReferenceStatistics:
        """Return the statistics that `to_tensors` converted to `tensors`."""

        def load_gaussians(prefix: str) -> Gaussians:
            return Gaussians(*(tensors[f"{prefix}/{name}"] for name in Gaussians._fields))

        return cls(
            feature_bank=tensors["bank"],
            class_gaussians=load_gaussians("classes"),
            global_gaussian=load_gaussians("everything"),
            style_gaussians=load_gaussians("styles"),
            component_moments=tensors["scales"],
            max_neighbor_rank=int(tensors.get("rarest_class", MAX_NEIGHBOR_RANK)),
        )

    def with_logit_scale(self, factor: float) -> ReferenceStatistics:
        """Return statistics that give the same scores when the model's logits are multiplied by `factor`."""
        return replace(self, component_moments=self.component_moments * torch.tensor([factor, 1, 1, 1]))

    def _compute_components(self, activations: Activations) -> Tensor:
        """Return the max-logit score and the Mahalanobis, kNN and style distances, as (B, 4)."""
        features = activations.features
        # Relative Mahalanobis distance (Ren et al., 2021).
        mahalanobis = self.class_gaussians.compute_distances(features) - self.global_gaussian.compute_distances(
            features
        )
        if activations.style.shape[1]:
            style = self.style_gaussians.compute_distances(activations.style).log1p()
        else:
            style = torch.zeros_like(mahalanobis)
        knn = _compute_knn_distances(features, self.feature_bank, self.neighbor_rank)
        return torch.stack([compute_max_logit_score(activations.logits), mahalanobis, knn, style], dim=1)


def _estimate_ridge(features: Tensor, labels: Tensor) -> float:
    """Return a ridge that grows with dimensions per sample, as the noise in the sample covariance does."""
    sample_count, dimension = features.shape
    if dimension == 0:
        return 0
    _, residuals = _compute_means_and_residuals(features, labels)
    shrinkage = residuals.square().mean() * (dimension / sample_count) ** 2
    # The variance term covers single-image classes, whose residuals are zero.
    return float(shrinkage + 1e-6 * features.var(dim=0).mean() + 1e-12)


def _compute_means_and_residuals(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of each class in `labels`, and each row of `features` minus its class mean."""
    _, class_indices, class_sizes = labels.unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(class_sizes), features.shape[1]).index_add_(0, class_indices, features)
    means = sums / class_sizes[:, None]
    return means, features - means[class_indices]


def _compute_knn_distances(features: Tensor, feature_bank: Tensor, rank: int) -> Tensor:
    """Return the distance from normalized `features` to the `rank`-th nearest of `feature_bank` (Sun et al., 2022)."""
    similarities = torch.nn.functional.normalize(features) @ feature_bank.T
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        neighbor_similarities = similarities.topk(rank, sorted=False).values.amin(dim=1)
    else:
        similarities.numpy().partition(-rank, axis=1)  # In place, and four times as fast as topk.
        neighbor_similarities = similarities[:, -rank]
    return (2 - 2 * neighbor_similarities).clamp(min=0).sqrt()
