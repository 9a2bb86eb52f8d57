"""Annotated images beside class directories."""

import json
import shutil
from pathlib import Path

import pytest
from annotated_photos import CLASSES, build_coco, write_coco, write_text, write_yolo
from PIL import Image
from samples import COLORS, write_classes

from toughen import ToughenError
from toughen.datasets.index import DatasetIndex, find_annotated_split, list_synthesis_sources, list_test_images

OBJECT_COUNTS = dict.fromkeys(CLASSES, 1)


def write_templates(root):
    root.mkdir(parents=True)
    for name, color in COLORS.items():
        Image.new("RGB", (16, 16), color).save(root / f"{name}.png")


def write_meshes(root, path_format):
    for name in CLASSES:
        write_text(root / path_format.format(name), "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")


TRAINING_LAYOUTS = {
    "train": lambda root: write_classes(root / "train", 1),
    "classes": lambda root: write_classes(root, 1),
    "files": write_templates,
    "files-in-train": lambda root: write_templates(root / "train"),
    "meshes": lambda root: write_meshes(root, "{}.obj"),
    "mesh-directories": lambda root: write_meshes(root, "train/{}/model.obj"),
}
ANNOTATED_LAYOUTS = {
    "coco": lambda root, split: write_coco(root / split),
    "coco-beside-images": lambda root, split: write_coco(root / split, images="."),
    "coco-at-root": lambda root, split: write_coco(root, file_name=f"annotations/instances_{split}.json", images=split),
    "yolo": lambda root, split: write_yolo(root / split),
    "labelimg": lambda root, split: write_yolo(root / split, ".", "."),
    "cvat": lambda root, split: write_yolo(root / split, "obj_train_data", "obj_train_data", "obj.names"),
    "ultralytics": lambda root, split: write_yolo(root, f"images/{split}", f"labels/{split}"),
}


@pytest.mark.parametrize("annotated_layout", ANNOTATED_LAYOUTS)
@pytest.mark.parametrize("training_layout", TRAINING_LAYOUTS)
def test_annotated_splits_add_no_class(tmp_path, caplog, training_layout, annotated_layout):
    TRAINING_LAYOUTS[training_layout](root := tmp_path / "shop")
    expected = DatasetIndex.from_source(root, tmp_path / "run", None)
    for split in ("val", "test"):
        ANNOTATED_LAYOUTS[annotated_layout](root, split)
    index = DatasetIndex.from_source(root, tmp_path / "run", None)
    assert (index.train, index.meshes, index.evaluation_splits) == (expected.train, expected.meshes, {})
    assert index.annotated_splits.keys() == {"val", "test"}
    for split, annotations in index.annotated_splits.items():
        assert annotations.count_objects() == OBJECT_COUNTS
        assert [split in Path(path).parts for path in annotations.paths] == [True] * 3
    assert find_annotated_split(root, CLASSES).read_annotations() == index.annotated_splits["test"]
    if not index.meshes:
        assert list_synthesis_sources(root, tmp_path / "run") == expected.train
    assert not caplog.text


def test_zip_with_a_split_of_both_class_directories_and_annotated_images(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    for split in ("train", "val", "test"):
        write_classes(tmp_path / "shop" / split, 2)
    write_yolo(tmp_path / "shop/val")
    archive = shutil.make_archive(tmp_path / "shop", "zip", tmp_path, "shop")
    index = DatasetIndex.from_source(archive, tmp_path / "run", None)
    assert {split: len(samples) for split, samples in index.evaluation_splits.items()} == {"val": 6, "test": 6}
    assert index.annotated_splits["val"].count_objects() == OBJECT_COUNTS
    assert find_annotated_split(archive, CLASSES) is None
    assert find_annotated_split(archive, CLASSES, ("val", "test")).samples == index.evaluation_splits["val"]
    assert not caplog.text


def test_damaged_annotations_fail_only_when_they_are_used(tmp_path):
    write_classes(tmp_path / "train", 1)
    write_text(write_coco(tmp_path / "val") / "annotations.json", "{")
    index = DatasetIndex.from_source(tmp_path, tmp_path / "run", None)
    with pytest.raises(ToughenError, match=r"annotations\.json"):
        _ = index.annotated_splits


def test_class_directories_stay_classes_beside_other_files(tmp_path):
    write_classes(tmp_path, 2)
    expected = list_test_images(tmp_path)
    write_text(tmp_path / "classes.txt", "\n".join(CLASSES))
    write_text(tmp_path / "annotations.json", '{"red/000.png": "a caption"}')
    write_text(tmp_path / "red/000.txt", "2 0.5 0.5 1 1")
    assert find_annotated_split(tmp_path, CLASSES) is None
    write_text(tmp_path / "annotations.json", json.dumps(build_coco({"red/000.png": [("red", (0, 0, 9, 9))]})))
    assert find_annotated_split(tmp_path, CLASSES).samples == find_annotated_split(tmp_path, None).samples == expected
    assert DatasetIndex.from_source(tmp_path, tmp_path / "run", None).train == expected


def test_captions_are_not_labels(tmp_path):
    write_templates(root := tmp_path / "templates")
    write_text(root / "red.txt", "3 red squares")
    assert find_annotated_split(root, CLASSES) is None


@pytest.mark.parametrize("annotated_layout", ["coco", "coco-beside-images", "yolo", "labelimg"])
def test_annotated_training_images_are_an_error(tmp_path, annotated_layout):
    for split in ("train", "valid"):
        ANNOTATED_LAYOUTS[annotated_layout](tmp_path, split)
    with pytest.raises(ToughenError, match="templates"):
        DatasetIndex.from_source(tmp_path, tmp_path / "run", None)
