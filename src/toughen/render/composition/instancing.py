"""Geometry instancing: many transformed copies of one surface, merged into a single surface."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from toughen.core.jit import compile_kernel
from toughen.render.surface import Surface

# In image widths. It is typical of a hand-held phone.
CAMERA_DISTANCE = 2.0


class Instance(NamedTuple):
    """The transform and tint of one copy of a surface. The kernel reads the fields by position.

    Attributes:
        x: Position to the right of the image center, in image widths.
        y: Position below the image center, in image widths.
        z: Position away from the camera, in image widths.
        width: Scale factor on the surface's x axis.
        height: Scale factor on the surface's y axis.
        depth: Scale factor on the surface's z axis.
        yaw: Rotation to the right, in degrees.
        pitch: Rotation upward, in degrees.
        roll: Rotation in the image plane, in degrees.
        red: Factor on the linear red channel.
        green: Factor on the linear green channel.
        blue: Factor on the linear blue channel.
        depth_falloff: The rate at which colors darken with z. It approximates ambient occlusion in a pile.
    """

    x: float
    y: float
    z: float
    width: float
    height: float
    depth: float
    yaw: float = 0.0
    pitch: float = 0.0
    roll: float = 0.0
    red: float = 1.0
    green: float = 1.0
    blue: float = 1.0
    depth_falloff: float = 0.0


def build_instanced_surface(surface: Surface, instances: list[Instance], gloss: float = 0.0) -> Surface:
    """Merge transformed copies of a surface, and apply perspective to them.

    Args:
        surface: A surface with per-vertex normals, UVs and colors.
        instances: The transform and tint of each copy.
        gloss: The specular strength of the result.

    Returns:
        One surface that contains all copies.
    """
    vertices, triangles, normals, uv, colors = _transform_instances(
        surface.vertices, surface.triangles, surface.normals, surface.uv, surface.color, np.array(instances, np.float32)
    )
    return replace(surface, vertices=vertices, triangles=triangles, normals=normals, uv=uv, color=colors, gloss=gloss)


def project_bounding_box(instance: Instance, extent: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum (x, y) in the image of a rectangle of size `extent`, placed as `instance`."""
    corners = np.array([(-1, -1, 0), (1, -1, 0), (-1, 1, 0), (1, 1, 0)]) * (*extent, 0) * instance[3:6] / 2
    rotation = _compute_rotation(*np.array(instance[6:9], np.float32))
    points = corners @ rotation.T + instance[:3]
    projected = points[:, :2] * CAMERA_DISTANCE / np.maximum(CAMERA_DISTANCE + points[:, 2:], 0.1)
    return projected.min(axis=0), projected.max(axis=0)


@compile_kernel
def _transform_instances(
    vertices: np.ndarray,
    triangles: np.ndarray,
    normals: np.ndarray | None,
    uv: np.ndarray,
    colors: np.ndarray,
    instances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the first five arguments, concatenated over `instances`: float32 rows with the fields of `Instance`."""
    assert normals is not None
    vertex_count = len(vertices)
    output_count = len(instances) * vertex_count
    output_vertices = np.empty((output_count, 3), np.float32)
    output_normals = np.empty((output_count, 3), np.float32)
    output_uv = np.empty((output_count, 2), np.float32)
    output_colors = np.empty((output_count, 3), np.float32)
    output_triangles = np.empty((len(instances) * len(triangles), 3), np.int32)
    for instance_index, instance in enumerate(instances):
        rotation = _compute_rotation(instance[6], instance[7], instance[8])
        vertex_offset = instance_index * vertex_count
        for index in range(vertex_count):
            row = vertex_offset + index
            for axis in range(3):
                output_vertices[row, axis], output_normals[row, axis] = instance[axis], 0
                for column in range(3):
                    scale = instance[3 + column]
                    output_vertices[row, axis] += rotation[axis, column] * scale * vertices[index, column]
                    output_normals[row, axis] += rotation[axis, column] / scale * normals[index, column]
            attenuation = 1 / (1 + (instance[12] * max(output_vertices[row, 2], 0)) ** 2)
            perspective_scale = CAMERA_DISTANCE / max(CAMERA_DISTANCE + output_vertices[row, 2], 0.1)
            for axis in range(2):
                output_vertices[row, axis] *= perspective_scale
                output_uv[row, axis] = uv[index, axis]
            for channel in range(3):
                output_colors[row, channel] = colors[index, channel] * instance[9 + channel] * attenuation
        triangle_offset = instance_index * len(triangles)
        for index in range(len(triangles)):
            for corner in range(3):
                output_triangles[triangle_offset + index, corner] = triangles[index, corner] + vertex_offset
    return output_vertices, output_triangles, output_normals, output_uv, output_colors


@compile_kernel
def _compute_rotation(yaw: float, pitch: float, roll: float) -> np.ndarray:
    """Return `build_rotation_matrix(yaw, pitch)` followed by `roll`. All angles are in degrees."""
    rotation = np.eye(3, dtype=np.float32)
    for first_axis, second_axis, angle in ((2, 1, pitch), (0, 2, yaw), (0, 1, roll)):
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        for column in range(3):
            first, second = rotation[first_axis, column], rotation[second_axis, column]
            rotation[first_axis, column] = cos * first - sin * second
            rotation[second_axis, column] = sin * first + cos * second
    return rotation
