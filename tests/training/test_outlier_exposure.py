"""The `unknowns` augmentation, which trains on rotated images as outliers."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import skimage.data
import torch
from PIL import Image
from samples import FAST_OPTIONS

import toughen
from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import list_splits
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.config import Augmentation
from toughen.synthesis.pipeline import SynthesisPipeline


def write_landscapes(root, count, seed):
    """Write images with a bright top and a bottom whose color is the class, so that orientation is learnable."""
    rng = np.random.default_rng(seed)
    for name, color in {"grass": (40, 140, 40), "sand": (170, 120, 50)}.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            is_sky = np.arange(16)[:, None, None] < rng.integers(5, 10)
            pixels = rng.normal(np.where(is_sky, (170, 200, 250), color), 15, (16, 16, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name / f"{index}.png")


def build_pipeline(directory, size, step=1):
    images = ImageSet.read(list_splits(directory)["train"][::step], Preprocessing(size), "Reading")
    return SynthesisPipeline(images, Augmentation.parse("unknowns"))


@pytest.fixture(scope="module")
def landscapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("landscapes")
    for seed, (split, count) in enumerate({"train": 50, "val": 150, "test": 300}.items()):
        write_landscapes(root / split, count, seed)
    toughen.train(root, root / "run", **FAST_OPTIONS | {"steps": 60})
    return root


def test_rotated_images_get_uniform_targets(landscapes):
    batch = build_pipeline(landscapes, 16)(torch.arange(100))
    is_rotated = torch.tensor(["turned" in origin for origin in batch.origins])
    assert 5 < is_rotated.sum() < 35
    assert (batch.targets[is_rotated] == 0.5).all()
    is_upright = batch.images[:, 2, 0].float().mean(dim=1) > 220
    assert torch.equal(is_upright, ~is_rotated)


def test_trained_network_meets_its_acceptance_rate_and_rejects_rotated_images(landscapes):
    metrics = toughen.evaluate(landscapes / "run", landscapes / "test")
    assert (metrics["score"], metrics["settings"]["augment"]) == ("combined", "unknowns")
    assert metrics["accepted"] == pytest.approx(0.95, abs=0.04)
    classifier, paths = toughen.load(landscapes / "run"), sorted((landscapes / "test" / "sand").iterdir())[:30]
    assert all(
        prediction["unknown"] for prediction in classifier.predict([toughen.read_image(path).flip(1) for path in paths])
    )


def test_onnx_model_rejects_the_same_images_as_predict(landscapes, tmp_path):
    run = shutil.copytree(landscapes / "run", tmp_path / "run")
    description = json.loads((run / "classifier.json").read_text())
    (run / "classifier.json").write_text(json.dumps(description | {"views": 3}))
    images = torch.stack([toughen.read_image(path) for path in sorted((landscapes / "test" / "sand").iterdir())[:40]])
    images[:10] = images[:10].flip(2)
    session = onnxruntime.InferenceSession(toughen.export(run, tmp_path / "model.onnx"))
    confidence, is_unknown = session.run(["confidence", "unknown"], {"images": images.numpy()})
    predictions = toughen.load(run).predict(images)
    assert is_unknown.tolist() == [prediction["unknown"] for prediction in predictions]
    assert 10 <= is_unknown.sum() < 30
    assert confidence == pytest.approx([prediction["confidence"] for prediction in predictions], abs=1e-3)


def test_textures_train_to_the_same_weights_as_without_unknowns(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("brick", "grass", "gravel", "immunohistochemistry", "cell"):
        texture = Image.fromarray(getattr(skimage.data, name)())
        (tmp_path / "data" / name).mkdir(parents=True)
        for index, (x, y) in enumerate(rng.integers(480, size=(100, 2)).tolist()):
            texture.crop((x, y, x + 32, y + 32)).save(tmp_path / "data" / name / f"{index}.png")
    baseline, with_outliers = (
        toughen.train(
            tmp_path / "data", tmp_path / augment, augment, **FAST_OPTIONS | {"size": 32, "steps": 3}, holdout=0
        )
        for augment in ("standard", "unknowns")
    )
    assert all(map(torch.equal, baseline.parameters(), with_outliers.parameters(), strict=True))


def test_cifar10_is_detected_as_oriented(real_data):
    assert build_pipeline(real_data / "cifar10", 32, step=50).generates_ood


def test_synth_rejects_the_unknowns_augmentation(landscapes, tmp_path):
    with pytest.raises(toughen.ToughenError, match=r"'unknowns'.*--augment"):
        toughen.synth(landscapes, tmp_path, "unknowns")
