"""What `--update` reports, refuses, needs and leaves behind."""

import logging
import shutil

import numpy as np
import pytest
import timm
import torch
from crashes import read_all_files
from PIL import Image
from samples import COLORS, write_classes, write_images

import toughen
from toughen import ToughenError
from toughen.datasets.index import DatasetIndex
from toughen.models.backbones import timm_networks
from toughen.models.registry import create_backbone
from toughen.runs.file_names import FEATURES_FILE
from toughen.runtime.image_tensors import Preprocessing
from toughen.runtime.tensor_files import load_tensors, save_tensors
from toughen.synthesis.config import Augmentation
from toughen.synthesis.pipeline import SynthesisPipeline
from toughen.synthesis.source_images import read_source_images
from toughen.training import runner
from toughen.training.feature_extraction import FeatureCache


@pytest.fixture
def paths(tmp_path):
    """Data, and its run on a frozen backbone from a directory that has since been deleted."""
    data, run_directory = write_classes(tmp_path / "data", 3), tmp_path / "run"
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    toughen.train(data, run_directory, "none", model=str(tmp_path), size=72, task="photos")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).unlink()
    return data, run_directory


def test_update_reports_changes_and_keeps_no_name_of_a_removed_class(paths, caplog):
    data, run_directory = paths
    shutil.move(data / "green", data / "qwxyz")
    toughen.train(data, run_directory, update=True)
    shutil.rmtree(data / "qwxyz")
    write_images(data / "yellow", (220, 220, 30), 4)
    with caplog.at_level(logging.INFO, "toughen"):
        assert toughen.train(data, run_directory, update=True).classes == ["blue", "red", "yellow"]
    for text in ("adds 1 class: 'yellow'", "removes 1 class: 'qwxyz'", "4 added, 3 removed"):
        assert text in caplog.text
    assert not [name for name, content in read_all_files(run_directory).items() if b"qwxyz" in content]


def test_update_without_a_shared_class_changes_nothing(paths, tmp_path):
    run_directory = paths[1]
    expected_files = read_all_files(run_directory)
    other_data = write_classes(tmp_path / "other", 3, colors={"cat": (9, 9, 9), "dog": (99, 99, 99)})
    with pytest.raises(ToughenError, match=r"'blue'.*'cat'"):
        toughen.train(other_data, run_directory, update=True)
    (other_data / "blue").mkdir()
    (other_data / "blue" / "unreadable.png").write_bytes(b"text")
    with pytest.raises(ToughenError, match="'blue'"):
        toughen.train(other_data, run_directory, update=True)
    assert read_all_files(run_directory) == expected_files


@pytest.mark.parametrize("model", [None, "hf-hub:timm/resnet18.a1_in1k"])
def test_update_takes_the_backbone_from_the_run(model, tmp_path, monkeypatch):
    options = {"model": model, "size": 70, "task": "photos"}
    toughen.train(write_classes(tmp_path / "data", 2), tmp_path / "run", "none", **options)
    expected = toughen.train(write_classes(tmp_path / "data", 3), tmp_path / "new", "none", **options)
    monkeypatch.setattr(timm_networks, "resolve_timm_source", lambda *_: pytest.fail("The hub was needed."))
    actual = toughen.train(tmp_path / "data", tmp_path / "run", update=True)
    images = torch.rand(2, 3, 70, 70)
    torch.testing.assert_close(actual(images), expected(images), atol=1e-2, rtol=1e-2)


def test_interrupted_update_leaves_nothing_once_its_class_is_deleted(paths, monkeypatch):
    data, run_directory = paths
    expected_files = read_all_files(run_directory)
    write_images(data / "yellow", (220, 220, 30), 3)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runner, "write_files_atomically", interrupt)
        with pytest.raises(KeyboardInterrupt):
            toughen.train(data, run_directory, update=True)
    assert list(run_directory.glob("features-*"))
    shutil.rmtree(data / "yellow")
    toughen.train(data, run_directory, update=True)
    assert read_all_files(run_directory) == expected_files


def embed_views(data, run_directory, augment, crop="none"):
    """Return the features of 8 views of each image, and the number of views that were not cached."""
    augmentation, index = Augmentation.parse(augment), DatasetIndex.from_source(data, run_directory, False)
    images = read_source_images(index.train, [], Preprocessing(64, crop), augmentation.renderer, None)
    torch.manual_seed(0)
    cache = FeatureCache(create_backbone("test_resnet", 64, frozen=True))
    run_directory.mkdir(exist_ok=True)
    cache.open(run_directory)
    source_indices, view_indices = np.divmod(np.arange(8 * len(images)), 8)
    features, _ = cache.embed_views(SynthesisPipeline(images, augmentation, True), source_indices, view_indices, 0)
    for shard_path in run_directory.glob("features-*"):
        shard_path.unlink()
    (run_directory / FEATURES_FILE).write_bytes(cache.to_bytes())
    return features, cache.computed_count


@pytest.mark.parametrize(("augment", "crop"), [("apr", "none"), ("faces", "aligned")])
def test_views_that_contain_a_removed_image_are_recomputed(augment, crop, portrait, tmp_path):
    def embed_with_last_class(gains, run_name):
        for name, class_gains in {"a": (1, 1, 1), "b": (0.8, 0.8, 0.8), "c": gains}.items():
            (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
            pixels = np.asarray(Image.open(portrait))[:256, 100:356] * np.array(class_gains)
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "data" / name / "0.png")
        return embed_views(tmp_path / "data", tmp_path / run_name, augment, crop)[0][:16]

    # The two runs differ only in the pixels of class c, which is then removed from both.
    is_affected = (embed_with_last_class((1, 0.7, 0.7), "x") != embed_with_last_class((0.7, 0.7, 1), "y")).any(dim=1)
    assert 0 < is_affected.sum() < 16
    shutil.rmtree(tmp_path / "data" / "c")
    (x_features, computed_count), (y_features, _) = (
        embed_views(tmp_path / "data", tmp_path / name, augment, crop) for name in "xy"
    )
    assert torch.equal(x_features, y_features)
    assert is_affected.sum() <= computed_count < 16


def test_views_are_recomputed_if_inputs_are_unrecorded_or_a_mix_source_is_relabeled(tmp_path):
    data, run_directory = write_classes(tmp_path / "data", 3), tmp_path / "run"
    view_count = embed_views(data, run_directory, "rfc")[1]
    assert view_count == 8 * 3 * len(COLORS)
    assert embed_views(data, run_directory, "rfc")[1] == 0
    (data / "red" / "000.png").rename(data / "blue" / "moved.png")
    assert 8 < embed_views(data, run_directory, "rfc")[1] < 8 * 3
    table = load_tensors(run_directory / FEATURES_FILE, "")
    del table["inputs"]
    save_tensors(run_directory / FEATURES_FILE, table)
    assert embed_views(data, run_directory, "rfc")[1] == view_count
