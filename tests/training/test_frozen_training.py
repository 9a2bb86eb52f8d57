"""Training a head on the pretrained default backbone."""

import pickle
import shutil

import numpy as np
import pytest
import skimage.data
import timm
import torch
from PIL import Image
from safetensors.numpy import load_file
from samples import FROZEN_OPTIONS, TEXTURES, read_files, read_results, run_with_torchrun, write_patches
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import toughen
from toughen import ToughenError
from toughen.models.backbones.dinov2 import Dinov2Backbone
from toughen.models.backbones.siglip2 import Siglip2Backbone
from toughen.training import feature_extraction
from toughen.training.presets import DINOV2_SMALL

VIEWS_PER_IMAGE = 4


@pytest.fixture(scope="module")
def textures(tmp_path_factory):
    root = write_patches(tmp_path_factory.mktemp("textures") / "data", TEXTURES, 8)
    toughen.train(root, root.with_name("run"), **FROZEN_OPTIONS)
    return root, root.with_name("run")


@pytest.fixture
def batch_sizes(monkeypatch):
    """The index of images in each call of the backbone."""
    counts, extract_features = [], Dinov2Backbone.extract_features
    monkeypatch.setattr(
        Dinov2Backbone, "extract_features", lambda self, x: counts.append(len(x)) or extract_features(self, x)
    )
    return counts


def test_defaults_beat_a_linear_probe_on_handwritten_digits(tmp_path):
    digits, splits = load_digits(), {"train": slice(4), "test": slice(100, 112)}
    for split, indices in splits.items():
        for label in range(10):
            (directory := tmp_path / "data" / split / str(label)).mkdir(parents=True)
            for index, image in enumerate(digits.images[digits.target == label][indices]):
                Image.fromarray((image * 15).astype(np.uint8)).resize((20, 20)).save(directory / f"{index}.png")
    toughen.train(tmp_path / "data", tmp_path / "run")

    network = timm.create_model(DINOV2_SMALL, pretrained=True, img_size=140).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    def extract_features_and_labels(split):
        paths = sorted((tmp_path / "data" / split).glob("*/*"))
        images = torch.stack([toughen.read_image(Image.open(path).resize((140, 140))) for path in paths])
        with torch.no_grad():
            features = torch.nn.functional.normalize(network((images / 255 - mean) / std))
        return features.numpy(), [path.parent.name for path in paths]

    probe = (
        LogisticRegression(alpha=0.01)
        .fit(*extract_features_and_labels("train"))
        .score(*extract_features_and_labels("test"))
    )
    assert read_results(tmp_path / "run")["accuracy"] > probe > 0.4


def test_every_image_is_cross_validated_and_choices_are_recorded(textures):
    metrics = read_results(textures[1])
    assert (metrics["count"], metrics["settings"]["training_images"]) == (24, 24)
    assert metrics["accuracy"] > 0.9
    assert "like the training ones" in metrics["verdict"]
    assert [choice.split()[0] for choice in metrics["choices"]] == ["Backbone:", "Features", "Head:"]


def test_quantized_features_match_torch_and_are_independent_of_the_batch(textures):
    classifier = toughen.load(textures[1])
    images = torch.stack([classifier.preprocessing(path) for path in sorted(textures[0].glob("*/00[01].png"))]) / 255
    quantized = classifier.backbone.extract_features(images)
    reference = classifier.backbone.extract_features(images.clone().requires_grad_())
    assert reference.requires_grad
    assert torch.cosine_similarity(quantized, reference).min() > 0.995
    assert torch.allclose(classifier.backbone.extract_features(images[2:3])[0], quantized[2], atol=1e-6)
    assert torch.equal(pickle.loads(pickle.dumps(classifier))(images), classifier(images))


@pytest.mark.parametrize(
    ("options", "backbone_class"), [(FROZEN_OPTIONS, Dinov2Backbone), ({"augment": "none"}, Siglip2Backbone)]
)
def test_one_image_per_class_rejects_unknowns_and_reports_no_accuracy(tmp_path, options, backbone_class):
    data_directory = write_patches(tmp_path / "data", TEXTURES, 1, image_size=96)
    classifier = toughen.train(data_directory, tmp_path / "run", **options)
    assert isinstance(classifier.backbone, backbone_class)
    assert "accuracy" not in read_results(tmp_path / "run")
    assert "no real estimate" in read_results(tmp_path / "run")["verdict"]
    known = classifier.predict(write_patches(tmp_path / "more", TEXTURES, 6, seed=1, image_size=96))
    unrelated = classifier.predict([Image.fromarray(getattr(skimage.data, name)()) for name in ("coffee", "chelsea")])
    assert np.mean([row["unknown"] for row in known]) < 0.15
    assert all(row["unknown"] for row in unrelated)


