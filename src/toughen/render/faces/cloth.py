"""Masks and scarves: an offset copy of the lower face, with an outline and pattern generated from `Worn.variant`."""

from dataclasses import replace

import numpy as np
from PIL import Image

from toughen.faces.landmark_indices import LANDMARK_COUNT
from toughen.render.faces import generic_mesh
from toughen.render.faces.head import fit_head
from toughen.render.scene import Worn, convert_hsv_to_linear_rgb
from toughen.render.surface import Surface, pack_texture

# The width and height of the texture, in face widths and in texels.
_TEXTURE_EXTENT, _TEXTURE_SIZE = 2.2, 128
_PATTERN_PROBABILITY = 0.35

_VERTICES = fit_head(generic_mesh.POINTS, background_radius=0).vertices
_UV = _VERTICES[:, :2] / _TEXTURE_EXTENT + 0.5
_TEXEL_CENTERS = ((np.arange(_TEXTURE_SIZE, dtype=np.float32) + 0.5) / _TEXTURE_SIZE - 0.5) * _TEXTURE_EXTENT
_X, _Y = _TEXEL_CENTERS[None], _TEXEL_CENTERS[:, None]
_SCARF_TRIANGLES = generic_mesh.TRIANGLES[(_VERTICES[generic_mesh.TRIANGLES, 1] > -0.15).any(axis=1)]
_MASK_TRIANGLES = generic_mesh.FACE_TRIANGLES[(_VERTICES[generic_mesh.FACE_TRIANGLES, 1] > -0.3).any(axis=1)]
_FACE_MASK = generic_mesh.FACE_MASK[:, None]
# Over the face the normals are an ellipsoid's, since cloth follows neither lips nor nostrils. The rings are flat.
_ELLIPSOID_NORMALS = (_VERTICES - generic_mesh.PIVOT) * np.array([1.2, 0.7, 1], np.float32)
_NORMALS = _ELLIPSOID_NORMALS * _FACE_MASK + (1 - _FACE_MASK) * np.array([0, 0, -1], np.float32)
_MOUTH_WEIGHTS = (
    generic_mesh.compute_gaussian_weights((0, 0.24), (0.25, 0.2))[generic_mesh.NEAREST_LANDMARK, None] * _FACE_MASK
)
_LOWER_FACE_WEIGHTS = ((_VERTICES[:, 1:2] + 0.2) / 0.4).clip(0, 1)


def build_mask(skin: Surface, pose: np.ndarray, accessory: Worn) -> Surface:
    """Build a pleated or seamed face mask with straps.

    Args:
        skin: The posed head.
        pose: The rotation (3, 3) of the head from the frontal pose.
        accessory: The color, size, height (`style`) and seed (`variant`) of the mask.

    Returns:
        The surface to draw over `skin`.
    """
    rng = np.random.default_rng(accessory.variant)
    abs_x = np.abs(_X)
    top, edge_drop = -0.07 - 0.11 * accessory.style, rng.uniform(0.03, 0.2)
    upper_edge = top + edge_drop * (abs_x / 0.45) ** rng.uniform(0.7, 1.6)
    half_width = rng.uniform(0.4, 0.56) * accessory.size
    alpha = _compute_coverage(_Y - upper_edge) * _compute_coverage(half_width - abs_x - 0.25 * np.abs(_Y - 0.15) ** 2)
    for start_y, end_y in ((top + edge_drop + 0.01, -0.17), (0.3, 0.1)):
        strap_y = start_y + (end_y - start_y) * ((abs_x - 0.36) / 0.16).clip(0, 1)
        alpha = np.maximum(alpha, _compute_coverage(0.008 - np.abs(_Y - strap_y)) * (abs_x > half_width - 0.03))
    if rng.random() < 0.5:
        pleat_phase = (_Y + 0.35 * _X**2 * (_Y - 0.1) / 0.3) * rng.uniform(6, 11) + rng.random()
        shading = 1 - rng.uniform(0.05, 0.2) * (pleat_phase % 1) ** 2
    else:
        center_seam = rng.uniform(0, 0.2) * np.exp(-((_X / 0.015) ** 2))
        shading = 1 - center_seam - 0.15 * _generate_noise(rng, 14)[..., 0]
    texture = _build_texture(_generate_pattern(rng, accessory) * shading[..., None], alpha)
    mouth_offset, slack = rng.uniform(0, 0.12), rng.uniform(0.02, 0.12)
    return _build_cloth_surface(skin, pose, _MASK_TRIANGLES, texture, mouth_offset, slack)


