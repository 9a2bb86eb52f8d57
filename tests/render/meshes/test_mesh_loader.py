"""Tests of the glTF, OBJ and PLY readers.

Each file contains a square that faces +z. Its expected quadrants are red and green on top, blue and yellow below.
"""

import base64
import io
import json
import struct

import numpy as np
import pytest
from PIL import Image

from toughen import Mesh, Scene, ToughenError
from toughen.render.meshes.mesh_loader import load_submeshes

BACKGROUND_COLOR = (90, 90, 90)
QUADRANTS = np.array([[(200, 0, 0), (0, 200, 0)], [(0, 0, 200), (200, 200, 0)]], np.uint8)
RED = np.broadcast_to(QUADRANTS[0, 0], (2, 2, 3))
CORNERS = np.array([(-1, 1, 0), (-1, -1, 0), (1, 1, 0), (1, -1, 0)], "f4")
UV = np.array([(0, 0), (0, 1), (1, 0), (1, 1)], "f4")


def encode_texture(quadrants=QUADRANTS, image_format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(quadrants.repeat(16, 0).repeat(16, 1)).save(buffer, image_format, lossless=True)
    return buffer.getvalue()


def render_file(path, size=40):
    image = Mesh.from_file(path).render(Scene(), size, Image.new("RGB", (8, 8), BACKGROUND_COLOR))[0]
    return image.permute(1, 2, 0).numpy().astype(int)


def assert_renders_as(path, expected=QUADRANTS):
    np.testing.assert_allclose(render_file(path)[12::16, 12::16], expected, atol=2)


class GltfBuilder(dict):
    def __init__(self, uv=UV, image=None, texture_info=None, sampler=None, **material):
        super().__init__(asset={"version": "2.0"}, accessors=[], bufferViews=[], scenes=[{"nodes": [0]}])
        self.buffer = b""
        self.attributes = {"POSITION": self.add_accessor(CORNERS), "TEXCOORD_0": self.add_accessor(uv)}
        self.primitive = {"attributes": self.attributes, "material": 0, "mode": 5}
        self.material = {"pbrMetallicRoughness": {"baseColorTexture": {"index": 0, **(texture_info or {})}}, **material}
        self.update(nodes=[{"mesh": 0}], meshes=[{"primitives": [self.primitive]}], materials=[self.material])
        self.update(textures=[{"source": 0, "sampler": 0}], samplers=[sampler or {}])
        self.update(images=[{"bufferView": self.add_buffer_view(image or encode_texture())}])

    def add_buffer_view(self, content, **fields):
        self["bufferViews"].append({"buffer": 0, "byteOffset": len(self.buffer), "byteLength": len(content), **fields})
        self.buffer += content + bytes(-len(content) % 4)
        return len(self["bufferViews"]) - 1

    def add_accessor(self, values):
        """Append `values` with padding before and between the elements, as in an interleaved buffer."""
        padded = np.pad(values, ((0, 0), (4, 4 - values.shape[1])))
        view = self.add_buffer_view(padded.tobytes(), byteStride=8 * values.itemsize)
        component_type = {"f": 5126, "B": 5121, "H": 5123, "h": 5122}[values.dtype.char]
        accessor = {
            "bufferView": view,
            "byteOffset": 4 * values.itemsize,
            "componentType": component_type,
            "count": len(values),
        }
        self["accessors"].append({**accessor, "type": f"VEC{values.shape[1]}", "normalized": component_type != 5126})
        return len(self["accessors"]) - 1

    def save(self, directory):
        text = json.dumps({**self, "buffers": [{"byteLength": len(self.buffer)}]}).encode()
        chunks = ((b"JSON", text + b" " * (-len(text) % 4)), (b"BIN\0", self.buffer))
        content = b"".join(struct.pack("<I", len(chunk)) + chunk_type + chunk for chunk_type, chunk in chunks)
        (directory / "a.glb").write_bytes(b"glTF" + struct.pack("<II", 2, 12 + len(content)) + content)
        return directory / "a.glb"


def make_texture_transform(**values):
    return {"extensions": {"KHR_texture_transform": values}}


GLTF_CASES = {
    "default": {},
    "uint8 uv": {"uv": (UV * 255).astype("u1")},
    "uint16 uv": {"uv": (UV * 65535).astype("u2")},
    "int16 uv with scale": {"uv": (UV * -32767).astype("i2"), "texture_info": make_texture_transform(scale=[-1, -1])},
    "scale and offset": {
        "uv": UV / (4, 8) - 0.25,
        "texture_info": make_texture_transform(scale=[4, 8], offset=[1.0, 2.0]),
    },
    "repeated with large offset": {"uv": UV + 40},
    "mirrored": {"uv": (2, 0) + UV * (-1, 1), "sampler": {"wrapS": 33648}},
    "clamped": {"uv": UV * 3 - 1, "sampler": {"wrapS": 33071, "wrapT": 33071}},
    "opaque mode ignores alpha": {"image": encode_texture(np.dstack([QUADRANTS, np.zeros((2, 2), "u1")]))},
    "emissive": {
        "pbrMetallicRoughness": {"baseColorFactor": [0, 0, 0, 1]},
        "emissiveFactor": [1, 1, 1],
        "emissiveTexture": {"index": 0},
    },
    "specular-glossiness": {
        "pbrMetallicRoughness": {},
        "extensions": {"KHR_materials_pbrSpecularGlossiness": {"diffuseTexture": {"index": 0}}},
    },
}


@pytest.mark.parametrize("options", GLTF_CASES.values(), ids=GLTF_CASES)
def test_gltf_texture_mapping_follows_specification(tmp_path, options):
    if "uv" in options and options["uv"].dtype == float:
        options = {**options, "uv": options["uv"].astype("f4")}
    assert_renders_as(GltfBuilder(**options).save(tmp_path))


def test_gltf_texture_transform_matches_specification_example(tmp_path):
    """The example "utilizes only the lower left quadrant of the source image, rotated clockwise 90°"."""
    atlas = np.zeros((4, 4, 3), np.uint8)
    atlas[2:, :2] = np.rot90(QUADRANTS)
    texture_info = make_texture_transform(offset=[0, 1], rotation=np.pi / 2, scale=[0.5, 0.5])
    assert_renders_as(
        GltfBuilder(image=encode_texture(atlas), texture_info=texture_info, sampler={"wrapT": 33071}).save(tmp_path)
    )


@pytest.mark.parametrize("texture_info", [{"texCoord": 1}, make_texture_transform(texCoord=1)])
def test_gltf_reads_second_uv_set_from_sparse_accessor(tmp_path, texture_info):
    gltf = GltfBuilder(uv=UV[::-1], texture_info=texture_info)
    indices = {"bufferView": gltf.add_buffer_view(bytes([1, 2, 3])), "componentType": 5121}
    sparse = {"count": 3, "indices": indices, "values": {"bufferView": gltf.add_buffer_view(UV[1:].tobytes())}}
    gltf["accessors"].append({"componentType": 5126, "count": 4, "type": "VEC2", "sparse": sparse})
    gltf.attributes["TEXCOORD_1"] = len(gltf["accessors"]) - 1
    assert_renders_as(gltf.save(tmp_path))


def test_gltf_multiplies_factor_texture_and_vertex_colors(tmp_path):
    gltf = GltfBuilder()
    gltf.material["pbrMetallicRoughness"]["baseColorFactor"] = [0.25, 1, 1, 1]
    gltf.attributes["COLOR_0"] = gltf.add_accessor(np.tile(np.array([65535, 16384, 65535], "u2"), (4, 1)))
    assert_renders_as(gltf.save(tmp_path), QUADRANTS * (0.5, 0.5, 1))


def test_gltf_composes_node_transforms_of_default_scene(tmp_path):
    gltf = GltfBuilder()
    rotation_node = {"rotation": [0, 0, 0.5**0.5, 0.5**0.5], "children": [2]}
    reflection = {"mesh": 0, "matrix": np.diag([-1.0, 1, 1, 1]).ravel().tolist()}
    gltf.update(nodes=[{"mesh": 0, "translation": [9, 0, 0]}, rotation_node, reflection])
    gltf.update(scene=1, scenes=[{"nodes": [0]}, {"nodes": [1]}])
    assert_renders_as(gltf.save(tmp_path), np.rot90(QUADRANTS[:, ::-1]))


def test_gltf_json_file_loads_external_webp_texture(tmp_path):
    gltf = GltfBuilder()
    (tmp_path / "my map.webp").write_bytes(encode_texture(image_format="WEBP"))
    gltf.update(buffers=[{"uri": "data:application/gltf-buffer;base64," + base64.b64encode(gltf.buffer).decode()}])
    gltf.update(images=[{"uri": "my%20map.webp"}], textures=[{"extensions": {"EXT_texture_webp": {"source": 0}}}])
    (tmp_path / "a.gltf").write_text(json.dumps(gltf), "utf-8-sig")
    assert_renders_as(tmp_path / "a.gltf")


@pytest.mark.parametrize(
    ("material", "hole_indices"),
    [
        ({"alphaMode": "MASK"}, [(0, 1), (1, 0)]),
        ({"alphaMode": "MASK", "alphaCutoff": 0.2}, [(0, 1)]),
        ({"alphaMode": "BLEND"}, [(0, 1)]),
    ],
)
def test_gltf_alpha_mode_removes_transparent_regions(tmp_path, material, hole_indices, caplog):
    expected = QUADRANTS.copy()
    expected[*np.transpose(hole_indices)] = BACKGROUND_COLOR
    image = encode_texture(np.dstack([QUADRANTS, np.array([(255, 0), (100, 200)], "u1")]))
    assert_renders_as(GltfBuilder(image=image, **material).save(tmp_path), expected)
    assert ("BLEND" in caplog.text) == (material["alphaMode"] == "BLEND")


def test_gltf_hole_follows_alpha_mask_outline(tmp_path):
    y, x = np.mgrid[-1:1:256j, -1:1:256j]
    gray_and_alpha = np.dstack([np.full_like(x, 255), 255 * (np.hypot(x, y) < 0.8)]).astype("u1")
    buffer = io.BytesIO()
    Image.fromarray(gray_and_alpha).save(buffer, "PNG")
    disc = render_file(GltfBuilder(image=buffer.getvalue(), alphaMode="MASK").save(tmp_path), 200)[..., 0] > 170
    y, x = np.mgrid[:200, :200] - 99.5
    assert (disc != (np.hypot(x, y) < 0.8 * 100 / 2**0.5)).sum() < 0.02 * disc.sum()


def test_gltf_texture_beyond_tile_limit_keeps_mean_color(tmp_path):
    mean = render_file(GltfBuilder(uv=UV * 50).save(tmp_path), 100)[20:80, 20:80].mean(axis=(0, 1))
    np.testing.assert_allclose(mean, QUADRANTS.mean(axis=(0, 1)), atol=12)


@pytest.mark.parametrize(
    ("overrides", "expected_pattern"),
    [
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, "Draco"),
        ({"extensionsRequired": ["EXT_meshopt_compression"]}, "meshopt"),
        ({"extensionsRequired": ["ACME_holograms"]}, "ACME_holograms"),
        ({"textures": [{"extensions": {"KHR_texture_basisu": {"source": 0}}}]}, "KTX2"),
        ({"images": [{"uri": "data:;base64," + base64.b64encode(b"\xabKTX 20\xbb").decode()}]}, "KTX2"),
        ({"images": [{"bufferView": 0}]}, "'image 0'"),
        ({"images": [{"uri": "missing.png"}]}, "missing.png"),
        ({"materials": [{"pbrMetallicRoughness": {"baseColorTexture": {"index": 0, "texCoord": 1}}}]}, "TEXCOORD_1"),
    ],
)
def test_gltf_error_names_unsupported_feature_or_missing_asset(tmp_path, overrides, expected_pattern):
    gltf = GltfBuilder()
    gltf.update(overrides)
    with pytest.raises(ToughenError, match=expected_pattern):
        Mesh.from_file(gltf.save(tmp_path))


