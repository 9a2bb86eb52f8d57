"""The rendering pipeline: shadow maps, rasterization and shading of each surface, then anti-aliasing."""

import math
from collections.abc import Sequence

import numpy as np

from toughen.core.jit import compile_kernel
from toughen.core.simd import NARROW_WIDTH
from toughen.render.backdrop import shade_backdrop
from toughen.render.lighting import Lighting, PointLight
from toughen.render.primitives import build_rotation_matrix
from toughen.render.rasterizer import FAR_DEPTH, NO_TRIANGLE, project_vertices, rasterize_triangles, resolve_framebuffer
from toughen.render.shading import shade_pixels
from toughen.render.surface import Surface

# A depth discontinuity above this many pixel widths is anti-aliased as an edge.
EDGE_DEPTH_THRESHOLD = 2.5
SHADOW_MAP_SIZE = 96


def render_surfaces(
    surfaces: Sequence[Surface], view: np.ndarray, lighting: Lighting, image: np.ndarray, antialias: bool = True
) -> None:
    """Render surfaces on a black background.

    Args:
        surfaces: Drawn in order, so translucent surfaces belong last. Each shows only its nearest layer.
        view: The affine transform (2, 3) from world x and y to pixels.
        lighting: The light sources and exposure.
        image: The output, uint8 (3, H, W).
        antialias: Whether to smooth depth edges.
    """
    (xx, xy, x0), (yx, yy, y0) = view[:2].tolist()
    # Depth gets the scale of x and y, so that it is measured in pixel widths.
    depth_scale = abs(xx * yy - xy * yx) ** 0.5
    projection = np.array([(xx, xy, 0, x0), (yx, yy, 0, y0), (0, 0, depth_scale, 0)], np.float32)

    shadow_lights = [light for light in lighting.lights if light.casts_shadows]
    shadow_maps, shadow_views = _render_shadow_maps(surfaces, shadow_lights, lighting.shadow_radius)
    light_rows = []
    for light in lighting.lights:
        shadow_map_index = shadow_lights.index(light) if light.casts_shadows else -1
        light_rows.append((*light.position, *light.color, shadow_map_index))
    light_table = np.array(light_rows, np.float32).reshape(-1, 7)
    ambient = np.array(lighting.ambient, np.float32)
    shading = ambient, light_table, shadow_maps, shadow_views, float(lighting.exposure)

    framebuffer, far_depth = np.zeros(image.shape[1:], np.int32), FAR_DEPTH
    if surfaces and surfaces[0].is_backdrop:
        backdrop, *surfaces = surfaces
        shade_backdrop(framebuffer, backdrop.pack_attributes(), backdrop.texture, *shading)
        far_depth = depth_scale * backdrop.vertices[0, 2]
    depth_buffer = np.full(framebuffer.size + NARROW_WIDTH, far_depth, np.float32)
    for surface in surfaces:
        material = surface.pack_attributes(), surface.texture, surface.multiply_blend
        arguments = framebuffer, depth_buffer, projection, surface.triangles, *material, *shading
        _draw_surface(*arguments)
    depths = depth_buffer[: framebuffer.size].reshape(framebuffer.shape)
    resolve_framebuffer(framebuffer, depths, EDGE_DEPTH_THRESHOLD if antialias else math.inf, image)


@compile_kernel
def _draw_surface(
    framebuffer: np.ndarray,
    depth_buffer: np.ndarray,
    projection: np.ndarray,
    triangles: np.ndarray,
    attributes: np.ndarray,
    texture: np.ndarray,
    multiply_blend: bool,
    ambient: np.ndarray,
    lights: np.ndarray,
    shadow_maps: np.ndarray,
    shadow_views: np.ndarray,
    exposure: float,
) -> None:
    points = project_vertices(attributes, projection)
    triangle_ids = np.full(depth_buffer.shape, NO_TRIANGLE, np.int32)
    rasterize_triangles(points, triangles, framebuffer.shape, depth_buffer, triangle_ids)
    visible_ids = triangle_ids[: framebuffer.size].reshape(framebuffer.shape)
    shade_pixels(
        framebuffer, visible_ids, points, triangles, attributes, texture, multiply_blend,
        ambient, lights, shadow_maps, shadow_views, exposure,
    )  # fmt: skip


def _render_shadow_maps(
    surfaces: Sequence[Surface], lights: list[PointLight], radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a depth map from each of `lights`, and the affine transforms (N, 3, 4) from the world to those maps."""
    shape, texel_count = (SHADOW_MAP_SIZE, SHADOW_MAP_SIZE), SHADOW_MAP_SIZE**2
    depths = np.full(len(lights) * texel_count + NARROW_WIDTH, FAR_DEPTH, np.float32)
    shadow_maps, views = depths[:-NARROW_WIDTH].reshape(-1, *shape), np.empty((len(lights), 3, 4), np.float32)
    unused_triangle_ids = np.empty(texel_count + NARROW_WIDTH, np.int32)
    for index, light in enumerate(lights):
        shadow_map, view = shadow_maps[index], views[index]
        x, y, z = light.position
        yaw, pitch = math.degrees(math.atan2(x, -z)), math.degrees(math.atan2(-y, math.hypot(x, z)))
        view[:, :3] = build_rotation_matrix(yaw, pitch).T * (SHADOW_MAP_SIZE / (2 * radius))
        view[:, 3] = SHADOW_MAP_SIZE / 2
        for surface in surfaces:
            if surface.casts_shadow:
                points = project_vertices(surface.vertices, view)
                rasterize_triangles(
                    points, surface.triangles, shape, depths[index * texel_count :], unused_triangle_ids
                )
        # Lookups outside the map are clamped to its border, which must therefore hold no occluder.
        shadow_map[:: SHADOW_MAP_SIZE - 1] = shadow_map[:, :: SHADOW_MAP_SIZE - 1] = FAR_DEPTH
    return shadow_maps, views
