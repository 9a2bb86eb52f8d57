"""A run stores its options and its config, and `--update` restores them."""

import dataclasses
import json

import pytest
from PIL import Image, ImageDraw
from safetensors.numpy import load_file
from samples import FAST_OPTIONS, read_results, write_classes, write_images

import toughen
from toughen import PlacementRanges, SceneRanges, ToughenError
from toughen.datasets.index import DatasetIndex
from toughen.runs.file_names import CONFIG_FILE, FEATURES_FILE, METADATA_FILE
from toughen.runs.output_directory import build_run_metadata
from toughen.synthesis.config import Augmentation
from toughen.training.config_resolution import resolve_config
from toughen.training.options import TrainOptions
from toughen.training.update import resolve_update_config

OPTION_VALUES = {
    "task": "objects",
    "model": "paper-cnn",
    "pretrained": False,
    "freeze": True,
    "size": 48,
    "crop": "face",
    "epochs": 3,
    "steps": 5000,
    "batch_size": 24,
    "lr": 0.02,
    "holdout": 0.3,
    "accept": 0.8,
    "backgrounds": "/backgrounds",
    "detect": True,
}


def store_and_restore(data, run_directory, options, augmentations=(), mine=False):
    config = resolve_config(options, DatasetIndex.from_source(data, run_directory, False), augmentations, mine)
    (run_directory / CONFIG_FILE).write_text(json.dumps(config.to_dict()))
    (run_directory / METADATA_FILE).write_text(json.dumps(build_run_metadata("train", {})))
    return config, resolve_update_config(run_directory, data, TrainOptions(), [], mine=False, seed=None)[1]


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(TrainOptions)])
def test_update_restores_every_option(data, tmp_path, name):
    config, restored = store_and_restore(data, tmp_path, TrainOptions(**{name: OPTION_VALUES[name]}))
    assert getattr(restored.options, name) is not None
    assert dataclasses.replace(restored, choices=config.choices, preset=config.preset) == config
    assert restored.preset.name == config.preset.name
    assert "--no-freeze" not in " ".join(restored.choices)


def test_mining_and_update_keep_augmentation_parameters(data, tmp_path):
    ranges = SceneRanges.none(yaw=(-5, 5), placement=PlacementRanges(held=0.5))
    augmentation = Augmentation.parse("rfc", rfc_radius=0.25, ranges=ranges)
    config, restored = store_and_restore(data, tmp_path, TrainOptions(), [augmentation], mine=True)
    assert (
        config.augmentation == restored.augmentation == Augmentation.parse("rfc+mine", rfc_radius=0.25, ranges=ranges)
    )


@pytest.mark.parametrize("has_config_file", [True, False])
def test_update_keeps_the_requested_step_count(tmp_path, has_config_file):
    toughen.train(write_classes(tmp_path / "data", 4), tmp_path / "run", **FAST_OPTIONS | {"steps": 7})
    if not has_config_file:
        (tmp_path / "run" / CONFIG_FILE).unlink()
    toughen.train(write_classes(tmp_path / "data", 5), tmp_path / "run", update=True)
    settings = read_results(tmp_path / "run")["settings"]
    assert (settings["steps"], settings["batch_size"]) == (7, FAST_OPTIONS["batch_size"])


def test_compare_keeps_variants_that_differ_in_a_parameter(data, tmp_path):
    variants = [Augmentation.parse("rfc"), Augmentation.parse("rfc", rfc_radius=0.25)]
    metrics = toughen.compare(data, tmp_path, variants, **FAST_OPTIONS | {"steps": 3})
    assert list(metrics["arms"]) == ["rfc", "rfc,rfc_radius=0.25"]
    assert len({(tmp_path / name / "seed-0" / "weights.safetensors").read_bytes() for name in metrics["arms"]}) == 2


def test_other_backgrounds_are_refused_and_an_update_renders_with_them(tmp_path):
    for side_count in (3, 4):
        template = Image.new("RGBA", (60, 60))
        ImageDraw.Draw(template).regular_polygon((30, 30, 28), side_count, fill="teal")
        (tmp_path / "data" / str(side_count)).mkdir(parents=True)
        template.save(tmp_path / "data" / str(side_count) / "template.png")
    red, blue = write_images(tmp_path / "red", (200, 0, 0), 2), write_images(tmp_path / "blue", (0, 0, 200), 2)

    def train_and_get_keys(**options):
        toughen.train(tmp_path / "data", tmp_path / "run", **options)
        return set(load_file(tmp_path / "run" / FEATURES_FILE)["keys"].tolist())

    red_keys = train_and_get_keys(backgrounds=red, freeze=True, size=70)
    with pytest.raises(ToughenError, match="backgrounds"):
        train_and_get_keys(backgrounds=blue, freeze=True, size=70)
    assert train_and_get_keys(update=True) == red_keys
    assert len(train_and_get_keys(update=True, backgrounds=blue) & red_keys) == 2  # Only the templates are unchanged.
    assert str(tmp_path) not in (tmp_path / "run" / METADATA_FILE).read_text()
