"""Reader for Wavefront OBJ and MTL files.

trimesh is not used, because it drops the vertex colors of a mesh with a material, and materials that it cannot parse.
"""

import itertools
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from toughen.core.errors import format_truncated_list
from toughen.core.progress import logger
from toughen.render.meshes.assets import AssetResolver, decode_text, make_missing_asset_error
from toughen.render.meshes.polygons import triangulate_polygons
from toughen.render.meshes.submesh import (
    BLEND_ALPHA_CUTOFF,
    DEFAULT_GRAY,
    MIN_OPAQUE_ALPHA,
    MeshFormatError,
    Submesh,
    Texture,
    convert_to_linear_rgb,
    flip_v_axis,
)

Material = dict[str, str]
"""The arguments of each MTL statement, by its lower-case keyword."""

# The `usemtl` names with which exporters mark faces that have no material.
NULL_MATERIAL_NAMES = ("", "none", "(null)", "default", "off")
_MAP_OPTION_PATTERN = re.compile(r"-(s|o|t|mm|bm|boost|texres)((?:\s+[-+.\deE]+(?=\s))+)\s+|-(\w+)\s+(\w+)\s+")


@dataclass
class _ObjData:
    """The parsed statements of an OBJ file, in flat arrays.

    Attributes:
        vertices: x, y, z, red, green and blue per vertex. A missing color is -1.
        uv: u and v per texture coordinate.
        corners_by_material: The vertex index and the UV index (-1 if missing) of each corner of each face.
        corner_counts_by_material: The number of corners of each face.
        material_libraries: The arguments of each `mtllib` statement.
    """

    vertices: array = field(default_factory=lambda: array("d"))
    uv: array = field(default_factory=lambda: array("d"))
    corners_by_material: dict[str | None, array] = field(default_factory=dict)
    corner_counts_by_material: dict[str | None, array] = field(default_factory=dict)
    material_libraries: list[str] = field(default_factory=list)


def read_obj(path: Path, resolver: AssetResolver) -> Iterator[Submesh]:
    """Read an OBJ file and its materials. Logs a warning if any is translucent.

    Args:
        path: An `.obj` file.
        resolver: Resolves the MTL files and textures.

    Yields:
        One submesh per material.

    Raises:
        MeshFormatError: A material, a texture or its coordinates are missing.
        IndexError: A face has an index that is out of range.
    """
    data = _parse_obj(decode_text(path.read_bytes()))
    vertex_table = np.reshape(data.vertices, (-1, 6))
    uv = np.reshape(data.uv, (-1, 2))
    has_color = vertex_table[:, 3] >= 0
    vertex_colors = None
    if has_color.any():
        vertex_colors = np.where(has_color[:, None], convert_to_linear_rgb(vertex_table[:, 3:]), DEFAULT_GRAY)
    needs_material = vertex_colors is None
    materials = _load_materials(data.material_libraries, path, resolver, is_required=needs_material)
    is_only_group = len(data.corners_by_material) == 1
    material_by_name = {
        name: _select_material(materials, name, is_only_group, is_required=needs_material)
        for name in data.corners_by_material
    }
    opacity_by_name = _parse_opacities(material_by_name, path)
    for material_name, corners in data.corners_by_material.items():
        index_pairs = np.reshape(corners, (-1, 2))
        if index_pairs[:, 0].min() < 0 or index_pairs[:, 1].min() < -1 or index_pairs[:, 1].max() >= len(uv):
            raise IndexError("a face has a vertex or UV index that is out of range")
        corner_counts = np.asarray(data.corner_counts_by_material[material_name])
        index_pairs = index_pairs[triangulate_polygons(vertex_table[index_pairs[:, 0], :3], corner_counts)[0].ravel()]
        if opacity_by_name[material_name] < BLEND_ALPHA_CUTOFF or len(index_pairs) == 0:
            continue
        # Each distinct pair of a position and a texture coordinate becomes one vertex.
        pair_keys = index_pairs @ (len(uv) + 1, 1)
        _, first_occurrences, triangles = np.unique(pair_keys, return_index=True, return_inverse=True)
        vertex_indices, uv_indices = index_pairs[first_occurrences].T
        material = material_by_name[material_name]
        submesh = Submesh(vertex_table[vertex_indices, :3], triangles.reshape(-1, 3), _parse_diffuse_color(material))
        # All-white vertex colors are an exporter's default, and do not override Kd.
        if (
            vertex_colors is not None
            and has_color[vertex_indices].any()
            and ("kd" not in material or vertex_colors[vertex_indices].min() < 1)
        ):
            submesh = submesh._replace(colors=vertex_colors[vertex_indices])
        if uv_indices.max() >= 0:
            submesh = _apply_texture(submesh, material, uv[uv_indices], resolver)
        elif "map_kd" in material and needs_material:
            raise MeshFormatError("has a texture, but no texture coordinates. Export it with its UVs.")
        yield submesh


