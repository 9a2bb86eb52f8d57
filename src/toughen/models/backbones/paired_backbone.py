"""The backbone of a run whose classes are people and other things."""

import torch
from torch import Tensor, nn

from toughen.models.backbones.frozen_backbone import FrozenBackbone

GENERAL_BLOCK = "general"


class PairedBackbone(FrozenBackbone):
    """The features of a face network, followed by those of a general network as the block `GENERAL_BLOCK`.

    Args:
        face: The face network, which gives this backbone its architecture.
        general: The general network.
    """

    network: nn.ModuleDict

    def __init__(self, face: FrozenBackbone, general: FrozenBackbone) -> None:
        network = nn.ModuleDict({"face": face, "general": general})
        super().__init__(face.architecture, network, 0, (0, 0, 0), (1.0, 1.0, 1.0))
        self.feature_blocks = {**face.feature_blocks, GENERAL_BLOCK: general.feature_dim}
        self.feature_dim = face.feature_dim + general.feature_dim

    @property
    def members(self) -> tuple[FrozenBackbone, FrozenBackbone]:
        """The face network and the general network."""
        return self.network["face"], self.network["general"]  # type: ignore[return-value]

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the features (B, feature_dim) of `images`, floats (B, 3, H, W) in 0..1."""
        return torch.cat([member.extract_features(images) for member in self.members], dim=1)

    def forward_features(self, images: Tensor) -> Tensor | None:
        """Return the face network's last map for `images`, floats (B, 3, H, W) in 0..1."""
        return self.members[0].forward_features(images)
