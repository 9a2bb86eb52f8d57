"""Blend shapes on the landmarks: expressions, sagging with age and the drape of cloth. The texture moves with them."""

import numpy as np

from toughen.faces.landmark_indices import INNER_CORNERS, LOWER_LIDS, LOWER_LIP, UPPER_LIDS, UPPER_LIP
from toughen.render.faces.generic_mesh import DRAPE_OFFSETS, POINTS, compute_gaussian_weights
from toughen.render.scene import Scene

_X, _Y = POINTS[:, 0], POINTS[:, 1]
_UPPER_LID_INDICES, _LOWER_LID_INDICES = np.ravel(UPPER_LIDS), np.ravel(LOWER_LIDS)


def _apply_smoothstep(values: np.ndarray) -> np.ndarray:
    values = values.clip(0, 1)
    return values * values * (3 - 2 * values)


def _compute_jaw_weights() -> np.ndarray:
    """Return each landmark's weight on the jaw: a step from 0 to 1 between the lips, and smooth over the cheeks."""
    lip_indices = [INNER_CORNERS[0], *UPPER_LIP, INNER_CORNERS[1]]
    distance_below_lip = _Y - np.interp(_X, _X[lip_indices], _Y[lip_indices])
    cheek_weights = (np.abs(_X) / _X[INNER_CORNERS[1]]).clip(0, 1) ** 3
    step = (distance_below_lip > 1e-3).astype(float)
    step[LOWER_LIP], step[UPPER_LIP] = 1, 0
    weights = (1 - cheek_weights) * step + cheek_weights * _apply_smoothstep(0.4 + distance_below_lip / 0.3)
    return (weights * (1 - _apply_smoothstep((np.abs(_X) - 0.2) / 0.35))).astype(np.float32)


def _build_blend_shape(weights: np.ndarray, outward: float, downward: float, backward: float) -> np.ndarray:
    """Return displacements (LANDMARK_COUNT, 3) scaled by `weights`. `outward` is away from the face's midline."""
    x, y, z = np.tanh(_X / 0.12) * outward, np.full_like(_X, downward), np.full_like(_X, backward)
    return weights[:, None] * np.column_stack([x, y, z])


_MOUTH_CORNER_LIFT = _build_blend_shape(compute_gaussian_weights((0.21, 0.25), (0.085, 0.085)), 0.042, -0.045, 0.02)
_CHEEK_LIFT = _build_blend_shape(compute_gaussian_weights((0.27, 0.0), (0.11, 0.12)), 0.008, -0.02, -0.015)
_JOWL_SAG = _build_blend_shape(compute_gaussian_weights((0.33, 0.33), (0.11, 0.15)), 0.014, 0.028, 0)
_BROW_SAG = _build_blend_shape(compute_gaussian_weights((0.33, -0.34), (0.08, 0.05)), 0, 0.012, 0)

_SMILE = _MOUTH_CORNER_LIFT + _CHEEK_LIFT
_OPEN_MOUTH = _build_blend_shape(_compute_jaw_weights(), 0, 0.085, 0.02)
_SAG = _JOWL_SAG + _BROW_SAG
_DRAPE = _build_blend_shape(DRAPE_OFFSETS * _apply_smoothstep((_Y + 0.2) / 0.2), 0, 0, -1)


def shift_eyelid_uv(uv: np.ndarray, closed_eyes: float) -> np.ndarray:
    """Shift texture coordinates so that a closing eyelid shows the skin above it instead of stretched lashes.

    Args:
        uv: The head's texture coordinates (V, 2).
        closed_eyes: `Scene.closed_eyes`.

    Returns:
        A modified copy of `uv`.
    """
    uv = uv.copy()
    uv[_UPPER_LID_INDICES] += 0.55 * closed_eyes * (uv[_UPPER_LID_INDICES] - uv[_LOWER_LID_INDICES])
    return uv


def deform_landmarks(landmarks: np.ndarray, scene: Scene) -> np.ndarray:
    """Apply a scene's blend shapes.

    Args:
        landmarks: (LANDMARK_COUNT, 3), in the frontal pose.
        scene: Its `smile`, `open_mouth`, `closed_eyes`, `age`, `mask` and `scarf` apply.

    Returns:
        A deformed copy of `landmarks`.
    """
    deformed = landmarks + scene.smile * _SMILE + scene.open_mouth * _OPEN_MOUTH + scene.age * _SAG
    eyelid_gaps = deformed[_LOWER_LID_INDICES] - deformed[_UPPER_LID_INDICES]
    deformed[_UPPER_LID_INDICES] += 0.88 * scene.closed_eyes * eyelid_gaps
    if scene.mask or scene.scarf:
        return deformed + _DRAPE
    return deformed
