"""Annotated images as the common tools export them."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from annotated_photos import (
    BOXES_BY_NAME,
    CLASSES,
    build_coco,
    draw_photo,
    write_coco,
    write_photos,
    write_text,
    write_yolo,
)
from PIL import ExifTags, Image
from samples import COLORS

from toughen import ToughenError
from toughen.datasets.annotations.annotated_images import AnnotatedBox, AnnotatedImage, Annotations
from toughen.datasets.index import find_annotated_split

NAMES_YAML = "names: [blue, green, red]\n"


def read_annotations(path):
    return find_annotated_split(path, CLASSES).read_annotations()


def read_boxes(path):
    return {
        Path(image.path).name: [(box.class_name, tuple(np.round(box.box, 6))) for box in image.boxes]
        for image in read_annotations(path).match_classes(CLASSES).images
    }


def write_roboflow_coco(root):
    content = build_coco()
    content["categories"].insert(0, {"id": 0, "name": "colors", "supercategory": "none"})
    write_coco(root / "test", content=content, file_name="_annotations.coco.json", images=".")
    for split in ("train", "valid"):
        write_coco(root / split, {"first.png": [("red", (1, 1, 9, 9))]}, file_name="_annotations.coco.json", images=".")


def write_roboflow_yolo(root):
    write_yolo(root / "test", names=None)
    write_text(write_photos(root / "valid/images").parent / "labels/first.txt", "0 0.5 0.5 0.1 0.1")
    write_text(root / "data.yaml", f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES_YAML}")


def write_ultralytics(root, entries="path: /content/datasets/colors\ntrain: images/train\nval: images/val\ntest:\n"):
    write_yolo(root, "images/val", "labels/val", names=None)
    write_photos(root / "images/train")
    write_text(root / "labels/train/first.txt", "0 0.5 0.5 0.1 0.1")
    write_text(root / "labels/val/empty.txt", "")
    write_text(root / "colors.yaml", f"{entries}names:\n  2: red\n  0: blue\n  1: green\n", "utf-8-sig")


def write_image_list(root):
    write_yolo(root, names=None)
    write_photos(root / "images", {"unlisted.png": []})
    write_text(root / "val.txt", "".join(f"data\\images\\{name}\r\n" for name in BOXES_BY_NAME))
    write_text(root / "data.yaml", f"val: [val.txt]\n{NAMES_YAML}")


def write_official_coco(root):
    write_coco(root, file_name="annotations/instances_val2017.json", images="val2017")
    write_coco(root, {"first.png": [("red", (1, 1, 9, 9))]}, None, "annotations/instances_train2017.json", "train2017")
    shutil.copy(root / "annotations/instances_train2017.json", root / "annotations/person_keypoints_val2017.json")


def write_coco_with_prefix(prefix):
    return lambda root: write_coco(root, content=build_coco(prefix=prefix), file_name="result.json")


LAYOUTS = {
    "coco": (write_coco, "annotations.json"),
    "roboflow-coco": (write_roboflow_coco, "test/_annotations.coco.json"),
    "cvat-coco": (
        lambda root: write_coco(root, file_name="annotations/instances_default.json", images="images/default"),
        "annotations/instances_default.json",
    ),
    "official-coco": (write_official_coco, "annotations/instances_val2017.json"),
    "coco-in-named-directory": (lambda root: write_coco(root, images="aisle 4"), "."),
    "label-studio-windows": (write_coco_with_prefix("images\\"), "result.json"),
    "label-studio-server": (write_coco_with_prefix("/home/me/label-studio/media/upload/3/"), "result.json"),
    "label-studio-url": (write_coco_with_prefix("/data/local-files/?d=my%20photos%5C"), "result.json"),
    "label-studio-yolo": (write_yolo, "images"),
    "names-among-labels": (lambda root: write_yolo(root, names="labels/classes.txt"), "."),
    "labelimg": (lambda root: write_yolo(root, ".", "."), "."),
    "cvat-yolo": (lambda root: write_yolo(root, "obj_train_data", "obj_train_data", "obj.names"), "obj_train_data"),
    "darknet": (lambda root: write_yolo(root / "test", ".", ".", "_darknet.labels"), "test"),
    "nested-images": (lambda root: write_yolo(root, "images/day 1", "labels/day 1"), "."),
    "roboflow-yolo": (write_roboflow_yolo, "test"),
    "roboflow-yaml": (write_roboflow_yolo, "data.yaml"),
    "ultralytics": (write_ultralytics, "images/val"),
    "ultralytics-yaml": (write_ultralytics, "colors.yaml"),
    "yaml-of-names": (lambda root: write_ultralytics(root, entries=""), "colors.yaml"),
    "image-list": (write_image_list, "data.yaml"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_read_from_its_directory_its_zip_and_its_inner_path(tmp_path, monkeypatch, caplog, layout):
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    write_layout, inner_path = LAYOUTS[layout]
    write_layout(root := tmp_path / "export")
    archive = shutil.make_archive(tmp_path / "export", "zip", tmp_path, "export")
    for path in (root, archive, root / inner_path):
        assert read_boxes(path) == BOXES_BY_NAME
    monkeypatch.chdir(root)
    assert read_boxes(".") == read_boxes(inner_path) == BOXES_BY_NAME
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_coco_with_byte_order_mark_text_ids_and_polygons(tmp_path, encoding):
    content = build_coco()
    for image in content["images"]:
        image |= {"id": f"image-{image['id']}", "width": None}
    for annotation in content["annotations"]:
        annotation |= {"image_id": f"image-{annotation['image_id']}", "category_id": str(annotation["category_id"])}
        annotation["iscrowd"] = "0"
    content["annotations"][0] |= {"bbox": [], "segmentation": [[10, 8, 20, 20], [40, 9, 12, 32]], "iscrowd": 1}
    write_photos(tmp_path / "images")
    write_text(tmp_path / "export.json", json.dumps(content), encoding)
    assert read_boxes(tmp_path) == BOXES_BY_NAME
    assert read_annotations(tmp_path).count_objects() == {"blue": 1, "green": 1}


@pytest.mark.parametrize(
    ("line", "yaml_suffix"),
    [
        ("1 0.25 0.25 0.75 0.3 0.5 0.75", ""),
        ("\ufeff1.0\t0.5 0.5 0.5 0.5 0.93\r\n\r\n", ""),
        ("1 0.5 0.5 0.5 0.5 0.1 0.1 2 0.9 0.9 2", "kpt_shape: [2, 3]"),
    ],
)
def test_yolo_polygons_confidences_and_keypoints(tmp_path, line, yaml_suffix):
    write_text(write_yolo(tmp_path, names=None) / "labels/second.txt", line)
    write_text(tmp_path / "data.yaml", NAMES_YAML + yaml_suffix)
    assert read_boxes(tmp_path) == BOXES_BY_NAME


def test_yaml_class_names_stay_text(tmp_path):
    write_text(write_yolo(tmp_path, names=None) / "data.yaml", "names: [010, no, 1.50]")
    assert set(read_annotations(tmp_path).count_objects()) == {"010", "no", "1.50"}


def write_rotated_photos(directory, orientation):
    """Replace each photo by one that is upright only after its EXIF `orientation`. Return the stored boxes."""
    inverse = {5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}[orientation]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored_boxes_by_name = {}
    for file_name, boxes in BOXES_BY_NAME.items():
        image = draw_photo(boxes).transpose(Image.Transpose[inverse])
        image.save(directory / file_name, "JPEG", exif=exif)
        stored_boxes_by_name[file_name] = [
            (name, Image.fromarray((np.array(image) == COLORS[name]).all(axis=2)).getbbox()) for name, _ in boxes
        ]
    return stored_boxes_by_name


@pytest.mark.parametrize("write_layout", [write_coco, write_yolo])
def test_boxes_follow_rotated_and_resized_images(tmp_path, caplog, write_layout):
    write_rotated_photos(write_layout(tmp_path) / "images", 6)
    draw_photo([], (60, 40)).save(tmp_path / "images/second.png")
    assert read_boxes(tmp_path) == BOXES_BY_NAME | {"second.png": [("green", (15, 10, 45, 30))]}
    assert not caplog.text


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("are_boxes_upright", [True, False])
def test_coco_with_the_size_before_the_exif_rotation(tmp_path, orientation, are_boxes_upright):
    stored_boxes_by_name = write_rotated_photos(write_photos(tmp_path), orientation)
    content = build_coco(BOXES_BY_NAME if are_boxes_upright else stored_boxes_by_name)
    for image in content["images"]:
        image |= {"width": 80, "height": 120}
    write_text(tmp_path / "annotations.json", json.dumps(content))
    assert read_boxes(tmp_path) == BOXES_BY_NAME


def test_image_that_was_rotated_after_annotation_is_an_error(tmp_path):
    draw_photo([], (80, 120)).save(write_coco(tmp_path) / "images/first.png")
    with pytest.raises(ToughenError, match=r"first\.png has been rotated"):
        read_annotations(tmp_path)


def test_missing_and_damaged_images_and_empty_boxes_are_left_out_and_named(tmp_path, caplog):
    content = build_coco()
    content["annotations"][0]["bbox"][2] = 0
    (write_coco(tmp_path, content=content) / "images/second.png").unlink()
    write_text(tmp_path / "images/empty.png", "not an image")
    assert read_boxes(tmp_path) == {"first.png": BOXES_BY_NAME["first.png"][1:]}
    assert [caplog.text.count(name) for name in BOXES_BY_NAME] == [1, 1, 1]


def test_corners_in_place_of_sizes_and_stretched_images_are_named(tmp_path, caplog):
    content = build_coco()
    content["annotations"][1]["bbox"] = [60, 40, 108, 72]
    draw_photo([], (60, 80)).save(write_coco(tmp_path, content=content) / "images/second.png")
    assert read_boxes(tmp_path)["second.png"] == [("green", (15, 20, 45, 60))]
    assert ["first.png" in caplog.messages[0], "second.png" in caplog.messages[1]] == [True, True]


def test_label_file_of_a_renamed_image_is_named(tmp_path, caplog):
    (write_yolo(tmp_path) / "images/second.png").rename(tmp_path / "images/renamed.png")
    assert read_boxes(tmp_path)["renamed.png"] == []
    assert "second.txt" in caplog.text


@pytest.mark.parametrize(
    ("key", "changes", "expected"),
    [
        ("annotations", {"category_id": 9}, r"annotations\[1\].*category_id 9"),
        ("annotations", {"image_id": 9}, r"annotations\[1\].*image_id 9"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[1\].*\[1, 2, 3\]"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, r"annotations\[1\].*-3"),
        ("annotations", {"bbox": [1, 2, float("nan"), 4]}, r"annotations\[1\].*nan"),
        ("annotations", {"bbox": [500, 2, 3, 4]}, r"outside.*first\.png"),
        ("images", {"id": 0}, r"images\[1\].*id 0"),
        ("images", {"file_name": "images/first.png"}, r"first\.png twice"),
        ("categories", {"id": 1}, r"categories\[1\].*id 1"),
    ],
)
def test_invalid_coco_entry_is_named(tmp_path, key, changes, expected):
    content = build_coco()
    content[key][1] |= changes
    with pytest.raises(ToughenError, match=expected) as error_info:
        read_annotations(write_coco(tmp_path, content=content))
    assert "annotations.json" in str(error_info.value)


@pytest.mark.parametrize(
    ("write_layout", "file_name", "text", "expected"),
    [
        (write_coco, "annotations.json", '{"images": [', r"annotations\.json is not valid JSON"),
        (write_coco, "annotations.json", "[]", r"annotations\.json has no list 'images'"),
        (write_coco, "annotations.json", json.dumps(build_coco({"lost.png": []})), r"lost\.png"),
        (write_coco, "annotations.json", json.dumps(build_coco({"first.png": [("red", (0, 0, 0.5, 1))]})), "fractions"),
        (write_coco, "instances_other.json", json.dumps(build_coco()), r"annotations\.json.*instances_other\.json"),
        (
            lambda root: write_photos(write_coco(root) / "photos").parent,
            "notes.txt",
            "",
            r"images/first\.png.*photos/first\.png",
        ),
        (write_yolo, "labels/first.txt", "\n3 0.5 0.5 0.1 0.1", r"line 2 of .*first\.txt.*index 3"),
        (write_yolo, "labels/first.txt", "0 50 40 10 10", r"line 1 of .*first\.txt.*0\.\.1"),
        (write_yolo, "labels/first.txt", "0 0,5 0,5 0,1 0,1", r"line 1 of .*first\.txt.*0,5"),
        (write_yolo, "labels/first.txt", "0 0.5 0.5", r"line 1 of .*first\.txt.*3 values"),
        (write_yolo, "data.yaml", "names: [red, green, blue]", r"data\.yaml.*classes\.txt.*different"),
        (write_yolo, "data.yaml", "names: [red", r"data\.yaml is not valid YAML"),
        (lambda root: write_yolo(root, names=None), "notes.txt", "", r"labels have no class names"),
    ],
)
def test_invalid_or_ambiguous_file_is_named(tmp_path, write_layout, file_name, text, expected):
    write_text(write_layout(tmp_path) / file_name, text)
    with pytest.raises(ToughenError, match=expected):
        read_annotations(tmp_path)


def test_annotations_in_a_zip_refer_only_to_its_own_images(tmp_path, monkeypatch):
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    outside = write_yolo(tmp_path / "outside")
    with zipfile.ZipFile(archive := tmp_path / "export.zip", "w") as file:
        file.writestr("coco.json", json.dumps(build_coco(prefix=f"{outside}/images/")))
        file.writestr("data.yaml", f"val: {outside}/images\n{NAMES_YAML}")
        file.writestr("list.yaml", f"val: val.txt\n{NAMES_YAML}")
        file.writestr("val.txt", f"{outside}/images/first.png")
    for name in ("coco.json", "data.yaml", "list.yaml"):
        with pytest.raises(ToughenError, match=name):
            read_annotations(archive / name)


def build_annotations(*categories):
    return Annotations(
        "boxes.json", [AnnotatedImage("a.png", [AnnotatedBox(name, (0, 0, 1, 1)) for name in categories])]
    )


def test_categories_match_classes_by_name_and_others_are_left_out(caplog):
    classes = ["07", "stop sign", "caf\u00e9", "a", "A", "0", "-5"]
    annotations = build_annotations("7", "Stop_Sign", "cafe\u0301", "A", "00", "5", "70", "70")
    assert list(annotations.match_classes(classes).count_objects()) == ["07", "stop sign", "caf\u00e9", "A", "0"]
    assert "'5', '70'" in caplog.text
    assert "(3)" in caplog.text


@pytest.mark.parametrize(
    ("categories", "expected"), [(["dog"], "'dog'"), ([], "has no box"), (["cat", "001"], "'1', '01'")]
)
def test_no_match_or_several_matches_is_an_error(categories, expected):
    with pytest.raises(ToughenError, match=expected):
        build_annotations(*categories).match_classes(["cat", "1", "01"])


def test_real_scenes_have_the_boxes_of_their_file(real_data):
    directory = real_data / "scenes/table/val"
    content = json.loads((directory / "annotations.json").read_text())
    annotations = read_annotations(directory)
    assert len(annotations.images) == len(content["images"])
    corners = [[x, y, x + w, y + h] for x, y, w, h in (item["bbox"] for item in content["annotations"])]
    assert [list(box.box) for image in annotations.images for box in image.boxes] == corners
