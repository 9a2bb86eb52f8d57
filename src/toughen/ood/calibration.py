"""Fitting the softmax temperature and the OOD threshold to held-out images of known classes."""

import math
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from toughen.ood.scores import ScoredLogits
from toughen.runtime.tensor_files import select_by_prefix

# Both limits count groups of near-duplicates.
MIN_THRESHOLD_SAMPLES = 6
MIN_VAL_ONLY_SAMPLES = 40

MAX_TEMPERATURE_SAMPLES = 5000
# Cosine similarities need a much lower temperature than the logits of a trained network.
MIN_COSINE_TEMPERATURE = 0.01
MIN_NETWORK_TEMPERATURE = 0.2
MAX_TEMPERATURE = 5.0


@dataclass(frozen=True)
class HeldOutPredictions:
    """A model's outputs on N images from cross-validation, a holdout or the val split. Runs store the field names.

    Attributes:
        logits: Shape (N, classes), before temperature scaling.
        scores: OOD scores (N,), by name.
        labels: Class indices (N,).
        groups: The near-duplicate group of each image (N,).
        digests: The content hash of each image (N,).
        is_val: Whether each image is from the user's val split (N,).
        is_rejected: Whether each image is unknown whatever its score, because it has no face (N,).
    """

    logits: Tensor
    scores: dict[str, Tensor]
    labels: Tensor
    groups: Tensor
    digests: Tensor
    is_val: Tensor
    is_rejected: Tensor

    @classmethod
    def concatenate(cls, subsets: list[HeldOutPredictions]) -> HeldOutPredictions:
        """Return the rows of all `subsets`, with disjoint group IDs and only the scores that every subset has."""
        non_empty_subsets = [subset for subset in subsets if len(subset)]
        tables = [subset.to_tensors() for subset in non_empty_subsets or subsets[:1]]
        for index, table in enumerate(tables):
            table["groups"] = table["groups"].unique(return_inverse=True)[1] * len(tables) + index
        shared_names = [name for name in tables[0] if all(name in table for table in tables)]
        return cls.from_tensors({name: torch.cat([table[name] for table in tables]) for name in shared_names})

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def group_count(self) -> int:
        """The number of distinct near-duplicate groups."""
        return len(self.groups.unique())

    @property
    def is_misclassified(self) -> Tensor:
        """Whether each image's predicted class differs from its label (N,)."""
        return self.logits.argmax(dim=1) != self.labels

    def select_rows(self, rows: Tensor) -> HeldOutPredictions:
        """Return the predictions at `rows`, which is a mask or indices."""
        return self.from_tensors({name: tensor[rows] for name, tensor in self.to_tensors().items()})

    def apply_temperature(self, temperature: float) -> ScoredLogits:
        """Return the logits divided by `temperature`, with the logit-based scores recomputed."""
        return ScoredLogits.from_logits(self.logits / temperature, self.scores)._replace(is_rejected=self.is_rejected)

    def select_calibration_samples(self) -> HeldOutPredictions:
        """Return the rows that `get_calibration_mask` selects."""
        return self.select_rows(get_calibration_mask(self.labels, self.groups, self.is_val))

    def to_tensors(self) -> dict[str, Tensor]:
        """Return all fields as a flat dictionary, with each score under `scores/NAME`."""
        tensors = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "scores"}
        return tensors | {f"scores/{name}": values for name, values in self.scores.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> HeldOutPredictions:
        """Return the predictions that `to_tensors` converted to `tensors`."""
        scores = dict(sorted(select_by_prefix(tensors, "scores/").items()))
        # Runs of formats 1 and 2 do not record which images have no face.
        tensors = {"is_rejected": torch.zeros_like(tensors["is_val"])} | tensors
        return cls(scores=scores, **{name: tensor for name, tensor in tensors.items() if "/" not in name})


def get_calibration_mask(labels: Tensor, groups: Tensor, is_val: Tensor) -> Tensor:
    """Select the held-out images to calibrate on. The val split is preferred, as it best represents future images.

    Args:
        labels: Class indices (N,).
        groups: The near-duplicate group of each image (N,).
        is_val: Whether each image is from the val split (N,).

    Returns:
        `is_val` if the val split has `MIN_VAL_ONLY_SAMPLES` groups and covers every class, otherwise all True.
    """
    if len(groups[is_val].unique()) >= MIN_VAL_ONLY_SAMPLES and torch.isin(labels, labels[is_val]).all():
        return is_val
    return torch.ones_like(is_val)


def fit_temperature(
    logits: Tensor, labels: Tensor, group_count: int | None = None, min_temperature: float = MIN_COSINE_TEMPERATURE
) -> float:
    """Find the divisor of the logits that minimizes cross-entropy (Guo et al., 2017).

    Args:
        logits: Shape (N, classes).
        labels: Class indices (N,).
        group_count: Number of independent groups among the images. Defaults to N.
        min_temperature: Lower bound of the search.

    Returns:
        A temperature from `min_temperature` to `MAX_TEMPERATURE`.
    """
    stride = math.ceil(len(labels) / MAX_TEMPERATURE_SAMPLES)
    # Laplace's rule of succession. Without smoothing, a set with no errors would drive the temperature to zero.
    label_smoothing = 1 / ((group_count or len(labels)) + 2)

    def compute_loss(log_temperature: float) -> float:
        scaled_logits = logits[::stride].double() / math.exp(log_temperature)
        loss = torch.nn.functional.cross_entropy(scaled_logits, labels[::stride], label_smoothing=label_smoothing)
        return float(loss)

    # Imported lazily, because prediction imports this module and does not need SciPy.
    from scipy.optimize import minimize_scalar

    # The loss is convex in 1 / temperature, so it has one minimum.
    bounds = math.log(min_temperature), math.log(MAX_TEMPERATURE)
    return math.exp(minimize_scalar(compute_loss, bounds=bounds, method="bounded", options={"xatol": 1e-3}).x)


def compute_acceptance_threshold(known_scores: Tensor, accept_rate: float, group_count: int | None = None) -> float:
    """Compute the score that a new image of a known class does not exceed with probability `accept_rate`.

    Args:
        known_scores: OOD scores of at least 2 held-out images (N,).
        accept_rate: The target probability, from 0 to 1.
        group_count: Number of independent groups among the images. Defaults to N.

    Returns:
        The conformal quantile, which errs toward accepting. With too few groups for that quantile, the larger of the
        maximum score and the prediction bound of a normal distribution.
    """
    scores = np.sort(np.asarray(known_scores, np.float64))
    sample_count = max(2, group_count or len(scores))
    quantile = round((sample_count + 1) * accept_rate / sample_count, 9)
    if quantile > 1:
        # Imported lazily, because prediction imports this module and does not need SciPy.
        from scipy.special import stdtrit

        margin = stdtrit(sample_count - 1, accept_rate) * scores.std(ddof=1) * math.sqrt(1 + 1 / sample_count)
        return float(max(scores.mean() + margin, scores[-1]))
    return float(scores[math.ceil(round(quantile * len(scores), 6)) - 1])
