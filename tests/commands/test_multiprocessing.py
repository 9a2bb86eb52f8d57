"""Commands under torchrun, and the library inside DataLoader workers."""

import json
import shutil

import pytest
import torch
from samples import FAST_FLAGS, FAST_OPTIONS, read_files, read_results, run_with_torchrun
from torch.utils.data import DataLoader
from workers import PortraitDataset

import toughen
from toughen.training.step import should_use_bfloat16


def test_two_processes_train_the_same_weights_as_one(data, tmp_path):
    # With no augmentation and no batch norm, the mean of two half batches' gradients is the full batch's gradient.
    options = FAST_OPTIONS | {"model": "paper-cnn", "steps": 5}
    flags = *FAST_FLAGS, "--model", "paper-cnn", "--steps", 5
    result = run_with_torchrun("train", data, "--out", tmp_path / "two", "--augment", "none", *flags)
    assert result.returncode == 0, result.stderr
    metrics = read_results(tmp_path / "two")
    assert result.stdout.count(metrics["verdict"]) == 1
    assert metrics["count"] == 60

    expected = toughen.train(data, tmp_path / "one", "none", **options)
    actual = toughen.load(tmp_path / "two")
    parameter_pairs = zip(expected.parameters(), actual.parameters(), strict=True)
    differences = torch.cat([(first - second).abs().flatten() for first, second in parameter_pairs])
    tolerance = 1e-4 if should_use_bfloat16(torch.nn.Identity(), torch.device("cpu")) else 1e-6
    assert differences.mean() < tolerance


def test_mining_in_two_processes_finds_a_mislabeled_image(data, tmp_path):
    data_directory = shutil.copytree(data / "val", tmp_path / "data")
    mislabeled_path = shutil.copy(data_directory / "red" / "000.png", data_directory / "blue" / "mislabeled.png")
    flags = *FAST_FLAGS, "--steps", 200, "--holdout", 0
    result = run_with_torchrun("train", data_directory, "--out", tmp_path / "run", "--augment", "standard+mine", *flags)
    assert result.returncode == 0, result.stderr
    file_warnings = json.loads((tmp_path / "run" / "remarks.json").read_text())
    assert [warning["path"] for warning in file_warnings] == [str(mislabeled_path)]


def test_two_processes_synthesize_the_same_files_as_one(portrait, tmp_path):
    flags = "--augment", "faces", "--count", 140, "--size", 32
    result = run_with_torchrun("synth", portrait, "--out", tmp_path / "two", *flags)
    assert result.returncode == 0, result.stderr
    toughen.synth(portrait, tmp_path / "one", "faces", count=140, size=32)
    assert read_files(tmp_path / "two") == read_files(tmp_path / "one")


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_fit_render_and_mix_after_the_parent_process_has(portrait, start_method):
    dataset = PortraitDataset(portrait)
    parent_item = dataset[0]
    first_item, second_item = DataLoader(
        dataset, None, num_workers=2, multiprocessing_context=start_method, timeout=120
    )
    assert torch.equal(first_item[0], parent_item[0])
    assert not torch.equal(first_item[1], second_item[1])
