"""The steps of check-light: `prepare` runs in the full environment, and `verify` in the light one."""

import http.client
import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path

from PIL import Image

import toughen

MAX_ENVIRONMENT_BYTES = 500 * 10**6
TRAIN_OPTIONS_BY_TASK = {
    "photos": {"augment": "none", "size": 70},
    "people": {"augment": "none"},
    "objects": {"size": 112},
}
# The backbones round their activations to 8 bits.
SCORE_TOLERANCE = 0.02
EXPECTED_ROWS_PATH = Path("expected.json")
EXECUTABLE = str(Path(sys.prefix, "bin", "toughen"))


def prepare_models() -> None:
    """Train and export a run of each task, and record the predictions of the run directories."""
    import skimage.data

    # As in the tests, the face network comes from an installed package.
    os.environ.setdefault(
        "TOUGHEN_MODELS", str(Path(importlib.util.find_spec("face_recognition_models").origin).parent)
    )
    images = {name: Image.fromarray(getattr(skimage.data, name)()) for name in ("chelsea", "coffee", "rocket")}
    faces = {"astronaut": Image.fromarray(skimage.data.astronaut()).crop((110, 10, 340, 240))}
    for index in (1, 2):
        thumbnail = (255 * skimage.data.lfw_subset()[index]).astype("uint8")
        faces[f"person-{index}"] = Image.fromarray(thumbnail).resize((120, 120))
    Path("queries").mkdir()
    for name, image in (images | faces).items():
        image.rotate(8).save(f"queries/{name}.jpg")
    rows_by_task = {}
    for task, options in TRAIN_OPTIONS_BY_TASK.items():
        for name, image in (faces if task == "people" else images).items():
            Path(task, name).mkdir(parents=True)
            image.save(Path(task, name, "0.png"))
        toughen.train(task, f"runs/{task}", task=task, **options)
        toughen.export(f"runs/{task}", f"{task}.zip")
        rows_by_task[task] = toughen.predict(f"runs/{task}", "queries", device="cpu")
        assert len({row["label"] for row in rows_by_task[task]}) == 3, rows_by_task[task]
    assert toughen.load("runs/objects").keypoints
    rows_by_task["detection"] = _prepare_detection_model(images)
    EXPECTED_ROWS_PATH.write_text(json.dumps(rows_by_task))


def _prepare_detection_model(images: dict[str, Image.Image]) -> list[dict]:
    """Add a briefly trained detector to the objects run, and return its rows for a photo of `images` on a wall."""
    from toughen.training.detection import detector_training

    detector_training.DEFAULT_RECIPE = detector_training.DetectorRecipe(10, 30, 0)
    toughen.train("objects", "runs/objects", detect=True, **TRAIN_OPTIONS_BY_TASK["objects"])
    toughen.export("runs/objects", "detection.zip")
    photo = Image.new("RGB", (400, 160), "gray")
    for index, image in enumerate(images.values()):
        photo.paste(image.resize((90, 60)), (20 + 130 * index, 20 + 30 * index))
    photo.save("wall.png")
    rows = toughen.predict("runs/objects", "wall.png", every_object=True, min_confidence=0, device="cpu")
    assert rows[0]["box"], rows
    return rows


def _verify_detection(expected_rows: list[dict]) -> None:
    options = "--every-object", "--min-confidence", "0", "--json", "--draw", "drawn/detection"
    rows = json.loads(subprocess.check_output([EXECUTABLE, "predict", "detection.zip", "wall.png", *options]))
    boxes, expected_boxes = (sorted((row["label"], row["box"]) for row in group) for group in (rows, expected_rows))
    assert boxes == expected_boxes, (rows, expected_rows)


def verify_installation() -> None:
    """Check the environment's size and packages, and its `predict`, `serve` and `train` commands."""
    assert Path(toughen.__file__).is_relative_to(sys.prefix), toughen.__file__
    assert not [name for name in ("torch", "timm", "numba") if importlib.util.find_spec(name)]
    disk_bytes = sum(512 * path.lstat().st_blocks for path in Path(sys.prefix).rglob("*"))
    print(f"The light environment takes {disk_bytes / 10**6:.0f} MB.")
    assert disk_bytes < MAX_ENVIRONMENT_BYTES
    # The face models must come from the archive.
    os.environ.update(TOUGHEN_CACHE=os.path.abspath("cache"), TOUGHEN_MODELS="", PIP_NO_INDEX="1")
    expected_rows_by_task = json.loads(EXPECTED_ROWS_PATH.read_text())
    _verify_detection(expected_rows_by_task.pop("detection"))
    for task, expected_rows in expected_rows_by_task.items():
        command = [EXECUTABLE, "predict", f"{task}.zip", "queries", "--json", "--draw", f"drawn/{task}"]
        for row, expected in zip(json.loads(subprocess.check_output(command)), expected_rows, strict=True):
            assert (row["label"], row["unknown"]) == (expected["label"], expected["unknown"]), (row, expected)
            assert math.isclose(row["score"], expected["score"], abs_tol=SCORE_TOLERANCE), (row, expected)
        assert len(os.listdir(f"drawn/{task}")) == len(expected_rows)
    _verify_server(expected_rows_by_task["people"][0])
    result = subprocess.run([EXECUTABLE, "train", "photos", "--out", "run"], capture_output=True, text=True)
    assert (result.returncode, "pip install" in result.stderr) == (2, True), result


def _verify_server(expected_row: dict) -> None:
    with subprocess.Popen([EXECUTABLE, "serve", "people.zip", "--port", "0"], stderr=subprocess.PIPE) as process:
        try:
            connection = http.client.HTTPConnection(process.stderr.readline().decode().split("/")[2], timeout=60)
            connection.request("POST", "/predict", Path(expected_row["path"]).read_bytes())
            assert json.load(connection.getresponse())[0]["label"] == expected_row["label"]
            connection.request("GET", "/")
            assert b"page.js" in connection.getresponse().read()
        finally:
            process.terminate()
    assert process.returncode == 0


if __name__ == "__main__":
    {"prepare": prepare_models, "verify": verify_installation}[sys.argv[1]]()
