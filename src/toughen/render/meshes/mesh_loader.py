"""Dispatch of a mesh file to the reader of its format, and validation of the result."""

import logging
from pathlib import Path

import numpy as np

from toughen.core.errors import ToughenError
from toughen.imaging.formats import EXPORT_MESH_FIX, find_unsupported_format
from toughen.render.meshes.assets import AssetResolver
from toughen.render.meshes.gltf import read_gltf
from toughen.render.meshes.obj import read_obj
from toughen.render.meshes.ply import read_ply
from toughen.render.meshes.stl import read_stl
from toughen.render.meshes.submesh import MAX_FILE_BYTES, MeshFormatError, Submesh
from toughen.render.meshes.threemf import read_3mf

READER_BY_SUFFIX = {
    ".obj": read_obj,
    ".glb": read_gltf,
    ".gltf": read_gltf,
    ".ply": read_ply,
    ".stl": read_stl,
    ".3mf": read_3mf,
}

logging.getLogger("trimesh").addHandler(logging.NullHandler())


def load_submeshes(path: Path) -> tuple[list[Submesh], set[str]]:
    """Read and validate a mesh file.

    Args:
        path: An OBJ, glTF, PLY, STL or 3MF file of at most `MAX_FILE_BYTES`.

    Returns:
        The non-empty submeshes, and the case-folded names of the material, texture and buffer files that they use.

    Raises:
        ToughenError: The file is missing, too large, corrupt, unsupported or without triangles.
    """
    if not path.is_file():
        raise ToughenError(f"{path} does not exist. Check the path.")
    reader = READER_BY_SUFFIX.get(path.suffix.lower())
    if reader is None:
        unsupported_format = find_unsupported_format(path)
        format_name = unsupported_format.name if unsupported_format else repr(path.suffix)
        raise ToughenError(
            f"Cannot read {path} as a mesh: the {format_name} format is not supported. {EXPORT_MESH_FIX}."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ToughenError(f"{path} exceeds the limit of 1 GiB for a mesh. Export it with fewer triangles.")
    resolver = AssetResolver(path.parent)
    try:
        submeshes = [submesh for submesh in reader(path, resolver) if len(submesh.triangles)]
        for submesh in submeshes:
            _validate_indices(submesh)
    except MeshFormatError as error:
        raise ToughenError(f"{path} {error}") from error
    except MemoryError as error:
        raise ToughenError(
            f"Ran out of memory while reading {path}. Free some memory, or export a smaller mesh."
        ) from error
    except Exception as error:  # A corrupt file can raise any exception type at any step.
        first_line = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line[:100]}"
        raise ToughenError(f"Cannot read the mesh {path} ({cause}). Export it again.") from error
    if not submeshes:
        raise ToughenError(f"{path} has no triangles: it is empty, damaged or a point cloud. Export it as a mesh.")
    for submesh in submeshes:
        if not all(np.isfinite(values).all() for values in (submesh.vertices, submesh.uv, submesh.colors)):
            raise ToughenError(f"{path} is damaged: some coordinates or colors are NaN or infinite. Export it again.")
    return submeshes, resolver.resolved_names


def _validate_indices(submesh: Submesh) -> None:
    """Raise an exception unless every vertex index of `submesh` has a position and a texture coordinate."""
    if submesh.triangles.min() < 0 or submesh.triangles.max() >= len(submesh.vertices):
        raise IndexError("a triangle has a vertex index that is out of range")
    np.broadcast_to(submesh.uv, (len(submesh.vertices), 2))
