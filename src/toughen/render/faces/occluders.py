"""Rigid occluders that are fitted to a head in the frontal pose: glasses, a hand, a cap and the cuboid."""

from collections.abc import Iterator

import numpy as np

from toughen.faces.landmark_indices import (
    FOREHEAD,
    LEFT_EYE_OUTER,
    LEFT_TEMPLE,
    NOSE_BRIDGE,
    NOSE_TIP,
    RIGHT_EYE_OUTER,
    RIGHT_TEMPLE,
)
from toughen.render.primitives import build_grid_mesh
from toughen.render.scene import Hand, Scene, Worn, convert_hsv_to_linear_rgb
from toughen.render.scene_rendering import build_cuboid_surface
from toughen.render.surface import Surface

_CIRCLE_ANGLES = np.linspace(0, 2 * np.pi, 25)
# The x and y of the base, the length and the radius of each finger.
_FINGERS = ((-0.2, 0.03, 0.38, 0.055), (-0.08, 0, 0.5, 0.064), (0.05, 0, 0.55, 0.066), (0.18, 0, 0.5, 0.066))
_THUMB = (0.2, 0.35, 0.42, 0.07)
# The grid of a half-capsule: fractions of its length, and angles around its axis.
_CAPSULE_FRACTIONS = np.array([0, 0.04, 0.15, 0.45, 0.5, 0.55, 0.85, 0.96, 1])[:, None]
_CAPSULE_ANGLES = np.linspace(0, np.pi, 7)
# Linear RGB.
_LENS_TINTS = (
    (0.008, 0.007, 0.007),  # Black.
    (0.03, 0.012, 0.005),  # Brown.
    (0.008, 0.016, 0.01),  # Green.
    (0.01, 0.025, 0.07),  # Blue.
    (0.04, 0.012, 0.02),  # Rose.
)
_LENS_TINT_PROBABILITIES = (0.5, 0.2, 0.1, 0.1, 0.1)


def iter_occluders(landmarks: np.ndarray, scene: Scene, skin_tone: np.ndarray) -> Iterator[Surface]:
    """Build the rigid occluders of a scene.

    Args:
        landmarks: (LANDMARK_COUNT, 3), in the frontal pose.
        scene: Its `hand`, `cap`, `glasses`, `sunglasses` and `cuboid` apply.
        skin_tone: The linear RGB color of the hand.

    Yields:
        Surfaces in the frontal pose, in drawing order.
    """
    if scene.hand:
        yield _build_hand(landmarks, scene.hand, skin_tone)
    if scene.cap:
        yield _build_cap(landmarks, scene.cap)
    if scene.glasses:
        yield from _build_glasses(landmarks, scene.glasses, is_tinted=False)
    if scene.sunglasses:
        yield from _build_glasses(landmarks, scene.sunglasses, is_tinted=True)
    if scene.cuboid:
        yield build_cuboid_surface(scene.cuboid)


def _build_glasses(landmarks: np.ndarray, accessory: Worn, is_tinted: bool) -> Iterator[Surface]:
    """Yield the frame, then the lenses."""
    eye_y = landmarks[[LEFT_EYE_OUTER, RIGHT_EYE_OUTER], 1].mean()
    front_z = landmarks[NOSE_BRIDGE, 2] - 0.06
    half_width, half_height = 0.185 * accessory.size, (0.145 if is_tinted else 0.12) * accessory.size
    rim_width = 0.02 + 0.012 * accessory.style
    superellipse_exponent = 2 / (2.2 + 2 * accessory.style)
    circle = np.stack([np.cos(_CIRCLE_ANGLES), np.sin(_CIRCLE_ANGLES)], axis=-1)
    outline = np.sign(circle) * np.abs(circle) ** superellipse_exponent * (half_width, half_height)
    lens_center = np.array([half_width + 0.055, eye_y + 0.015])
    if is_tinted:
        tint, opacity = np.array(_LENS_TINTS[0]), 0.9
    else:
        tint, opacity = np.array((0.5, 0.55, 0.6)), 0.08
    is_randomized = is_tinted and accessory.variant != 0
    if is_randomized:
        rng = np.random.default_rng(accessory.variant)
        # The lower edge varies from a narrow band to an aviator lens, which is lowest on the outside.
        lower_edge_stretch = rng.uniform(-0.25, 0.25) + rng.uniform(0, 0.25) * circle[:, 0]
        outline[:, 1] *= np.where(circle[:, 1] > 0, 1 + lower_edge_stretch, rng.uniform(0.7, 1.05))
        rim_width *= rng.uniform(0.3, 1.6)
        tint = np.array(_LENS_TINTS[rng.choice(len(_LENS_TINTS), p=_LENS_TINT_PROBABILITIES)]) * rng.uniform(0.4, 2)
        opacity = min(1, rng.uniform(0.75, 1.3))

    def add_depth(grid: np.ndarray) -> np.ndarray:
        """Project a grid (rows, columns, 2) onto the curved front of the glasses."""
        return np.dstack([grid, front_z + 0.55 * grid[..., 0] ** 2])

    lens_grids, frame_grids = [], []
    for x_sign, temple_index in ((1, RIGHT_TEMPLE), (-1, LEFT_TEMPLE)):
        mirror = (x_sign, 1)
        lens_grids.append(add_depth((lens_center + np.array([0, 0.5, 1])[:, None, None] * outline) * mirror))
        frame_grids.append(add_depth((lens_center + np.stack([outline, outline + rim_width * circle])) * mirror))
        hinge = add_depth(((lens_center + np.array([half_width, -0.045])) * mirror)[None, None])[0, 0]
        ear = landmarks[temple_index] + (0.025 * x_sign, -0.03, 0.1)
        arm = np.array([hinge, (ear[0], hinge[1], hinge[2] + 0.06), ear])
        arm_offset = np.array([0, rim_width * 0.6, 0])
        frame_grids.append(np.stack([arm - arm_offset, arm + arm_offset]))
    bridge = np.array([(-0.065, -0.02), (0, -0.04), (0.065, -0.02)]) + np.array([0, eye_y])
    frame_grids.append(add_depth(np.stack([bridge, bridge + np.array([0, rim_width])])))
    yield Surface(*build_grid_mesh(*frame_grids), color=convert_hsv_to_linear_rgb(accessory.colour), gloss=0.15)

    vertices, triangles = build_grid_mesh(*lens_grids)
    if is_randomized:
        # A Gaussian highlight simulates the reflection of a bright sky or window.
        offsets = np.column_stack([np.abs(vertices[:, 0]), vertices[:, 1]]) - lens_center - rng.uniform(-0.12, 0.12, 2)
        tint = tint + 0.25 * rng.random() ** 3 * np.exp(-((offsets / 0.08) ** 2).sum(axis=1, keepdims=True))
    yield Surface(vertices, triangles, color=tint, opacity=opacity, gloss=0.2, casts_shadow=False)


