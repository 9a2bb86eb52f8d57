"""Reader for glTF 2.0 files (`.gltf` and `.glb`).

trimesh is not used for parsing, because it ignores several features that determine texture coordinates.
"""

import base64
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image
from trimesh.transformations import quaternion_matrix

from toughen.core.progress import logger
from toughen.render.meshes.assets import AssetResolver, decode_text, decode_texture
from toughen.render.meshes.submesh import (
    BLEND_ALPHA_CUTOFF,
    DEFAULT_GRAY,
    MIN_OPAQUE_ALPHA,
    MeshFormatError,
    Submesh,
    Texture,
    WrapMode,
)

JsonObject = dict[str, Any]

# Enumerations from the glTF 2.0 specification.
DTYPE_BY_COMPONENT_TYPE = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
COMPONENT_COUNT_BY_TYPE = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
WRAP_MODE_BY_CODE: dict[int | None, WrapMode] = {None: "repeat", 10497: "repeat", 33071: "clamp", 33648: "mirror"}
# The only higher primitive mode is the triangle fan, 6. Lower modes are points and lines.
MODE_TRIANGLES = 4
MODE_TRIANGLE_STRIP = 5
FILTER_NEAREST = 9728

IMAGE_EXTENSIONS = ("EXT_texture_webp", "EXT_texture_avif", "MSFT_texture_dds")
INSTANCING_EXTENSION = "EXT_mesh_gpu_instancing"
# Material and light extensions are accepted, because those that are not read do not affect the base color.
SUPPORTED_EXTENSION_PREFIXES = (
    *IMAGE_EXTENSIONS,
    INSTANCING_EXTENSION,
    "KHR_texture_transform",
    "KHR_mesh_quantization",
    "KHR_materials_",
    "KHR_lights_",
)
DRACO_EXTENSION = "KHR_draco_mesh_compression"
DESCRIPTION_BY_EXTENSION = {
    DRACO_EXTENSION: "Draco compression",
    "KHR_texture_basisu": "KTX2 textures",
    "EXT_meshopt_compression": "meshopt compression",
    "KHR_meshopt_compression": "meshopt compression",
}
MAX_INSTANCED_TRIANGLE_COUNT = 10_000_000


class _GltfFile:
    """The JSON document of a glTF file, with cached access to its buffers and images."""

    def __init__(self, path: Path, resolver: AssetResolver) -> None:
        self._resolver = resolver
        self._buffer_by_index: dict[int, memoryview] = {}
        self._image_by_index: dict[int, Image.Image] = {}
        content = memoryview(path.read_bytes())
        chunk_by_type = _split_glb_chunks(content) if content[:4] == b"glTF" else {}
        text = decode_text(bytes(chunk_by_type.get(b"JSON", content)))
        self.document: JsonObject = json.loads(text.rstrip("\0"))
        self._embedded_buffer = chunk_by_type.get(b"BIN\0", memoryview(b""))

    def read_accessor(self, index: int) -> np.ndarray:
        """Return the (count, component count) values of accessor `index`, as floats if it is normalized."""
        accessor = self.document["accessors"][index]
        dtype = np.dtype(DTYPE_BY_COMPONENT_TYPE[accessor["componentType"]])
        shape = accessor["count"], COMPONENT_COUNT_BY_TYPE[accessor["type"]]
        values = self._read_elements(accessor, dtype, shape) if "bufferView" in accessor else np.zeros(shape, dtype)
        if sparse := accessor.get("sparse"):
            index_dtype = np.dtype(DTYPE_BY_COMPONENT_TYPE[sparse["indices"]["componentType"]])
            indices = self._read_elements(sparse["indices"], index_dtype, (sparse["count"], 1))[:, 0]
            values[indices] = self._read_elements(sparse["values"], dtype, (sparse["count"], shape[1]))
        if accessor.get("normalized") and dtype.kind != "f":
            return np.maximum(values / np.iinfo(dtype).max, -1)
        return values

    def read_image(self, index: int) -> Image.Image:
        """Return image `index` as RGB or RGBA."""
        if index not in self._image_by_index:
            image = self.document["images"][index]
            is_in_buffer = "bufferView" in image
            content = self._get_buffer_view(image["bufferView"]) if is_in_buffer else self._read_uri(image["uri"])
            self._image_by_index[index] = decode_texture(bytes(content), repr(image.get("name", f"image {index}")))
        return self._image_by_index[index]

    def _read_elements(self, accessor: JsonObject, dtype: np.dtype, shape: tuple[int, int]) -> np.ndarray:
        stride = self.document["bufferViews"][accessor["bufferView"]].get("byteStride") or shape[1] * dtype.itemsize
        view = self._get_buffer_view(accessor["bufferView"])
        # NumPy checks that the elements lie within `view`.
        return np.ndarray(shape, dtype, view, accessor.get("byteOffset", 0), (stride, dtype.itemsize)).copy()

    def _get_buffer_view(self, index: int) -> memoryview:
        view = self.document["bufferViews"][index]
        buffer_index = view["buffer"]
        if buffer_index not in self._buffer_by_index:
            uri = self.document["buffers"][buffer_index].get("uri")
            buffer = self._embedded_buffer if uri is None else memoryview(self._read_uri(uri))
            self._buffer_by_index[buffer_index] = buffer
        return self._buffer_by_index[buffer_index][view.get("byteOffset", 0) :][: view["byteLength"]]

    def _read_uri(self, uri: str) -> bytes:
        if uri.startswith("data:"):
            return base64.b64decode(uri.partition(",")[2])
        path = self._resolver.find_file(uri) or self._resolver.require_file(unquote(uri))
        return path.read_bytes()


