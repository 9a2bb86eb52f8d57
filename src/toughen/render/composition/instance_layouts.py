"""Positions and poses of the instances of an object, and of its distractors, for each layout."""

import math
import random

from toughen.render.composition.instancing import Instance
from toughen.render.placement import Placement
from toughen.render.scene import Scene

Extent = tuple[float, float]
"""An object's width and height, as fractions of its longest side."""

# The approximate limit on the number of instances in a pile.
MAX_PILE_INSTANCE_COUNT = 120
# The total area of the instances in a pile, divided by the area that they cover.
PILE_DENSITY = 1.7


def make_primary_instance(scene: Scene, placement: Placement) -> Instance:
    """Return the instance with the shift, zoom and rotation of `scene`, scaled by `placement`."""
    size = scene.zoom * placement.scale
    return Instance(*scene.shift, 0, size, size, size, scene.yaw, scene.pitch, scene.roll + placement.turn)


def sample_row_instances(primary: Instance, extent: Extent, rng: random.Random) -> list[Instance]:
    """Arrange instances side by side on a shelf with a yaw of up to 25 degrees. Small objects get three shelves.

    Args:
        primary: The instance whose position, size and pose the row starts from.
        extent: The object's width and height.
        rng: The scene's random number generator.

    Returns:
        The instances, including one at the position of `primary`.
    """
    column_spacing = primary.width * extent[0] * rng.uniform(1.02, 1.25)
    shelf_spacing = primary.height * extent[1] * rng.uniform(1.1, 1.4)
    shelf_yaw = math.radians(rng.uniform(-25, 25))
    roll = math.radians(primary.roll)
    max_column = min(math.ceil(0.6 / column_spacing), 4)
    shelf_indices = (0, -1, 1) if shelf_spacing < 0.6 else (0,)
    instances = []
    for shelf_index in shelf_indices:
        for column in range(-rng.randint(0, max_column), rng.randint(1, max_column) + 1):
            dx = column * column_spacing * math.cos(shelf_yaw)
            dy = shelf_index * shelf_spacing
            x = primary.x + dx * math.cos(roll) - dy * math.sin(roll)
            y = primary.y + dx * math.sin(roll) + dy * math.cos(roll)
            z = column * column_spacing * math.sin(shelf_yaw)
            instances.append(primary._replace(x=x, y=y, z=z, yaw=primary.yaw + rng.uniform(-10, 10)))
    return instances


def sample_pile_instances(primary: Instance, extent: Extent, max_rotation: float, rng: random.Random) -> list[Instance]:
    """Arrange overlapping instances on a jittered hexagonal grid, in a tray whose edges may lie inside the frame.

    Args:
        primary: The instance that gives the minimum size and the mean roll.
        extent: The object's width and height.
        max_rotation: The maximum yaw and pitch of each instance, in degrees.
        rng: The scene's random number generator.

    Returns:
        The instances. There is always one near the image center.
    """
    relative_spacing = math.sqrt(0.7 * extent[0] * extent[1] / PILE_DENSITY)
    min_spacing = 1.3 / math.sqrt(MAX_PILE_INSTANCE_COUNT)
    size = max(primary.width, min(min_spacing / relative_spacing, 0.6))
    spacing = max(size * relative_spacing, min_spacing)
    left, right, top, bottom = (rng.uniform(0.3, 0.9) for _ in range(4))
    tray_skew, tray_slope = rng.uniform(-0.5, 0.5), rng.uniform(0, 0.5)
    # Elongated objects tend to lie parallel to each other.
    max_roll_offset = rng.uniform(15, 180) if min(extent) < 0.5 else 180
    grid_radius = round(0.65 / spacing)
    uniform = rng.uniform
    instances = []
    for row in range(-grid_radius, grid_radius + 1):
        for column in range(-grid_radius, grid_radius + 1):
            x = spacing * (column + row % 2 / 2 + uniform(-0.3, 0.3))
            y = spacing * (row + uniform(-0.3, 0.3))
            is_in_tray = -left < x + tray_skew * y < right and -top < y - tray_skew * x < bottom
            is_center = row == 0 and column == 0
            if not is_in_tray and not is_center:
                continue
            scale = size * uniform(0.85, 1.1)
            relative_depth = uniform(0, 0.45)
            red_green_shift = uniform(-0.12, 0.12)
            yaw, pitch = uniform(-max_rotation, max_rotation), uniform(-max_rotation, max_rotation)
            roll = 4 * primary.roll + uniform(-max_roll_offset, max_roll_offset)
            brightness = 1.15 - relative_depth
            color = brightness * (1 + red_green_shift), brightness * (1 - red_green_shift), brightness
            z = size * min(extent) * relative_depth - tray_slope * y * size
            instances.append(Instance(x, y, z, scale, scale, scale, yaw, pitch, roll, *color, 2.5 / size))
    return instances


def sample_distractor_instances(
    primary: Instance, count: int, max_rotation: float, rng: random.Random
) -> list[Instance]:
    """Arrange distractors near the frame's edges and mostly behind the object, so that it stays the main subject.

    Args:
        primary: The instance of the labeled object.
        count: The number of distractors.
        max_rotation: The maximum yaw of each distractor, in degrees. Pitch and roll are limited to half of it.
        rng: The scene's random number generator.

    Returns:
        `count` instances, each smaller than `primary`.
    """
    instances = []
    for _ in range(count):
        angle = rng.uniform(0, math.tau)
        distance = rng.uniform(0.5, 0.7)
        size = primary.width * rng.uniform(0.45, 0.9)
        z = -0.25 * size if rng.random() < 0.2 else rng.uniform(0.3, 0.5)
        yaw = rng.uniform(-max_rotation, max_rotation)
        pitch = rng.uniform(-max_rotation, max_rotation) / 2
        roll = rng.uniform(-max_rotation, max_rotation) / 2
        x, y = primary.x + distance * math.cos(angle), primary.y + distance * math.sin(angle)
        instances.append(Instance(x, y, z, size, size, size, yaw, pitch, roll))
    return instances
