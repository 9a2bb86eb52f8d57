import pytest
import torch

from toughen.models.registry import create_backbone, create_linear_head


@pytest.mark.parametrize(
    ("name", "size"),
    [("compact", 16), ("compact", 33), ("compact", 120), ("paper-cnn", 120), ("paper-cnn", 16), ("test_vit", 32)],
)
def test_backbone_accepts_its_configured_input_size(name, size):
    backbone = create_backbone(name, size)
    assert backbone.extract_features(torch.rand(2, 3, size, size)).shape == (2, backbone.feature_dim)


def test_paper_resnet_has_the_published_parameter_count():
    backbone = create_backbone("paper-resnet18", 32)
    parameters = [*backbone.parameters(), *create_linear_head(backbone, 10).parameters()]
    assert sum(parameter.numel() for parameter in parameters) == 11_173_962
