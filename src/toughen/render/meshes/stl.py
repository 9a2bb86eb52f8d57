"""Reader for binary and ASCII STL files, which trimesh parses."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import trimesh

from toughen.render.meshes.assets import AssetResolver
from toughen.render.meshes.submesh import DEFAULT_GRAY, Submesh


def read_stl(path: Path, resolver: AssetResolver) -> Iterator[Submesh]:
    """Read an STL file.

    Args:
        path: An `.stl` file.
        resolver: Unused, since the format references no other file.

    Yields:
        One gray submesh per solid. Nothing if the file is empty or truncated.
    """
    content = path.read_bytes()
    try:
        result = trimesh.exchange.stl.load_stl_binary(io.BytesIO(content))
    except trimesh.exchange.stl.HeaderError:
        # trimesh requires lower-case keywords, and an optional dependency for a solid's name that is not UTF-8.
        result = trimesh.exchange.stl.load_stl_ascii(io.BytesIO(content.decode("ascii", "ignore").lower().encode()))
    for solid in result["geometry"].values() if "geometry" in result else [result]:
        yield Submesh(np.asarray(solid["vertices"], float), np.asarray(solid["faces"]), DEFAULT_GRAY)