def _build_half_capsule(x: float, y: float, length: float, radius: float, angle: float) -> np.ndarray:
    """Return the grid of a tapered half-tube with round ends, from (x, y) at `angle` radians clockwise from up."""
    radii = radius * (1 - (2 * _CAPSULE_FRACTIONS - 1) ** 6) ** 0.5 * (1.1 - 0.25 * _CAPSULE_FRACTIONS)
    lateral, axial = radii * np.cos(_CAPSULE_ANGLES), (length + 0.12) * _CAPSULE_FRACTIONS - 0.12
    grid_x = x + lateral * np.cos(angle) + axial * np.sin(angle)
    grid_y = y + lateral * np.sin(angle) - axial * np.cos(angle)
    grid_z = -np.minimum(radii, 0.09) * np.sin(_CAPSULE_ANGLES)
    return np.stack([grid_x, grid_y, grid_z], axis=-1)


def _build_hand(landmarks: np.ndarray, hand: Hand, skin_tone: np.ndarray) -> Surface:
    """Build the back of a hand and the forearm from half-capsules."""
    fingers = [
        _build_half_capsule(x, y, length, radius, x * (1.6 * hand.spread - 0.15)) for x, y, length, radius in _FINGERS
    ]
    thumb = _build_half_capsule(*_THUMB, 0.5 + 0.4 * hand.spread)
    palm, forearm = _build_half_capsule(0, 0.5, 0.6, 0.28, 0), _build_half_capsule(0, 1.8, 1.55, 0.22, 0)
    vertices, triangles = build_grid_mesh(*fingers, thumb, palm, forearm)
    if hand.angle < 0:
        vertices[:, 0] *= -1
        # Mirroring reverses the winding order, so it is restored here.
        triangles = triangles[:, ::-1].copy()
    angle = np.radians(hand.angle)
    vertices[:, :2] = vertices[:, :2] @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    vertices[:, :2] += hand.position
    vertices[:, 2] += landmarks[NOSE_TIP, 2] - 0.02 + 0.6 * np.minimum(vertices[:, 0] ** 2, 0.3)
    # Darker edges separate the fingers even under ambient light.
    shading = np.resize(0.8 + 0.7 * np.sin(_CAPSULE_ANGLES), len(vertices))
    return Surface(vertices, triangles, color=shading[:, None] * skin_tone)


def _build_cap(landmarks: np.ndarray, accessory: Worn) -> Surface:
    forehead = landmarks[FOREHEAD]
    half_width = (landmarks[RIGHT_TEMPLE, 0] - landmarks[LEFT_TEMPLE, 0]) / 2 + 0.13 * accessory.size
    radii = np.array([half_width, 0.58 * accessory.size, 0.68])
    center = np.array([0, forehead[1] + 0.2, forehead[2] + 0.53])

    def compute_crown_points(azimuths: np.ndarray, elevations: np.ndarray) -> np.ndarray:
        """Return a grid on the crown. Azimuth 0 is above the nose, and the rim is lower at the back."""
        ring_radii, frontness = np.cos(elevations) ** 0.7, np.cos(azimuths)
        x = np.sin(azimuths) * ring_radii
        y = -np.sin(elevations) + 0.13 * (1 - frontness) * ring_radii - 0.06
        z = -frontness * ring_radii
        return center + np.stack(np.broadcast_arrays(x, y, z), axis=-1) * radii

    crown = compute_crown_points(_CIRCLE_ANGLES, np.linspace(1.57, 0, 8)[:, None])
    azimuths = np.linspace(-1.25, 1.25, 13)
    visor_lengths = (0.25 + 0.2 * accessory.style) * np.cos(azimuths / 1.25 * np.pi / 2).clip(0) ** 0.6
    visor_offsets = np.column_stack(
        [np.zeros_like(visor_lengths), visor_lengths * (0.02 + 0.45 * azimuths**2), -visor_lengths]
    )
    visor = compute_crown_points(azimuths, np.zeros((1, 1))) + np.linspace(0, 1, 3)[:, None, None] * visor_offsets
    vertices, triangles = build_grid_mesh(crown, visor)
    # Darker seams and a darker visor show the shape even under ambient light.
    is_seam = np.arange(len(_CIRCLE_ANGLES)) % 4 == 0
    crown_shading = np.where(is_seam, 0.75, 1) * np.linspace(1.2, 0.85, len(crown))[:, None]
    shading = np.concatenate([crown_shading.ravel(), np.full(visor[..., 0].size, 0.55)])
    return Surface(vertices, triangles, color=shading[:, None] * convert_hsv_to_linear_rgb(accessory.colour))
