"""Sprites: objects that are rendered alone with their coverage, and a canvas that records which pixels each keeps."""

import math
import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from toughen.render.composition.instancing import Instance, build_instanced_surface
from toughen.render.composition.scene_object import SceneObject
from toughen.render.lighting import Lighting
from toughen.render.primitives import build_grid_mesh
from toughen.render.renderer import render_surfaces
from toughen.render.surface import Surface

# The size of an object relative to the camera's distance. One of many objects shows less perspective than one alone.
OBJECT_SCALE = 0.6
# Sprites up to this size are rendered with 2× supersampling. For larger ones, edge antialiasing is sufficient.
MAX_SUPERSAMPLED_SIZE = 96
# A pixel belongs to an instance from this coverage on. It is low, so that glass and thin lines count.
MIN_MASK_COVERAGE = 0.25
# The margin of a printed logo's surface, as a fraction of the logo's shorter side.
BACKING_MARGIN_RANGE = (0.1, 0.8)
# The fractions of a labeled instance that must lie inside the frame, and must stay visible.
MIN_IN_FRAME_FRACTION = 0.4
MIN_VISIBLE_FRACTION = 0.25


class Pose(NamedTuple):
    """How an object is shown.

    Attributes:
        size: The length of its longest side, in pixels.
        yaw: Rotation to the right, in degrees.
        pitch: Rotation upward, in degrees.
        roll: Rotation in the image plane, in degrees.
        variation: The strength, from 0 to 1, with which a drawing is varied.
    """

    size: float
    yaw: float = 0.0
    pitch: float = 0.0
    roll: float = 0.0
    variation: float = 0.0


class Sprite(NamedTuple):
    """A render of one object, cropped to its outline.

    Attributes:
        colors: float32 (3, H, W) from 0 to 255, premultiplied by `coverage`.
        coverage: float32 (H, W) from 0 to 1.
        mask: bool (H, W): the pixels of the object, without the surface that a logo is printed on.
    """

    colors: np.ndarray
    coverage: np.ndarray
    mask: np.ndarray


def render_sprite(
    scene_object: SceneObject, pose: Pose, lighting: Lighting, gloss: float, rng: random.Random
) -> Sprite | None:
    """Render an object on a transparent background.

    Args:
        scene_object: The object.
        pose: Its size and rotation.
        lighting: The lights, relative to the object's center.
        gloss: The strength of specular highlights.
        rng: Draws the object's variation.

    Returns:
        The sprite, or None if the object covers no pixel.
    """
    oversampling = 2 if pose.size <= MAX_SUPERSAMPLED_SIZE else 1
    instance = Instance(0, 0, 0, OBJECT_SCALE, OBJECT_SCALE, OBJECT_SCALE, pose.yaw, pose.pitch, pose.roll)
    surfaces = [
        build_instanced_surface(surface, [instance], gloss)
        for surface in scene_object.get_surfaces(oversampling * pose.size, pose.variation, rng)
    ]
    object_surfaces = surfaces[scene_object.backing_surface_count :]
    points = np.concatenate([surface.vertices[:, :2] for surface in object_surfaces])
    scale = pose.size / OBJECT_SCALE
    low, high = points.min(axis=0), points.max(axis=0)
    margin = 2 / scale
    if scene_object.backing_surface_count:
        margin += rng.uniform(*BACKING_MARGIN_RANGE) * float((high - low).min())
    low, high = low - margin, high + margin
    width, height = (math.ceil(scale * length) for length in high - low)
    view = oversampling * scale * np.column_stack([np.eye(2), -low])

    def render_pass(pass_surfaces: list[Surface], pass_lighting: Lighting, channel_count: int) -> np.ndarray:
        image = np.empty((3, oversampling * height, oversampling * width), np.uint8)
        render_surfaces(pass_surfaces, view, pass_lighting, image, antialias=oversampling == 1)
        pixels = image[:channel_count].astype(np.float32)
        if oversampling == 1:
            return pixels
        rows = pixels[:, ::2] + pixels[:, 1::2]
        return (rows[..., ::2] + rows[..., 1::2]) / 4

    def render_coverage(pass_surfaces: list[Surface]) -> np.ndarray:
        """Render the surfaces in black on a white quad, so that alpha textures count as they do in the colors."""
        corners = np.array([[(x, y, 2) for x in (low[0] - 1, high[0] + 1)] for y in (low[1] - 1, high[1] + 1)])
        backdrop = Surface(*build_grid_mesh(corners))
        silhouettes = [replace(surface, color=0.0, gloss=0.0) for surface in pass_surfaces]
        return 1 - render_pass([backdrop, *silhouettes], Lighting(), 1)[0] / 255

    coverage = render_coverage(surfaces)
    mask = (render_coverage(object_surfaces) if scene_object.backing_surface_count else coverage) >= MIN_MASK_COVERAGE
    if not mask.any():
        return None
    (box,) = ndimage.find_objects((coverage > 0.02).view(np.uint8))
    return Sprite(render_pass(surfaces, lighting, 3)[:, *box], coverage[box], mask[box])


