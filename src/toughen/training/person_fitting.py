"""Fitting a `PersonHead`, with a threshold from the distances between the enrolled people.

No constant here is a distance. Margins are in standard deviations of the distance between different people, which is
measured for each run. They were selected on validation images, for two networks and for 2 to 80 people.
"""

import functools
import math
from collections.abc import Mapping
from statistics import NormalDist

import torch
from torch import Tensor

from toughen.faces.reference_faces import load_reference_faces
from toughen.models.backbones.frozen_backbone import MAIN_BLOCK, FrozenBackbone
from toughen.models.heads.person_head import (
    CROWDING_WEIGHT,
    DEFAULT_THRESHOLD,
    SCORE_PER_Z,
    ConditionalPersonHead,
    PersonHead,
    compute_distances,
)
from toughen.ood.detector import DEFAULT_ACCEPT_RATE
from toughen.runtime.image_tensors import stack_images
from toughen.training.condition_fitting import fit_conditions
from toughen.training.frozen_training import HeadFactory
from toughen.training.head_fitting import FeatureTable, HeadConfig

# With n people, about 4% of unrelated strangers are closer to one of them than this margin plus the slope × ln n.
ACCEPTANCE_MARGIN, ACCEPTANCE_MARGIN_SLOPE = 2.33, 0.23
# A second person counts against the nearest if their distance is less than this much beyond the acceptance limit.
CROWDING_RANGE = 0.25
# When people are closer to their nearest neighbors than unrelated people would be, strangers are probably relatives
# too. Kinship is KINSHIP_GAIN times that shortfall beyond a chance level of KINSHIP_TOLERANCE / √n, up to the maximum.
KINSHIP_GAIN, KINSHIP_TOLERANCE, MAX_KINSHIP = 3.5, 0.4, 1.4
# This bound keeps one person who is enrolled twice from raising the kinship of all.
MIN_NEIGHBOR_Z_SCORE = -4.0
# The increase of the acceptance margin and of the crowding range for each unit of kinship.
MARGIN_PER_KINSHIP, CROWDING_PER_KINSHIP = 0.6, 1.1
# The numbers of people at which the run's own mean distance, and its shortfall, get half of their weight.
MEAN_PRIOR_COUNT, KINSHIP_PRIOR_COUNT = 4, 10
# A network whose distances vary little has heavier tails than a normal distribution. So the standard deviation is the
# geometric mean of the measured one and this fraction of the mean distance.
PRIOR_RELATIVE_STD = 0.1
# The standard deviation of the z-scores between images of one person.
GENUINE_Z_STD = 0.85
# Two classes are probably one person if their z-score is below minus this, and no chance pair would be as close.
DUPLICATE_MARGIN = 4.25
# The distance to a class without images, as can occur in a cross-validation fold, in units of the mean distance.
EMPTY_CLASS_DISTANCE = 3.0
# A reference face that is closer than this fraction of their median distance is an enrolled person.
MIN_REFERENCE_DISTANCE = 0.5


def create_person_head_factory(backbone: FrozenBackbone, crop: str) -> HeadFactory:
    """Return `fit_person_head` with the features that `backbone` computes for the reference faces in `crop`."""
    # With --crop none, the images are crops that the user aligned.
    size, crop = backbone.architecture.input_size, "aligned" if crop == "none" else crop
    crops = stack_images([face.crop_image(size, crop) for face in load_reference_faces()])
    with torch.no_grad():
        reference_features = backbone.extract_features(crops.to(backbone.mean.device) / 255).float().cpu()
    return functools.partial(fit_person_head, reference_features=reference_features)


def fit_person_head(
    table: FeatureTable,
    class_count: int,
    block_widths: Mapping[str, int],
    config: HeadConfig,
    reference_features: Tensor,
) -> PersonHead:
    """Fit a head to face features.

    Args:
        table: The training features. Their first block, `MAIN_BLOCK`, is the identity embedding.
        class_count: Number of people, including any without rows in `table`.
        block_widths: The width of each of the backbone's feature blocks, by name.
        config: The hyperparameters. Only `view_weight` and `shrinkage` apply.
        reference_features: The features of faces that are unrelated to all classes, one per row.

    Returns:
        A `ConditionalPersonHead` if there are views to use, and otherwise a `PersonHead`.
    """
    real_images = table.select_rows(~table.is_view)
    means, class_sizes, variance = _compute_class_statistics(real_images, class_count, block_widths[MAIN_BLOCK])
    has_images = class_sizes > 0
    people = means[:, : block_widths[MAIN_BLOCK]].contiguous()
    allowances = variance * (1 - 1 / class_sizes.clamp(min=1))
    tensors = _fit_margins(people, allowances, has_images, reference_features)
    empty_allowance = (EMPTY_CLASS_DISTANCE * tensors["impostor_mean"]) ** 2
    tensors |= {"people": people, "allowances": allowances.where(has_images, empty_allowance)}
    # A comparison between people needs two of them.
    if not config.view_weight or not table.is_view.any() or has_images.sum() < 2:
        return PersonHead(tensors)
    return ConditionalPersonHead(tensors | fit_conditions(table, means, has_images, PersonHead(tensors), config))


