"""Decals that are drawn on the generic face and fit any head: makeup, wrinkles, the open mouth and the basic mask."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy.interpolate import make_interp_spline

from toughen.faces.landmark_indices import (
    INNER_CORNERS,
    LOWER_LIP,
    OUTER_LIPS,
    RIGHT_EYE_INNER,
    RIGHT_EYE_OUTER,
    UPPER_LIDS,
    UPPER_LIP,
)
from toughen.render.faces import generic_mesh
from toughen.render.primitives import triangulate_grid
from toughen.render.scene import Scene, convert_hsv_to_linear_rgb
from toughen.render.surface import Surface, pack_texture

_Point = tuple[float, float]
_Rgba = tuple[int, int, int, int]

# The width and height of a decal, in face widths.
_TEXTURE_EXTENT = 1.4
# In pixels. A decal is drawn supersampled, then downsampled.
_CANVAS_SIZE, _TEXTURE_SIZE = 768, 192

_UV = generic_mesh.POINTS[generic_mesh.NEAREST_LANDMARK, :2] / _TEXTURE_EXTENT + 0.5
_INNER_LIPS = np.array([[INNER_CORNERS[0], *lip, INNER_CORNERS[1]] for lip in (UPPER_LIP, LOWER_LIP)])
_MOUTH_TRIANGLES = triangulate_grid(_INNER_LIPS)
_MOUTH_UV = np.zeros_like(_UV)
_MOUTH_UV[_INNER_LIPS] = np.stack(np.meshgrid(np.linspace(0, 1, _INNER_LIPS.shape[1]), [0, 1]), axis=-1)
_MOUTH_UV[INNER_CORNERS, 1] = 0.5


def iter_decals(skin: Surface, scene: Scene, brightness: float) -> Iterator[Surface]:
    """Build the decals of a scene.

    Args:
        skin: The posed head.
        scene: Its `age`, `makeup`, `open_mouth` and a `mask` of variant 0 apply.
        brightness: `Face.brightness`, so that the teeth are no brighter than the highlights of the source image.

    Yields:
        The surfaces to draw over `skin`, in order.
    """
    decal = replace(skin, triangles=generic_mesh.FACE_TRIANGLES, uv=_UV, color=1.0, gloss=0.0, casts_shadow=False)
    if scene.age:
        yield replace(decal, texture=_draw_wrinkles(), opacity=scene.age, multiply_blend=True)
    if scene.makeup:
        yield replace(decal, texture=_draw_makeup(), opacity=scene.makeup, multiply_blend=True)
    if scene.open_mouth and not scene.mask:
        yield replace(
            decal,
            # These triangles are not the skin's, so they need an offset to pass the depth test.
            vertices=skin.vertices - np.array([0, 0, 0.01], np.float32),
            triangles=_MOUTH_TRIANGLES,
            texture=_draw_mouth(),
            uv=_MOUTH_UV,
            color=brightness,
            opacity=min(1, 4 * scene.open_mouth),
        )
    if scene.mask and not scene.mask.variant:
        texture = _draw_mask(round(scene.mask.style, 1), round(scene.mask.size, 1))
        yield replace(decal, texture=texture, color=convert_hsv_to_linear_rgb(scene.mask.colour))


class _MirroredCanvas:
    """A canvas that takes coordinates on the right half of the generic face, and draws on both halves."""

    def __init__(self) -> None:
        self.image = Image.new("RGBA", (_CANVAS_SIZE, _CANVAS_SIZE))

    def draw_spline(self, points: list[_Point] | np.ndarray, color: _Rgba, width: float = 0, blur: float = 0) -> None:
        """Stroke a spline through `points`, or fill it if `width` is 0. `width` and `blur` are in face widths."""
        knots = np.arange(len(points))
        curve = make_interp_spline(knots, points, k=min(2, len(points) - 1))(np.linspace(0, knots[-1], 60))
        alpha = Image.new("L", self.image.size)
        alpha_draw = ImageDraw.Draw(alpha)
        for x_sign in (1, -1):
            path = ((curve * (x_sign, 1) / _TEXTURE_EXTENT + 0.5) * _CANVAS_SIZE).ravel().tolist()
            if width:
                alpha_draw.line(path, color[3], round(width / _TEXTURE_EXTENT * _CANVAS_SIZE), joint="curve")
            else:
                alpha_draw.polygon(path, color[3])
        if blur:
            alpha = alpha.filter(ImageFilter.GaussianBlur(blur / _TEXTURE_EXTENT * _CANVAS_SIZE))
        layer = Image.new("RGBA", alpha.size, color)
        layer.putalpha(alpha)
        self.image.alpha_composite(layer)

    def to_texture(self) -> np.ndarray:
        """Return the canvas as a downsampled, packed texture."""
        downsampled = self.image.resize((_TEXTURE_SIZE, _TEXTURE_SIZE), Image.Resampling.BILINEAR)
        # Transparent texels get a neutral color, since bilinear sampling would otherwise produce a dark fringe.
        result = Image.new("RGBA", downsampled.size, (200, 200, 200, 255))
        result.alpha_composite(downsampled)
        result.putalpha(downsampled.getchannel("A"))
        return pack_texture(result)


@functools.cache
def _draw_makeup() -> np.ndarray:
    canvas = _MirroredCanvas()
    points = generic_mesh.POINTS[:, :2]
    eyelid = points[[RIGHT_EYE_OUTER, *UPPER_LIDS[1], RIGHT_EYE_INNER]]
    blush = [(0.22, 0.04), (0.3, 0.0), (0.38, -0.06)]
    eye_shadow = eyelid + np.array([0.008, -0.03])
    eyeliner = np.vstack([eyelid[0] + (0.03, -0.015), eyelid - (0, 0.004)])
    upper_lip = points[[*OUTER_LIPS[:11], *_INNER_LIPS[0, ::-1]]]
    lower_lip = points[[*OUTER_LIPS[10:], OUTER_LIPS[0], *_INNER_LIPS[1]]]
    canvas.draw_spline(blush, (250, 195, 200, 190), width=0.13, blur=0.04)
    canvas.draw_spline(eye_shadow, (170, 140, 165, 220), width=0.05, blur=0.013)
    canvas.draw_spline(eyeliner, (50, 40, 45, 230), width=0.014, blur=0.002)
    for lip in (upper_lip, lower_lip):
        canvas.draw_spline(lip, (235, 115, 135, 255), blur=0.004)
    return canvas.to_texture()


@functools.cache
def _draw_wrinkles() -> np.ndarray:
    canvas = _MirroredCanvas()
    forehead_lines = [
        [(0, y), (0.1, y - 0.008), (0.2, y - 0.012), (0.3 + y / 9, y + 0.008)] for y in (-0.47, -0.52, -0.57)
    ]
    eye_corner_lines = [
        [(0.36, -0.23 + offset / 4), (0.395, -0.23 + offset / 2), (0.43, -0.22 + offset)] for offset in (-0.05, 0, 0.05)
    ]
    frown_line = [(0.04, -0.41), (0.03, -0.36), (0.04, -0.31)]
    chin_line = [(0.2, 0.27), (0.22, 0.34), (0.215, 0.42)]
    folds = [[(0.15, 0.04), (0.215, 0.13), (0.25, 0.24)], [(0.13, -0.18), (0.22, -0.125), (0.33, -0.15)]]
    for line in (*forehead_lines, *eye_corner_lines, frown_line, chin_line, *folds):
        canvas.draw_spline(line, (165, 145, 140, 120), width=0.008, blur=0.004)
    for fold in folds:
        canvas.draw_spline(fold, (190, 175, 172, 130), width=0.035, blur=0.016)
    return canvas.to_texture()


@functools.cache
def _draw_mouth() -> np.ndarray:
    x, y = np.meshgrid(np.linspace(-1, 1, 48), np.linspace(0, 1, 24))
    teeth = ((0.42 - 0.12 * x**2 - y) / 0.08).clip(0, 1) * (1 - x**4) ** 2
    teeth *= 0.92 + 0.08 * np.abs(np.sin(x * 14)) ** 0.5
    tongue = ((y - 0.65) / 0.3).clip(0, 1) * (1 - x**2)
    colors = (38, 14, 16) + teeth[..., None] * (185, 200, 185) + tongue[..., None] * (90, 42, 46)
    return pack_texture(Image.fromarray(colors.astype(np.uint8)))


@functools.lru_cache(maxsize=64)
def _draw_mask(style: float, size: float) -> np.ndarray:
    """Draw a white mask with straps and pleats for the given `Worn.style` and `Worn.size`."""
    canvas = _MirroredCanvas()
    top, half_width = -0.08 - 0.09 * style, min(0.47, 0.44 * size)
    cloth_color, pleat_color = (255, 255, 255, 255), (195, 195, 195, 170)
    canvas.draw_spline([(half_width - 0.02, top + 0.13), (0.53, -0.16)], cloth_color, width=0.016)
    canvas.draw_spline([(half_width - 0.08, 0.3), (0.53, 0.14)], cloth_color, width=0.016)
    upper_edge = [(0, top), (0.08, top + 0.02), (0.25, top + 0.07), (half_width - 0.01, top + 0.11)]
    side_edge = [(half_width, top + 0.14), (half_width, 0.2), (half_width, 0.6)]
    canvas.draw_spline([*upper_edge, *side_edge, (0, 0.7), (-0.02, 0.3)], cloth_color)
    for y in (0.1, 0.22, 0.34):
        pleat = [(0, y), (0.18, y - 0.01), (half_width - 0.05, y * 0.75)]
        canvas.draw_spline(pleat, pleat_color, width=0.012, blur=0.006)
    return canvas.to_texture()
