import pytest
import torch
from samples import read_results, write_classes
from torch import nn

import toughen
from toughen import ToughenError
from toughen.models.backbones.backbone import ScratchBackbone
from toughen.models.registry import BACKBONE_SPECS, FACE_BACKBONE_NAME, BackboneSpec, create_backbone, get_backbone_spec
from toughen.training.recipes import RECIPES


def build_tiny_backbone(architecture):
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return ScratchBackbone(architecture, network, 8)


def test_one_constructor_and_one_registry_entry_add_a_backbone(tmp_path, monkeypatch):
    spec = BackboneSpec("tiny", build_tiny_backbone, default_size=20, has_fixed_size=True)
    monkeypatch.setitem(BACKBONE_SPECS, "tiny", spec)
    data_directory, run_directory = write_classes(tmp_path / "data", 5), tmp_path / "run"
    trained = toughen.train(data_directory, run_directory, "flip", model="tiny", steps=2, batch_size=4)
    settings = read_results(run_directory)["settings"]
    assert (settings["model"], settings["size"], settings["pretrained"]) == ("tiny", 20, False)
    images = torch.rand(2, 3, 20, 20)
    torch.testing.assert_close(toughen.load(run_directory)(images), trained(images))
    assert len(toughen.predict(run_directory, data_directory / "red")) == 5


def test_every_recipe_name_exists():
    assert {spec.recipe_name for spec in BACKBONE_SPECS.values()} <= {None, *RECIPES}


@pytest.mark.parametrize(
    ("model", "image_size", "expected_size"),
    [
        ("compact", 28, 28),
        ("compact", 500, 64),
        ("paper-resnet18-half", 500, 32),
        ("paper-cnn", 16, 120),
        ("resnet10t", 16, 64),
        ("resnet10t", 65, 112),
        ("resnet10t", 224, 224),
        ("test_vit", 16, 160),
        ("vit_small_patch14_dinov2", 16, 224),
    ],
)
def test_default_training_size(model, image_size, expected_size):
    assert get_backbone_spec(model).select_training_size(image_size) == expected_size


@pytest.mark.parametrize("model", [FACE_BACKBONE_NAME, "test_resnet", "vit_small_patch14_dinov2"])
def test_spec_lists_the_feature_blocks_of_its_frozen_backbone(model):
    assert tuple(create_backbone(model, 56, frozen=True).feature_blocks) == get_backbone_spec(model).feature_blocks


@pytest.mark.parametrize(
    ("model", "size", "frozen", "expected_shape"),
    [
        ("compact", 32, False, (128, 3, 3)),
        ("paper-resnet18-quarter", 32, False, (128, 4, 4)),
        ("paper-cnn", 120, False, (96, 4, 4)),
        ("resnet10t", 64, True, (512, 2, 2)),
        ("test_vit", 48, False, (64, 3, 3)),
        ("swin_tiny_patch4_window7_224", 64, False, (768, 2, 2)),
        ("vit_small_patch14_reg4_dinov2", 42, True, (384, 3, 3)),
        (FACE_BACKBONE_NAME, 150, True, (256, 2, 2)),
    ],
)
def test_forward_features_returns_the_spatial_map(model, size, frozen, expected_shape):
    backbone = create_backbone(model, size, frozen=frozen).eval()
    assert backbone.forward_features(torch.rand(1, 3, size, size)).shape == (1, *expected_shape)


def test_frozen_only_backbone_cannot_be_trained():
    with pytest.raises(ToughenError, match=FACE_BACKBONE_NAME):
        create_backbone(FACE_BACKBONE_NAME, 150)


def test_error_for_an_unknown_model_lists_the_registered_names():
    with pytest.raises(ToughenError, match="'compcat'") as error_info:
        get_backbone_spec("compcat")
    assert all(name in str(error_info.value) for name in BACKBONE_SPECS)