def estimate_threshold(accept_rate: float) -> float:
    """Return the threshold of a `PersonHead` for `accept_rate`, the target acceptance rate of known faces.

    At the default rate it admits about 4% of strangers. Other rates shift it by the difference of normal quantiles.
    """
    quantile_shift = NormalDist().inv_cdf(accept_rate) - NormalDist().inv_cdf(DEFAULT_ACCEPT_RATE)
    return DEFAULT_THRESHOLD + SCORE_PER_Z * GENUINE_Z_STD * quantile_shift


def find_duplicate_identities(head: PersonHead) -> list[tuple[int, int]]:
    """Return the pairs of class indices of `head` that are as close as images of one person, the closest first."""
    distances = _compute_pair_distances(head.people.cpu(), head.allowances.cpu())
    z_scores = (distances - float(head.impostor_mean)) / float(head.impostor_std)
    pair_count = max(1, math.comb(len(distances), 2))
    # The normal distribution gives one chance pair below this in a hundred runs.
    limit = min(-DUPLICATE_MARGIN, NormalDist().inv_cdf(0.01 / pair_count))
    pairs = [(first, second) for first, second in (z_scores < limit).triu(1).nonzero().tolist()]
    return sorted(pairs, key=lambda pair: float(z_scores[pair]))


def _compute_class_statistics(
    table: FeatureTable, class_count: int, embedding_dim: int
) -> tuple[Tensor, Tensor, float]:
    """Return the class means, the class sizes, and the within-class variance summed over the embedding's columns."""
    # Each group of near-duplicates counts as one image.
    weights = 1 / table.groups.bincount()[table.groups]
    class_sizes = torch.zeros(class_count).index_add_(0, table.labels, weights)
    means = torch.zeros(class_count, table.features.shape[1])
    for chunk, features in table.iter_chunks():
        means.index_add_(0, table.labels[chunk], features * weights[chunk, None])
    means /= class_sizes.clamp(min=1e-6)[:, None]
    residuals = table.features[table.row_indices, :embedding_dim].float() - means[table.labels, :embedding_dim]
    degrees_of_freedom = float((class_sizes - 1).clamp(min=0).sum())
    return means, class_sizes, float(residuals.square().sum(dim=1) @ weights) / max(1.0, degrees_of_freedom)


def _compute_pair_distances(people: Tensor, allowances: Tensor) -> Tensor:
    """Return the expected distances (C, C) between single images of two people, with infinity on the diagonal."""
    return (
        (compute_distances(people, people, allowances).square() + allowances[:, None]).sqrt().fill_diagonal_(math.inf)
    )


def _fit_margins(
    people: Tensor, allowances: Tensor, has_images: Tensor, reference_features: Tensor
) -> dict[str, Tensor]:
    """Return the buffers of a `PersonHead` that standardize its distances and set its margins."""
    people, allowances = people[has_images], allowances[has_images]
    person_count = len(people)
    distances = compute_distances(reference_features, people, allowances)
    distances = distances[distances >= MIN_REFERENCE_DISTANCE * distances.median()]
    mean = float(distances.mean())
    std = max(1e-6, math.sqrt(float(distances.std()) * PRIOR_RELATIVE_STD * mean))
    kinship = 0.0
    pair_distances = _compute_pair_distances(people, allowances)
    neighbor_distances = pair_distances.amin(dim=1)
    if person_count > 1:
        # People who are far apart do not show that strangers are, so their distances can only lower the mean.
        own_weight = (person_count - 1) / (person_count - 2 + MEAN_PRIOR_COUNT)
        mean -= own_weight * max(0.0, mean - float(pair_distances[pair_distances.isfinite()].mean()))
        kinship = _estimate_kinship((neighbor_distances - mean) / std)
    unrelated_margin = ACCEPTANCE_MARGIN + ACCEPTANCE_MARGIN_SLOPE * math.log(person_count)
    crowding_margin = unrelated_margin - CROWDING_RANGE - CROWDING_PER_KINSHIP * kinship
    margins = torch.full((len(has_images),), unrelated_margin + MARGIN_PER_KINSHIP * kinship)
    margins[has_images] += CROWDING_WEIGHT * ((mean - neighbor_distances) / std - crowding_margin).clamp(min=0)
    return {
        "impostor_mean": torch.tensor(mean),
        "impostor_std": torch.tensor(std),
        "margins": margins,
        "crowding_limit": torch.tensor(-crowding_margin),
    }


def _estimate_kinship(neighbor_z_scores: Tensor) -> float:
    """Return 0 to `MAX_KINSHIP` for people whose nearest neighbors have the z-scores `neighbor_z_scores` (n,)."""
    person_count = len(neighbor_z_scores)
    # Blom's approximation of the expected minimum of n − 1 standard normal values.
    expected = NormalDist().inv_cdf(0.625 / (person_count - 0.75))
    shortfall = expected - float(neighbor_z_scores.clamp(min=MIN_NEIGHBOR_Z_SCORE).mean())
    shortfall -= KINSHIP_TOLERANCE / math.sqrt(person_count)
    weight = person_count / (person_count + KINSHIP_PRIOR_COUNT)
    return min(max(0.0, KINSHIP_GAIN * weight * shortfall), MAX_KINSHIP)
