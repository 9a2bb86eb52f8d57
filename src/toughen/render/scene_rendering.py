"""The steps of rendering a `Scene` that all subjects share: batching, camera effects and the cuboid occluder."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from toughen.core.errors import require_range
from toughen.core.threads import map_in_threads
from toughen.render.camera import MID_GRAY, apply_camera_effects
from toughen.render.lighting import Lighting
from toughen.render.primitives import build_box
from toughen.render.scene import Cuboid, Scene, convert_hsv_to_linear_rgb
from toughen.render.surface import Surface

MAX_RENDER_SIZE = 4096


class RenderInputs(NamedTuple):
    """The first three arguments of `render_surfaces`.

    Attributes:
        surfaces: The surfaces in drawing order.
        view: The affine transform (2, 3) from world x and y to pixels.
        lighting: The light sources and exposure.
    """

    surfaces: list[Surface]
    view: np.ndarray
    lighting: Lighting


def render_scenes(
    scenes: Scene | Iterable[Scene], size: int, draw_scene: Callable[[Scene, np.ndarray], float | None]
) -> torch.Tensor:
    """Render scenes on all cores, and apply their camera effects.

    Args:
        scenes: One scene or several.
        size: The width and height of each image in pixels, from 1 to `MAX_RENDER_SIZE`.
        draw_scene: Draws one scene into a uint8 (3, size, size) array, without camera effects. It returns the
            `target_brightness` of `apply_camera_effects`, or None for `MID_GRAY`.

    Returns:
        uint8 (N, 3, size, size).

    Raises:
        ToughenError: If `size` is out of range.
    """
    require_range("size", size, 1, MAX_RENDER_SIZE)
    scene_list = [scenes] if isinstance(scenes, Scene) else list(scenes)
    images = np.zeros((len(scene_list), 3, size, size), np.uint8)

    def render_image(index: int) -> None:
        scene = scene_list[index]
        target_brightness = draw_scene(scene, images[index])
        apply_camera_effects(images[index], scene, target_brightness or MID_GRAY)

    for _ in map_in_threads(render_image, range(len(scene_list))):
        pass
    return torch.from_numpy(images)


def build_cuboid_surface(cuboid: Cuboid) -> Surface:
    """Return the surface of `cuboid`. It casts a shadow if its transparency is below 0.5."""
    return Surface(
        *build_box(cuboid.position, cuboid.size),
        color=convert_hsv_to_linear_rgb(cuboid.colour),
        opacity=1 - cuboid.transparency,
        casts_shadow=cuboid.transparency < 0.5,
    )
