"""`evaluate`, `calibrate` and `train` on annotated photos, with a detector whose boxes are given."""

import base64
import io
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from annotated_photos import build_coco, write_coco, write_yolo
from PIL import Image, ImageColor
from samples import COLORS, FAST_OPTIONS, read_files, read_results, write_classes

import toughen
from toughen import ToughenError
from toughen.core.atomic_files import write_files_atomically
from toughen.evaluation.detection import Detection
from toughen.inference.object_detector import ObjectDetector
from toughen.inference.pipeline import PredictionPipeline
from toughen.models import serialization
from toughen.report.detection_details import ANNOTATION_COLOR, DETECTION_COLOR

CANDIDATES_BY_NAME = {
    "first.png": [("red", 0.9, (10, 8, 40, 32)), ("green", 0.8, (60, 40, 108, 72))],
    "second.png": [("green", 0.3, (30, 20, 90, 60))],
    "empty.png": [("blue", 0.1, (5, 5, 20, 20))],
}
# Eight objects that are found with low confidence.
FAINT_BOXES = [("red", (15 * index, 10, 15 * index + 10, 20)) for index in range(8)]
CANDIDATES_BY_NAME["faint.png"] = [(name, 0.25, box) for name, box in FAINT_BOXES]
CANDIDATES_BY_NAME["faint.png"] += [("red", 0.1, (left, 50, right, 60)) for _, (left, _, right, _) in FAINT_BOXES]


def add_fake_detector(classifier, run_directory):
    if classifier.object_detector is None:
        classifier.object_detector = FakeDetector(0.5)
        write_files_atomically(run_directory, serialization.serialize_classifier(classifier))


@dataclass(frozen=True)
class FakeDetector:
    min_confidence: float

    def to_bytes(self):
        return b""


@pytest.fixture
def predicted_names(monkeypatch):
    """Replace the detector and its training, and return the list of the file names that it has been run on."""
    names = []

    def predict(paths):
        names.extend(Path(path).name for path in paths)
        return [Detection(path, *candidate) for path in paths for candidate in CANDIDATES_BY_NAME[Path(path).name]]

    def build_pipeline(_, every_object, min_confidence):
        assert (every_object, min_confidence) == (True, 0)
        return SimpleNamespace(predict=predict)

    monkeypatch.setattr(PredictionPipeline, "from_backend", build_pipeline)
    monkeypatch.setattr(ObjectDetector, "from_bytes", lambda _, min_confidence, *__: FakeDetector(min_confidence))
    monkeypatch.setattr("toughen.commands.train._load_detector_backbone", object)
    monkeypatch.setattr(
        "toughen.training.detection.detection_stage.add_detector",
        lambda run, *arguments: add_fake_detector(run.classifier, arguments[-1]),
    )
    return names


@pytest.fixture
def run_copy(run, tmp_path, predicted_names):
    """A copy of `run` with a `FakeDetector`."""
    run_directory = shutil.copytree(run, tmp_path / "run")
    add_fake_detector(toughen.load(run_directory), run_directory)
    return run_directory


def read_threshold(run_directory):
    return serialization.load(run_directory).object_detector.min_confidence


def read_thumbnail_colors(html):
    """Return, for each image in `html`, which of the class and line colors it shows."""
    colors = COLORS | {"annotation": ImageColor.getrgb(ANNOTATION_COLOR), "box": ImageColor.getrgb(DETECTION_COLOR)}
    images = [np.array(Image.open(io.BytesIO(base64.b64decode(text)))) for text in re.findall('base64,(.*?)"', html)]
    return [
        {name for name, color in colors.items() if (np.abs(image - np.array(color)).max(axis=2) < 40).sum() > 100}
        for image in images
    ]


