import pytest

from toughen.models.registry import create_backbone
from toughen.training.recipes import FINE_TUNING_RATES, select_fine_tuning_rate


@pytest.mark.parametrize(
    ("model", "normalization"),
    [("resnet10t", "batch norm"), ("test_vit", "layer norm"), ("convnext_atto", "layer norm"), ("test_nfnet", "other")],
)
def test_fine_tuning_rate_depends_on_normalization(model, normalization):
    assert select_fine_tuning_rate(create_backbone(model, 64)) == FINE_TUNING_RATES[normalization]