def read_gltf(path: Path, resolver: AssetResolver) -> Iterator[Submesh]:
    """Read the default scene of a glTF file. Logs a warning if it has translucent materials.

    Args:
        path: A `.gltf` or `.glb` file.
        resolver: Resolves the external buffers and images.

    Yields:
        One submesh per node and triangle primitive, with the node's transform and GPU instances applied.

    Raises:
        MeshFormatError: The file needs an unsupported feature, or a buffer, texture or UV set is missing.
    """
    file = _GltfFile(path, resolver)
    for extension in file.document.get("extensionsRequired", []):
        if not extension.startswith(SUPPORTED_EXTENSION_PREFIXES):
            raise _make_unsupported_error(extension)
    has_translucent_material = False
    for node, transform in _iter_mesh_nodes(file.document):
        transforms = transform @ _read_instance_transforms(file, node)
        for primitive in file.document["meshes"][node["mesh"]]["primitives"]:
            if primitive.get("mode", MODE_TRIANGLES) < MODE_TRIANGLES or "POSITION" not in primitive["attributes"]:
                continue
            material = file.document["materials"][primitive["material"]] if "material" in primitive else None
            submesh = _read_geometry(file, primitive)
            submesh = _apply_material(submesh, file, primitive["attributes"], material)
            has_translucent_material |= _is_translucent(submesh, material or {})
            yield _instantiate_submesh(submesh, transforms)
    if has_translucent_material:
        logger.warning(f"{path} has translucent materials (alphaMode BLEND or transmission), which are drawn opaque.")


def _split_glb_chunks(content: memoryview) -> dict[bytes, memoryview]:
    version, total_length = struct.unpack_from("<II", content, 4)
    if version != 2:
        raise MeshFormatError(f"is glTF {version}, which is not supported. Export it as glTF 2.0.")
    if total_length > len(content):
        raise EOFError("the file is truncated")
    chunk_by_type = {}
    offset = 12
    while offset + 8 <= total_length:
        chunk_length, chunk_type = struct.unpack_from("<I4s", content, offset)
        chunk_by_type[chunk_type] = content[offset + 8 : offset + 8 + chunk_length]
        offset += 8 + chunk_length
    return chunk_by_type


def _make_unsupported_error(feature: str) -> MeshFormatError:
    if feature in DESCRIPTION_BY_EXTENSION:
        feature = f"{DESCRIPTION_BY_EXTENSION[feature]} ({feature})"
    return MeshFormatError(f"uses {feature}, which is not supported. Export it without that feature.")


def _iter_mesh_nodes(document: JsonObject) -> Iterator[tuple[JsonObject, np.ndarray]]:
    """Yield each mesh node of the default scene with its (4, 4) global transform, in breadth-first order."""
    nodes = document.get("nodes", [])
    if not nodes:
        for index in range(len(document.get("meshes", []))):
            yield {"mesh": index}, np.eye(4)
    child_indices = {child for node in nodes for child in node.get("children", [])}
    root_indices = sorted(set(range(len(nodes))) - child_indices)
    if document.get("scenes"):
        root_indices = document["scenes"][document.get("scene", 0)].get("nodes", [])
    queue = [(index, np.eye(4)) for index in root_indices]
    visited_indices = set()
    for index, parent_transform in queue:
        if index in visited_indices:
            continue
        visited_indices.add(index)
        node = nodes[index]
        transform = parent_transform @ _compute_local_transform(node)
        queue.extend((child, transform) for child in node.get("children", []))
        if "mesh" in node:
            yield node, transform