@pytest.mark.parametrize("write_layout", [write_coco, write_yolo])
def test_evaluate_prints_and_stores_the_metrics(shell, run_copy, tmp_path, predicted_names, write_layout):
    test = write_layout(tmp_path / "test")
    metrics = json.loads(shell("evaluate", run_copy, "--test", test, "--json").out)
    assert sorted(predicted_names) == ["empty.png", "first.png", "second.png"]
    assert metrics == read_results(run_copy) == toughen.evaluate(run_copy, test)
    # AP50 is 1 for red, 1/2 for green, whose false box ranks first, and 0 for blue.
    expected = {"ap": 1 / 2, "ap50": 1 / 2, "precision": 1 / 2, "recall": 1 / 3}
    assert {name: metrics["detection"][name] for name in expected} == pytest.approx(expected)
    for name, value in expected.items():
        assert 0 <= metrics["detection"][f"{name}_interval"][0] < value < metrics["detection"][f"{name}_interval"][1]
    assert re.findall(r"([\d.]+)% \(", shell("evaluate", run_copy, "--test", test).out) == ["50.0"] * 3 + ["33.3"]


def test_report_has_the_curve_and_images_of_the_mistakes(run_copy, tmp_path, predicted_names):
    toughen.evaluate(run_copy, write_coco(tmp_path / "test"), out=tmp_path / "report")
    page = (tmp_path / "report/report.html").read_text()
    curve = "33.3,0.0 33.3,50.0 66.7,33.3 66.7,50.0"
    assert re.findall('<polyline class="c0" points="(.*?)"', page) == [curve]
    assert re.findall('<circle.* cx="(.*?)" cy="(.*?)"', page) == [("148.0", "116.0")]
    assert re.findall(r'"name">(\w+)</th><td>1</td><td>(.*?)<', page) == [
        ("blue", "0.0"),
        ("green", "50.0"),
        ("red", "100.0"),
    ]
    misses, false_boxes = page.split("<h2>Misses")[1].split("<h2>")[:2]
    assert read_thumbnail_colors(misses) == [{"blue", "annotation", "box"}, {"green", "annotation"}]
    assert read_thumbnail_colors(false_boxes) == [{"blue", "annotation", "box"}]


def test_report_without_any_box_names_the_categories_that_the_run_lacks(
    run_copy, tmp_path, predicted_names, monkeypatch
):
    for name in ("first.png", "second.png", "empty.png"):
        monkeypatch.setitem(CANDIDATES_BY_NAME, name, [("red", 0.0, None)])
    content = build_coco()
    content["categories"][0]["name"] = "<dog>"
    metrics = toughen.evaluate(run_copy, write_coco(tmp_path / "test", content=content))
    assert (metrics["detection"]["object_count"], metrics["detection"]["missed_count"]) == (2, 2)
    assert "&lt;dog&gt;" in (run_copy / "report.html").read_text()


def test_class_directories_beside_annotations_are_used_too(run_copy, tmp_path, predicted_names):
    mixed = write_coco(write_classes(tmp_path / "mixed", 4, seed=5))
    metrics = toughen.evaluate(run_copy, mixed)
    assert (metrics["count"], metrics["detection"]["object_count"]) == (12, 3)
    metrics = toughen.calibrate(run_copy, 0.8, mixed)
    assert (metrics["count"], metrics["threshold"]) == (12, serialization.load(run_copy).threshold)
    assert metrics["min_confidence"] == read_threshold(run_copy) != 0.5


@pytest.mark.parametrize(
    "arguments",
    [
        ("evaluate", "--ood", "."),
        ("evaluate", "--audit"),
        ("evaluate", "--faces"),
        ("evaluate", "--score", "energy"),
        ("evaluate", "--cifar10-c", "."),
        ("calibrate", "--accept", 0.9),
        ("calibrate", "--ood", "."),
    ],
)
def test_option_for_class_directories_is_an_error(shell, run_copy, tmp_path, predicted_names, arguments):
    command, *option = arguments
    result = shell(
        command, run_copy, "--test" if command == "evaluate" else "--val", write_coco(tmp_path / "a"), *option
    )
    assert (result.status, option[0] in result.err, predicted_names) == (2, True, [])


