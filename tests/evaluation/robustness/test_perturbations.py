"""Corruptions, attacks and frequency perturbations."""

import pytest
import skimage.data
import torch
from torch import nn

import toughen
from toughen.evaluation.robustness import attacks, probes
from toughen.evaluation.robustness.corruptions import CORRUPTIONS, SEVERITIES, corrupt_images


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize("shape", [(32, 32), (97, 131)])
def test_corruption_increases_with_severity_and_is_deterministic(name, shape):
    image = torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)[None]
    images = nn.functional.interpolate(image, shape, mode="bilinear", antialias=True).repeat(6, 1, 1, 1)
    originals = images.clone()
    outputs = [corrupt_images(images, name, severity, seed=1) for severity in SEVERITIES]
    rms_errors = [(output.float() - images).square().mean().sqrt() for output in outputs]
    assert 0.3 < rms_errors[0] < rms_errors[2] < rms_errors[4] < 110
    assert (outputs[0].shape, outputs[0].dtype) == (images.shape, torch.uint8)
    assert torch.equal(corrupt_images(images, name, 5, seed=1), outputs[4])
    assert torch.equal(images, originals)


@pytest.mark.parametrize("name", ["defocus blur", "motion blur", "zoom blur", "glass blur"])
def test_blur_preserves_the_centroid(name):
    images = torch.zeros(40, 3, 33, 33, dtype=torch.uint8)
    images[..., 14:19, 14:19] = 255
    intensity = corrupt_images(images, name, 5).float().mean(dim=(0, 1))
    for profile in (intensity.sum(0), intensity.sum(1)):
        assert profile @ torch.arange(33.0) / profile.sum() == pytest.approx(16, abs=0.15)


def test_attacks_match_torchattacks():
    torchattacks = pytest.importorskip("torchattacks")
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 5)).double().eval()
    images, labels = torch.rand(20, 3, 8, 8).double(), torch.randint(5, (20,))
    assert torch.allclose(attacks.run_fgsm(model, images, labels, 0.03), torchattacks.FGSM(model, 0.03)(images, labels))
    expected = torchattacks.PGD(model, 0.04, 0.01, steps=10, random_start=False)(images, labels)
    assert torch.allclose(attacks.run_pgd(model, images, labels, 0.04, random_start=False), expected)


def test_pgd_stays_in_bounds_and_succeeds_on_a_saturated_softmax():
    def compute_large_logits(images):
        return 1e4 * torch.stack([images.mean(dim=(1, 2, 3)), torch.full((len(images),), 0.47)], dim=1)

    images = torch.rand(8, 3, 16, 16)
    adversarial = attacks.run_pgd(compute_large_logits, images, torch.zeros(8).long(), 0.1)
    assert (adversarial - images).abs().max() <= 0.1 + 1e-6
    assert adversarial.min() >= 0
    assert compute_large_logits(adversarial).argmax(dim=1).all()


def test_frequency_bands_match_low_pass_and_sum_to_the_input():
    images = 0.4 + 0.2 * torch.rand(2, 3, 17, 12)
    low_band = probes.filter_frequency_band(images, 3, low_pass=True)
    high_band = probes.filter_frequency_band(images, 3, low_pass=False)
    assert torch.allclose(low_band, toughen.functional.low_pass(images, 3), atol=1e-5)
    assert torch.allclose(low_band + high_band - images.mean(dim=(2, 3), keepdim=True), images, atol=1e-5)


def test_fourier_wave_has_a_single_frequency():
    images = 0.4 + 0.2 * torch.rand(2, 3, 17, 12)
    spectrum = torch.fft.fft2(probes.add_fourier_wave(images, 2, -3) - images)[0, 0].abs()
    assert (spectrum > 0.01).nonzero().tolist() == [[2, 9], [15, 3]]