def test_color_shift_is_not_rejected_as_unknown(textures, tmp_path):
    images = [Image.open(path) for path in write_patches(tmp_path, TEXTURES, 8, seed=8).glob("*/*")]
    recolored = [Image.fromarray((np.asarray(image) * [0.88, 0.82, 0.74] + 15).astype(np.uint8)) for image in images]
    assert np.mean([row["unknown"] for row in toughen.load(textures[1]).predict(recolored)]) < 0.25


def test_update_embeds_only_new_images_and_equals_a_new_run(textures, tmp_path, batch_sizes):
    data, run = (shutil.copytree(directory, tmp_path / directory.name) for directory in textures)
    write_patches(data, ["gravel"], 8)
    shutil.rmtree(data / "brick")
    (data / "grass" / "000.png").rename(data / "gravel" / "moved.png")
    with pytest.raises(ToughenError, match=r"other images.*--update"):
        toughen.train(data, run, **FROZEN_OPTIONS)
    assert toughen.train(data, run, update=True).classes == ["grass", "gravel", "immunohistochemistry"]
    assert sum(batch_sizes) == 8 * (1 + VIEWS_PER_IMAGE)
    assert len(load_file(run / "features.safetensors")["keys"]) == 24 * (1 + VIEWS_PER_IMAGE)
    assert read_results(run)["suspects"][0] == {
        "path": str(data / "gravel/moved.png"),
        "label": "gravel",
        "suggested": "grass",
    }

    toughen.train(data, tmp_path / "new", **FROZEN_OPTIONS)
    assert read_files(run) == read_files(tmp_path / "new")
    with pytest.raises(ToughenError, match="seed 0, not 3"):
        toughen.train(data, run, update=True, seed=3)


def test_interrupted_run_resumes_from_cached_features_with_identical_files(
    textures, tmp_path, monkeypatch, batch_sizes
):
    save, saves = feature_extraction.save_tensors, []

    def save_and_interrupt(*arguments):
        save(*arguments)
        saves.append(sum(batch_sizes))
        if 24 < saves[-1] < 72 and "raised" not in saves:
            saves.append("raised")
            raise KeyboardInterrupt

    monkeypatch.setattr(feature_extraction, "SHARD_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(feature_extraction, "IMAGES_PER_THREAD", 1)
    monkeypatch.setattr(feature_extraction, "save_tensors", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        toughen.train(textures[0], tmp_path, **FROZEN_OPTIONS)
    toughen.train(textures[0], tmp_path, **FROZEN_OPTIONS)
    assert sum(batch_sizes) == 24 * (1 + VIEWS_PER_IMAGE)
    assert read_files(tmp_path) == read_files(textures[1])


def test_two_processes_share_the_embedding(textures, tmp_path):
    result = run_with_torchrun("train", textures[0], "--out", tmp_path, "--size", FROZEN_OPTIONS["size"])
    assert result.returncode == 0, result.stderr
    distributed, single = (load_file(run / "features.safetensors") for run in (tmp_path, textures[1]))
    np.testing.assert_allclose(distributed["features"], single["features"], atol=0.02)
    assert read_results(tmp_path)["count"] == 24


def test_variants_share_folds_and_image_features(textures, tmp_path, batch_sizes):
    metrics = toughen.compare(textures[0], tmp_path, ["none", "rfc"], **FROZEN_OPTIONS)
    assert [variant["count"] for variant in metrics["arms"].values()] == [24, 24]
    assert sum(batch_sizes) == 24 * (1 + VIEWS_PER_IMAGE)


def test_worker_processes_compute_the_same_features(textures, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_extraction, "get_worker_count", lambda _: 2)
    toughen.train(textures[0], tmp_path, **FROZEN_OPTIONS)
    assert read_files(tmp_path) == read_files(textures[1])
