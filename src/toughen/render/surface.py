"""Triangle meshes with their material, and packed textures."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from toughen.core.jit import compile_kernel
from toughen.render.shading import ATTRIBUTE_COUNT

# Black with an alpha of 255.
OPAQUE_TEXEL = -(2**24)

PerVertex = Any
"""An array with one row per vertex, or a value that broadcasts to all vertices."""


def pack_texture(image: Image.Image) -> np.ndarray:
    """Pack an image so that a texel is one memory read.

    Args:
        image: An image in any mode. Sampling is bilinear without mipmaps, so resize it to about its size on screen.

    Returns:
        int32 (H, W), at least 2×2, with red in the lowest byte and alpha in the highest.
    """
    if min(image.size) < 2:
        image = image.resize((max(2, image.width), max(2, image.height)))
    if image.mode == "RGB":
        return (np.frombuffer(image.tobytes("raw", "RGBX"), np.int32) | OPAQUE_TEXEL).reshape(image.height, image.width)
    return np.array(image.convert("RGBA")).view(np.int32).reshape(image.height, image.width)


def unpack_texture(texture: np.ndarray) -> Image.Image:
    """Return `texture`, a result of `pack_texture`, as an RGBA image."""
    return Image.fromarray(texture.view(np.uint8).reshape(*texture.shape, 4))


WHITE_TEXTURE = pack_texture(Image.new("RGB", (2, 2), "white"))


@dataclass
class Surface:
    """A triangle mesh and its material.

    Attributes:
        vertices: float32 (V, 3).
        triangles: int32 (T, 3), counterclockwise as seen from outside.
        normals: (V, 3). The default is `compute_vertex_normals`.
        texture: A result of `pack_texture`.
        uv: Texture coordinates from 0 to 1.
        color: Linear RGB that multiplies the texture.
        opacity: A factor from 0 to 1 on the texture's alpha.
        gloss: The coefficient of specular highlights.
        lighting_weight: From 0, where diffuse and ambient light do not affect the color, to 1.
        multiply_blend: Whether the surface multiplies the framebuffer instead of covering it.
        casts_shadow: Whether the surface is drawn into shadow maps.
        is_backdrop: Whether it is the first surface, and an opaque, matte quad of one color and depth whose vertices
            are the frame's top left, top right, bottom left and bottom right corners. It is then drawn faster.
    """

    vertices: np.ndarray
    triangles: np.ndarray
    normals: np.ndarray | None = None
    texture: np.ndarray = field(default_factory=lambda: WHITE_TEXTURE)
    uv: PerVertex = 0.0
    color: PerVertex = 1.0
    opacity: PerVertex = 1.0
    gloss: PerVertex = 0.0
    lighting_weight: PerVertex = 1.0
    multiply_blend: bool = False
    casts_shadow: bool = True
    is_backdrop: bool = False

    def pack_attributes(self) -> np.ndarray:
        """Return the vertex attributes as float32 (V, ATTRIBUTE_COUNT), in the order that `shading` defines."""
        table = np.empty((len(self.vertices), ATTRIBUTE_COUNT), np.float32)
        table[:, 0:3] = self.vertices
        table[:, 3:6] = compute_vertex_normals(self.vertices, self.triangles) if self.normals is None else self.normals
        table[:, 6:8] = self.uv
        table[:, 8:11] = self.color
        table[:, 11] = self.opacity
        table[:, 12] = self.gloss
        table[:, 13] = self.lighting_weight
        return table


@compile_kernel
def compute_vertex_normals(vertices: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """Compute each vertex's normal as the area-weighted mean of the normals of its triangles.

    Args:
        vertices: (V, 3).
        triangles: (T, 3) indices into `vertices`.

    Returns:
        Unit vectors, float32 (V, 3). A vertex without a non-degenerate triangle gets the zero vector.
    """
    normals = np.zeros((len(vertices), 3), np.float32)
    for index in range(len(triangles)):
        a, b, c = (np.uint64(triangles[index, 0]), np.uint64(triangles[index, 1]), np.uint64(triangles[index, 2]))
        ux, uy, uz = (vertices[b, 0] - vertices[a, 0], vertices[b, 1] - vertices[a, 1], vertices[b, 2] - vertices[a, 2])
        vx, vy, vz = (vertices[c, 0] - vertices[a, 0], vertices[c, 1] - vertices[a, 1], vertices[c, 2] - vertices[a, 2])
        for corner in (a, b, c):
            normals[corner, 0] += uy * vz - uz * vy
            normals[corner, 1] += uz * vx - ux * vz
            normals[corner, 2] += ux * vy - uy * vx
    for index in range(len(normals)):
        length = np.sqrt(normals[index, 0] ** 2 + normals[index, 1] ** 2 + normals[index, 2] ** 2)
        for axis in range(3):
            normals[index, axis] /= max(length, np.float32(1e-20))
    return normals
