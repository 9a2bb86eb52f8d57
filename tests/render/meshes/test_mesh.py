"""Tests of loading and rendering a `Mesh`, and of training on mesh files."""

import json
import re

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from samples import FAST_OPTIONS, write_images

import toughen
from toughen import Light, Mesh, Scene, SceneRanges, ToughenError

BLACK = Image.new("RGB", (8, 8))
QUADRANTS = np.array([[(200, 0, 0), (0, 200, 0)], [(0, 0, 200), (200, 200, 0)]], np.uint8)


def make_square_mesh(textured=True):
    """Return a square that faces +z, with red and green quadrants on top, and blue and yellow ones below."""
    vertices, triangles = trimesh.remesh.subdivide_to_size(
        np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)], float), np.array([(0, 1, 2), (0, 2, 3)]), 0.3
    )
    mesh, uv = trimesh.Trimesh(vertices, triangles, process=False), (vertices[:, :2] + 1) / 2
    if textured:
        texture = Image.fromarray(QUADRANTS).resize((64, 64), Image.Resampling.NEAREST)
        material = trimesh.visual.material.SimpleMaterial(texture, diffuse=(255, 255, 255))
        mesh.visual = trimesh.visual.TextureVisuals(uv, material)
    else:
        mesh.visual.vertex_colors = QUADRANTS[(uv[:, 1] < 0.5).astype(int), (uv[:, 0] > 0.5).astype(int)]
    return mesh


def export_mesh(mesh, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    mesh.export(path)
    return path


def render_quadrants(path):
    return Mesh.from_file(path).render(Scene(), 40, BLACK)[0][:, 12::16, 12::16].permute(1, 2, 0).numpy().astype(int)


@pytest.mark.parametrize(("name", "textured"), [("a.obj", True), ("a.glb", True), ("a.ply", False), ("a.OBJ", False)])
@pytest.mark.parametrize(("scale", "origin"), [(1, 0), (1e-4, 0), (300, 5e5)])
def test_each_format_renders_upright_at_any_scale_and_origin(tmp_path, name, textured, scale, origin):
    mesh = make_square_mesh(textured).apply_scale(scale).apply_translation([origin] * 3)
    assert np.abs(render_quadrants(export_mesh(mesh, tmp_path / name)) - QUADRANTS).max() <= 2


def test_submeshes_keep_relative_positions(tmp_path):
    scene = trimesh.Scene()
    for x, color in ((-1, (255, 0, 0)), (1, (0, 0, 255))):
        sphere = trimesh.creation.icosphere(2, vertex_colors=color)
        scene.add_geometry(sphere, transform=trimesh.transformations.translation_matrix((x, 0, 0)))
    front, back = Mesh.from_file(export_mesh(scene, tmp_path / "a.glb")).render([Scene(), Scene(yaw=180)], 40, BLACK)
    assert front[:, 20, 10].tolist() == back[:, 20, 30].tolist() == [255, 0, 0]
    assert front[:, 20, 30].tolist() == [0, 0, 255]


@pytest.mark.parametrize("inside_out", [False, True])
def test_sphere_shading_follows_lambert_law(tmp_path, inside_out):
    sphere = trimesh.creation.icosphere(6, vertex_colors=(255, 255, 255))
    if inside_out:
        sphere.invert()
    scene = Scene(yaw=40, roll=70, ambient=0, lights=(Light((1000, 0, 0)),))
    row = Mesh.from_file(export_mesh(sphere, tmp_path / "a.ply")).render(scene, 64, BLACK)[0, 0, 32].numpy() / 255
    x = np.linspace(0.1, 0.4, 4)
    columns = 64 * (0.5 + x * 2.5 / (2.5 - np.sqrt(0.25 - x**2))) - 0.5
    assert np.interp(columns, np.arange(64), row) ** 2 == pytest.approx(2 * x, abs=0.02)
    assert row[:30].max() == 0


@pytest.mark.parametrize(
    ("name", "content", "expected_pattern"),
    [
        ("a.obj", b"", "no triangles"),
        ("a.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\n", "point cloud"),
        ("a.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 9\n", "IndexError"),
        ("a.obj", b"v 0 0 0\nv nan 0 0\nv 0 1 0\nf 1 2 3\n", "NaN"),
        ("a.obj", b"v 0 0 0\nv 0 0 0\nv 0 0 0\nf 1 2 3\n", "no surface"),
        ("a.glb", b"", "JSONDecodeError"),
        ("a.glb", make_square_mesh().export(file_type="glb")[:900], "EOFError"),
        ("a.ply", make_square_mesh(False).export(file_type="ply")[:900], "ValueError"),
    ],
    ids=[
        "empty obj",
        "no faces",
        "index out of range",
        "nan",
        "zero area",
        "empty glb",
        "truncated glb",
        "truncated ply",
    ],
)
def test_invalid_file_error_names_path_and_cause(tmp_path, name, content, expected_pattern):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ToughenError, match=expected_pattern) as error:
        Mesh.from_file(tmp_path / name)
    assert name in str(error.value)