def build_scarf(skin: Surface, pose: np.ndarray, accessory: Worn) -> Surface:
    """Build a folded scarf over the lower face and the neck.

    Args:
        skin: The posed head.
        pose: The rotation (3, 3) of the head from the frontal pose.
        accessory: The color, size, height (`style`) and seed (`variant`) of the scarf.

    Returns:
        The surface to draw over `skin`.
    """
    rng = np.random.default_rng(accessory.variant)
    edge_offset = rng.uniform(-0.08, 0.08) * _X + rng.uniform(-0.15, 0.3) * _X**2
    edge_offset = edge_offset + 0.04 * _generate_noise(rng, 9)[:1, :, 0]
    distance_below_edge = _Y - (0.15 - 0.24 * accessory.style) - edge_offset
    half_width = accessory.size * (0.62 + 0.35 * distance_below_edge)
    alpha = _compute_coverage(distance_below_edge) * _compute_coverage(half_width - np.abs(_X))
    folds = np.sin((distance_below_edge + 0.2 * _generate_noise(rng, 6)[..., 0]) * rng.uniform(18, 40))
    shading = 0.85 + rng.uniform(0.04, 0.15) * folds - 0.1 * _generate_noise(rng, 64)[..., 0]
    texture = _build_texture(_generate_pattern(rng, accessory) * shading[..., None], alpha)
    return _build_cloth_surface(skin, pose, _SCARF_TRIANGLES, texture, mouth_offset=rng.uniform(0.02, 0.06), slack=0.08)


def _build_cloth_surface(
    skin: Surface, pose: np.ndarray, triangles: np.ndarray, texture: np.ndarray, mouth_offset: float, slack: float
) -> Surface:
    """Copy `skin`, moved `mouth_offset` face widths off the mouth and enlarged at the jaw by the fraction `slack`."""
    center = skin.vertices[:LANDMARK_COUNT].mean(axis=0) + pose @ generic_mesh.PIVOT
    expansion = slack * _LOWER_FACE_WEIGHTS * (skin.vertices - center) * _FACE_MASK
    vertices = skin.vertices + expansion - mouth_offset * _MOUTH_WEIGHTS * pose[:, 2] - (0, 0, 0.03)
    return replace(
        skin,
        vertices=vertices.astype(np.float32),
        triangles=triangles,
        normals=_NORMALS @ pose.T,
        texture=texture,
        uv=_UV,
        color=1.0,
        gloss=0.0,
        casts_shadow=False,
    )


def _generate_pattern(rng: np.random.Generator, accessory: Worn) -> np.ndarray:
    """Return encoded RGB from 0 to 1: a solid color (3,), or that color with a pattern (size, size, 3)."""
    base_color = np.sqrt(convert_hsv_to_linear_rgb(accessory.colour), dtype=np.float32)
    if rng.random() > _PATTERN_PROBABILITY:
        return base_color
    angle, frequency = rng.uniform(0, np.pi), rng.uniform(25, 70)
    wave, cross_wave = _compute_wave(angle, frequency), _compute_wave(angle + np.pi / 2, frequency)
    contrasting_gray = np.full(3, 0.9 if base_color.mean() < 0.5 else 0.0)
    pattern_color = rng.random(3) if rng.random() < 0.5 else contrasting_gray
    match rng.integers(4):
        case 0:  # Stripes.
            weights = (3 * wave).clip(0, 1)
        case 1:  # Checks.
            weights = ((3 * wave).clip(0, 1) + (3 * cross_wave).clip(0, 1)) / 2
        case 2:  # Dots.
            weights = (3 * (wave + cross_wave - 1)).clip(0, 1)
        case _:  # Multicolored patches.
            weights = (8 * (_generate_noise(rng, 32)[..., 0] - 0.5)).clip(0, 1)
            pattern_color = _generate_noise(rng, 20)
    return base_color + weights[..., None] * (pattern_color - base_color)


def _compute_wave(angle: float, frequency: float) -> np.ndarray:
    """Return a plane wave in the direction `angle`, with `frequency` radians per face width."""
    return np.sin(frequency * (_X * np.cos(angle) + _Y * np.sin(angle)))


def _generate_noise(rng: np.random.Generator, grid_size: int) -> np.ndarray:
    """Return RGB value noise from 0 to 1, upsampled from `grid_size` × `grid_size` to the size of the texture."""
    grid = Image.fromarray(rng.integers(256, size=(grid_size, grid_size, 3), dtype=np.uint8))
    return np.asarray(grid.resize((_TEXTURE_SIZE, _TEXTURE_SIZE), Image.Resampling.BILINEAR), np.float32) / 255


def _compute_coverage(signed_distance: np.ndarray) -> np.ndarray:
    """Return 1 where `signed_distance` is positive and 0 where it is negative, with a ramp one texel wide."""
    return (signed_distance * (_TEXTURE_SIZE / _TEXTURE_EXTENT) + 0.5).clip(0, 1)


def _build_texture(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    texels = np.empty((_TEXTURE_SIZE, _TEXTURE_SIZE, 4), np.uint8)
    texels[..., :3], texels[..., 3] = 255 * colors.clip(0, 1), 255 * alpha
    return pack_texture(Image.fromarray(texels))