SQUARE = "v -1 -1 0{0}\nv 1 -1 0{0}\nv 1 1 0{0}\nv -1 1 0{0}\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\n"
OBJ = "# Größe, mtllib below, in C:\\Scans\\\nmtllib a.mtl\n" + SQUARE + "usemtl Käse\nf 1/1 2/2 3/3 4/4\n"
MTL = "newmtl Käse\nKd 0.6 0.6 0.6\nmap_Kd tür.png\n"


def write_obj(directory, obj=OBJ, mtl=MTL, vertex_color="", encoding="utf-8"):
    (directory / "a.obj").write_text(obj.format(vertex_color), encoding, newline="\r\n")
    (directory / "a.mtl").write_text(mtl, encoding, newline="\r\n")
    (directory / "tür.png").write_bytes(encode_texture())
    return directory / "a.obj"


OBJ_CASES = {
    **{encoding: {"encoding": encoding} for encoding in ("utf-8", "utf-8-sig", "cp1252", "utf-16")},
    "no usemtl": {"obj": OBJ.replace("usemtl Käse\n", "")},
    "two libraries": {"obj": OBJ.replace("a.mtl", "A.MTL a.mtl")},
    "tabs and relative indices": {"obj": OBJ.replace("f 1/1 2/2 3/3 4/4", "  f\t-4/-4 -3/-3 \\\n-2/-2 -1/-1")},
    "missing texture of an unused material": {"mtl": "newmtl other\nmap_Kd missing.png\n" + MTL},
    "options": {"mtl": MTL.replace("map_Kd", "\tmap_kd -bm 0.5 -blendu on -s 1 1 1 -o 0 0")},
    "absolute Windows path": {"mtl": MTL.replace("tür.png", '"D:\\My Scans\\TÜR.PNG"')},
    "texture and vertex colors": {"vertex_color": " 0.5 0.5 0.5"},
}


