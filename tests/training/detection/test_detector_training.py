import dataclasses
import json
import shutil
import zipfile

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image, ImageDraw

import toughen
from toughen.core.errors import ToughenError
from toughen.inference.boxes import compute_ious
from toughen.training.detection import detector_training
from toughen.training.detection.loss import assign_cells

SHORT_RECIPE = detector_training.DetectorRecipe(scene_count=14, step_count=45, bootstrapping_scene_count=2)
MINIMAL_RECIPE = detector_training.DetectorRecipe(scene_count=1, step_count=1, bootstrapping_scene_count=0)
OPTIONS = {"model": "vit_small_patch14_dinov2.lvd142m", "size": 70, "freeze": True}
STYLE_BY_CLASS = {"ring": (24, "red", "white"), "triangle": (3, "black", "gold"), "square": (4, "white", "blue")}
BOX_BY_CLASS = {"ring": (60, 50, 124, 114), "triangle": (250, 130, 350, 230)}


def draw_sign(name, size):
    side_count, border_color, fill_color = STYLE_BY_CLASS[name]
    image = Image.new("RGBA", (256, 256))
    draw = ImageDraw.Draw(image)
    draw.regular_polygon((128, 128, 124), side_count, fill=border_color)
    draw.regular_polygon((128, 128, 90), side_count, fill=fill_color)
    return image.crop(image.getbbox()).resize((size, size), Image.Resampling.LANCZOS)


def write_template(directory, name):
    (directory / name).mkdir(parents=True)
    draw_sign(name, 200).save(directory / name / "0.png")


def train_detector(recipe, *arguments, **options):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(detector_training, "DEFAULT_RECIPE", recipe)
        return toughen.train(*arguments, **options)


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    directory = tmp_path_factory.mktemp("templates")
    for name in BOX_BY_CLASS:
        write_template(directory, name)
    return directory


@pytest.fixture(scope="module")
def detection_run(templates, tmp_path_factory):
    """A run whose detector was added after its classifier had finished."""
    run_directory = tmp_path_factory.mktemp("detection") / "run"
    toughen.train(templates, run_directory, task="objects", **OPTIONS)
    with pytest.raises(ToughenError, match="--detect"):
        toughen.predict(run_directory, templates, every_object=True)
    classifier_weights = (run_directory / "weights.safetensors").read_bytes()
    train_detector(SHORT_RECIPE, templates, run_directory, detect=True, **OPTIONS)
    assert (run_directory / "weights.safetensors").read_bytes() == classifier_weights
    return run_directory


@pytest.fixture(scope="module")
def photo_path(tmp_path_factory):
    """A photo that is stored sideways, with the EXIF orientation that makes it upright."""
    photo = Image.fromarray(skimage.data.moon()).convert("RGB").resize((420, 270))
    for name, (left, top, right, _) in BOX_BY_CLASS.items():
        sign = draw_sign(name, right - left)
        photo.paste(sign, (left, top), sign)
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path_factory.mktemp("photos") / "photo.jpg"
    photo.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)
    return path


def test_cells_get_the_distances_to_their_visible_box():
    instance_map = np.zeros((56, 56), np.uint16)
    instance_map[7:35, 14:42], instance_map[50:52, 6:8] = 1, 2
    targets = assign_cells(instance_map, np.array([(14, 7, 42, 35), (6, 50, 8, 52)]), np.array([5, 3]))
    assert torch.equal((targets.labels == 5).nonzero(), torch.cartesian_prod(torch.arange(1, 5), torch.arange(2, 6)))
    assert targets.distances[1, 2].tolist() == [3.5, 3.5, 24.5, 24.5]
    assert (targets.labels == 3).any(), "An instance between the cells' centers must still get a cell."
    assert targets.weights[targets.labels == 3].min() > targets.weights[targets.labels == 5].max()


def test_detector_finds_and_names_objects_in_the_upright_image(detection_run, photo_path, shell, tmp_path):
    options = "--every-object", "--min-confidence", 0, "--json", "--draw", tmp_path
    rows = json.loads(shell("predict", detection_run, photo_path, *options).out)
    box_by_class = {row["label"]: row["box"] for row in rows[:2]}
    assert box_by_class.keys() == BOX_BY_CLASS.keys()
    for name, box in box_by_class.items():
        assert compute_ious(np.array(box), np.array(BOX_BY_CLASS[name])) > 0.5
    assert Image.open(tmp_path / "photo.jpg").size == (420, 270)


def test_archive_gives_the_boxes_of_the_run(detection_run, photo_path, tmp_path):
    archive = toughen.export(detection_run, tmp_path / "model.zip")
    predictor = toughen.Predictor(archive)
    expected, actual = (
        model.predict(photo_path, every_object=True, min_confidence=0)
        for model in (toughen.Predictor(detection_run), predictor)
    )
    assert [(entry.label, entry.box) for entry in actual[:2]] == [(entry.label, entry.box) for entry in expected[:2]]
    assert actual[0].confidence == pytest.approx(expected[0].confidence, abs=0.02)
    with zipfile.ZipFile(archive) as zip_file:
        assert b"site-packages" not in zip_file.read("attachments/detector.safetensors")
    for size in ((1, 1), (900, 3), (17, 11)):
        (prediction,) = predictor.predict(Image.new("RGB", size, "gray"), every_object=True)
        assert (prediction.box, prediction.unknown) == (None, True)


def test_damaged_detector_is_reported(detection_run, photo_path, tmp_path):
    run_directory = shutil.copytree(detection_run, tmp_path / "run")
    detector = toughen.load(run_directory).object_detector
    network = dataclasses.replace(detector.network, head_graph=detector.network.head_graph[:1000])
    for content in (detector.to_bytes()[:1000], dataclasses.replace(detector, network=network).to_bytes()):
        (run_directory / "detector.safetensors").write_bytes(content)
        with pytest.raises(ToughenError, match="damaged"):
            toughen.predict(run_directory, photo_path, every_object=True)


def test_detector_is_kept_by_a_rerun_and_replaced_by_an_update(templates, detection_run, tmp_path):
    run_directory = shutil.copytree(detection_run, tmp_path / "run")
    content = (run_directory / "detector.safetensors").read_bytes()
    train_detector(None, templates, run_directory, detect=True, **OPTIONS)
    assert (run_directory / "detector.safetensors").read_bytes() == content
    write_template(shutil.copytree(templates, tmp_path / "templates"), "square")
    train_detector(MINIMAL_RECIPE, tmp_path / "templates", run_directory, update=True)
    assert len(toughen.load(run_directory).object_detector.network.class_biases) == 3


@pytest.mark.parametrize("options", [{"task": "photos"}, {"task": "people"}, {"crop": "face"}])
def test_detect_needs_the_objects_task(templates, tmp_path, options):
    with pytest.raises(ToughenError, match="--detect"):
        toughen.train(templates, tmp_path / "run", detect=True, **options)
    assert not (tmp_path / "run").exists()
