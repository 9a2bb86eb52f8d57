"""The person head that runs of format 2 store. It is only loaded, never fitted."""

from torch import Tensor
from torch.nn.functional import normalize

from toughen.models.backbones.dlib_resnet import FACE_EMBEDDING_DIM
from toughen.models.heads.prototype_head import HeadOutput, PrototypeHead

# At this estimated squared displacement of the embedding, the logits come from the whitened cosines alone.
_FULL_DISPLACEMENT = 0.08
# Puts cosines on the scale of squared distances.
_COSINE_WEIGHT = 0.6
# Puts both on the scale of the other heads' logits.
_LOGIT_SCALE = 3.4


class LegacyPersonHead(PrototypeHead):
    """Classifies a clear face by embedding distance, and an occluded or dark face by a metric fitted to renders.

    A linear gate, fitted to renders, estimates how far occlusion, lighting and pose have displaced the embedding. The
    larger the displacement, the more weight goes to the cosine to `means`, in a space that whitens those changes.

    Attributes:
        people: The mean embedding of each person's real images, (class count, 128).
        allowances: A correction (class count,) that is added to the squared distances, because the mean of many
            images is closer to every face than one image is.
        gate: The gate's weights (feature count,).
        gate_bias: The gate's bias.
    """

    people: Tensor
    allowances: Tensor
    gate: Tensor
    gate_bias: Tensor

    def compute_logits_and_scores(self, features: Tensor) -> HeadOutput:
        """Return the logits and the `knn`, `mahalanobis` and `combined` scores for `features` (B, feature count)."""
        embeddings = features[:, :FACE_EMBEDDING_DIM]
        squared_norms = embeddings.square().sum(dim=1, keepdim=True) + self.people.square().sum(dim=1)
        squared_distances = (squared_norms - 2 * embeddings @ self.people.T + self.allowances).clamp(min=1e-12)
        cosines = normalize((features - self.centre) @ self.whitening) @ self.means.T
        gate_weights = ((features @ self.gate + self.gate_bias) / _FULL_DISPLACEMENT).clamp(0, 1)[:, None]
        logits = _LOGIT_SCALE * (gate_weights * _COSINE_WEIGHT * cosines - (1 - gate_weights) * squared_distances)
        scores = {
            "knn": squared_distances.amin(dim=1).sqrt(),
            "mahalanobis": 2 * (1 - cosines.amax(dim=1)),
            # An unknown person is about equally far from every class with and without a mask, so one threshold on this
            # distance serves both cases.
            "combined": squared_distances.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0].sqrt(),
        }
        return HeadOutput(logits, scores)
