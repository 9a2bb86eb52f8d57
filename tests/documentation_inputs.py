"""The files that the documentation's code blocks name. To let a page use another one, add it to `WRITERS_BY_PATH`."""

import shutil
from functools import partial

import numpy as np
import onnx
import onnx.parser
import trimesh
from PIL import Image, ImageDraw
from samples import COLORS, make_smooth_noise


def copy_fixture(name, path, get_fixture):
    shutil.copytree(get_fixture(name), path)


def write_portrait(path, get_fixture):
    Image.open(get_fixture("portrait")).convert("RGB").save(path)


def write_people(path, get_fixture):
    for name, image in get_fixture("portraits").items():
        (path / name).mkdir(parents=True)
        image.save(path / name / "0.png")


def write_photo(path, _):
    make_smooth_noise(np.random.default_rng(list(path.name.encode())), 96).save(path)


def write_photos(path, get_fixture):
    path.mkdir()
    for index in range(3):
        write_photo(path / f"{index}.jpg", get_fixture)


def write_templates(path, _):
    for side_count, (name, color) in enumerate(COLORS.items(), start=4):
        template = Image.new("RGBA", (100, 100))
        ImageDraw.Draw(template).regular_polygon((50, 50, 48), side_count, fill=color)
        (path / name).mkdir(parents=True)
        template.save(path / name / "0.png")


def write_annotated_photos(path, get_fixture):
    """Write YOLO labels with a box of each class of `write_templates`."""
    write_photos(path, get_fixture)
    (path / "classes.txt").write_text("\n".join(COLORS))
    for label in range(len(COLORS)):
        (path / f"{label}.txt").write_text(f"{label} 0.5 0.5 0.4 0.4")


def write_meshes(path, _):
    path.mkdir()
    trimesh.creation.annulus(0.4, 0.5, 1, sections=12).export(path / "mug.glb")
    trimesh.creation.box((1, 0.4, 0.3), vertex_colors=COLORS["red"]).export(path / "shoe.ply")


def write_face_network(path, _):
    """Write a network with the interface of a face network, whose embedding is a thumbnail."""
    graph = """
        <ir_version: 8, opset_import: ["" : 18]>
        thumbnail (float[batch, 3, 112, 112] faces) => (float[batch, 147] embeddings) {
            pooled = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (faces)
            embeddings = Flatten (pooled)
        }
    """
    onnx.save(onnx.parser.parse_model(graph), path)


# Each writer takes the path to create, and a function that returns a pytest fixture by name.
WRITERS_BY_PATH = {
    "photos": partial(copy_fixture, "data"),
    "runs/a": partial(copy_fixture, "run"),
    "other-things": partial(copy_fixture, "unknown"),
    "family": write_people,
    "catalogue": write_templates,
    "scans": write_meshes,
    **dict.fromkeys(("annotated-photos", "annotated-val"), write_annotated_photos),
    **dict.fromkeys(("ada.jpg", "new.jpg", "party.jpg"), write_portrait),
    **dict.fromkeys(("new-photo.jpg", "photo.jpg", "a.jpg", "b.jpg"), write_photo),
    **dict.fromkeys(("new-photos", "aisles", "rooms", "workshop"), write_photos),
    **dict.fromkeys(("arcface.onnx", "adaface.onnx"), write_face_network),
}