def _compute_local_transform(node: JsonObject) -> np.ndarray:
    if "matrix" in node:
        return np.reshape(node["matrix"], (4, 4)).T
    # glTF stores a quaternion as (x, y, z, w), and trimesh expects (w, x, y, z).
    matrix = quaternion_matrix(np.roll(node.get("rotation", (0, 0, 0, 1)), 1))
    matrix[:3, :3] *= node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _read_instance_transforms(file: _GltfFile, node: JsonObject) -> np.ndarray:
    """Return the (N, 4, 4) transforms of the GPU instances of `node`, or the identity if it has none."""
    attributes = node.get("extensions", {}).get(INSTANCING_EXTENSION, {}).get("attributes", {})
    names = [name for name in ("translation", "rotation", "scale") if name.upper() in attributes]
    instances = zip(*(file.read_accessor(attributes[name.upper()]) for name in names), strict=True)
    return np.array([_compute_local_transform(dict(zip(names, row, strict=True))) for row in instances] or [np.eye(4)])


def _instantiate_submesh(submesh: Submesh, transforms: np.ndarray) -> Submesh:
    """Return one submesh that contains a copy of `submesh` for each of the (N, 4, 4) `transforms`."""
    count, vertex_count = len(transforms), len(submesh.vertices)
    if count > 1 and count * len(submesh.triangles) > MAX_INSTANCED_TRIANGLE_COUNT:
        raise MeshFormatError(f"has instances of over {MAX_INSTANCED_TRIANGLE_COUNT:,} triangles. Export fewer.")
    if submesh.triangles.max(initial=-1) >= vertex_count:
        raise IndexError("a triangle has a vertex index that is out of range")
    vertices = submesh.vertices @ transforms[:, :3, :3].mT + transforms[:, None, :3, 3]
    # A reflection reverses the winding order.
    is_reflected = np.linalg.det(transforms)[:, None, None] < 0
    triangles = np.where(is_reflected, submesh.triangles[:, ::-1], submesh.triangles)
    triangles += vertex_count * np.arange(count)[:, None, None]
    colors, uv, opacity = (
        np.tile(values, (count, 1)) if isinstance(values, np.ndarray) else values
        for values in (submesh.colors, submesh.uv, submesh.opacity)
    )
    return submesh._replace(
        vertices=vertices.reshape(-1, 3), triangles=triangles.reshape(-1, 3), colors=colors, uv=uv, opacity=opacity
    )


def _read_geometry(file: _GltfFile, primitive: JsonObject) -> Submesh:
    position_index = primitive["attributes"]["POSITION"]
    is_compressed = DRACO_EXTENSION in primitive.get("extensions", {})
    if is_compressed and "bufferView" not in file.document["accessors"][position_index]:
        raise _make_unsupported_error(DRACO_EXTENSION)
    vertices = file.read_accessor(position_index).astype(float)
    if "indices" in primitive:
        indices = file.read_accessor(primitive["indices"])[:, 0].astype(int)
    else:
        indices = np.arange(len(vertices))
    triangles = _assemble_triangles(indices, primitive.get("mode", MODE_TRIANGLES))
    return Submesh(vertices, triangles, DEFAULT_GRAY)


def _assemble_triangles(indices: np.ndarray, mode: int) -> np.ndarray:
    """Return the (T, 3) triangles of a triangle list, strip or fan."""
    if mode == MODE_TRIANGLES:
        return indices.reshape(-1, 3)
    starts = np.arange(len(indices) - 2)
    if mode == MODE_TRIANGLE_STRIP:
        corners = starts, starts + 1 + starts % 2, starts + 2 - starts % 2
    else:
        corners = starts + 1, starts + 2, np.zeros_like(starts)
    return indices[np.transpose(corners)]


