"""The format-independent representation that every mesh reader produces."""

from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

# Linear color of a mesh that has no material and no vertex colors.
DEFAULT_GRAY = 0.45
MAX_FILE_BYTES = 2**30
# Meshes are not alpha-blended, so a translucent material is discarded only where it is almost fully transparent.
BLEND_ALPHA_CUTOFF = 0.1
# A material with a lower opacity is reported as translucent.
MIN_OPAQUE_ALPHA = 0.9

WrapMode = Literal["repeat", "mirror", "clamp"]


class MeshFormatError(Exception):
    """A mesh file is incomplete or uses an unsupported feature.

    The message is a predicate, such as "uses Draco compression". `load_submeshes` prefixes it with the path.
    """


class Texture(NamedTuple):
    """A texture image and its sampler state.

    Attributes:
        image: RGB, or RGBA if the material uses the alpha channel.
        wrap_modes: The wrap mode along u and along v.
        is_nearest_filtered: Whether texels are magnified without interpolation, as in a palette texture.
    """

    image: Image.Image
    wrap_modes: tuple[WrapMode, WrapMode] = ("repeat", "repeat")
    is_nearest_filtered: bool = False


class Submesh(NamedTuple):
    """The triangles of a mesh that share one material.

    Attributes:
        vertices: float64 (V, 3), in the units of the file.
        triangles: Vertex indices (T, 3).
        colors: Linear RGB, broadcastable to (V, 3).
        uv: Texture coordinates with the origin at the top left, broadcastable to (V, 2).
        texture: The base color texture, if any.
        opacity: From 0 to 1, broadcastable to (V, 1).
        alpha_cutoff: The surface has a hole where `opacity` times the texture's alpha is below this value.
    """

    vertices: np.ndarray
    triangles: np.ndarray
    colors: np.ndarray | float
    uv: np.ndarray | float = 0.0
    texture: Texture | None = None
    opacity: np.ndarray | float = 1.0
    alpha_cutoff: float = 0.0


def convert_to_linear_rgb(colors: np.ndarray) -> np.ndarray:
    """Convert OBJ or PLY colors to linear RGB with the renderer's gamma of 2.

    Args:
        colors: Gamma-encoded values. Their white level (1, 255 or 65535) is inferred from their maximum.

    Returns:
        float64 values from 0 to 1, in the shape of `colors`.
    """
    colors = np.asarray(colors, float)
    white_level = next((level for level in (1, 255) if colors.max() <= level * 1.01), 65535)
    return (colors / white_level).clip(0, 1) ** 2


def flip_v_axis(uv: np.ndarray) -> np.ndarray:
    """Return `uv` (V, 2) with its origin moved from the bottom left of the texture to the top left."""
    return (0, 1) + uv * (1, -1)
