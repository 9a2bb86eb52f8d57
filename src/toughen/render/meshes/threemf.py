"""Reader for 3MF files. trimesh reads the geometry and the build, and this module adds the colors that it ignores."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import trimesh
from lxml import etree

from toughen.core.progress import logger
from toughen.render.meshes.assets import AssetResolver
from toughen.render.meshes.submesh import DEFAULT_GRAY, MAX_FILE_BYTES, MeshFormatError, Submesh


def read_3mf(path: Path, resolver: AssetResolver) -> Iterator[Submesh]:
    """Read the build of a 3MF file, with its base materials and color groups. Logs a warning if it has textures.

    Args:
        path: A `.3mf` file.
        resolver: Unused, since the package contains all of its parts.

    Yields:
        One submesh per instance of a mesh object, with its transform applied.

    Raises:
        MeshFormatError: The package unpacks to more than `MAX_FILE_BYTES`.
    """
    with zipfile.ZipFile(path) as package:
        if sum(member.file_size for member in package.infolist()) > MAX_FILE_BYTES:
            raise MeshFormatError("unpacks to more than the limit of 1 GiB for a mesh. Export it with fewer triangles.")
        with path.open("rb") as file:
            scene = trimesh.exchange.threemf.load_3MF(file, postprocess=False)
        part_by_name = {name.lower(): package.open(name) for name in package.namelist()}
        object_colors = _read_object_colors(part_by_name[trimesh.exchange.threemf.root_model_path(part_by_name)], path)
    # trimesh lists the meshes in document order, starting with those of the root part.
    colors_by_name = dict(zip(scene["geometry"], object_colors, strict=False))
    for instance in scene["graph"]:
        geometry, transform = scene["geometry"][instance["geometry"]], instance["matrix"]
        vertices, triangles = trimesh.transform_points(geometry["vertices"], transform), geometry["faces"]
        colors = colors_by_name.get(instance["geometry"])
        if colors is not None:
            vertices, triangles = vertices[triangles.ravel()], np.arange(triangles.size).reshape(-1, 3)
        if np.linalg.det(transform) < 0:  # A reflection reverses the winding order.
            triangles = triangles[:, ::-1]
        yield Submesh(vertices, triangles, DEFAULT_GRAY if colors is None else colors)


def _read_object_colors(part: IO[bytes], path: Path) -> list[np.ndarray | None]:
    """Return the linear corner colors (3T, 3) of each mesh object of a model part, or None where it has none."""
    model = etree.parse(part, etree.XMLParser(resolve_entities=False))
    palette_by_id = {
        group.get("id"): [
            _parse_color(entry.get("displaycolor") or entry.get("color")) for entry in group.iter("{*}base", "{*}color")
        ]
        for group in model.iter("{*}basematerials", "{*}colorgroup")
    }
    object_colors: list[np.ndarray | None] = []
    has_other_properties = False
    for element in model.iter("{*}object"):
        if element.find("{*}mesh") is None:
            continue
        colors, has_color = [], False
        for triangle in element.iter("{*}triangle"):
            group_id = triangle.get("pid", element.get("pid"))
            if palette := palette_by_id.get(group_id):
                first_index = triangle.get("p1", element.get("pindex", 0))
                colors += [palette[int(triangle.get(name, first_index))] for name in ("p1", "p2", "p3")]
                has_color = True
            else:
                colors += [(DEFAULT_GRAY,) * 3] * 3
                has_other_properties |= group_id is not None
        object_colors.append(np.array(colors) if has_color else None)
    if has_other_properties:
        logger.warning(f"{path} has 3MF textures or composite materials, which are drawn gray. Export it as GLB.")
    return object_colors


def _parse_color(text: str) -> tuple[float, ...]:
    """Convert "#RRGGBB" or "#RRGGBBAA" to linear RGB, with the renderer's gamma of 2."""
    return tuple((value / 255) ** 2 for value in bytes.fromhex(text.strip()[1:7]))