def _apply_material(submesh: Submesh, file: _GltfFile, attributes: JsonObject, material: JsonObject | None) -> Submesh:
    if material is None and "COLOR_0" not in attributes:
        return submesh
    material = material or {}
    color_factor, texture_info = _get_base_color(material)
    colors = np.tile(np.array(color_factor, float), (len(submesh.vertices), 1))
    if "COLOR_0" in attributes:
        vertex_colors = file.read_accessor(attributes["COLOR_0"])
        # The specification requires integer colors to be normalized, but some exporters omit the flag.
        white_level = 1 if vertex_colors.dtype.kind == "f" else np.iinfo(vertex_colors.dtype).max
        colors[:, : vertex_colors.shape[1]] *= vertex_colors / white_level
    cutoff_by_mode = {"OPAQUE": 0, "MASK": material.get("alphaCutoff", 0.5), "BLEND": BLEND_ALPHA_CUTOFF}
    alpha_cutoff = cutoff_by_mode[material.get("alphaMode", "OPAQUE")]
    submesh = submesh._replace(colors=colors[:, :3], opacity=colors[:, 3:], alpha_cutoff=alpha_cutoff)
    if texture_info is None:
        return submesh
    uv = _read_uv(file, attributes, texture_info)
    return submesh._replace(uv=uv, texture=_read_texture(file, texture_info, keep_alpha=alpha_cutoff > 0))


def _get_base_color(material: JsonObject) -> tuple[list[float], JsonObject | None]:
    """Return the RGBA factor of `material`, and its `textureInfo` object if it has one."""
    specular_glossiness = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness")
    if specular_glossiness is not None:
        color_factor = specular_glossiness.get("diffuseFactor", [1] * 4)
        texture_info = specular_glossiness.get("diffuseTexture")
    else:
        metallic_roughness = material.get("pbrMetallicRoughness", {})
        color_factor = metallic_roughness.get("baseColorFactor", [1] * 4)
        texture_info = metallic_roughness.get("baseColorTexture")
    # Scans are often exported as black and emissive, so that viewers do not add lighting to the baked lighting.
    if not any(color_factor[:3]) and any(material.get("emissiveFactor", [])):
        return [*material["emissiveFactor"], color_factor[3]], material.get("emissiveTexture")
    return color_factor, texture_info


def _read_uv(file: _GltfFile, attributes: JsonObject, texture_info: JsonObject) -> np.ndarray:
    transform = texture_info.get("extensions", {}).get("KHR_texture_transform", {})
    attribute_name = f"TEXCOORD_{transform.get('texCoord', texture_info.get('texCoord', 0))}"
    if attribute_name not in attributes:
        raise MeshFormatError(f"has a texture, but not its coordinates, {attribute_name}. Export it with its UVs.")
    angle = transform.get("rotation", 0)
    cos, sin = np.cos(angle), np.sin(angle)
    scaled_uv = file.read_accessor(attributes[attribute_name]).astype(float) * transform.get("scale", 1)
    # The rotation is counterclockwise with v pointing down, as in the text and the example of KHR_texture_transform.
    # The shader in that specification has the opposite sign.
    return scaled_uv @ np.array([[cos, -sin], [sin, cos]]) + transform.get("offset", 0)


def _read_texture(file: _GltfFile, texture_info: JsonObject, keep_alpha: bool) -> Texture:
    texture = file.document["textures"][texture_info["index"]]
    extensions = texture.get("extensions", {})
    candidates = texture, *map(extensions.get, IMAGE_EXTENSIONS)
    image_indices = [candidate["source"] for candidate in candidates if candidate and "source" in candidate]
    if not image_indices:
        raise _make_unsupported_error(next(iter(extensions), "a texture without an image"))
    image = file.read_image(image_indices[0])
    if not keep_alpha and image.mode != "RGB":
        image = image.convert("RGB")
    sampler = file.document["samplers"][texture["sampler"]] if "sampler" in texture else {}
    wrap_modes = WRAP_MODE_BY_CODE[sampler.get("wrapS")], WRAP_MODE_BY_CODE[sampler.get("wrapT")]
    return Texture(image, wrap_modes, sampler.get("magFilter") == FILTER_NEAREST)


def _is_translucent(submesh: Submesh, material: JsonObject) -> bool:
    """Return whether `material` transmits light, or over 10% of its texels are partly transparent."""
    if material.get("extensions", {}).get("KHR_materials_transmission", {}).get("transmissionFactor"):
        return True
    if material.get("alphaMode") != "BLEND":
        return False
    texture_alpha = np.ones(1)
    if submesh.texture is not None and submesh.texture.image.mode == "RGBA":
        texture_alpha = np.asarray(submesh.texture.image.getchannel("A")) / 255
    alpha = texture_alpha * np.mean(submesh.opacity)
    return bool(((alpha >= BLEND_ALPHA_CUTOFF) & (alpha < MIN_OPAQUE_ALPHA)).mean() > 0.1)
