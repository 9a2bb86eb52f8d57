"""The head of a run whose classes are people and other things."""

import torch
from torch import Tensor

from toughen.models.heads.prototype_head import ClosedFormHead, HeadOutput, PrototypeHead

# Puts differences between the general head's scores on the scale of the person head's.
GENERAL_SCORE_SCALE = 0.35


class RoutingHead(ClosedFormHead):
    """A general head tells a face from each faceless class, and a person head then identifies the face.

    Args:
        tensors: The buffers by name.
        person: The head for the face network's features, with a logit for each person.
        general: The head for the general network's features, with a logit for each faceless class and a last for faces.

    Attributes:
        class_order: For each class, its index among the faceless classes followed by the people.
        score_offset: Added to the general head's scaled score, so that one threshold applies to both heads.
    """

    class_order: Tensor
    score_offset: Tensor

    def __init__(self, tensors: dict[str, Tensor], person: ClosedFormHead, general: PrototypeHead) -> None:
        super().__init__(tensors)
        self.person = person
        self.general = general

    def compute_logits_and_scores(self, features: Tensor) -> HeadOutput:
        """Return the logits, and the scores of the head that each image is routed to, for paired `features`."""
        face_dim = features.shape[1] - len(self.general.centre)
        person = self.person.compute_logits_and_scores(features[:, :face_dim])
        general = self.general.compute_logits_and_scores(features[:, face_dim:])
        faceless_logits, face_logits = general.logits[:, :-1], general.logits[:, -1:]
        person_logits = face_logits + person.logits - person.logits.amax(dim=1, keepdim=True)
        logits = torch.cat([faceless_logits, person_logits], dim=1).index_select(1, self.class_order)
        is_face = face_logits[:, 0] > faceless_logits.amax(dim=1)
        general_score = GENERAL_SCORE_SCALE * general.scores["combined"] + self.score_offset
        scores = {
            name: torch.where(is_face, values, general_score if name == "combined" else general.scores[name])
            for name, values in person.scores.items()
        }
        return HeadOutput(logits, scores)
