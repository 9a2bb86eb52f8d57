"""Assembly and rendering of a scene: an object in its layout, with a background, distractors and an occluder."""

import random
from dataclasses import replace

import numpy as np

from toughen.core.jit import compile_kernel
from toughen.render.composition.backgrounds import build_background
from toughen.render.composition.holding_hand import build_holding_hand
from toughen.render.composition.instance_layouts import (
    Extent,
    make_primary_instance,
    sample_distractor_instances,
    sample_pile_instances,
    sample_row_instances,
)
from toughen.render.composition.instancing import Instance, build_instanced_surface, project_bounding_box
from toughen.render.composition.mottling import apply_mottling
from toughen.render.composition.scene_object import SceneObject
from toughen.render.lighting import build_lighting, compute_gloss
from toughen.render.placement import Placement
from toughen.render.renderer import render_surfaces
from toughen.render.scene import Cuboid, Scene
from toughen.render.scene_rendering import RenderInputs, build_cuboid_surface
from toughen.render.surface import Surface

# Images up to this size are rendered with 2× supersampling. For larger ones, edge antialiasing is sufficient.
MAX_SUPERSAMPLED_SIZE = 64
# The range of the fraction of light that reaches the background through a pile.
PILE_BACKGROUND_BRIGHTNESS = (0.05, 0.5)
# The shorter side of a tight crop is at least this fraction of the longer.
MIN_CROP_SPAN = 0.15
# Cuboid positions are defined for faces. An object extends closer to the camera, so the cuboid moves forward.
CUBOID_OFFSET = np.array((0, 0, -0.25), np.float32)


def render_composite(
    scene_object: SceneObject,
    scene: Scene,
    output: np.ndarray,
    background: np.ndarray | None,
    donor: SceneObject | None,
) -> None:
    """Render an object in a scene, without camera effects.

    Args:
        scene_object: The labeled object.
        scene: The scene parameters. Without a `placement`, the object is alone.
        output: uint8 (3, size, size), which is overwritten.
        background: A result of `pack_background` to crop, or None for a built-in background.
        donor: The object that is drawn as distractors, or None for no distractors.
    """
    size = output.shape[1]
    if size > MAX_SUPERSAMPLED_SIZE:
        render_surfaces(*_compose_scene(scene_object, scene, size, background, donor), output)
    else:
        supersampled = np.empty((3, 2 * size, 2 * size), np.uint8)
        inputs = _compose_scene(scene_object, scene, 2 * size, background, donor)
        render_surfaces(*inputs, supersampled, antialias=False)
        _downsample_2x(supersampled, output)
    if scene.placement and scene.placement.mottling:
        apply_mottling(output, scene.placement.mottling, scene.seed)


def build_occluder(cuboid: Cuboid) -> Surface:
    """Return the surface of `cuboid`, moved toward the camera so that it lies in front of an object."""
    surface = build_cuboid_surface(cuboid)
    surface.vertices += CUBOID_OFFSET
    return surface


def _compose_scene(
    scene_object: SceneObject, scene: Scene, size: int, background: np.ndarray | None, donor: SceneObject | None
) -> RenderInputs:
    placement = scene.placement or Placement()
    rng = random.Random(scene.seed)
    background_brightness = 2**placement.backlight
    if placement.layout == "pile":
        background_brightness *= rng.uniform(*PILE_BACKGROUND_BRIGHTNESS)
    surfaces = [build_background(size, background, placement.cluttered, background_brightness, rng)]
    primary = make_primary_instance(scene, placement)
    center, span = _compute_viewport(primary, scene_object.extent, placement.crop)
    if placement.crop:
        vertices = surfaces[0].vertices * (*span, 1) + (*center, 0)
        surfaces[0] = replace(surfaces[0], vertices=vertices.astype(np.float32))

    def add_instances(source: SceneObject, instances: list[Instance]) -> None:
        for surface in source.get_surfaces(size * instances[0].width / min(span.tolist()), 1 - scene.own_shape, rng):
            surfaces.append(build_instanced_surface(surface, instances, compute_gloss(scene)))

    if donor is not None and scene.surroundings and placement.distractors and placement.layout != "empty":
        add_instances(donor, sample_distractor_instances(primary, placement.distractors, donor.max_rotation, rng))
    if placement.layout == "held":
        surfaces.append(build_holding_hand(primary, scene_object.extent, rng))
    if placement.layout == "row":
        add_instances(scene_object, sample_row_instances(primary, scene_object.extent, rng))
    elif placement.layout == "pile":
        add_instances(scene_object, sample_pile_instances(primary, scene_object.extent, scene_object.max_rotation, rng))
    elif placement.layout != "empty":
        add_instances(scene_object, [primary])
    if scene.cuboid:
        surfaces.append(build_occluder(scene.cuboid))
    (x, y), (x_scale, y_scale) = center.tolist(), (size / span).tolist()
    view = np.array([[x_scale, 0, size / 2 - x * x_scale], [0, y_scale, size / 2 - y * y_scale]])
    return RenderInputs(surfaces, view, build_lighting(scene))


def _compute_viewport(primary: Instance, extent: Extent, crop: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the center (2,) and the width and height (2,) of the part of the scene that the image shows."""
    if not crop:
        return np.zeros(2), np.ones(2)
    low, high = project_bounding_box(primary, extent)
    span = np.maximum(high - low, MIN_CROP_SPAN * (high - low).max()) / crop
    return (low + high) / 2 - span * (primary.x, primary.y) / 2, span


@compile_kernel
def _downsample_2x(image: np.ndarray, output: np.ndarray) -> None:
    """Write the rounded mean of each 2×2 block of `image` to `output`."""
    for channel in range(3):
        for y in range(output.shape[1]):
            upper, lower = image[channel, 2 * y], image[channel, 2 * y + 1]
            for x in range(output.shape[2]):
                output[channel, y, x] = (2 + upper[2 * x] + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1]) >> 2