@pytest.mark.parametrize("options", OBJ_CASES.values(), ids=OBJ_CASES)
def test_obj_accepts_exporter_variants(tmp_path, options):
    assert_renders_as(write_obj(tmp_path, **options))
    assert "tür.png" in Mesh.from_file(tmp_path / "a.obj").assets


def test_obj_applies_map_scale_offset_and_alpha_mask(tmp_path):
    assert_renders_as(write_obj(tmp_path, mtl=MTL.replace("map_Kd", "map_Kd -s 0.5 0.5 -o 0 0.5")), RED)
    (tmp_path / "mask.png").write_bytes(encode_texture(np.array([(255, 255), (0, 0)], "u1")))
    assert_renders_as(write_obj(tmp_path, mtl=MTL + "map_d mask.png\n"), [QUADRANTS[0], [BACKGROUND_COLOR] * 2])


@pytest.mark.parametrize(
    ("vertex_color", "diffuse"),
    [
        (" 0.784 0 0", "0.8"),
        (" 200 0 0", "0.8"),
        ("\n#MRGB ffc80000", "0.8"),
        (" 1 1 1", "0.784 0 0"),
        ("", ".784 0 0"),
    ],
)
def test_obj_selects_vertex_colors_or_diffuse_color(tmp_path, vertex_color, diffuse):
    assert_renders_as(write_obj(tmp_path, mtl=f"newmtl Käse\nKd {diffuse}\n", vertex_color=vertex_color), RED)