def test_model_without_a_detector_uses_only_class_directories(run, tmp_path, caplog):
    run_copy = shutil.copytree(run, tmp_path / "run")
    test, files = write_coco(tmp_path / "test"), read_files(run_copy)
    for model in (run_copy, lambda images: images.mean(dim=(2, 3))):
        with pytest.raises(ToughenError, match="--detect"):
            toughen.evaluate(model, test)
    with pytest.raises(ToughenError, match="--detect"):
        toughen.calibrate(run_copy, val=test)
    assert read_files(run_copy) == files
    metrics = toughen.evaluate(run_copy, write_classes(test, 2))
    assert (metrics["count"], "detection" in metrics, "--detect" in caplog.text) == (6, False, True)


def test_calibrate_sets_only_the_threshold_on_boxes(shell, run_copy, tmp_path, predicted_names):
    write_coco(tmp_path / "shop/val", {"faint.png": FAINT_BOXES})
    write_coco(tmp_path / "shop/test")
    unknown_threshold = serialization.load(run_copy).threshold
    metrics = json.loads(shell("calibrate", run_copy, "--val", tmp_path / "shop", "--json").out)
    assert predicted_names == ["faint.png"]
    assert 0.1 < metrics["min_confidence"] == read_threshold(run_copy) <= 0.25
    assert (metrics["previous_min_confidence"], serialization.load(run_copy).threshold) == (0.5, unknown_threshold)
    assert (metrics["detection"]["precision"], metrics["detection"]["recall"]) == (1, 1)
    test_metrics, val_metrics = (toughen.evaluate(run_copy, tmp_path / name) for name in ("shop", "shop/val"))
    assert test_metrics["detection"]["recall"] == 2 / 3
    # Only the images that set the threshold get a warning.
    assert len(val_metrics["warnings"]) == len(test_metrics["warnings"]) + 1
    # Each calibration starts from the threshold of training, so a repeated one changes nothing.
    files = read_files(run_copy)
    assert f"{metrics['min_confidence']:g}" in shell("calibrate", run_copy, "--val", tmp_path / "shop").out
    assert read_files(run_copy) == files


def test_train_uses_annotated_splits_only_with_detect(tmp_path, predicted_names, caplog):
    shop, run_directory = write_classes(tmp_path / "shop", 3), tmp_path / "run"

    def train(**options):
        predicted_names.clear()
        classifier = toughen.train(
            shop, run_directory, "none", task="objects", **FAST_OPTIONS | {"steps": 2}, **options
        )
        return classifier.object_detector and classifier.object_detector.min_confidence

    write_yolo(shop / "test")
    assert (train(), predicted_names, "--detect" in caplog.text) == (None, [], True)
    assert "detection" not in read_results(run_directory)
    assert train(detect=True) == 0.5
    assert read_results(run_directory)["detection"]["recall"] == 1 / 3

    write_coco(shop / "val", {"faint.png": FAINT_BOXES})
    val_threshold = train(detect=True)
    assert 0.1 < val_threshold == read_threshold(run_directory) <= 0.25
    assert read_results(run_directory)["detection"]["recall"] == 2 / 3
    assert (train(detect=True), "faint.png" in predicted_names) == (val_threshold, False)
    write_coco(shop / "val", {"faint.png": FAINT_BOXES[:2]})
    changed_threshold = train(detect=True)
    assert changed_threshold > val_threshold

    user_threshold = toughen.calibrate(run_directory, val=shop / "test")["min_confidence"]
    assert train(detect=True) == user_threshold != changed_threshold
    write_classes(shop, 4)
    assert train(detect=True, update=True) == changed_threshold
    assert any("toughen calibrate" in warning for warning in read_results(run_directory)["warnings"])


def test_train_reports_invalid_annotations_before_it_trains(tmp_path, predicted_names):
    content = build_coco()
    for category in content["categories"]:
        category["name"] += "ish"
    write_coco(write_classes(tmp_path / "shop", 3) / "test", content=content)
    with pytest.raises(ToughenError, match="greenish"):
        toughen.train(tmp_path / "shop", tmp_path / "run", "none", detect=True, **FAST_OPTIONS)
    assert not (tmp_path / "run").exists()
