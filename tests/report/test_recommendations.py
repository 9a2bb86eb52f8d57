"""Every command that a report recommends must run."""

import json
import re
import shutil
from functools import partial
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageDraw
from safetensors.numpy import save_file
from samples import COLORS, FAST_FLAGS, write_classes

from toughen.report import recommendations
from toughen.training import frozen_training

STORED_DIRECTORY = Path(__file__).parent.parent / "stored"
NETWORK_FLAGS = [*FAST_FLAGS, "--steps", 2]
FROZEN_FLAGS = ["--size", 70]
TETRAHEDRON = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 {height}\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"


def write_drawings(directory):
    for name, color in COLORS.items():
        (directory / name).mkdir(parents=True)
        image = Image.new("RGBA", (64, 64))
        ImageDraw.Draw(image).regular_polygon((32, 32, 30), len(name), fill=color)
        image.save(directory / name / "drawing.png")


def write_meshes(directory):
    for name in COLORS:
        (directory / name).mkdir(parents=True)
        (directory / name / "mesh.obj").write_text(TETRAHEDRON.format(height=len(name) / 3))


def write_portraits(directory, count=1, start=1):
    faces = iter(skimage.data.lfw_subset()[start:])
    for name in COLORS:
        (directory / name).mkdir(parents=True)
        for index in range(count):
            image = Image.fromarray((255 * next(faces)).astype(np.uint8)).resize((120, 120))
            image.save(directory / name / f"{index}.png")


# For each kind of run, the function that writes its training data, and its options.
RUN_KINDS = {
    "network": (write_classes, NETWORK_FLAGS),
    "frozen": (partial(write_classes, count=3), FROZEN_FLAGS),
    "one photo": (partial(write_classes, count=1), FROZEN_FLAGS),
    "drawings": (write_drawings, [*FROZEN_FLAGS, "--freeze"]),
    "meshes": (write_meshes, NETWORK_FLAGS),
    "people": (write_portraits, ["--task", "people"]),
    "format 1": (write_classes, NETWORK_FLAGS),
    "comparison": (write_classes, NETWORK_FLAGS),
}


def restore_format_1_run(run_directory):
    shutil.copytree(STORED_DIRECTORY / "format-1" / "run", run_directory)
    rng = np.random.default_rng(0)
    for file_name, layout in json.loads((STORED_DIRECTORY / "format-1" / "tensors.json").read_text()).items():
        tensors = {name: np.asarray(rng.uniform(0, 0.1, shape), dtype) for name, (dtype, shape) in layout.items()}
        save_file(tensors, run_directory / file_name)


def extract_commands(report_directory):
    snippets = re.findall("<code>(.*?)</code>", (report_directory / "report.html").read_text())
    return [tuple(unescape(re.sub("<[^>]*>", "", snippet)).split()) for snippet in snippets]


@pytest.mark.parametrize("kind", RUN_KINDS)
def test_every_recommended_command_runs(kind, shell, tmp_path, monkeypatch):
    monkeypatch.setattr(recommendations, "MAX_RECOMMENDATIONS", 100)
    # The number of views does not affect whether a command runs.
    monkeypatch.setattr(frozen_training, "compute_view_counts", lambda images, *_: np.ones(len(images), int))
    write_data, options = RUN_KINDS[kind]
    data, new_images, output_directory = tmp_path / "data", tmp_path / "new", tmp_path / "run"
    write_data(data)
    if kind == "people":
        write_portraits(new_images, count=3, start=4)
    else:
        write_classes(new_images, count=2, seed=1)
    run_directory, first_command = output_directory, ["train", data, "--out", output_directory, *options]
    if kind == "format 1":
        restore_format_1_run(run_directory)
        first_command = ["evaluate", run_directory, "--test", new_images]
    elif kind == "comparison":
        run_directory = output_directory / "flip" / "seed-0"
        first_command = ["compare", *first_command[1:], "--augment", "none", "--augment", "flip"]
    assert shell(*first_command).status == 0

    # Each evaluation writes another report, whose commands are appended.
    commands = list(dict.fromkeys(extract_commands(output_directory)))
    for index, command in enumerate(commands):
        # An audit of a pretrained backbone takes minutes.
        if "--audit" in command and options is not NETWORK_FLAGS:
            continue
        run_copy = shutil.copytree(run_directory, tmp_path / f"copy-{index}")
        arguments_by_placeholder = {
            "RUN": [run_copy],
            "NEW_RUN": [tmp_path / f"new-run-{index}"],
            "MODEL.onnx": [tmp_path / "model.onnx"],
            "DATA": [data],
            "DIR": [new_images],
            "PHOTOS": [new_images],
            "OPTIONS": options,
        }
        arguments = [argument for word in command for argument in arguments_by_placeholder.get(word, [word])]
        # An option without a command is for repeating the comparison.
        result = shell(*arguments[1:]) if command[0] == "toughen" else shell(*first_command, *arguments)
        assert result.status == 0, (command, result.err)
        if command[1] == "evaluate":
            commands += [new for new in dict.fromkeys(extract_commands(run_copy)) if new not in commands]
    assert {command[1] for command in commands} >= {"train", "evaluate", "calibrate", "predict", "export"}


@pytest.mark.parametrize(
    ("current", "requested", "expected_options"),
    [
        ("standard", "apr-single", ["--augment", "apr-single"]),
        ("mesh", "apr-single", ["--augment", "mesh+apr-single"]),
        ("apr-single", "apr-single", ["--augment", "apr-single", "--mine"]),
    ],
)
def test_recommended_augmentation_keeps_the_renderer(current, requested, expected_options):
    action = recommendations.ActionFormatter(current, {}).format_augmentation(requested)
    assert re.search("OPTIONS (.*?)`", action)[1].split() == expected_options