@pytest.mark.parametrize(
    ("options", "expected_pattern"),
    [
        ({"mtl": "newmtl a\nnewmtl b\n"}, "'Käse'.*'a', 'b'"),
        ({"obj": OBJ.replace("1/1 2/2 3/3 4/4", "1 2 3 4")}, r"a\.obj.*UV"),
        ({"mtl": MTL.replace("tür.png", "a.obj")}, r"'a\.obj'"),
    ],
)
def test_obj_without_usable_material_or_texture_raises(tmp_path, options, expected_pattern):
    with pytest.raises(ToughenError, match=expected_pattern):
        Mesh.from_file(write_obj(tmp_path, **options))


def write_ply(
    directory, vertex_properties="", vertex_values=("",) * 4, face_properties="", face_values=("", ""), comment="Größe"
):
    def format_properties(names):
        return "".join(f"property {name}\n" for name in names.split(",") if name)

    vertex_rows = "".join(f"{x} {y} {z} {values}\n" for (x, y, z), values in zip(CORNERS, vertex_values, strict=True))
    header = (
        f"ply\nformat ascii 1.0\ncomment {comment}\n"
        f"element vertex 4\n{format_properties('float x,float y,float z,' + vertex_properties)}"
        f"element face 2\n{format_properties('list uchar int vertex_indices,' + face_properties)}end_header\n"
    )
    face_rows = f"3 0 1 2 {face_values[0]}\n3 2 1 3 {face_values[1]}\n"
    (directory / "a.ply").write_text(header + vertex_rows + face_rows, "cp1252", newline="\r\n")
    (directory / "tür.png").write_bytes(encode_texture())
    return directory / "a.ply"