def _iter_statements(text: str) -> Iterator[tuple[str, str]]:
    """Yield the lower-case keyword and the arguments of each statement in `text`."""
    if "\\" in text:
        # A trailing backslash continues the line, except in a comment, where it may end a Windows directory path.
        text = re.sub(r"(?m)^([^#\n]*)\\\r?\n", r"\1 ", text)
    for line in text.splitlines():
        if tokens := line.split(None, 1):
            yield tokens[0].lower(), tokens[1].strip() if len(tokens) > 1 else ""


def _parse_obj(text: str) -> _ObjData:
    data = _ObjData()
    material_name = None
    zbrush_colors = bytearray()
    for keyword, arguments in _iter_statements(text):
        if keyword == "v":
            values = [float(token) for token in arguments.partition("#")[0].split()]
            x, y, z = values[:3]
            data.vertices.extend(values[:6] if len(values) >= 6 else (x, y, z, -1, -1, -1))
        elif keyword == "vt":
            # The v coordinate is optional, and defaults to 0.
            data.uv.extend(map(float, [*arguments.partition("#")[0].split(), "0"][:2]))
        elif keyword == "f":
            vertex_count, uv_count = len(data.vertices) // 6, len(data.uv) // 2
            face = [_parse_corner(token, vertex_count, uv_count) for token in arguments.partition("#")[0].split()]
            if len(face) >= 3:
                data.corners_by_material.setdefault(material_name, array("q")).extend(itertools.chain(*face))
                data.corner_counts_by_material.setdefault(material_name, array("q")).append(len(face))
        elif keyword == "usemtl":
            material_name = arguments
        elif keyword == "mtllib":
            data.material_libraries.append(arguments)
        elif keyword == "#mrgb":  # ZBrush Polypaint: mask, red, green and blue bytes per vertex.
            zbrush_colors += bytes.fromhex(arguments)
    if zbrush_colors:
        np.frombuffer(data.vertices).reshape(-1, 6)[:, 3:] = np.reshape(zbrush_colors, (-1, 4))[:, 1:] / 255
    return data


def _parse_corner(token: str, vertex_count: int, uv_count: int) -> tuple[int, int]:
    """Return the zero-based vertex and UV indices of `v/vt/vn`. In the file they are one-based or negative."""
    vertex_field, _, remainder = token.partition("/")
    vertex_index, uv_index = int(vertex_field), int(remainder.partition("/")[0] or 0)
    vertex_index += vertex_count if vertex_index < 0 else -1
    uv_index += uv_count if uv_index < 0 else -1
    return vertex_index, uv_index


def _load_materials(
    libraries: list[str], obj_path: Path, resolver: AssetResolver, is_required: bool
) -> dict[str, Material]:
    materials: dict[str, Material] = {}
    for library in libraries:
        # `mtllib` may name one file with spaces, or several files. After a rename it still has the old name.
        candidates = [library], re.split(r"(?<=\.mtl)\s+", library, flags=re.IGNORECASE), [f"{obj_path.stem}.mtl"]
        file_names = next((names for names in candidates if all(map(resolver.find_file, names))), [])
        if not file_names and is_required:
            raise make_missing_asset_error(library)
        for file_name in file_names:
            material: Material = {}
            for keyword, arguments in _iter_statements(decode_text(resolver.require_file(file_name).read_bytes())):
                if keyword == "newmtl":
                    material = materials[arguments] = {}
                else:
                    material[keyword] = arguments
    return materials


