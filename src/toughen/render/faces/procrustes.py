"""Procrustes alignment of two sets of landmarks.

`tools/make_generic_face.py` uses this module while it writes the generic mesh, so it must not import that mesh.
"""

import numpy as np


def fit_rotation_and_scale(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
    """Find the least-squares rotation and scale from `source` to `target`, after centering both on their means.

    Args:
        source: Points (N, 3).
        target: The corresponding points (N, 3).

    Returns:
        The rotation matrix (3, 3), which is never a reflection, and the scale factor.
    """
    source, target = source - source.mean(axis=0), target - target.mean(axis=0)
    left, singular_values, right = np.linalg.svd(target.T @ source)
    signs = np.array([1, 1, np.sign(np.linalg.det(left @ right))])
    return (left * signs) @ right, float(singular_values @ signs / (source**2).sum())
