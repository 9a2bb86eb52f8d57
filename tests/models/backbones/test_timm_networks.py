import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from samples import write_classes

import toughen
from toughen.models.backbones.timm_networks import _find_local_weights, resolve_timm_source
from toughen.models.registry import create_backbone, get_backbone_spec
from toughen.training.presets import DINOV2_SMALL


def test_last_pixel_affects_features_if_patch_size_does_not_divide_input_size():
    backbone, images = create_backbone("test_vit", 40), torch.rand(1, 3, 40, 40, requires_grad=True)
    backbone.extract_features(images)[0, 0].backward()
    assert images.grad[..., -1, -1].abs().sum() > 0


def test_hub_name_gives_the_same_backbone_as_timm_name():
    timm_backbone = create_backbone(DINOV2_SMALL, 28, pretrained=True, frozen=True)
    hub_backbone = create_backbone(f"hf-hub:timm/{DINOV2_SMALL}", 28, pretrained=True, frozen=True)
    images = torch.rand(1, 3, 28, 28)
    assert torch.equal(timm_backbone.extract_features(images), hub_backbone.extract_features(images))


def test_weights_are_read_from_toughen_models(tmp_path, monkeypatch):
    network = timm.create_model("test_resnet")
    model_directory = tmp_path / "nested" / "test_resnet.r160_in1k"
    model_directory.mkdir(parents=True)
    timm.models._hub.save_for_hf(network, model_directory, safe_serialization=True)
    monkeypatch.setenv("TOUGHEN_MODELS", str(tmp_path))
    backbone = create_backbone("test_resnet", 64, pretrained=True)
    assert torch.equal(backbone.network.conv1[0].weight, network.conv1[0].weight)


@pytest.mark.parametrize(
    ("directory", "is_match"),
    [
        ("resnet50.a1_in1k", True),
        ("hub/models--timm--resnet50.a1_in1k/snapshots/abc", True),
        ("seresnet50.a1_in1k", False),
        ("hub/models--timm--seresnet50.a1_in1k/snapshots/abc", False),
    ],
)
def test_toughen_models_matches_whole_names(directory, is_match, tmp_path, monkeypatch):
    (tmp_path / directory).mkdir(parents=True)
    (tmp_path / directory / "model.safetensors").touch()
    monkeypatch.setenv("TOUGHEN_MODELS", str(tmp_path))
    assert bool(_find_local_weights(resolve_timm_source("resnet50"))) == is_match


def save_model(network, directory, **config_changes):
    """Save `network` as timm's hub repositories hold it: with a tag, and without notes or a license."""
    timm.models._hub.save_for_hf(network, directory, safe_serialization=True)
    config = json.loads((directory / "config.json").read_text())
    model_arguments = config.get("model_args", {})
    config["model_args"] = {name: model_arguments[name] for name in ("depth", "img_size") if name in model_arguments}
    for name in ("notes", "license"):
        config["pretrained_cfg"].pop(name, None)
    config["pretrained_cfg"] |= config_changes
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


@pytest.mark.parametrize(
    ("name", "recipe_arguments"),
    [
        ("vit_small_patch16_dinov3.lvd1689m", {"global_pool": "token"}),
        ("vit_base_patch32_clip_224.openai", {"act_layer": "quick_gelu"}),
        ("vit_base_patch32_clip_224.laion2b", {}),
    ],
)
def test_features_equal_those_of_the_original_network(name, recipe_arguments, tmp_path):
    network = timm.create_model(name, depth=1, img_size=64, **recipe_arguments).eval()
    backbone = create_backbone(save_model(network, tmp_path), 64, pretrained=True, frozen=True)
    network.reset_classifier(0)
    images = torch.rand(2, 3, 64, 64)
    expected = torch.nn.functional.normalize(network(backbone.normalize(images)))
    torch.testing.assert_close(backbone.extract_features(images)[:, : expected.shape[1]], expected)
    assert resolve_timm_source(name).get_arguments(64) == recipe_arguments | {"img_size": 64}


def test_frozen_run_follows_the_pretrained_config_and_names_the_license(tmp_path, caplog):
    network = timm.create_model("test_resnet", num_classes=0).eval()
    config = {"input_size": [3, 96, 96], "interpolation": "bicubic", "crop_pct": 1.0, "license": "cc-by-nc-4.0"}
    data = write_classes(tmp_path / "data", 2)
    for path in data.glob("*/*.png"):
        Image.open(path).resize((80, 80)).save(path)
    toughen.train(data, tmp_path / "run", "none", model=save_model(network, tmp_path, **config), task="photos")
    assert "cc-by-nc-4.0" in caplog.text
    classifier = toughen.load(tmp_path / "run")
    session = onnxruntime.InferenceSession(toughen.export(tmp_path / "run", tmp_path / "model.onnx"))
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config, model=network))
    for image_size in (70, 250):
        pixels = np.random.default_rng(0).integers(256, size=(image_size, image_size, 3), dtype=np.uint8)
        image = Image.fromarray(pixels)
        expected = torch.nn.functional.normalize(network(transform(image)[None]))
        activations = classifier.compute_activations(classifier.preprocessing(image)[None])
        torch.testing.assert_close(activations.features[:, : expected.shape[1]], expected)
        (logits,) = session.run(["logits"], {"images": pixels.transpose(2, 0, 1)[None]})
        assert logits == pytest.approx(activations.logits.numpy(), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "is_restricted", "is_non_commercial"),
    [
        (DINOV2_SMALL, False, False),
        ("resnet18.a1_in1k", False, False),
        ("convnextv2_atto.fcmae", True, True),
        ("vit_tiny_patch16_dinov3_qkvb.eupe_lvd1689m", True, True),
        ("vit_small_patch16_dinov3.lvd1689m", True, False),
    ],
)
def test_restrictive_licenses_are_recognized(name, is_restricted, is_non_commercial):
    restriction = get_backbone_spec(name).describe_license_restriction()
    assert (bool(restriction), "non-commercial" in (restriction or "")) == (is_restricted, is_non_commercial)
