"""Tests of STL and 3MF files, polygonal faces and sharp edges."""

import struct
import zipfile

import numpy as np
import pytest
import trimesh

from toughen import Light, Mesh, Scene, ToughenError
from toughen.render.meshes import threemf
from toughen.render.meshes.mesh_loader import load_submeshes
from toughen.render.meshes.mesh_processing import simplify_surface

BOX = trimesh.creation.box((4, 2, 1))
# A fan from the first corner would cover an area of 4.
L_SHAPE = [(2, 1, 0), (1, 1, 0), (1, 2, 0), (0, 2, 0), (0, 0, 0), (2, 0, 0)]


def load_triangles(path):
    return np.concatenate([submesh.vertices[submesh.triangles] for submesh in load_submeshes(path)[0]])


def compute_volume(triangles):
    return np.linalg.det(triangles).sum() / 6


def compute_normal_deviations(surface):
    """Return the angle in degrees between each corner's normal and its face's, (T, 3), and the face normals."""
    face_normals = trimesh.Trimesh(surface.vertices, surface.triangles, process=False).face_normals
    normals = surface.normals / np.linalg.norm(surface.normals, axis=1, keepdims=True)
    cosines = np.einsum("tcd,td->tc", normals[surface.triangles], face_normals)
    return np.degrees(np.arccos(cosines.clip(-1, 1))), face_normals


ASCII_STL = BOX.export(file_type="stl_ascii")


@pytest.mark.parametrize(
    ("name", "content", "box_count"),
    [
        ("a.STL", BOX.export(file_type="stl"), 1),
        ("a.stl", b"solid binary".ljust(80) + BOX.export(file_type="stl")[80:], 1),
        ("a.stl", ASCII_STL.upper().replace("SOLID", "SOLID Tür", 1).replace("\n", "\r\n").encode("cp1252"), 1),
        ("a.stl", f"{ASCII_STL}\n{ASCII_STL}".encode(), 2),
        ("a.3mf", BOX.export(file_type="3mf"), 1),
    ],
    ids=["binary", "binary with a text header", "upper-case ascii", "two solids", "3mf"],
)
def test_stl_and_3mf_keep_the_volume(tmp_path, name, content, box_count):
    (tmp_path / name).write_bytes(content)
    assert compute_volume(load_triangles(tmp_path / name)) == pytest.approx(8 * box_count)
    (tmp_path / name).write_bytes(content[:300])
    with pytest.raises(ToughenError, match=name):
        load_submeshes(tmp_path / name)


def write_3mf(path, triangle_attributes=""):
    def format_mesh(first_attributes):
        vertices = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in BOX.vertices)
        triangles = "".join(f'<triangle v1="{a}" v2="{b}" v3="{c}"/>' for a, b, c in BOX.faces)
        triangles = triangles.replace("/>", f" {first_attributes}/>", 1)
        return f"<mesh><vertices>{vertices}</vertices><triangles>{triangles}</triangles></mesh>"

    model = f"""<model xmlns="http://schemas.microsoft.com/3dmanufacturing/core/2015/02" xmlns:m="urn:materials">
    <resources>
      <basematerials id="1"><base displaycolor="#000000"/><base displaycolor="#FF0000FF"/></basematerials>
      <m:colorgroup id="2"><m:color color="#00FF00"/><m:color color="#0000FF"/></m:colorgroup>
      <m:texture2dgroup id="6"/>
      <object id="3" name="part">{format_mesh("")}</object>
      <object id="4" name="part" pid="1" pindex="1">{format_mesh(triangle_attributes)}</object>
      <object id="5"><components><component objectid="4" transform="-1 0 0 0 1 0 0 0 1 10 0 0"/></components></object>
    </resources>
    <build><item objectid="5" transform="1 0 0 0 1 0 0 0 1 0 20 0"/><item objectid="3"/></build></model>"""
    with zipfile.ZipFile(path, "w") as package:
        package.writestr("3D/3dmodel.model", model)
    return path


def test_3mf_applies_transforms_and_colors(tmp_path):
    path = write_3mf(tmp_path / "a.3mf", 'pid="2" p1="0" p2="1"')
    plain, colored = sorted(load_submeshes(path)[0], key=lambda submesh: submesh.vertices.max())
    assert compute_volume(load_triangles(path)) == pytest.approx(16)
    np.testing.assert_allclose(colored.vertices.min(axis=0), (8, 19, -0.5))
    np.testing.assert_allclose(colored.colors, [(0, 1, 0), (0, 0, 1), (0, 1, 0), *[(1, 0, 0)] * 33])
    assert np.ptp(plain.colors) == 0


