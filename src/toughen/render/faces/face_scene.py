"""Conversion of a head and a `Scene` to the renderer's inputs: surfaces, a view and lighting."""

import math
from dataclasses import replace

import numpy as np

from toughen.core.jit import compile_kernel
from toughen.faces.alignment import FRAME_FUNCTION_BY_CROP, compute_face_frame
from toughen.faces.landmark_indices import LANDMARK_COUNT
from toughen.imaging.crop import Frame
from toughen.render.faces import generic_mesh
from toughen.render.faces.cloth import build_mask, build_scarf
from toughen.render.faces.decals import iter_decals
from toughen.render.faces.expressions import deform_landmarks, shift_eyelid_uv
from toughen.render.faces.head import TexturedHead
from toughen.render.faces.occluders import iter_occluders
from toughen.render.lighting import build_lighting, compute_gloss
from toughen.render.primitives import build_rotation_matrix, compute_yaw_and_pitch
from toughen.render.scene import Scene
from toughen.render.scene_rendering import RenderInputs
from toughen.render.surface import Surface, compute_vertex_normals

# In degrees from the frontal pose. One image shows too little of a head for larger rotations.
MAX_YAW, MAX_PITCH = 65.0, 40.0
_RIGID_WEIGHTS = np.ones((1, 1), np.float32)


def build_face_scene(
    face: TexturedHead, scene: Scene, size: int, donor: TexturedHead | None = None, twin: TexturedHead | None = None
) -> RenderInputs:
    """Pose a head, and add the texture layers and occluders of a scene.

    Args:
        face: The head to render.
        scene: The parameters of the render.
        size: The width and height of the render in pixels.
        donor: The source of hair, neck and background for `scene.surroundings`.
        twin: The source of skin for `scene.blend`.

    Returns:
        The surfaces, view and lighting.
    """
    head = face.head
    source_yaw, source_pitch = compute_yaw_and_pitch(head.pose)
    yaw = _clamp_angle(source_yaw, scene.yaw, MAX_YAW)
    pitch = _clamp_angle(source_pitch, scene.pitch, MAX_PITCH)
    rotation = build_rotation_matrix(yaw, pitch) @ build_rotation_matrix(source_yaw, source_pitch).T
    pivot = head.pose @ generic_mesh.PIVOT

    vertices = head.vertices.copy()
    vertices[:, 2] += (1 - scene.own_shape) * (head.generic_depth - vertices[:, 2])
    frontal_landmarks = vertices[:LANDMARK_COUNT] @ head.pose
    if scene.smile or scene.open_mouth or scene.closed_eyes or scene.age or scene.mask or scene.scarf:
        displacements = (deform_landmarks(frontal_landmarks, scene) - frontal_landmarks) @ head.pose.T
        vertices += generic_mesh.MOTION_WEIGHTS * displacements[generic_mesh.NEAREST_LANDMARK]
    _rotate_vertices(vertices, rotation, pivot, generic_mesh.MOTION_WEIGHTS)

    skin = Surface(
        vertices,
        generic_mesh.TRIANGLES,
        compute_vertex_normals(vertices, generic_mesh.TRIANGLES),
        face.get_texture(size),
        shift_eyelid_uv(face.uv, scene.closed_eyes) if scene.closed_eyes else face.uv,
        color=(face.gains**scene.unlight)[:, None] if scene.unlight else 1.0,
        gloss=generic_mesh.FACE_MASK * compute_gloss(scene),
        lighting_weight=generic_mesh.LIGHTING_WEIGHTS,
    )
    surfaces = [skin]
    # A rotation toward the frontal pose exposes the occluded side, which is filled with the mirrored texture.
    exposed_fraction = min(1, (source_yaw - yaw) * math.copysign(1, source_yaw) / 15)
    if exposed_fraction > 0 and head.occlusion.any():
        mirror_indices = generic_mesh.MIRROR_INDICES
        opacity = head.occlusion * exposed_fraction
        color = face.gains[mirror_indices, None] ** scene.unlight
        surfaces.append(_build_overlay(skin, skin.texture, face.uv[mirror_indices], color, opacity))
    if twin and scene.blend:
        # The twin's texture is not skin where its own image is occluded.
        opacity = scene.blend * (1 - generic_mesh.SURROUNDINGS_WEIGHTS) * (1 - twin.head.occlusion)
        color = twin.gains[:, None] ** scene.unlight * face.tone / twin.tone
        surfaces.append(_build_overlay(skin, twin.get_texture(size), twin.uv, color, opacity))
    if donor and scene.surroundings:
        opacity = scene.surroundings * generic_mesh.SURROUNDINGS_WEIGHTS
        # The donor's forehead, ears and neck are matched to the face's skin tone, to avoid a seam at its outline.
        color = (face.tone / donor.tone) ** generic_mesh.SKIN_TONE_WEIGHTS[:, None]
        surfaces.append(_build_overlay(skin, donor.get_texture(size), donor.uv, color, opacity))
    if scene.age or scene.makeup or scene.open_mouth or scene.mask:
        surfaces += iter_decals(skin, scene, face.brightness)
    if scene.mask and scene.mask.variant:
        surfaces.append(build_mask(skin, rotation @ head.pose, scene.mask))
    if scene.scarf:
        surfaces.append(build_scarf(skin, rotation @ head.pose, scene.scarf))
    for occluder in iter_occluders(frontal_landmarks, scene, face.tone):
        occluder.vertices = occluder.vertices @ head.pose.T
        _rotate_vertices(occluder.vertices, rotation, pivot, _RIGID_WEIGHTS)
        occluder.normals = _compute_two_sided_normals(occluder.vertices, occluder.triangles)
        surfaces.append(occluder)
    view = _compute_view_frame(face, vertices, scene).compute_image_to_crop(size, size)
    return RenderInputs(surfaces, view, build_lighting(scene))


