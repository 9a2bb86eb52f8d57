"""The head that identifies people from the features of a face recognition network.

It compares faces in z-scores: standard deviations from the mean similarity of different people. These have the same
scale for every network and every imaging condition, so one threshold serves all.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from toughen.models.heads.prototype_head import ClosedFormHead, HeadOutput

# The `combined` score at which about 4% of strangers are accepted, and its change per unit of z-score.
DEFAULT_THRESHOLD, SCORE_PER_Z = 1.0, 0.1
# The penalty for each unit of z-score by which a second person is closer than `PersonHead.crowding_limit`.
CROWDING_WEIGHT = 0.5
# Puts z-scores on the scale of the other heads' logits.
_LOGIT_PER_Z = 0.3


class PersonHead(ClosedFormHead):
    """Assigns a face to the person with the nearest mean embedding, and penalizes a face that is near a second one.

    Attributes:
        people: The mean embedding of each person's real images (C, E). The first E features are the embedding.
        allowances: Added to the squared distances (C,), because the mean of many images is closer to every face than
            one image is.
        impostor_mean: The mean distance between different people.
        impostor_std: The standard deviation of that distance.
        margins: For each person, the z-score below 0 that a face must reach to be accepted (C,).
        crowding_limit: The z-score below which the second nearest person counts against the nearest.
    """

    people: Tensor
    allowances: Tensor
    impostor_mean: Tensor
    impostor_std: Tensor
    margins: Tensor
    crowding_limit: Tensor

    def compute_logits_and_scores(self, features: Tensor) -> HeadOutput:
        """Return the logits and the `knn`, `mahalanobis` and `combined` scores for `features` (B, feature count)."""
        distances = compute_distances(features, self.people, self.allowances)
        z_scores, mahalanobis_score = self._compute_z_scores(features, distances)
        nearest = z_scores.argmin(dim=1, keepdim=True)
        is_nearest = torch.arange(len(self.people), device=features.device) == nearest
        second_z_scores = torch.where(is_nearest, self.crowding_limit, z_scores).amin(dim=1)
        crowding = CROWDING_WEIGHT * (self.crowding_limit - second_z_scores)
        excess = (z_scores + self.margins).gather(1, nearest)[:, 0] + crowding
        scores = {
            "knn": distances.amin(dim=1),
            "mahalanobis": mahalanobis_score,
            "combined": DEFAULT_THRESHOLD + SCORE_PER_Z * excess,
        }
        return HeadOutput(-_LOGIT_PER_Z * z_scores, scores)

    def _compute_z_scores(self, features: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
        """Return the z-scores (B, C) and the `mahalanobis` score (B,)."""
        return (distances - self.impostor_mean) / self.impostor_std, (distances.amin(dim=1) / self.impostor_mean) ** 2


class ConditionalPersonHead(PersonHead):
    """A person head that also compares an occluded, dark or turned face with renders in the same condition.

    The conditions are K clusters of the changes that rendering made to the features. The comparison is a cosine, in a
    space that whitens those changes. Its weight grows with a linear gate's estimate of how far the face has changed.

    Attributes:
        gate: The gate's weights (D,). Its output is clipped to 0..1.
        gate_bias: The gate's bias.
        condition_weights: The weights (D, K) of a linear classifier of the condition.
        condition_biases: That classifier's biases (K,).
        whitening: The projection (D, D) into the whitened space.
        condition_centers: The mean of the people in each condition, in the whitened space (K, D).
        prototypes: The unit vector from that center to each person (K, C, D).
        impostor_statistics: For renders in each condition against other people, the shift of the z-score, the
            standard deviation of the cosine, and the correlation of the distance with the negative cosine (K, 3).
        cosine_weight: The weight of the cosine when the gate's output is 1.
    """

    gate: Tensor
    gate_bias: Tensor
    condition_weights: Tensor
    condition_biases: Tensor
    whitening: Tensor
    condition_centers: Tensor
    prototypes: Tensor
    impostor_statistics: Tensor
    cosine_weight: Tensor

    def _compute_z_scores(self, features: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
        distance_z_scores, _ = super()._compute_z_scores(features, distances)
        memberships = (features @ self.condition_weights + self.condition_biases).softmax(dim=1)
        cosines = compute_cosines(features @ self.whitening, memberships, self.condition_centers, self.prototypes)
        shift, cosine_std, correlation = (memberships @ self.impostor_statistics)[:, :, None].unbind(1)
        gate_output = (features @ self.gate + self.gate_bias).clamp(0, 1)[:, None]
        weight = gate_output * self.cosine_weight
        fused = (1 - weight) * (distance_z_scores - gate_output * shift) - weight * cosines / cosine_std
        fused_variance = 1 - 2 * weight * (1 - weight) * (1 - correlation)
        return fused / fused_variance.sqrt(), 2 * (1 - cosines.amax(dim=1))


def compute_distances(features: Tensor, people: Tensor, allowances: Tensor) -> Tensor:
    """Return the distances (B, C) from the embeddings in `features` to `people`, with their `allowances` added."""
    embeddings = features[:, : people.shape[1]]
    squared_norms = embeddings.square().sum(dim=1, keepdim=True) + people.square().sum(dim=1)
    return (squared_norms - 2 * embeddings @ people.T + allowances).clamp(min=1e-12).sqrt()


def compute_cosines(whitened: Tensor, memberships: Tensor, centers: Tensor, prototypes: Tensor) -> Tensor:
    """Compare faces with each person's prototypes.

    Args:
        whitened: The faces in the whitened space (B, D).
        memberships: The probability of each condition (B, K).
        centers: The center of each condition (K, D).
        prototypes: Unit vectors (K, C, D).

    Returns:
        The cosines (B, C), averaged over the conditions with the weights `memberships`.
    """
    directions = normalize(whitened - memberships @ centers)
    cosines = (directions @ prototypes.flatten(0, 1).T).unflatten(1, tuple(prototypes.shape[:2]))
    return (memberships[:, :, None] * cosines).sum(dim=1)