@pytest.mark.parametrize(
    "options",
    [
        {
            "vertex_properties": "uchar red,uchar green,uchar blue,float s,float t",
            "vertex_values": [f"200 0 0 {u} {v}" for u, v in UV],
        },
        {
            "vertex_properties": "uchar diffuse_red,uchar diffuse_green,uchar diffuse_blue",
            "vertex_values": ["200 0 0"] * 4,
        },
        {"vertex_properties": "float r,float g,float b", "vertex_values": ["0.784 0 0"] * 4},
        {"vertex_properties": "ushort red,ushort green,ushort blue", "vertex_values": ["51400 0 0"] * 4},
        {"face_properties": "uchar red,uchar green,uchar blue", "face_values": ["200 0 0"] * 2},
    ],
)
def test_ply_reads_color_property_aliases(tmp_path, options):
    assert_renders_as(write_ply(tmp_path, **options), RED)


def test_ply_reads_single_and_multiple_textures(tmp_path):
    face_values = "6 0 1 0 0 1 1", "6 1 1 0 0 1 0"
    texcoord = "list uchar float texcoord"
    assert_renders_as(
        write_ply(tmp_path, face_properties=texcoord, face_values=face_values, comment="TextureFile Tür.png")
    )
    (tmp_path / "red.png").write_bytes(encode_texture(RED))
    comment, face_values = (
        "TextureFile tür.png\ncomment TextureFile red.png",
        (f"{face_values[0]} 1", f"{face_values[1]} 0"),
    )
    image = render_file(
        write_ply(tmp_path, face_properties=f"{texcoord},int texnumber", face_values=face_values, comment=comment)
    )
    np.testing.assert_allclose([image[8, 24], image[28, 28]], [RED[0, 0], QUADRANTS[1, 1]], atol=2)


def test_gltf_gpu_instances_are_transformed_before_their_node(tmp_path):
    gltf = GltfBuilder()
    attributes = {
        "TRANSLATION": gltf.add_accessor(np.array([(0, 0, 0), (5, 0, 0)], "f4")),
        "ROTATION": gltf.add_accessor(np.array([(0, 0, 0, 1), (0, 0, 1, 0)], "f4")),
        "SCALE": gltf.add_accessor(np.array([(1, 1, 1), (3, 1, 1)], "f4")),
    }
    gltf["nodes"][0].update(scale=[2, 2, 2], extensions={"EXT_mesh_gpu_instancing": {"attributes": attributes}})
    (submesh,), _ = load_submeshes(gltf.save(tmp_path))
    expected = 2 * np.concatenate([CORNERS, CORNERS * (-3, -1, 1) + (5, 0, 0)])
    np.testing.assert_allclose(submesh.vertices, expected, atol=1e-6)
    np.testing.assert_array_equal(submesh.triangles[2:], submesh.triangles[:2] + 4)
    np.testing.assert_array_equal(submesh.uv, np.tile(UV, (2, 1)))


@pytest.mark.parametrize(
    ("first", "second", "expected_count", "is_reported"),
    [
        ("d 1", "d 0", 1, False),
        ("", "Tr 0.95", 1, False),
        ("d 1\nTr 1", "Tr 0", 2, False),
        ("Tr 1.000000", "Tr 1.000000", 2, False),
        ("", "d -halo .5", 2, True),
        ("", "Tr 0.5", 2, True),
    ],
)
def test_obj_transparent_material_is_cut_and_translucent_one_is_reported(
    tmp_path, caplog, first, second, expected_count, is_reported
):
    obj = "mtllib a.mtl\nv 0 0 0\nv 1 0 0\nv 0 1 0\nusemtl a\nf 1 2 3\nusemtl b\nf 3 2 1\n"
    (tmp_path / "a.obj").write_text(obj)
    (tmp_path / "a.mtl").write_text(f"newmtl a\n{first}\nnewmtl b\n{second}\n")
    assert len(load_submeshes(tmp_path / "a.obj")[0]) == expected_count
    assert ("a.obj" in caplog.text) == is_reported