@compile_kernel
def _rotate_vertices(vertices: np.ndarray, rotation: np.ndarray, pivot: np.ndarray, weights: np.ndarray) -> None:
    """Move each vertex in place by its weight times its displacement under `rotation` around `pivot`.

    `weights` is (N, 1). Its last row applies to all further vertices.
    """
    for index in range(len(vertices)):
        offset = vertices[index, 0] - pivot[0], vertices[index, 1] - pivot[1], vertices[index, 2] - pivot[2]
        for axis in range(3):
            rotated = rotation[axis, 0] * offset[0] + rotation[axis, 1] * offset[1] + rotation[axis, 2] * offset[2]
            displacement = rotated - offset[axis]
            vertices[index, axis] += weights[min(index, len(weights) - 1), 0] * displacement


@compile_kernel
def _compute_two_sided_normals(vertices: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """Return vertex normals flipped toward the camera, for a thin shell that is visible from both sides."""
    normals = compute_vertex_normals(vertices, triangles)
    for normal in normals:
        if normal[2] > 0:
            normal *= -1
    return normals


def _clamp_angle(source_angle: float, change: float, max_angle: float) -> float:
    """Clamp `source_angle + change` to ±`max_angle`, or to ±`source_angle` if that is the wider interval."""
    max_angle = max(max_angle, abs(source_angle))
    return min(max(source_angle + change, -max_angle), max_angle)


def _build_overlay(
    skin: Surface, texture: np.ndarray, uv: np.ndarray, color: np.ndarray, opacity: np.ndarray
) -> Surface:
    """Copy `skin` with another texture. All heads have the same topology, so `uv` may be that of any face."""
    visible_triangles = skin.triangles[opacity[skin.triangles].any(axis=1)]
    return replace(
        skin, triangles=visible_triangles, texture=texture, uv=uv, color=color, opacity=opacity, casts_shadow=False
    )


def _compute_view_frame(face: TexturedHead, vertices: np.ndarray, scene: Scene) -> Frame:
    """Return the crop that a real image in this pose would get, with the scene's shift, zoom and roll applied."""
    frame = FRAME_FUNCTION_BY_CROP.get(face.crop, compute_face_frame)(vertices[:LANDMARK_COUNT])
    if face.photo_frame:
        # The frame of the source image moves with the face.
        source_crop, image_frame = face.crop_frame, face.photo_frame
        frame = image_frame._replace(
            x=image_frame.x + frame.x - source_crop.x, y=image_frame.y + frame.y - source_crop.y
        )
    x, y = frame.x - scene.shift[0] * frame.width, frame.y - scene.shift[1] * frame.height
    return frame.scale_size(1 / scene.zoom)._replace(x=x, y=y, angle=frame.angle - math.radians(scene.roll))
