"""Reader for PLY files.

trimesh is not used, because it refuses binary files whose faces differ in size, and cuts concave faces as fans.
"""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toughen.render.meshes.assets import AssetResolver, decode_text
from toughen.render.meshes.polygons import triangulate_polygons
from toughen.render.meshes.submesh import (
    DEFAULT_GRAY,
    MeshFormatError,
    Submesh,
    Texture,
    convert_to_linear_rgb,
    flip_v_axis,
)

# The `struct` code of each PLY type. NumPy accepts the same codes.
TYPE_CODE_BY_NAME = {
    name: code
    for code, names in {
        "b": "char int8",
        "B": "uchar uint8",
        "h": "short int16",
        "H": "ushort uint16",
        "i": "int int32",
        "I": "uint uint32",
        "q": "int64",
        "Q": "uint64",
        "e": "float16",
        "f": "float float32",
        "d": "double float64",
    }.items()
    for name in names.split()
}
COLOR_PROPERTY_NAMES = (("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue"))
UV_PROPERTY_NAMES = (("texture_u", "texture_v"), ("u", "v"), ("s", "t"))


class _Property(NamedTuple):
    """A property's lower-case `name`, the type code of its values and, for a list, the type code of its length."""

    name: str
    value_code: str
    length_code: str | None


class _Element(NamedTuple):
    """The data of an element: each property's flat `values`, and each list property's `lengths` by row."""

    values: dict[str, np.ndarray]
    lengths: dict[str, np.ndarray]

    def stack_properties(self, alternatives: tuple[tuple[str, ...], ...]) -> np.ndarray | None:
        """Return as columns the first of `alternatives` whose properties all exist, or None."""
        names = next((names for names in alternatives if self.values.keys() >= set(names)), None)
        return np.column_stack([self.values[name] for name in names]).astype(float) if names else None


def read_ply(path: Path, resolver: AssetResolver) -> Iterator[Submesh]:
    """Read a PLY file with its textures, vertex colors or face colors.

    Args:
        path: A `.ply` file.
        resolver: Resolves the files that `TextureFile` comments name.

    Yields:
        One submesh per texture, or a single untextured submesh. Nothing if the file has no faces.

    Raises:
        MeshFormatError: A texture or its coordinates are missing, or the colors are in material elements.
        ValueError: The file is truncated or is not PLY.
    """
    header_bytes, body = re.split(rb"end_header[ \t]*\r?\n", path.read_bytes(), maxsplit=1)
    header = decode_text(header_bytes)
    texture_names = re.findall(r"(?im)^\s*comment\s+TextureFile\s+(.*\S)", header)
    element_by_name = _parse_elements(header, body)
    if "face" not in element_by_name:
        return
    vertex, face = element_by_name["vertex"], element_by_name["face"]
    vertices = np.column_stack([vertex.values[axis] for axis in "xyz"]).astype(float)
    index_name = next(name for name in ("vertex_indices", "vertex_index", *face.lengths) if name in face.lengths)
    vertex_indices = face.values[index_name].astype(np.int64)
    corners, face_indices = triangulate_polygons(vertices[vertex_indices], face.lengths[index_name])
    triangles = vertex_indices[corners]

    uv = vertex.stack_properties(UV_PROPERTY_NAMES)
    if texture_names and len(face.values.get("texcoord", ())) == 2 * len(vertex_indices):
        # Each distinct pair of a position and a texture coordinate becomes one vertex.
        pairs = np.column_stack([vertex_indices, face.values["texcoord"].reshape(-1, 2)])
        pairs, pair_indices = np.unique(pairs, axis=0, return_inverse=True)
        vertices, uv, triangles = vertices[pairs[:, 0].astype(int)], pairs[:, 1:], pair_indices[corners]
    if texture_names and uv is not None:
        texture_indices = np.zeros(len(triangles), int)
        if "texnumber" in face.values and len(texture_names) > 1:
            texture_indices = face.values["texnumber"][face_indices].astype(int)
        for texture_index in np.unique(texture_indices):
            texture = Texture(resolver.load_texture(texture_names[texture_index]).convert("RGB"))
            yield Submesh(vertices, triangles[texture_indices == texture_index], 1.0, flip_v_axis(uv), texture)
        return
    vertex_colors, face_colors = (element.stack_properties(COLOR_PROPERTY_NAMES) for element in (vertex, face))
    if face_colors is not None and (vertex_colors is None or not np.ptp(vertex_colors, axis=0).any()):
        corner_colors = convert_to_linear_rgb(face_colors)[face_indices].repeat(3, axis=0)
        yield Submesh(vertices[triangles.ravel()], np.arange(triangles.size).reshape(-1, 3), corner_colors)
    elif vertex_colors is not None:
        yield Submesh(vertices, triangles, convert_to_linear_rgb(vertex_colors))
    elif texture_names:
        raise MeshFormatError("has a texture, but no texture coordinates. Export it with its UVs.")
    elif "material" in element_by_name:
        raise MeshFormatError("has PLY material elements, which are not supported. Export it with vertex colors.")
    else:
        yield Submesh(vertices, triangles, DEFAULT_GRAY)