class Canvas:
    """An image that sprites are pasted on from back to front.

    Args:
        background: uint8 (3, H, W).

    Attributes:
        pixels: float32 (3, H, W) from 0 to 255.
        instance_map: int32 (H, W): the number, from 1, of the labeled instance that is visible in each pixel, or 0.
    """

    def __init__(self, background: np.ndarray) -> None:
        self.pixels = background.astype(np.float32)
        self.instance_map = np.zeros(background.shape[1:], np.int32)
        # Index 0 is a placeholder for the pixels of no instance.
        self._full_areas = np.zeros(1)
        self._visible_areas = np.zeros(1)

    @property
    def visible_fractions(self) -> np.ndarray:
        """The fraction of each labeled instance that is neither occluded nor outside the frame."""
        return self._visible_areas[1:] / self._full_areas[1:]

    def paste(
        self, sprite: Sprite, left: int, top: int, is_labeled: bool, gain: float = 1.0, shadow: Shadow | None = None
    ) -> bool:
        """Paste a sprite, unless that would leave too little of it or of an earlier instance to be recognized.

        Args:
            sprite: The sprite.
            left: The column of its left edge, which may be outside the frame.
            top: The row of its top edge, which may be outside the frame.
            is_labeled: Whether it gets the next instance number.
            gain: A factor on its colors.
            shadow: The shadow that it casts on what is behind it.

        Returns:
            Whether it was pasted.
        """
        target, source = self._clip(left, top, sprite.mask.shape)
        coverage, instance_map = sprite.coverage[source], self.instance_map[target]
        is_covered = coverage > 0.5
        # A translucent pixel stays with the instance that shows through it.
        mask = sprite.mask[source] & (is_covered | (instance_map == 0))
        area, full_area = np.count_nonzero(mask), np.count_nonzero(sprite.mask)
        if area == 0 or (is_labeled and area < MIN_IN_FRAME_FRACTION * full_area):
            return False
        remaining_areas = self._visible_areas - np.bincount(instance_map[is_covered], minlength=len(self._full_areas))
        if (remaining_areas[1:] < MIN_VISIBLE_FRACTION * self._full_areas[1:]).any():
            return False
        if shadow:
            self._cast_shadow(sprite, left, top, shadow)
        pixels = self.pixels[:, *target]
        pixels *= 1 - coverage
        pixels += np.float32(gain) * sprite.colors[:, *source]
        instance_map[is_covered] = 0
        self._visible_areas = remaining_areas
        if is_labeled:
            instance_map[mask] = len(self._full_areas)
            self._full_areas = np.append(self._full_areas, full_area)
            self._visible_areas = np.append(self._visible_areas, area)
        return True

    def _cast_shadow(self, sprite: Sprite, left: int, top: int, shadow: Shadow) -> None:
        size = max(sprite.mask.shape)
        blur_radius = max(1, round(shadow.softness * size))
        padded = np.pad(sprite.coverage, blur_radius)
        darkness = shadow.opacity * ndimage.uniform_filter(padded, 2 * blur_radius + 1, mode="constant")
        x_offset, y_offset = round(shadow.x * size) - blur_radius, round(shadow.y * size) - blur_radius
        target, source = self._clip(left + x_offset, top + y_offset, darkness.shape)
        self.pixels[:, *target] *= 1 - darkness[source]

    def _clip(self, left: int, top: int, shape: tuple[int, ...]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Return the part of a rectangle that is inside the frame, in the canvas's coordinates and in its own."""
        target, source = [], []
        for offset, length, limit in zip((top, left), shape, self.instance_map.shape, strict=True):
            start = max(offset, 0)
            stop = max(start, min(offset + length, limit))
            target.append(slice(start, stop))
            source.append(slice(start - offset, stop - offset))
        return tuple(target), tuple(source)


class Shadow(NamedTuple):
    """A soft drop shadow. Lengths are fractions of the sprite's size.

    Attributes:
        x: The offset to the right.
        y: The offset downward.
        softness: The radius of the blur.
        opacity: From 0 to 1.
    """

    x: float
    y: float
    softness: float
    opacity: float
