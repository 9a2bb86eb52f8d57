"""Runs that version 0.2.0 trained with its default backbones must keep loading. Never edit the stored directories.

Each `format-2-*` directory holds the JSON files of one run and the names, dtypes and shapes of its tensors. Seeded
values replace the tensors, so no pretrained weights and no features are stored. `answers.json` holds the outputs of
version 0.2.0 for those values.
"""

import json
import math
import shutil
import zlib
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from safetensors.numpy import load_file, save_file
from samples import TEXTURES, write_patches

import toughen
from toughen.training.presets import RenderNetworkConfig
from toughen.training.tasks.objects import ObjectsTask

STORED_DIRECTORY = Path(__file__).parent
RECORD_FILES = ("features.safetensors", "held-out.safetensors", "training-signatures.safetensors")
# DINOv2 rounds its activations to 8 bits, and the rounding depends on the processor.
TOLERANCE = 5e-3


def read_stored_json(task, file_name):
    return json.loads((STORED_DIRECTORY / f"format-2-{task}" / file_name).read_text())


def make_seeded_tensor(name, dtype, shape):
    """Return values that depend only on the arguments, scaled so that a deep network's output depends on its input."""
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if name == "labels":
        return rng.randint(3, size=shape).astype(dtype)
    if name in ("groups", "digests", "keys"):
        return np.arange(math.prod(shape), dtype=dtype)
    if name == "signatures":
        return rng.randint(256, size=shape).astype(dtype)
    if not dtype.startswith("float"):
        return np.zeros(shape, dtype)
    unit_noise = (rng.randint(-63, 64, shape, np.int8) / np.float32(37)).astype(dtype)
    if name.endswith(("var", "std", "_weights")) or (name.endswith("weight") and len(shape) == 1):
        return 1 + 0.1 * unit_noise
    if name == "head.gate_bias":
        return np.full(shape, 0.09, dtype)  # Both branches of the people head then contribute to the logits.
    if len(shape) > 1 and not name.endswith("mean"):
        return unit_noise / math.sqrt(math.prod(shape[1:]))
    return 0.01 * unit_noise


def restore_run(task, run_directory):
    shutil.copytree(STORED_DIRECTORY / f"format-2-{task}" / "run", run_directory)
    for file_name, layout in read_stored_json(task, "tensors.json").items():
        tensors = {name: make_seeded_tensor(name, dtype, shape) for name, (dtype, shape) in layout.items()}
        save_file(tensors, run_directory / file_name)
    return run_directory


def compute_outputs(run_directory, portrait):
    classifier = toughen.load(run_directory)
    image = Image.open(portrait)
    images = [image, image.rotate(15).crop((100, 0, 360, 260))]
    predictions = classifier.predict(images)
    scored = classifier.detector().score_batches([classifier.preprocessing(image)[None] for image in images])
    values = {name: tensor.flatten().tolist() for name, tensor in {"logits": scored.logits, **scored.scores}.items()}
    values["predicted-confidence"] = [prediction["confidence"] for prediction in predictions]
    values["predicted-score"] = [prediction["score"] for prediction in predictions]
    return {
        "classes": classifier.classes,
        "threshold": classifier.threshold,
        "labels": [prediction["label"] for prediction in predictions],
        "unknown": [prediction["unknown"] for prediction in predictions],
        "values": values,
    }


@pytest.mark.parametrize("task", ["photos", "people", "cutouts"])
def test_stored_run_gives_stored_predictions(task, portrait, tmp_path):
    actual = compute_outputs(restore_run(task, tmp_path / "run"), portrait)
    expected = read_stored_json(task, "answers.json")
    for name in ("classes", "threshold", "labels", "unknown"):
        assert actual[name] == expected[name], name
    for name, values in expected["values"].items():
        assert actual["values"][name] == pytest.approx(values, rel=TOLERANCE, abs=TOLERANCE), name


def test_calibrate_reads_stored_held_out_file_and_notes(tmp_path):
    run_directory = restore_run("photos", tmp_path / "run")
    actual = toughen.calibrate(run_directory, accept=0.8)
    for name, expected in read_stored_json("photos", "answers.json")["calibration"].items():
        assert actual[name] == pytest.approx(expected, rel=1e-4), name
    stored_choices = read_stored_json("photos", "run/notes.json")["choices"]
    assert json.loads((run_directory / "notes.json").read_text())["choices"][:-1] == stored_choices


def test_new_run_writes_stored_record_layouts_and_data_fingerprint(tmp_path):
    # These are the images that the stored run was trained on. Without synthetic views only the row counts differ.
    toughen.train(write_patches(tmp_path / "data", TEXTURES, 8), tmp_path / "run", "none")
    stored_layouts = read_stored_json("photos", "tensors.json")
    for file_name in RECORD_FILES:
        tensors = load_file(tmp_path / "run" / file_name)
        actual = {name: (str(tensor.dtype), list(tensor.shape[1:])) for name, tensor in tensors.items()}
        expected = {name: (dtype, shape[1:]) for name, (dtype, shape) in stored_layouts[file_name].items()}
        if file_name == "features.safetensors":
            expected["inputs"] = ("int64", [0])  # New in format 3. Only synthetic views have inputs.
        if file_name == "held-out.safetensors":
            expected["is_rejected"] = ("bool", [])  # New in format 3.
        if file_name == "training-signatures.safetensors":
            expected |= {"labels": ("int64", []), "is_lookalike": ("bool", [])}  # New in format 3.
        assert actual == expected, file_name
    settings = json.loads((tmp_path / "run" / "toughen.json").read_text())["settings"]
    assert settings["data"] == read_stored_json("photos", "run/toughen.json")["settings"]["data"]


def test_stored_run_on_templates_is_updated_with_its_own_backbone(tmp_path, monkeypatch):
    run_directory = restore_run("cutouts", tmp_path / "run")
    classes = [*toughen.load(run_directory).classes, "new"]
    for side_count, name in enumerate(classes, start=3):
        (tmp_path / "data" / name).mkdir(parents=True)
        template = Image.new("RGBA", (80, 80))
        ImageDraw.Draw(template).regular_polygon((40, 40, 36), side_count, fill="teal")
        template.save(tmp_path / "data" / name / "0.png")
    network = RenderNetworkConfig(image_size=16, step_limits=(3, 3), validation_render_count=8)
    preset = replace(ObjectsTask.presets["drawings"], views_per_image=(2, 2), render_network=network)
    monkeypatch.setitem(ObjectsTask.presets, "drawings", preset)
    toughen.train(tmp_path / "data", run_directory, update=True)
    classifier = toughen.load(run_directory)
    assert classifier.classes == sorted(classes)
    stored_backbone = read_stored_json("cutouts", "run/classifier.json")["backbones"][0]
    assert asdict(classifier.backbone.frozen.architecture) == stored_backbone