def _select_material(
    materials: dict[str, Material], name: str | None, is_only_group: bool, is_required: bool
) -> Material:
    """Return the material called `name`, exactly or ignoring case, or the only material for the only face group."""
    if name is not None and name in materials:
        return materials[name]
    requested_name = name or ""
    for material_name, material in materials.items():
        if material_name.casefold() == requested_name.casefold() or (is_only_group and len(materials) == 1):
            return material
    if materials and is_required and (is_only_group or requested_name.lower() not in NULL_MATERIAL_NAMES):
        problem = f"uses the material {name!r}" if name else "does not specify a material"
        raise MeshFormatError(
            f"{problem}, but its MTL file defines {format_truncated_list(materials)}. Export it again."
        )
    return {}


def _parse_opacities(material_by_name: dict[str | None, Material], path: Path) -> dict[str | None, float]:
    """Return the opacity of each material, from `d` or else `Tr`, and warn if any is translucent."""
    opacity_by_name = {}
    for name, material in material_by_name.items():
        dissolve, transparency = (re.search(r"[\d.]*\d(e-?\d+)?", material.get(key, ""), re.I) for key in ("d", "tr"))
        opacity = float(dissolve[0]) if dissolve else 1 - float(transparency[0] if transparency else 0)
        # With an alpha map, exporters leave the constant at any value.
        opacity_by_name[name] = 1.0 if material.get("map_d") else opacity
    # No file is meant to be invisible. MeshLab, among others, writes `Tr 1` for an opaque material.
    if all(opacity < BLEND_ALPHA_CUTOFF for opacity in opacity_by_name.values()):
        return dict.fromkeys(opacity_by_name, 1.0)
    if any(BLEND_ALPHA_CUTOFF <= opacity < MIN_OPAQUE_ALPHA for opacity in opacity_by_name.values()):
        logger.warning(f"{path} has translucent materials (d or Tr), which are drawn opaque.")
    return opacity_by_name


def _parse_diffuse_color(material: Material) -> np.ndarray | float:
    if "kd" not in material:
        return DEFAULT_GRAY
    return convert_to_linear_rgb(np.array(material["kd"].partition("#")[0].split()[:3], float))


def _apply_texture(submesh: Submesh, material: Material, uv: np.ndarray, resolver: AssetResolver) -> Submesh:
    """Return `submesh` with the diffuse map (`map_Kd`) and alpha map (`map_d`) of `material` as one texture."""
    maps = {keyword: _parse_map(material[keyword]) for keyword in ("map_kd", "map_d") if material.get(keyword)}
    if not maps:
        return submesh
    file_name, options = next(iter(maps.values()))
    image = resolver.load_texture(file_name).convert("RGB")
    if "map_kd" in maps:
        # The texture is not multiplied by other colors: exporters leave Kd gray or black beside a texture, and
        # scanners write the same colors to both the texture and the vertices.
        submesh = submesh._replace(colors=1.0)
        diffuse_file_name = file_name
    else:
        image = Image.new("RGB", image.size, "white")
        diffuse_file_name = ""
    if "map_d" in maps:
        mask_file_name = maps["map_d"][0]
        mask = resolver.load_texture(mask_file_name)
        # An alpha map that is the diffuse map itself, without an alpha channel, masks nothing.
        if mask.mode == "RGBA" or mask_file_name != diffuse_file_name:
            alpha = mask.getchannel("A") if mask.mode == "RGBA" else mask.convert("L")
            image.putalpha(alpha.resize(image.size))
            submesh = submesh._replace(alpha_cutoff=0.5)
    scale = _parse_uv_option(options.get("s", []), default=1)
    offset = _parse_uv_option(options.get("o", []), default=0)
    texture = Texture(image, ("clamp", "clamp")) if options.get("clamp") == ["on"] else Texture(image)
    return submesh._replace(uv=flip_v_axis(uv * scale + offset), texture=texture)


def _parse_uv_option(tokens: list[str], default: float) -> np.ndarray:
    """Return the u and v values of a map option, with `default` for each one that is missing."""
    return np.array([*tokens, default, default][:2], float)


def _parse_map(arguments: str) -> tuple[str, dict[str, list[str]]]:
    """Return the file name of a texture map statement, which may contain spaces, and the options before it."""
    options = {}
    while match := _MAP_OPTION_PATTERN.match(arguments):
        options[match[1] or match[3]] = (match[2] or match[4]).split()
        arguments = arguments[match.end() :]
    return arguments, options
