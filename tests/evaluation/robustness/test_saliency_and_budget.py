"""Grad-CAM and the FLOP budget, on convolutional networks and transformers."""

import functools

import pytest
import skimage.data
import torch
from small_transformers import IMAGE_SIZE, build_swin, build_vit
from torch import nn

import toughen
from toughen.evaluation.robustness import attacks, budget, saliency
from toughen.models.classifier import Classifier
from toughen.models.registry import create_backbone
from toughen.ood.model_adapter import run_in_eval_mode
from toughen.runtime.image_tensors import Preprocessing
from toughen.training.presets import DINOV2_SMALL


def make_square_images(top, left, color):
    images = 0.5 + 0.05 * torch.randn(4, 3, IMAGE_SIZE, IMAGE_SIZE)
    images[:, :, top : top + 32, left : left + 32] = torch.tensor(color).view(3, 1, 1)
    return images


def compute_heatmaps(model, images):
    with run_in_eval_mode(model) as forward:
        return saliency.compute_grad_cam(model, forward, images)


@pytest.fixture(scope="module")
def default_backbone():
    return create_backbone(DINOV2_SMALL, 112, pretrained=True, frozen=True)


def test_grad_cam_localizes_the_predicted_class():
    model = nn.Sequential(nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images = torch.zeros(1, 3, 16, 16)
    images[0, 0, :4, :4], images[0, 1, 12:, 12:] = 1, 0.5
    heatmaps = saliency.compute_grad_cam(model, model, images)
    assert heatmaps[0, :3, :3].min() == 1
    assert heatmaps[0, 6:].max() == 0
    assert saliency.compute_spread(heatmaps) < 0.05
    assert saliency.compute_agreement(heatmaps, heatmaps) == pytest.approx(1)


@pytest.mark.parametrize("build_model", [build_vit, lambda: build_vit(global_pool="avg", reg_tokens=4), build_swin])
def test_grad_cam_of_a_transformer_localizes_a_colored_square(build_model):
    model = build_model()
    head, red, blue = model.get_classifier(), (1.0, 0, 0), (0, 0, 1.0)
    with torch.no_grad():
        examples = torch.cat([make_square_images(0, 0, color) for color in (red, blue, (0.5, 0.5, 0.5))])
        means = model.forward_head(model.forward_features(examples), pre_logits=True).unflatten(0, (3, -1)).mean(dim=1)
        head.weight.copy_(means[:2] - means[2])
        head.bias.copy_(-head.weight @ means[2])
    for top, left, color in (0, 32, red), (32, 0, blue):
        heatmaps = compute_heatmaps(model, make_square_images(top, left, color))
        assert heatmaps[:, top : top + 32, left : left + 32].sum() > 0.6 * heatmaps.sum() > 0


@pytest.mark.parametrize("block_count", [1, 3], ids=["class token", "class and patch tokens"])
def test_grad_cam_of_the_default_backbone_localizes_a_cat(default_backbone, block_count):
    cat, gravel = (
        Preprocessing(size)(torch.from_numpy(pixels).expand(*pixels.shape[:2], 3).permute(2, 0, 1)) / 255
        for pixels, size in ((skimage.data.chelsea(), 56), (skimage.data.gravel()[..., None], 112))
    )
    head, feature_count = nn.Linear(default_backbone.feature_dim, 2, bias=False), 384 * block_count
    with torch.no_grad():
        head.weight.zero_()[0, :feature_count] = default_backbone.extract_features(cat[None])[0, :feature_count]
    images = gravel.repeat(2, 1, 1, 1)
    images[0, :, :56, 56:], images[1, :, 56:, :56] = cat, cat
    heatmaps = compute_heatmaps(Classifier(default_backbone, head, ["cat", "other"], Preprocessing(112)), images)
    assert heatmaps[0, :56, 56:].sum() > 0.7 * heatmaps[0].sum() > 0
    assert heatmaps[1, 56:, :56].sum() > 0.7 * heatmaps[1].sum() > 0


def test_budget_counts_the_flops_of_the_default_backbone(default_backbone):
    model = Classifier(default_backbone, nn.Linear(default_backbone.feature_dim, 2), ["a", "b"], Preprocessing(112))
    with run_in_eval_mode(model) as forward:
        flops = budget.count_flops(forward, torch.zeros(1, 3, 112, 112), has_gradients=True)
    assert flops == pytest.approx(2 * 65 * 21.3e6, rel=0.1)  # Two per token and weight.
    image_shape = torch.Size([224, 224])
    assert budget.compute_sample_counts(image_shape, 4 * flops, on_gpu=False, with_faces=False).default < 40
    assert budget.compute_sample_counts(image_shape, 4 * flops, on_gpu=True, with_faces=False).default == 60


def test_audit_of_the_default_backbone_includes_attacks_and_saliency(monkeypatch):
    monkeypatch.setattr(budget, "CPU_FLOP_BUDGET", 0)
    monkeypatch.setattr(budget, "MIN_IMAGES_PER_CELL", 1)
    monkeypatch.setattr(attacks, "run_pgd", functools.partial(attacks.run_pgd, steps=1))
    backbone = create_backbone(DINOV2_SMALL, 56, pretrained=True, frozen=True)
    model = Classifier(backbone, nn.Linear(backbone.feature_dim, 3), ["blue", "green", "red"], Preprocessing(16))
    metrics = toughen.evaluate(model, [(torch.rand(3, 3, 16, 16), torch.arange(3))], audit=True)
    assert metrics["adversarial"]["count"] == metrics["corruptions"]["count"] == 1
    assert 0 < metrics["saliency"]["spread"] < 0.5
