"""A few misfiled images must not move the unknown threshold."""

from types import SimpleNamespace

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from samples import FROZEN_OPTIONS, TEXTURES, read_results, write_patches, write_video

import toughen
from toughen.ood.calibration import HeldOutPredictions
from toughen.training.thresholds import ThresholdPolicy


def compute_threshold(scores, is_misclassified=None, accept=0.95, policy=None, groups=None):
    count = len(scores)
    predictions = torch.zeros(count) if is_misclassified is None else torch.as_tensor(is_misclassified)
    samples = HeldOutPredictions(
        logits=torch.nn.functional.one_hot(predictions.long(), 2).float(),
        scores={"combined": torch.as_tensor(scores)},
        labels=torch.zeros(count, dtype=torch.int64),
        groups=torch.arange(count) if groups is None else torch.as_tensor(groups),
        digests=torch.arange(count),
        is_val=torch.zeros(count, dtype=torch.bool),
        is_rejected=torch.zeros(count, dtype=torch.bool),
    )
    classifier = SimpleNamespace(head=None, score="combined", temperature=1.0, set_temperature=lambda _: None)
    assert (policy or ThresholdPolicy(0.95)).apply(classifier, samples, accept)
    return classifier.threshold


@pytest.mark.parametrize(("count", "outlier_count"), [(16, 1), (30, 1), (30, 3), (100, 8)])
@pytest.mark.parametrize("are_misclassified", [False, True])
def test_outliers_do_not_determine_the_threshold(count, outlier_count, are_misclassified):
    rng = np.random.default_rng(0)
    is_outlier = np.arange(count) < outlier_count
    thresholds = [
        compute_threshold(rng.normal(size=count) + 8 * is_outlier, is_outlier & are_misclassified) for _ in range(20)
    ]
    assert max(thresholds) < 4


@pytest.mark.parametrize("are_misclassified", [False, True])
def test_frames_of_a_misfiled_video_do_not_determine_the_threshold(are_misclassified):
    rng = np.random.default_rng(0)
    groups = np.minimum(np.arange(30 + 32), 30)
    is_frame = groups == 30
    for _ in range(20):
        scores = np.where(is_frame, rng.normal(8, 0.3, len(groups)), rng.normal(size=len(groups)))
        assert compute_threshold(scores, is_frame & are_misclassified, groups=groups) < 4


@pytest.mark.parametrize("count", [10, 30, 300])
@pytest.mark.parametrize("distribution", ["normal", "gumbel"])
def test_clean_scores_keep_the_acceptance_rate(count, distribution):
    sample = getattr(np.random.default_rng(0), distribution)
    test_scores = sample(size=5000)
    rates = [np.mean(test_scores <= compute_threshold(sample(size=count))) for _ in range(60)]
    assert 0.9 < np.mean(rates) < 0.98


@pytest.mark.parametrize("policy", [ThresholdPolicy(0.95), ThresholdPolicy(0.95, 1.0, 1.0, 1.2)])
def test_a_lower_rate_never_raises_the_threshold(policy):
    scores = np.append(np.random.default_rng(0).normal(size=24), [6, 9])
    rates = np.linspace(0.5, 0.9999, 30)
    thresholds = [compute_threshold(scores, scores > 7, rate, policy) for rate in rates]
    assert thresholds == sorted(thresholds)
    assert thresholds[0] < thresholds[-1]


def test_images_without_a_required_face_do_not_set_the_threshold():
    indices = torch.arange(10)
    held_out = HeldOutPredictions(torch.zeros(10, 2), {}, indices % 2, indices, indices, indices >= 0, indices < 3)
    assert ThresholdPolicy(0.95).select_samples(held_out).digests.tolist() == list(range(3, 10))


def make_unrelated_images(count):
    rng = np.random.default_rng(0)
    sources = [Image.fromarray(getattr(skimage.data, name)()) for name in ("astronaut", "coffee", "chelsea", "rocket")]
    offsets = rng.integers(0, 100, (count, 2)).tolist()
    return [sources[index % 4].crop((x, y, x + 200, y + 200)) for index, (x, y) in enumerate(offsets)]


@pytest.mark.parametrize("location", ["train", "val", "calibrate", "update"])
def test_an_unrelated_image_in_a_class_is_named_and_unknowns_stay_rejected(tmp_path, caplog, location):
    data, run = tmp_path / "data", tmp_path / "run"
    *unrelated, misfiled = make_unrelated_images(41)
    write_patches(data / "train", TEXTURES, 10)
    directory = {"val": data / "val", "calibrate": tmp_path / "val"}.get(location)
    if directory:
        write_patches(directory, TEXTURES, 6, seed=10)
    if location in ("calibrate", "update"):
        toughen.train(data, run, "none", **FROZEN_OPTIONS)
    misfiled.save((directory or data / "train") / "brick" / "misfiled.png")
    if location == "calibrate":
        toughen.calibrate(run, val=directory)
    else:
        toughen.train(data, run, "none", update=location == "update", **FROZEN_OPTIONS)
        assert any(remark["path"].endswith("misfiled.png") for remark in read_results(run)["remarks"])
    assert "misfiled.png" in caplog.text
    classifier = toughen.load(run)
    assert sum(not row["unknown"] for row in classifier.predict(unrelated)) <= 4
    known = classifier.predict(write_patches(tmp_path / "test", TEXTURES, 10, seed=20))
    assert sum(row["unknown"] for row in known) <= 4


def test_an_unrelated_video_in_a_class_is_named_and_unknowns_stay_rejected(tmp_path, caplog):
    data = write_patches(tmp_path / "data", TEXTURES, 10)
    # Bricks resemble each other, and become one group if the frames count towards the size of their class.
    frames = [skimage.data.astronaut()[:200, 4 * index : 4 * index + 200] for index in range(32)]
    write_video(data / "brick" / "misfiled.mp4", frames)
    classifier = toughen.train(data, tmp_path / "run", "none", **FROZEN_OPTIONS)
    assert "misfiled.mp4" in caplog.text
    assert sum(not row["unknown"] for row in classifier.predict(make_unrelated_images(40))) <= 4
    known = classifier.predict(write_patches(tmp_path / "test", TEXTURES, 10, seed=20))
    assert sum(row["unknown"] for row in known) <= 4