def test_3mf_texture_is_reported_and_size_is_limited(tmp_path, monkeypatch, caplog):
    load_submeshes(write_3mf(tmp_path / "a.3mf", 'pid="6" p1="0"'))
    assert "a.3mf" in caplog.text
    monkeypatch.setattr(threemf, "MAX_FILE_BYTES", 1000)
    with pytest.raises(ToughenError, match="limit"):
        load_submeshes(tmp_path / "a.3mf")


def write_polygons(path, encoding, vertices, faces):
    if encoding == "obj":
        lines = [f"v {x} {y} {z}" for x, y, z in vertices]
        path.write_text("\n".join(lines + ["f " + " ".join(str(index + 1) for index in face) for face in faces]))
        return
    header = (
        f"ply\nformat {encoding} 1.0\nelement vertex {len(vertices)}\n"
        "property float x\nproperty float y\nproperty float z\n"
        f"element face {len(faces)}\nproperty list uchar int vertex_indices\n"
        "property uchar red\nproperty uchar green\nproperty uchar blue\nend_header\n"
    )
    rows = [("3f", vertex) for vertex in vertices]
    rows += [(f"B{len(face)}i3B", (len(face), *face, 255 * (len(face) == 4), 255, 0)) for face in faces]
    if encoding == "ascii":
        body = "".join(" ".join(map(str, values)) + "\n" for _, values in rows).encode()
    else:
        body = b"".join(struct.pack((">" if "big" in encoding else "<") + codes, *values) for codes, values in rows)
    path.write_bytes(header.encode() + body)


@pytest.mark.parametrize("encoding", ["obj", "ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize("direction", [1, -1])
def test_mixed_and_concave_polygons_keep_area_and_winding(tmp_path, encoding, direction):
    path = tmp_path / ("a.obj" if encoding == "obj" else "a.ply")
    # A triangle of area 1, the L of area 3, and a dart of area 1.
    faces = [face[::direction] for face in ([4, 5, 1], [0, 1, 2, 3, 4, 5], [5, 6, 3, 4])]
    write_polygons(path, encoding, [*L_SHAPE, (0.5, 0.5, 0)], faces)
    first, second, third = load_triangles(path).transpose(1, 0, 2)
    areas = direction * np.cross(second - first, third - first)[:, 2] / 2
    assert areas.min() > 0
    assert areas.sum() == pytest.approx(5)
    if encoding != "obj":
        assert areas[load_submeshes(path)[0][0].colors[::3, 0] == 1].sum() == pytest.approx(1)


@pytest.mark.parametrize(("name", "section_count"), [("a.ply", 32), ("a.stl", 32), ("a.3mf", 32), ("a.stl", 700)])
def test_planar_face_of_a_washer_is_shaded_evenly(tmp_path, name, section_count):
    trimesh.creation.annulus(5, 12, 4, sections=section_count).export(tmp_path / name)
    mesh = Mesh.from_file(tmp_path / name)
    image = mesh.render(Scene(lights=(Light((30, -30, -30)),), ambient=0.2), size=200)[0].numpy()
    radii = np.hypot(*np.mgrid[-99.5:100, -99.5:100])
    assert np.ptp(image[:, (radii >= 55) & (radii <= 85)]) < 15
    # Scenes with a placement use a simplified copy.
    deviations, face_normals = compute_normal_deviations(simplify_surface(mesh.surfaces[0], 32))
    assert np.median(deviations[np.abs(face_normals[:, 2]) > 0.999].max(axis=1)) < 0.1


def test_chamfer_is_sharp_and_curved_wall_is_smooth(tmp_path):
    profile = [(0, -1), (1, -1), (1, 0.9), (1 - 0.1 * 3**0.5, 1), (0, 1)]
    trimesh.creation.revolve(profile, sections=24).export(tmp_path / "a.stl")
    surface = Mesh.from_file(tmp_path / "a.stl").surfaces[0]
    deviations, face_normals = compute_normal_deviations(surface)
    assert deviations[np.abs(face_normals[:, 2]) > 0.999].max() < 0.1
    wall = np.unique(surface.triangles[np.abs(face_normals[:, 2]) < 0.001])
    radial_directions = trimesh.unitize(surface.vertices[wall] * (1, 1, 0))
    # A flat-shaded facet would deviate by 7.5 degrees.
    assert (trimesh.unitize(surface.normals[wall]) * radial_directions).sum(axis=1).min() > np.cos(np.radians(3))


@pytest.mark.parametrize(("name", "pattern"), [("a.stp", "STEP"), ("a.FBX", "FBX"), ("a.usdz", "USDZ")])
def test_error_names_the_unsupported_format(tmp_path, name, pattern):
    (tmp_path / name).touch()
    with pytest.raises(ToughenError, match=f"{pattern} format.*STL"):
        Mesh.from_file(tmp_path / name)
