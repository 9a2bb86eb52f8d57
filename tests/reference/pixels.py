"""A brute-force float64 renderer that tests every triangle at every pixel, without shadows or anti-aliasing."""

import numpy as np
from scipy.ndimage import map_coordinates


def render_reference(surfaces, view, lighting, height, width):
    """Return the unrounded image (3, height, width), from 0 to 255, that `render_surfaces` approximates."""
    image, depth_buffer = np.zeros((height, width, 3)), np.full((height, width), np.inf)
    for surface in surfaces:
        corners = surface.pack_attributes().astype(np.float64)[surface.triangles]
        projected = corners[..., :2] @ view[:, :2].T + view[:, 2]
        pixel_to_barycentric = np.linalg.pinv(np.dstack([projected, np.ones(projected.shape[:2])]))
        texture = surface.texture.view(np.uint8).reshape(*surface.texture.shape, 4) / 255
        for row, column in np.ndindex(height, width):
            weights = np.array([column + 0.5, row + 0.5, 1]) @ pixel_to_barycentric
            depths = np.where((weights >= 0).all(axis=1), (weights * corners[..., 2]).sum(axis=1), np.inf)
            nearest = depths.argmin()
            if np.isfinite(depths[nearest]) and depths[nearest] <= depth_buffer[row, column]:
                depth_buffer[row, column] = depths[nearest]
                attributes = weights[nearest] @ corners[nearest]
                image[row, column] = _shade_pixel(
                    attributes, texture, lighting, image[row, column], surface.multiply_blend
                )
    return (image * 255).transpose(2, 0, 1)


def _normalize_vector(vector):
    return vector / np.linalg.norm(vector)


def _shade_pixel(attributes, texture, lighting, destination, multiply_blend):
    position, normal, (u, v), color, (opacity, gloss, lighting_weight) = np.split(attributes, [3, 6, 8, 11])
    normal = _normalize_vector(normal)
    coordinates = [[v * texture.shape[0] - 0.5], [u * texture.shape[1] - 0.5]]
    texel = np.array(
        [map_coordinates(texture[..., channel], coordinates, order=1, mode="nearest")[0] for channel in range(4)]
    )
    albedo = texel[:3] ** 2 * color
    diffuse_light, specular_light = np.array(lighting.ambient, float), np.zeros(3)
    for light in lighting.lights:
        light_direction = _normalize_vector(np.array(light.position) - position)
        half_vector = _normalize_vector(light_direction - (0, 0, 1))
        diffuse = max(0, normal @ light_direction)
        specular = max(0, normal @ half_vector) ** 32 * min(1, 4 * diffuse)
        diffuse_light += diffuse * np.array(light.color)
        specular_light += specular * np.array(light.color)
    illumination = lighting_weight * diffuse_light + 1 - lighting_weight
    linear = lighting.exposure * (albedo * illumination + gloss * specular_light)
    source = destination * np.sqrt(albedo.clip(0, 1)) if multiply_blend else np.sqrt(linear.clip(0, 1))
    return destination + (source - destination) * opacity * texel[3]
