"""Files of every released format version must keep loading. Never edit the stored directories.

The tensors are too large to commit, so only their names, dtypes and shapes are stored, and seeded values fill them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import toughen

VERSIONS = sorted(Path(__file__).parent.glob("format-[0-9]"))
pytestmark = pytest.mark.parametrize("version", VERSIONS, ids=lambda directory: directory.name)


def compute_outputs(version, tmp_path):
    run_directory = shutil.copytree(version / "run", tmp_path / "run")
    rng = np.random.RandomState(0)

    def make_seeded_tensor(name, dtype, shape):
        is_scale = name.endswith(("var", "std")) or (name.endswith("weight") and len(shape) == 1)
        return np.asarray(rng.normal(1 if is_scale else 0, 0.1, shape)).astype(dtype)

    for file_name, layout in json.loads((version / "tensors.json").read_text()).items():
        save_file(
            {name: make_seeded_tensor(name, dtype, shape) for name, (dtype, shape) in layout.items()},
            run_directory / file_name,
        )
    classifier = toughen.load(run_directory)
    scored = classifier.detector().score_batches([torch.from_numpy(rng.randint(256, size=(2, 3, 16, 16), dtype="u1"))])
    return classifier, {
        name: value.flatten().tolist() for name, value in {"logits": scored.logits, **scored.scores}.items()
    }


def test_stored_run_gives_stored_outputs(version, tmp_path):
    classifier, outputs = compute_outputs(version, tmp_path)
    description = json.loads((version / "run" / "classifier.json").read_text())
    assert (classifier.classes, classifier.threshold) == (description["classes"], description["threshold"])
    for name, expected in json.loads((version / "answers.json").read_text()).items():
        assert outputs[name] == pytest.approx(expected, rel=2e-3), name


def test_stored_manifest_scenes_round_trip(version):
    lines = (version / "made" / "manifest.jsonl").read_text().splitlines()
    scenes = [json.loads(line)["scene"] for line in lines]
    assert all(any(scene.get(field) for scene in scenes) for field in ("lights", "glasses", "mask", "cap", "cuboid"))
    for scene in scenes:
        round_tripped = json.loads(json.dumps(toughen.Scene.from_dict(scene).to_dict()))
        assert {name: round_tripped[name] for name in scene} == scene
