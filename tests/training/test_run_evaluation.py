"""The metrics that `train` reports must hold for new images."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from samples import (
    COLORS,
    FAST_OPTIONS,
    FROZEN_OPTIONS,
    TEXTURES,
    make_smooth_noise,
    read_results,
    write_classes,
    write_images,
    write_patches,
)
from similar_images import draw_defect

import toughen
from toughen.training.head_fitting import FeatureTable, HeadConfig, fit_head
from toughen.training.model_selection import CrossValidator, select_head_config
from toughen.training.training_data import DUPLICATE_ACROSS_CLASSES


def write_random_classes(root, count, rng, frame_count=1):
    for name in "ab":
        (root / name).mkdir(parents=True)
        for burst_index in range(count):
            pixels = np.asarray(make_smooth_noise(rng))
            for frame in range(frame_count):
                noisy = rng.normal(pixels, 2).clip(0, 255).astype(np.uint8)
                Image.fromarray(noisy).save(root / name / f"{burst_index}_{frame}.jpg", quality=90)
    return root


@pytest.mark.parametrize("options", [FROZEN_OPTIONS, FAST_OPTIONS | {"holdout": 0.5}], ids=["frozen", "trained"])
def test_bursts_of_random_classes_score_at_chance_and_new_images_are_accepted(tmp_path, options):
    rng = np.random.default_rng(0)
    classifier = toughen.train(
        write_random_classes(tmp_path / "data", 16, rng, frame_count=3), tmp_path / "run", **options
    )
    results = read_results(tmp_path / "run")
    low, high = results["accuracy_interval"]
    assert low < 0.5
    assert f" {results['count'] // 3} " in results["verdict"]
    independent_width = 2 * 1.96 * (results["accuracy"] * (1 - results["accuracy"]) / results["count"]) ** 0.5
    assert high - low > 1.4 * independent_width, "The frames of a burst must count as one."
    assert (
        np.mean([row["unknown"] for row in classifier.predict(write_random_classes(tmp_path / "new", 30, rng))]) < 0.2
    )


def test_synth_outputs_of_one_source_form_one_group(tmp_path):
    toughen.synth(
        write_random_classes(tmp_path / "data", 10, np.random.default_rng(0)),
        tmp_path / "synthetic",
        "standard",
        count=40,
    )
    toughen.train(tmp_path / "synthetic", tmp_path / "run", **FROZEN_OPTIONS)
    low, high = read_results(tmp_path / "run")["accuracy_interval"]
    assert low < 0.5 < high


def test_copies_across_splits_and_classes_are_named(tmp_path):
    train = write_random_classes(tmp_path / "data" / "train", 6, np.random.default_rng(0))
    for split, name in (("test", "a"), ("val", "b")):
        (tmp_path / "data" / split / name).mkdir(parents=True)
        Image.open(train / name / "0_0.jpg").resize((40, 40)).save(tmp_path / "data" / split / name / "copy.png")
    shutil.copy(train / "a" / "1_0.jpg", train / "b" / "twin.jpg")
    toughen.train(tmp_path / "data", tmp_path / "run", **FAST_OPTIONS | {"steps": 2, "size": 32})
    remarks = {
        row["path"].removeprefix(f"{tmp_path}/data/"): row["text"] for row in read_results(tmp_path / "run")["remarks"]
    }
    assert remarks == {
        "test/a/copy.png": "in both train and test",
        "val/b/copy.png": "in both train and val",
        **dict.fromkeys(("train/a/1_0.jpg", "train/b/twin.jpg"), DUPLICATE_ACROSS_CLASSES),
    }
    assert read_results(tmp_path / "run")["verdict"].startswith("Too few images")
    assert toughen.evaluate(tmp_path / "run", tmp_path / "data")["remarks"][0]["text"] == "in both train and test"


def test_small_classes_are_included_in_the_accuracy(tmp_path):
    data, rng = write_patches(tmp_path / "data", TEXTURES[:2], 20), np.random.default_rng(0)
    for index in range(16):
        (data / f"rare{index % 8}").mkdir(exist_ok=True)
        make_smooth_noise(rng).save(data / f"rare{index % 8}" / f"{index}.png")
    toughen.train(data, tmp_path / "run", **FROZEN_OPTIONS)
    assert read_results(tmp_path / "run")["count"] == 56
    assert 40 / 56 - 0.05 < read_results(tmp_path / "run")["accuracy"] < 0.85


@pytest.mark.parametrize("options", [FROZEN_OPTIONS, FAST_OPTIONS], ids=["frozen", "trained"])
def test_more_val_images_recalibrate_without_training(tmp_path, options):
    write_classes(tmp_path / "data" / "train", 6), write_classes(tmp_path / "data" / "val", 2, seed=1)
    before, weights = (
        toughen.train(tmp_path / "data", tmp_path / "run", **options),
        tmp_path / "run" / "weights.safetensors",
    )
    modified_at = weights.stat().st_mtime_ns
    write_classes(tmp_path / "data" / "val", 20, seed=1)
    toughen.train(tmp_path / "data", tmp_path / "run", **options)
    assert toughen.load(tmp_path / "run").threshold != before.threshold
    assert (read_results(tmp_path / "run")["count"], weights.stat().st_mtime_ns) == (60, modified_at)
    assert 0.9 < read_results(tmp_path / "run")["accepted"] < 1


def test_run_with_test_split_rejects_unknowns_and_accepts_a_rare_class(tmp_path, unknown, monkeypatch):
    monkeypatch.setattr("toughen.training.network_training.REFERENCE_IMAGE_COUNT", 50)
    for (name, color), count in zip(COLORS.items(), (200, 200, 3), strict=True):
        write_images(tmp_path / "data" / "train" / name, color, count)
    write_classes(tmp_path / "data" / "test", 10, seed=1)
    classifier = toughen.train(tmp_path / "data", tmp_path / "run", "standard", **FAST_OPTIONS)
    assert len(classifier.references.class_gaussians.centres) == 3
    assert not all(row["unknown"] for row in classifier.predict(tmp_path / "data" / "train" / "red"))
    assert np.mean([row["unknown"] for row in classifier.predict(unknown)]) > 0.8


def test_nested_selection_is_unbiased_on_random_features():
    feature_blocks, selected_accuracies, nested_hits = dict.fromkeys("abcdefghijkl", 4), [], []
    candidates, rows = [HeadConfig({name: 1}) for name in feature_blocks], torch.arange(30)
    for _ in range(12):
        validator = CrossValidator(
            FeatureTable(torch.randn(30, 48), rows, rows % 2, rows, rows, rows, rows < 0), rows // 2 % 5, rows < 0
        )

        def fit(table, config):
            return fit_head(table, 2, feature_blocks, config)

        selection = select_head_config(validator, fit, candidates)
        selected_accuracies.append(selection.accuracies[selection.best_index])
        for fold, candidate_index in enumerate(selection.best_index_by_fold):
            indices, output = validator.predict(fit, candidates[candidate_index], validator.folds == fold)
            nested_hits += (output.logits.argmax(dim=1) == indices % 2).tolist()
    assert np.mean(nested_hits) < 0.57 < np.mean(selected_accuracies)


def test_exemplar_subsampling_preserves_accuracy(monkeypatch):
    rows, features = torch.arange(900), torch.randn(900, 3)
    labels = (features[:, 0] * features[:, 1] > 0).long()  # Each class lies in two opposite quadrants.
    monkeypatch.setattr("toughen.training.head_fitting.MAX_EXEMPLARS", 60)
    monkeypatch.setattr("toughen.training.head_fitting.ROWS_PER_CHUNK", 256)
    features = torch.cat([features, torch.full((900, 1), 2.0)], dim=1)  # Real features share a large mean.
    head = fit_head(
        FeatureTable(features, rows, labels, rows, rows, rows, rows < 0), 2, {"all": 4}, HeadConfig({"all": 1})
    )
    assert len(head.exemplars) == 60
    assert (head(features).argmax(dim=1) == labels).float().mean() > 0.9


def test_12_bit_images_are_scaled_equally_in_training_and_prediction(tmp_path):
    rng = np.random.default_rng(0)
    for name, level in {"dim": 150, "bright": 300}.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(6):
            Image.fromarray(rng.normal(level, 20, (16, 16)).astype(np.uint16)).save(
                tmp_path / "data" / name / f"{index}.tif"
            )
    toughen.train(tmp_path / "data", tmp_path / "run", **FAST_OPTIONS)
    classifier = toughen.load(tmp_path / "run")
    for name in ("dim", "bright"):
        assert classifier.predict(tmp_path / "data" / name / "0.tif")[0]["label"] == name


def test_photos_of_a_fixed_camera_are_all_scored_and_none_is_called_a_copy(tmp_path):
    rng = np.random.default_rng(0)
    for split in "train", "new":
        for index in range(20):
            directory = tmp_path / split / str(index % 2)
            directory.mkdir(parents=True, exist_ok=True)
            draw_defect(index % 2, rng).save(directory / f"{index}.png")
    toughen.train(tmp_path / "train", tmp_path / "run", "none", **FROZEN_OPTIONS)
    reported = read_results(tmp_path / "run")
    measured = toughen.evaluate(tmp_path / "run", tmp_path / "new")
    assert reported["count"] == 20
    assert reported["accuracy_interval"][0] <= measured["accuracy"] <= reported["accuracy_interval"][1]
    assert DUPLICATE_ACROSS_CLASSES not in [remark["text"] for remark in reported["remarks"]]
    assert measured["remarks"] == []
    assert toughen.calibrate(tmp_path / "run", val=tmp_path / "new")["count"] == 20
    shutil.rmtree(tmp_path / "new" / "1")
    assert toughen.calibrate(tmp_path / "run", val=tmp_path / "new")["count"] == 10


def test_threshold_from_bursts_of_textures_rejects_few_known_images(real_data, tmp_path):
    rng = np.random.default_rng(0)
    for directory in sorted((real_data / "steel" / "train").iterdir()):
        (tmp_path / "data" / directory.name).mkdir(parents=True)
        for path in sorted(directory.iterdir())[:5]:
            for frame in range(3):
                shift = rng.uniform(-4, 4, 2).tolist()
                image = Image.open(path).rotate(rng.uniform(-3, 3), Image.Resampling.BILINEAR, translate=shift)
                image.save(tmp_path / "data" / directory.name / f"{path.stem}-{frame}.png")
    toughen.train(tmp_path / "data", tmp_path / "run", **FROZEN_OPTIONS)
    assert 0.02 <= 1 - toughen.evaluate(tmp_path / "run", real_data / "steel" / "test")["accepted"] <= 0.12
