"""`toughen synth --format`, read by outside libraries."""

import json

import numpy as np
import pytest
import supervision
import trimesh
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from samples import read_files, run_with_torchrun

import toughen
from toughen.synthesis import detection_writer

# YAML would read the first two as a number and a boolean, unless they are quoted.
CLASSES = ["007", "no", "größe 2"]
OPTIONS = {"count": 20, "size": 96}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    directory = tmp_path_factory.mktemp("templates")
    for name, color, side_count in zip(CLASSES, ("red", "blue", "green"), (3, 4, 8), strict=True):
        image = Image.new("RGBA", (64, 64))
        draw = ImageDraw.Draw(image)
        draw.regular_polygon((32, 32, 30), side_count, fill=color)
        draw.ellipse((24, 26, 40, 42), "white")
        (directory / name).mkdir()
        image.save(directory / name / "template.png")
    return directory


@pytest.fixture(scope="module")
def outputs(templates, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    return {
        name: toughen.synth(templates, directory / name, format=name, **OPTIONS).parent for name in ("coco", "yolo")
    }


def read_manifest(directory):
    return [json.loads(line) for line in (directory / "manifest.jsonl").read_text().splitlines()]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pycocotools_reads_the_boxes_and_masks(outputs):
    coco = COCO(outputs["coco"] / "annotations.json")
    assert [category["name"] for category in coco.dataset["categories"]] == sorted(CLASSES)
    assert len(coco.anns) > 60
    for image, record in zip(coco.dataset["images"], read_manifest(outputs["coco"]), strict=True):
        assert Image.open(outputs["coco"] / "images" / image["file_name"]).size == (image["width"], image["height"])
        instance_map = np.asarray(Image.open(outputs["yolo"] / "masks" / image["file_name"].replace("jpg", "png")))
        for index, (annotation, instance) in enumerate(
            zip(coco.imgToAnns[image["id"]], record["instances"], strict=True)
        ):
            assert coco.cats[annotation["category_id"]]["name"] == instance["class"]
            assert coco_mask.toBbox(coco.annToRLE(annotation)).tolist() == annotation["bbox"]
            assert coco_mask.area(coco.annToRLE(annotation)) == annotation["area"]
            assert np.array_equal(coco.annToMask(annotation), instance_map == index + 1)


def test_supervision_reads_the_yolo_boxes(outputs):
    paths = (str(outputs["yolo"] / name) for name in ("images", "labels", "data.yaml"))
    dataset = supervision.DetectionDataset.from_yolo(*paths)
    assert dataset.classes == sorted(CLASSES)
    assert len(dataset) == 20
    for record in read_manifest(outputs["yolo"]):
        detections = dataset.annotations[str(outputs["yolo"] / record["file"])]
        expected_boxes = np.reshape([instance["box"] for instance in record["instances"]], (-1, 4))
        np.testing.assert_allclose(detections.xyxy, expected_boxes, atol=0.001)
        assert [dataset.classes[label] for label in detections.class_id] == [i["class"] for i in record["instances"]]


@pytest.mark.parametrize("annotation_format", ["coco", "yolo"])
def test_interrupted_job_resumes_to_identical_files(templates, outputs, annotation_format, tmp_path, monkeypatch):
    write_scene, attempted_indices = detection_writer._SceneWriter._write_scene, []

    def write_or_interrupt(writer, index):
        attempted_indices.append(index)
        if index == 18 and attempted_indices.count(18) == 1:
            raise KeyboardInterrupt
        return write_scene(writer, index)

    monkeypatch.setattr(detection_writer._SceneWriter, "_write_scene", write_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        toughen.synth(templates, tmp_path, format=annotation_format, **OPTIONS)
    toughen.synth(templates, tmp_path, format=annotation_format, **OPTIONS)
    assert attempted_indices.count(0) == 1
    assert read_files(tmp_path) == read_files(outputs[annotation_format])


def test_two_processes_write_the_same_files_as_one(templates, outputs, tmp_path):
    result = run_with_torchrun("synth", templates, "--out", tmp_path, "--format", "coco", "--count", 20, "--size", 96)
    assert result.returncode == 0, result.stderr
    assert read_files(tmp_path) == read_files(outputs["coco"])


def test_meshes_and_templates_share_a_scene(templates, tmp_path):
    for name in ("cone", "sign"):
        (tmp_path / "data" / name).mkdir(parents=True)
    trimesh.creation.cone(1, 2).export(tmp_path / "data/cone/cone.ply")
    (templates / "no/template.png").copy(tmp_path / "data/sign/sign.png")
    records = read_manifest(toughen.synth(tmp_path / "data", tmp_path / "out", format="yolo", count=4, size=96).parent)
    assert {"cone", "sign"} in [{instance["class"] for instance in record["instances"]} for record in records]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"format": "voc"}, "coco"),
        ({"format": "yolo", "size": 20}, "64"),
        ({"format": "yolo", "augment": "rfc"}, "--augment"),
        ({}, "--augment"),
        ({"format": "yolo"}, "coco"),
        ({"augment": "cutouts"}, "coco"),
    ],
)
def test_invalid_or_changed_options_leave_the_output_alone(templates, outputs, options, pattern):
    expected = read_files(outputs["coco"])
    with pytest.raises(toughen.ToughenError, match=pattern):
        toughen.synth(templates, outputs["coco"], **OPTIONS | options)
    assert read_files(outputs["coco"]) == expected
