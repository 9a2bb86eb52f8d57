"""The renderer's light sources, and their construction from a `Scene`."""

from collections.abc import Sequence
from typing import NamedTuple

from toughen.render.scene import Scene, Triple, convert_hsv_to_linear_rgb

# `Surface.gloss` at a `Scene.shine` of 1.
FULL_SHINE_GLOSS = 0.22
FLASH_POSITION = (0.0, -0.25, -2.2)


class PointLight(NamedTuple):
    """A point light without distance attenuation.

    Attributes:
        position: World coordinates.
        color: Linear RGB intensity. At 1, a surface that faces the light shows its albedo.
        casts_shadows: Whether a shadow map is rendered for this light.
    """

    position: Triple
    color: Triple
    casts_shadows: bool = False


class Lighting(NamedTuple):
    """All light in a render. The defaults show each surface's albedo unchanged.

    Attributes:
        lights: The point lights.
        ambient: Linear RGB intensity of the ambient light.
        exposure: A factor on the linear color of each pixel.
        shadow_radius: The distance from the origin that shadow maps cover. They treat each light as directional.
    """

    lights: Sequence[PointLight] = ()
    ambient: Triple = (1.0, 1.0, 1.0)
    exposure: float = 1.0
    shadow_radius: float = 1.0


def build_lighting(scene: Scene) -> Lighting:
    """Return the `Lighting` for the lights, flash, ambient level and exposure of `scene`."""
    lights = [
        PointLight(light.position, convert_hsv_to_linear_rgb(light.colour), light.shadows) for light in scene.lights
    ]
    if scene.flash:
        lights.append(PointLight(FLASH_POSITION, (1.3 * scene.flash, 1.35 * scene.flash, 1.45 * scene.flash)))
    ambient = scene.ambient**2
    if scene.shine and not lights:
        # A specular highlight needs a point light, so half of the ambient light is converted to one.
        ambient /= 2
        lights.append(PointLight(FLASH_POSITION, (1.2 * ambient, 1.2 * ambient, 1.2 * ambient)))
    return Lighting(lights, (ambient, ambient, ambient), 2**scene.exposure, shadow_radius=1.3)


def compute_gloss(scene: Scene) -> float:
    """Return the specular coefficient, `Surface.gloss`, for the `shine` and `flash` of `scene`."""
    return FULL_SHINE_GLOSS * (scene.shine + scene.flash / 2)
