"""The base class of cut-outs and meshes, and the default scene ranges of each object shape."""

import random
from abc import ABC, abstractmethod
from dataclasses import replace

from toughen.core.errors import ToughenError
from toughen.render.composition.instance_layouts import Extent
from toughen.render.placement import Placement, PlacementRanges
from toughen.render.scene_ranges import OFF, SceneRanges, Span
from toughen.render.surface import Surface
from toughen.runtime.image_tensors import Preprocessing

_BASE_RANGES = SceneRanges.none(
    yaw=(-45, 45),
    pitch=(-30, 30),
    roll=Span(-35, 35, 0.8),
    zoom=(0.5, 1.05),
    shift=(-0.12, 0.12),
    lights=(1, 2),
    light_azimuth=(-80, 80),
    light_elevation=(-20, 80),
    light_value=(0.6, 1.1),
    ambient=(0.4, 0.8),
    exposure=Span(-1.2, 0.8, 0.9),
    shine=Span(0, 0.8, 0.5),
    cuboid=0.1,
    cuboid_size=(0.1, 0.4),
    surroundings=Span(1, 1, 0.5),
    tint=Span(-0.2, 0.5, 0.9),
    contrast=Span(0.8, 1.3, 0.5),
    saturation=Span(0.6, 1.1, 0.8),
    blur=Span(0.002, 0.008, 0.15),
    motion_blur=Span(0.01, 0.04, 0.1),
    haze=Span(0, 0.05, 0.1),
    resolution=Span(0.3, 0.9, 0.15),
    noise=Span(0.004, 0.02, 0.15),
    jpeg=Span(40, 90, 0.1),
)

# Signs and symbols are seen from a distance and in any weather.
_FLAT_RANGES = replace(
    _BASE_RANGES,
    yaw=(-35, 35),
    pitch=(-20, 20),
    roll=Span(-12, 12, 0.8),
    zoom=(0.6, 0.95),
    shift=(-0.08, 0.08),
    own_shape=Span(0, 0.4, 0.9),
    exposure=Span(-4.5, 1.5, 0.85),
    surroundings=Span(1, 1, 0.25),
    tint=Span(-0.4, 0.4, 0.8),
    saturation=Span(0.3, 1.2, 0.8),
    blur=Span(0.005, 0.025, 0.6),
    motion_blur=Span(0.03, 0.12, 0.2),
    haze=Span(0, 0.15, 0.3),
    resolution=Span(0.5, 0.9, 0.15),
    noise=Span(0.002, 0.01, 0.4),
    cuboid=0.04,
    jpeg=Span(50, 90, 0.05),
    placement=PlacementRanges(
        held=0.03, row=0.03, pile=0, row_scale=(0.9, 1), backlight=(-3, 4), distractors=(1, 2), crop=0.35
    ),
)
# Logos are printed on cloth, boards and packages, in any color.
LOGO_RANGES = replace(
    _FLAT_RANGES,
    roll=Span(-20, 20, 0.7),
    own_shape=OFF,
    exposure=Span(-1.8, 0.6, 0.85),
    surroundings=OFF,
    saturation=Span(0.6, 1.2, 0.8),
    blur=Span(0.003, 0.018, 0.5),
    motion_blur=Span(0.02, 0.06, 0.15),
    cuboid=0.08,
    cuboid_size=(0.08, 0.25),
    placement=PlacementRanges(held=0, row=0, pile=0, crop=0.75, printed=1, monochrome=0.5, mottling=0.3),
)

SCENE_RANGES_BY_SHAPE = {
    "boxy": replace(
        _BASE_RANGES,
        pitch=(-40, 25),
        zoom=(0.68, 1.15),
        placement=PlacementRanges(held=0.4, row=0.22, pile=0, row_scale=(0.75, 1), crop=0.3),
    ),
    "card": replace(
        _BASE_RANGES,
        yaw=(-40, 40),
        roll=Span(-25, 25, 0.5),
        zoom=(0.6, 1.05),
        placement=PlacementRanges(held=0.12, row=0.25, pile=0, row_scale=(0.75, 1), crop=0.5),
    ),
    "round": replace(
        _BASE_RANGES,
        yaw=(-30, 30),
        pitch=(-20, 20),
        placement=PlacementRanges(held=0.2, row=0.05, pile=0.45, pile_scale=(0.3, 0.65), crop=0.2),
    ),
    "flat": _FLAT_RANGES,
    # A scan has no canonical orientation.
    "scan": replace(
        _BASE_RANGES,
        yaw=(-180, 180),
        pitch=(-90, 90),
        roll=(-180, 180),
        zoom=(0.7, 1.35),
        exposure=Span(-1.2, 1, 0.8),
        cuboid=0.25,
        surroundings=Span(1, 1, 0.7),
        tint=Span(-0.3, 0.3, 0.8),
        saturation=Span(0.7, 1.3, 0.6),
        blur=Span(0.002, 0.01, 0.4),
        placement=PlacementRanges(held=0.1, row=0.05, pile=0.05),
    ),
}


class SceneObject(ABC):
    """An object that can be composed into a scene. It is centered on the origin, and its longest side is about 1.

    Attributes:
        shape: A key of `SCENE_RANGES_BY_SHAPE`.
        extent: The width and height, as fractions of the longest side.
        max_rotation: The largest angle from the frontal view at which the object is recognizable, in degrees.
        pose: The yaw and pitch at which the source file shows the object, in degrees.
        backing_surface_count: How many of the first surfaces of `get_surfaces` only carry the object, as a banner does.
    """

    shape: str
    extent: Extent
    max_rotation: float
    pose = 0.0, 0.0
    backing_surface_count = 0

    def ranges(self, class_size: int = 1) -> SceneRanges:
        """Return the default scene ranges for the object's shape. Implements `Subject.ranges`.

        Args:
            class_size: The number of files in the object's class. It does not affect the ranges of an object.

        Returns:
            The ranges to sample scenes from, including a `placement`.
        """
        return SCENE_RANGES_BY_SHAPE[self.shape]

    def select_variant(self, placement: Placement | None) -> SceneObject:
        """Return the form of the object that a scene with `placement` shows."""
        return self

    @abstractmethod
    def get_surfaces(self, pixel_size: float, variation: float, rng: random.Random) -> list[Surface]:
        """Return the object's surfaces at a suitable level of detail.

        Args:
            pixel_size: The length of the object's longest side in the render, in pixels.
            variation: From 0 to 1. Above 0, the result may be a random variation of the object.
            rng: Draws the variation.

        Returns:
            Surfaces with per-vertex normals, UVs and colors.
        """


def require_uncropped(preprocessing: Preprocessing) -> None:
    """Raise `ToughenError` if `preprocessing` crops images, which renders of objects do not support."""
    if preprocessing.crop != "none":
        raise ToughenError("Renders of cut-outs and meshes cannot be cropped to a face. Remove --crop face.")
