"""The head model of one image: the generic mesh fitted to its landmarks, its delighting gains and its texture."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from toughen.faces.landmark_indices import LANDMARK_COUNT, OUTLINE
from toughen.imaging.crop import Frame
from toughen.render.faces import generic_mesh
from toughen.render.faces.procrustes import fit_rotation_and_scale
from toughen.render.surface import compute_vertex_normals, pack_texture, unpack_texture

# The size of the texture relative to the frame. The margin covers what a rotation or a shift moves into view.
TEXTURE_MARGIN = 1.5
# Texels per pixel. Bilinear sampling blurs at 1, and aliases near 2.
TEXTURE_OVERSAMPLING = 1.25
MAX_DELIGHTING_GAIN = 2.5

_HULL_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_HULL_DIRECTIONS = np.stack([np.cos(_HULL_ANGLES), np.sin(_HULL_ANGLES)])
# Factors on each landmark's x that inset the sides of the face. The sides are almost parallel to the view direction,
# so a rotation would stretch any background in their texture over the cheek.
_SIDE_INSET_FACTORS = 1 - 0.13 * generic_mesh.POINTS[:, 2].clip(0, 0.35)
# The generic face's normals, averaged with those of an ellipsoid.
_SMOOTHED_NORMALS = (
    compute_vertex_normals(generic_mesh.POINTS, generic_mesh.FACE_TRIANGLES)
    + 2 * (generic_mesh.POINTS - generic_mesh.PIVOT) * [1, 0.3, 1]
) / 2
# The landmarks on the cheeks, nose and forehead. The eyes, brows and lips are excluded, and so is the outline, which
# hair may cover.
_BARE_SKIN_MASK = (
    (generic_mesh.compute_gaussian_weights((0.24, -0.3), (0.14, 0.1)) < 0.45)
    & (generic_mesh.compute_gaussian_weights((0, 0.26), (0.16, 0.07)) < 0.4)
    & (generic_mesh.POINTS[:, 2] < 0.25)
)


class Head(NamedTuple):
    """Geometry that projects exactly onto the source image, whatever the pose in that image.

    Attributes:
        vertices: float32 (V, 3), in the order of `generic_mesh`.
        generic_depth: The depth that each vertex would have with the shape of the generic face.
        pose: The rotation (3, 3) from the frontal pose to the pose in the image.
        occlusion: For each vertex, from 0 to 1, how much better the image shows its mirror vertex.
    """

    vertices: np.ndarray
    generic_depth: np.ndarray
    pose: np.ndarray
    occlusion: np.ndarray


@dataclass(eq=False)
class TexturedHead:
    """A head with its source image as the texture. `Face` adds fitting and rendering.

    Attributes:
        head: The geometry.
        texture: The square texture, packed by `pack_texture`.
        uv: The texture coordinates, float32 (V, 2).
        gains: The result of `compute_delighting_gains`.
        brightness: The linear level of the brightest regions of the face.
        tone: The mean linear RGB color of the face.
        crop_frame: The face crop in head coordinates.
        photo_frame: The frame of the source image in head coordinates, if renders keep that framing.
        crop: The crop mode of renders.
    """

    head: Head
    texture: np.ndarray
    uv: np.ndarray
    gains: np.ndarray
    brightness: float
    tone: np.ndarray
    crop_frame: Frame
    photo_frame: Frame | None
    crop: str = "face"
    _texture_by_size: dict[int, np.ndarray] = field(default_factory=dict, repr=False)

    def get_texture(self, render_size: int) -> np.ndarray:
        """Get the texture at a resolution that does not alias.

        Args:
            render_size: The width and height of the render in pixels.

        Returns:
            `texture`, or a cached downsampled copy of it.
        """
        texture_size = round(TEXTURE_MARGIN * TEXTURE_OVERSAMPLING * render_size)
        if texture_size >= len(self.texture):
            return self.texture
        if render_size not in self._texture_by_size:
            downsampled = unpack_texture(self.texture).resize((texture_size, texture_size), Image.Resampling.HAMMING)
            self._texture_by_size[render_size] = pack_texture(downsampled)
        return self._texture_by_size[render_size]


def fit_head(landmarks: np.ndarray, background_radius: float) -> Head:
    """Deform the generic mesh to a face's landmarks.

    Args:
        landmarks: (LANDMARK_COUNT, 3), in face widths from their mean.
        background_radius: The minimum radius of the outermost ring, in face widths.

    Returns:
        The fitted geometry.
    """
    pose, _ = fit_rotation_and_scale(generic_mesh.POINTS, landmarks)
    landmarks = landmarks.copy()
    landmarks[:, 0] *= _SIDE_INSET_FACTORS
    vertices = np.concatenate([landmarks, _build_rings(landmarks, background_radius)]).astype(np.float32)
    depth_offsets = (generic_mesh.POINTS @ pose.T)[:, 2] - landmarks[:, 2]
    generic_depth = (vertices[:, 2] + depth_offsets[generic_mesh.NEAREST_LANDMARK]).astype(np.float32)
    # The generic normals are free of landmark noise, so the boundary of the occluded region is smooth.
    visibility = -(_SMOOTHED_NORMALS @ pose.T)[:, 2]
    visibility_deficit = visibility[generic_mesh.MIRROR_INDICES[:LANDMARK_COUNT]] - visibility
    occlusion = ((visibility_deficit - 0.15) / 0.25).clip(0, 1) * ((0.85 - visibility) / 0.3).clip(0, 1)
    occlusion = occlusion[generic_mesh.NEAREST_LANDMARK] * (generic_mesh.MOTION_WEIGHTS[:, 0] > 0.5)
    return Head(vertices, generic_depth, pose.astype(np.float32), occlusion.astype(np.float32))


def _build_rings(landmarks: np.ndarray, background_radius: float) -> np.ndarray:
    outline = landmarks[OUTLINE]
    center = outline[:, :2].mean(axis=0)
    directions = outline[:, :2] - center
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    # In a rotated face the cheek occludes the far outline, so the rings start from the convex hull.
    supports = ((landmarks[:, :2] - center) @ _HULL_DIRECTIONS).max(axis=0)
    radii = (supports / np.maximum(directions @ _HULL_DIRECTIONS, 1e-6)).min(axis=1) + generic_mesh.RING_OFFSETS
    radii[-1] += background_radius
    depths = outline[:, 2] + generic_mesh.RING_DEPTHS
    depths[-2:] = depths[-3:].max()
    return np.dstack([center + radii[..., None] * directions, depths]).reshape(-1, 3)


def compute_delighting_gains(head: Head, landmark_colors: np.ndarray) -> np.ndarray:
    """Compute the gains that equalize the brightness of the shaded and the lit side of a face.

    The albedo of skin is symmetric, so a difference between mirror landmarks is due to lighting. A vertical gradient
    could be a beard, and is not corrected.

    Args:
        head: The fitted geometry.
        landmark_colors: Positive linear RGB (LANDMARK_COUNT, 3) from the source image.

    Returns:
        One factor on linear color per vertex, float32 (V,).
    """
    log_brightness = np.log(landmark_colors.mean(axis=1))
    normal_x = (compute_vertex_normals(head.vertices, generic_mesh.TRIANGLES) @ head.pose)[:LANDMARK_COUNT, 0]
    # The x component of the frontal normals, smoothed with that of a cylinder.
    normal_x = (normal_x + 2 * generic_mesh.POINTS[:, 0]) / 2
    mirror_indices = generic_mesh.MIRROR_INDICES[:LANDMARK_COUNT]
    is_pair_visible = np.maximum(head.occlusion[mirror_indices], head.occlusion[:LANDMARK_COUNT]) < 0.9
    is_usable = _BARE_SKIN_MASK & is_pair_visible & (normal_x > 0.15)
    if not is_usable.any():
        return np.ones(len(head.vertices), np.float32)
    slope = np.median((log_brightness - log_brightness[mirror_indices])[is_usable] / (2 * normal_x[is_usable]))
    gains = np.exp(-slope * normal_x.clip(-0.7, 0.7)).clip(1 / MAX_DELIGHTING_GAIN, MAX_DELIGHTING_GAIN)
    return (gains[generic_mesh.NEAREST_LANDMARK] ** generic_mesh.MOTION_WEIGHTS[:, 0]).astype(np.float32)
