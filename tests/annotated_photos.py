"""Photos of colored rectangles, and writers of their boxes in COCO and YOLO format."""

import json

import numpy as np
from PIL import Image
from samples import COLORS

CLASSES = list(COLORS)
IMAGE_SIZE = (120, 80)
# The class and (left, top, right, bottom) of each object, by file name.
BOXES_BY_NAME = {
    "first.png": [("red", (10, 8, 40, 32)), ("blue", (60, 40, 108, 72))],
    "second.png": [("green", (30, 20, 90, 60))],
    "empty.png": [],
}


def draw_photo(boxes, size=IMAGE_SIZE):
    pixels = np.full((size[1], size[0], 3), 128, np.uint8)
    for name, (left, top, right, bottom) in boxes:
        pixels[top:bottom, left:right] = COLORS[name]
    return Image.fromarray(pixels)


def write_photos(directory, boxes_by_name=BOXES_BY_NAME):
    directory.mkdir(parents=True, exist_ok=True)
    for name, boxes in boxes_by_name.items():
        draw_photo(boxes).save(directory / name)
    return directory


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def build_coco(boxes_by_name=BOXES_BY_NAME, prefix=""):
    width, height = IMAGE_SIZE
    images, annotations = [], []
    for image_id, (file_name, boxes) in enumerate(boxes_by_name.items()):
        images.append({"id": image_id, "file_name": prefix + file_name, "width": width, "height": height})
        for name, (left, top, right, bottom) in boxes:
            ids = {"id": len(annotations), "image_id": image_id, "category_id": CLASSES.index(name) + 1}
            annotations.append(ids | {"bbox": [left, top, right - left, bottom - top]})
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(CLASSES)]
    return {"images": images, "categories": categories, "annotations": annotations}


def write_coco(root, boxes_by_name=BOXES_BY_NAME, content=None, file_name="annotations.json", images="images"):
    write_photos(root / images, boxes_by_name)
    write_text(root / file_name, json.dumps(content or build_coco(boxes_by_name)))
    return root


def write_yolo(root, images="images", labels="labels", names="classes.txt"):
    """Write `BOXES_BY_NAME`. An image without objects gets no label file."""
    write_photos(root / images)
    width, height = IMAGE_SIZE
    for file_name, boxes in BOXES_BY_NAME.items():
        lines = [
            f"{CLASSES.index(name)} {(left + right) / 2 / width} {(top + bottom) / 2 / height} "
            f"{(right - left) / width} {(bottom - top) / height}\n"
            for name, (left, top, right, bottom) in boxes
        ]
        if lines:
            write_text((root / labels / file_name).with_suffix(".txt"), "".join(lines))
    if names:
        write_text(root / names, "\n".join(CLASSES))
    return root