def _parse_elements(header: str, body: bytes) -> dict[str, _Element]:
    """Return the non-empty elements by name."""
    lines = [line.lower().split() for line in header.splitlines()]
    encoding = next((tokens[1] for tokens in lines if tokens[:1] == ["format"]), None)
    if encoding is None:
        raise ValueError("the header has no format line")
    is_ascii, byte_order = encoding == "ascii", ">" if "big" in encoding else "<"
    if is_ascii:
        # As a binary body in which every value, list lengths included, is a double.
        body = np.fromstring(body, "<f8", sep=" ").tobytes()
    declarations: list[tuple[str, int, list[_Property]]] = []
    for tokens in lines:
        if tokens[:1] == ["element"]:
            declarations.append((tokens[1], int(tokens[2]), []))
        elif tokens[:1] == ["property"]:
            codes = ["d" if is_ascii else TYPE_CODE_BY_NAME[name] for name in tokens[1:-1] if name != "list"]
            declarations[-1][2].append(_Property(tokens[-1], codes[-1], codes[0] if len(codes) > 1 else None))
    element_by_name, offset = {}, 0
    for name, row_count, properties in declarations:
        if row_count > 0 and properties:
            element_by_name[name], offset = _parse_element(body, offset, row_count, properties, byte_order)
    return element_by_name


def _parse_element(
    body: bytes, offset: int, row_count: int, properties: list[_Property], byte_order: str
) -> tuple[_Element, int]:
    """Return the element that starts at byte `offset`, and its end. Rows of equal size are parsed in one step."""
    first_row, _ = _parse_rows(body, offset, 1, properties, byte_order)
    fields: list[tuple[str, str, tuple[int, ...]]] = []
    for name, value_code, length_code in properties:
        if length_code:
            fields.append((f"{name} length", byte_order + length_code, ()))
        fields.append((name, byte_order + value_code, first_row.values[name].shape))
    dtype = np.dtype(fields)
    end = offset + row_count * dtype.itemsize
    if end <= len(body):
        rows = np.frombuffer(body, dtype, row_count, offset)
        if all((rows[f"{name} length"] == lengths[0]).all() for name, lengths in first_row.lengths.items()):
            lengths = {name: lengths.repeat(row_count) for name, lengths in first_row.lengths.items()}
            return _Element({name: rows[name].ravel() for name in first_row.values}, lengths), end
    return _parse_rows(body, offset, row_count, properties, byte_order)


def _parse_rows(
    body: bytes, offset: int, row_count: int, properties: list[_Property], byte_order: str
) -> tuple[_Element, int]:
    values: dict[str, list[float]] = {name: [] for name, _, _ in properties}
    lengths: dict[str, list[int]] = {name: [] for name, _, length_code in properties if length_code}
    try:
        for _ in range(row_count):
            for name, value_code, length_code in properties:
                length = 1
                if length_code:
                    length = int(struct.unpack_from(byte_order + length_code, body, offset)[0])
                    lengths[name].append(length)
                    offset += struct.calcsize(length_code)
                values[name] += struct.unpack_from(f"{byte_order}{length}{value_code}", body, offset)
                offset += length * struct.calcsize(value_code)
    except struct.error:
        raise ValueError("the file is truncated") from None
    value_arrays = {name: np.array(items) for name, items in values.items()}
    return _Element(value_arrays, {name: np.array(items) for name, items in lengths.items()}), offset
