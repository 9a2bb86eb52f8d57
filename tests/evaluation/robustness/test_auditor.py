import json
import logging
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from samples import FAST_OPTIONS, write_classes
from torch.utils.data import DataLoader, TensorDataset

import toughen
from toughen import ToughenError
from toughen.evaluation.intervals import estimate_rate
from toughen.evaluation.robustness import budget, cifar10c


@pytest.fixture(autouse=True)
def _limit_sample_counts(monkeypatch):
    monkeypatch.setattr(budget, "IMAGES_PER_CELL", 12)
    monkeypatch.setattr(budget, "MIN_SCALED_IMAGES_PER_CELL", 12)


def classify_by_brightness(images):
    """Predict class 1 for images whose mean is above 0.5."""
    margin = images.mean(dim=(1, 2, 3)) - 0.5
    return 200 * torch.stack([-margin, margin], dim=1)


def make_gray_batch(count=40):
    labels = torch.arange(count) % 2
    return (0.48 + 0.04 * labels).view(-1, 1, 1, 1).expand(-1, 3, 16, 16), labels


def test_audit_finds_the_sensitivities_of_a_brightness_classifier():
    loader = DataLoader(TensorDataset(*make_gray_batch()), 7, shuffle=True)
    metrics = toughen.evaluate(classify_by_brightness, loader, audit=True)
    corruption_accuracy, pgd_accuracy = metrics["corruptions"]["accuracy"], metrics["adversarial"]["accuracy"]["pgd"]
    assert metrics["accuracy"] == corruption_accuracy["defocus blur"]["5"] == 1
    assert corruption_accuracy["brightness"]["5"] < 0.9
    assert (pgd_accuracy["4/255"], pgd_accuracy["8/255"]) == (1, 0)
    assert "weather" in metrics["weaknesses"][0]
    assert "toughen.SynthDataset" in metrics["weaknesses"][0]
    low, high = metrics["corruptions"]["mean_error_interval"]
    assert low < metrics["corruptions"]["mean_error"] < high


def test_model_without_gradients_is_audited_without_attacks(caplog):
    def classify_through_numpy(images):
        return classify_by_brightness(torch.from_numpy(images.numpy()))

    metrics = toughen.evaluate(classify_through_numpy, iter([make_gray_batch()]), audit=True)
    assert "corruptions" in metrics
    assert "adversarial" not in metrics
    assert any(record.levelno == logging.WARNING and "Grad-CAM" in record.getMessage() for record in caplog.records)


def test_normalized_images_are_rejected():
    images, labels = make_gray_batch()
    with pytest.raises(ToughenError, match="Normalize"):
        toughen.evaluate(classify_by_brightness, [((images - 0.5) * 90, labels)], audit=True)


def test_audit_command_reports_errors_and_escapes_class_names(run, data, tmp_path, shell):
    test_directory = shutil.copytree(data / "test", tmp_path / "test")
    run_directory = shutil.copytree(run, tmp_path / "run")
    for index in range(12):
        (test_directory / "red" / f"{index:03}.png").rename(test_directory / "blue" / f"red{index}.png")
    (test_directory / "blue").rename(test_directory / "<b>")
    classifier_path = run_directory / "classifier.json"
    classifier_path.write_text(classifier_path.read_text().replace('"blue"', '"<b>"'))
    metrics = json.loads(shell("evaluate", run_directory, "--test", test_directory, "--audit", "--json").out)
    assert {"corruptions", "adversarial", "frequencies", "fourier", "saliency", "calibration"} <= metrics.keys()
    assert next(iter(metrics["classes"])) == "<b>"
    page = (run_directory / "report.html").read_text()
    assert page.count("<figcaption><b>&lt;b&gt; → red") == 12
    assert page.index("<h2>Weakest points") < page.index("<h2>Classes")


def test_compare_audits_faces_for_every_variant(portrait, tmp_path):
    for split in ("train", "test"):
        for name, mode in (("color", "RGB"), ("gray", "L")):
            (tmp_path / split / name).mkdir(parents=True)
            Image.open(portrait).convert(mode).rotate(len(split)).save(tmp_path / split / name / "0.png")
    options = FAST_OPTIONS | {"steps": 3, "crop": "face"}
    metrics = toughen.compare(tmp_path, tmp_path / "out", ["flip", "faces"], audit=True, **options)
    for variant_metrics in metrics["arms"].values():
        assert len(variant_metrics["pose"]["accuracy"]["0°"]) == 7
        assert {"light", "occlusion"} <= variant_metrics.keys()
    assert "agreement" in metrics["arms"]["faces"]["saliency"]


def test_cifar10c_is_indexed_by_severity_and_class_name(tmp_path):
    labels = np.tile(np.arange(10), 5)
    np.save(tmp_path / "labels.npy", labels)
    # An image's gray level equals its label, except at severity 5.
    levels = np.where(np.arange(50) < 40, labels, (labels + 1) % 10).astype(np.uint8)
    for name in cifar10c.CORRUPTION_NAMES:
        np.save(tmp_path / f"{name}.npy", np.broadcast_to(levels[:, None, None, None], (50, 32, 32, 3)))

    def classify_in_reverse_order(images):
        return -((255 * images.mean(dim=(1, 2, 3)))[:, None] - torch.arange(9, -1, -1)).abs()

    arguments = {"test": [make_gray_batch()], "classes": cifar10c.CLASS_NAMES[::-1], "cifar10_c": tmp_path}
    corruptions = toughen.evaluate(classify_in_reverse_order, **arguments)["corruptions"]
    assert corruptions["source"] == "CIFAR-10-C"
    assert list(corruptions["accuracy"]["fog"].values()) == [1, 1, 1, 1, 0]
    (tmp_path / "snow.npy").write_bytes(b"truncated")
    with pytest.raises(ToughenError, match=r"snow\.npy"):
        toughen.evaluate(classify_in_reverse_order, **arguments)


def test_expensive_model_gets_fewer_images_and_wider_intervals(monkeypatch):
    monkeypatch.setattr(budget, "MIN_IMAGES_PER_CELL", 2)
    monkeypatch.setattr(budget, "GRADIENT_COST", 1)
    monkeypatch.setattr(budget, "CPU_FLOP_BUDGET", 2 * 768 * 2 * 1000)  # 1,000 forward passes.
    model, batch_sizes = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 2)), []
    model.register_forward_hook(lambda _model, _images, logits: batch_sizes.append(len(logits)))
    corruptions = toughen.evaluate(model, [make_gray_batch()], audit=True)["corruptions"]
    assert 800 < sum(batch_sizes[batch_sizes.index(2) :]) <= 1000  # The audit's first batch has two images.
    assert corruptions["count"] == 6
    expected = estimate_rate([corruptions["accuracy"]["fog"]["1"]], 6)
    assert corruptions["accuracy_interval"]["fog"]["1"] == pytest.approx([expected.low, expected.high])


def test_audit_samples_one_image_per_near_duplicate_group(tmp_path):
    write_classes(tmp_path, 2)
    for path in list(tmp_path.rglob("*.png")):
        shutil.copy(path, path.with_stem(f"copy-{path.stem}"))
    metrics = toughen.evaluate(lambda images: images.detach().mean(dim=(2, 3)), tmp_path, size=16, audit=True)
    assert (metrics["count"], metrics["corruptions"]["count"], metrics["frequencies"]["count"]) == (12, 6, 6)
