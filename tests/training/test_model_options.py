"""`--model`, `--freeze`, `--lr`, `--batch-size` and `--device`."""

import json
import shutil
import subprocess
import sys

import pytest
import timm
import torch
from samples import FAST_OPTIONS, TEXTURES, read_results, run_command, write_classes, write_patches

import toughen
from toughen import ToughenError
from toughen.runtime import distributed
from toughen.training.options import TrainOptions
from toughen.training.presets import DINOV2_SMALL


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("small_dataset"), 5)


@pytest.mark.parametrize("model", ["dla46_c", "dpn48b", "resnetv2_18"])
def test_network_with_a_convolutional_head_trains_and_loads(small_dataset, tmp_path, model):
    trained = toughen.train(small_dataset, tmp_path, model=model, pretrained=False, size=32, steps=2, batch_size=4)
    images = torch.rand(2, 3, 32, 32)
    assert torch.allclose(toughen.load(tmp_path)(images), trained(images), atol=1e-4)


@pytest.mark.parametrize(("lr", "collapses"), [(None, False), (0.05, True)])
def test_fine_tuning_dinov2_warns_only_if_accuracy_collapses(tmp_path, caplog, lr, collapses):
    data_directory, run_directory = write_patches(tmp_path / "data", TEXTURES, 20), tmp_path / "run"
    toughen.train(data_directory, run_directory, "flip", model=DINOV2_SMALL, size=42, steps=12, batch_size=8, lr=lr)
    results = read_results(run_directory)
    assert (results["accuracy"] < 0.8) == collapses
    assert ("did harm" in caplog.text) == collapses
    assert ("did harm" in results["verdict"]) == collapses


def test_model_from_a_directory_is_frozen_and_loads_without_the_directory(small_dataset, tmp_path):
    network = timm.create_model("test_resnet", num_classes=7)
    model_directory, run_directory = tmp_path / "model", tmp_path / "run"
    model_directory.mkdir()
    timm.models._hub.save_for_hf(network, model_directory, safe_serialization=True)
    toughen.train(small_dataset, run_directory, model=model_directory, size=72)
    shutil.rmtree(model_directory)
    assert read_results(run_directory)["settings"]["freeze"]
    assert torch.equal(toughen.load(run_directory).backbone.network.conv1[0].weight, network.conv1[0].weight)


def test_default_run_predicts_one_image_without_importing_timm_or_numba(small_dataset, tmp_path):
    toughen.train(small_dataset, tmp_path, "none", size=70)
    program = "import sys, toughen; toughen.predict(*sys.argv[1:]); assert not {'timm', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program, tmp_path, next((small_dataset / "red").iterdir())], check=True)


def test_unavailable_weights_fail_before_any_image_is_read(small_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    result = run_command("train", small_dataset, "--out", tmp_path / "run")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "HF_HUB_OFFLINE" in result.stderr


@pytest.mark.parametrize(
    ("options", "expected_pattern"),
    [
        ({"model": "dpn48b"}, "dpn48b.*--no-pretrained"),
        ({"freeze": True, "epochs": 3}, "--epochs.*--freeze"),
        ({"freeze": True, "model": "compact"}, "--model compact.*--freeze"),
        ({"freeze": True, "augment": "mixup"}, "--augment mixup"),
        ({"device": "abacus"}, "'abacus'.*cpu, cuda"),
        ({"device": "cuda:99"}, "'cuda:99'.*--device cpu"),
        ({"lr": 0}, r"lr\b.*\b100\b.*\b0\b"),
    ],
)
def test_error_names_the_invalid_option(small_dataset, tmp_path, options, expected_pattern):
    with pytest.raises(ToughenError, match=expected_pattern):
        toughen.train(small_dataset, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_model_directory_from_another_library_is_rejected(small_dataset, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    with pytest.raises(ToughenError, match=r"config\.json.*timm") as error_info:
        toughen.train(small_dataset, tmp_path / "run", model=tmp_path)
    assert str(tmp_path) in str(error_info.value)


def test_learning_rate_changes_the_trained_weights(small_dataset, tmp_path):
    options = FAST_OPTIONS | {"steps": 2, "device": "cpu"}
    classifiers = [toughen.train(small_dataset, tmp_path / str(lr), **options, lr=lr) for lr in (1e-3, 1)]
    assert not torch.equal(*(classifier.backbone.network.blocks[0][0].weight for classifier in classifiers))


def test_batch_size_too_small_for_the_world_size_is_rejected(monkeypatch):
    monkeypatch.setattr(distributed, "get_world_size", lambda: 16)
    with pytest.raises(ToughenError, match=r"--batch-size.*\b128\b"):
        TrainOptions(batch_size=32)
