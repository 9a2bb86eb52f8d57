import pytest
import timm
import torch

from toughen.models.backbones.backbone import Architecture
from toughen.models.backbones.dinov2 import Dinov2


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
def test_outputs_match_timm(name):
    timm_network, network = timm.create_model(name, img_size=42).eval(), Dinov2(Architecture(name, 42))
    for parameter in timm_network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    network.load_timm(timm_network)
    images = torch.randn(2, 3, 42, 42)
    torch.testing.assert_close(network(images)[:, -1], timm_network.forward_features(images), atol=1e-4, rtol=1e-4)