def test_texture_outside_mesh_directory_is_reported_missing(tmp_path):
    path = export_mesh(make_square_mesh(), tmp_path / "scan" / "a.obj")
    (texture,), (material,) = path.parent.glob("*.png"), path.parent.glob("*.mtl")
    texture.rename(tmp_path / texture.name)
    material.write_text(material.read_text().replace(texture.name, f"../{texture.name}"))
    with pytest.raises(ToughenError, match=texture.name):
        Mesh.from_file(path)


def test_synth_manifest_reproduces_mesh_renders(tmp_path, shell):
    path = export_mesh(make_square_mesh(), tmp_path / "card.glb")
    backgrounds = write_images(tmp_path / "backgrounds", (9, 90, 200), 2, image_size=48)
    options = "--augment", "mesh", "--count", 3, "--size", 24, "--backgrounds", backgrounds
    assert shell("synth", path, "--out", tmp_path / "output", *options).status == 0
    records = [json.loads(line) for line in (tmp_path / "output" / "manifest.jsonl").read_text().splitlines()]
    assert [record["class"] for record in records] == ["card"] * 3
    for record in records:
        mesh, donor = (Mesh.from_file(record[key], 24) if key in record else None for key in ("source", "donor"))
        replayed = mesh.render(Scene.from_dict(record["scene"]), 24, record["background"], donor)
        assert torch.equal(replayed[0], toughen.read_image(tmp_path / "output" / record["file"]))


def test_train_on_mesh_directory_classifies_renders(tmp_path):
    sphere = trimesh.creation.icosphere(2)
    texture = Image.new("RGB", (8, 8), (30, 60, 220))
    sphere.visual = trimesh.visual.TextureVisuals(np.full((len(sphere.vertices), 2), 0.5), image=texture)
    box = trimesh.creation.box(vertex_colors=(220, 40, 30))
    paths = {
        "ball": export_mesh(sphere, tmp_path / "data" / "ball" / "scan.obj"),
        "box": export_mesh(box, tmp_path / "data" / "box.ply"),
    }
    classifier = toughen.train(tmp_path / "data", tmp_path / "run", **FAST_OPTIONS)
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    # The sphere's texture file is not a training image, and no test set is made from renders.
    assert (results["settings"]["augment"], results["settings"]["training_images"]) == ("mesh", 128)
    assert "accuracy" not in results
    assert classifier.threshold is not None
    for name, path in paths.items():
        predictions = classifier.predict(Mesh.from_file(path).render(SceneRanges.objects().sample(20, seed=5), 16))
        assert sum(prediction["label"] == name for prediction in predictions) >= 17


def test_mesh_options_raise_for_dataset_without_meshes(data, tmp_path):
    with pytest.raises(ToughenError, match=f"{re.escape(str(data))}.*OBJ, GLB or PLY"):
        toughen.train(data, tmp_path, "mesh")
    with pytest.raises(ToughenError, match=r"--backgrounds.*mesh"):
        toughen.train(data, tmp_path, "flip", backgrounds=data)


def test_shared_texture_directory_is_not_a_class(tmp_path):
    (tmp_path / "textures").mkdir()
    for name in ("blue", "red"):
        Image.new("RGB", (8, 8), name).save(tmp_path / "textures" / f"{name}.png")
        (tmp_path / f"{name}.mtl").write_text(f"newmtl a\nmap_Kd textures/{name}.png\n")
        (tmp_path / f"{name}.obj").write_text(f"mtllib {name}.mtl\nv 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nf 1/1 2/1 3/1\n")
    assert toughen.SynthDataset(tmp_path, "mesh", 16, always=False).classes == ["blue", "red"]
