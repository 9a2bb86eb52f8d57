"""Scenes with many objects on shelves, tables and walls, with a mask and a visible box for each instance."""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from toughen.core.errors import ToughenError, require_range
from toughen.render.camera import apply_camera_effects
from toughen.render.composition.backgrounds import build_background, pack_background
from toughen.render.composition.furniture import build_shelf_board, build_table_top, sample_furniture_color
from toughen.render.composition.photo_mosaics import build_photo_mosaic
from toughen.render.composition.scene_object import SceneObject
from toughen.render.composition.sprites import Canvas, Pose, Shadow, Sprite, render_sprite
from toughen.render.cutouts.distractors import build_distractor, build_photo_distractor
from toughen.render.lighting import Lighting, build_lighting, compute_gloss
from toughen.render.meshes.mesh import Mesh
from toughen.render.meshes.resting_poses import sample_resting_angles
from toughen.render.renderer import render_surfaces
from toughen.render.scene_ranges import SceneRanges, Span
from toughen.synthesis.source_images import BackgroundImages

SETTINGS = ("shelf", "table", "wall")
DEFAULT_SCENE_SIZE = 640
MIN_SCENE_SIZE, MAX_SCENE_SIZE = 64, 2048
DISTRACTOR_POOL_SIZE = 256
# The angle at which the camera looks down on a resting mesh, in degrees.
ELEVATION_RANGE = (5, 70)
# The probability of each of `SETTINGS` for a data set that consists of one shape.
SETTING_WEIGHTS_BY_SHAPE = {
    "boxy": (0.55, 0.25, 0.2),
    "card": (0.55, 0.2, 0.25),
    "round": (0.3, 0.5, 0.2),
    "flat": (0.1, 0.2, 0.7),
    "scan": (0.1, 0.65, 0.25),
}
# The lighting and the camera of a scene. `blur` and `motion_blur` are those of a scene of `DEFAULT_SCENE_SIZE`.
CAMERA_RANGES = SceneRanges.none(
    lights=(1, 2),
    light_azimuth=(-70, 70),
    light_elevation=(0, 75),
    light_value=(0.6, 1.0),
    ambient=(0.55, 0.85),
    exposure=Span(-1.4, 0.6, 0.8),
    shine=Span(0, 0.8, 0.5),
    tint=Span(-0.3, 0.4, 0.8),
    contrast=Span(0.8, 1.3, 0.5),
    saturation=Span(0.6, 1.15, 0.8),
    blur=Span(0.0005, 0.002, 0.6),
    motion_blur=Span(0.004, 0.01, 0.1),
    haze=Span(0, 0.05, 0.15),
    noise=Span(0.003, 0.02, 0.5),
    jpeg=Span(40, 90, 0.3),
)


@dataclass(frozen=True)
class DetectionSceneConfig:
    """The distribution of scenes.

    Attributes:
        size: The width and height of a scene, from 64 to 2048 pixels.
        setting_weights: The relative probabilities of `SETTINGS`. By default they follow the objects' shapes.
        min_object_size: The minimum length of an object's longest side, in pixels.
        distractor_fraction: The mean fraction of the objects that belong to no class.
        empty_probability: The probability of a scene in which every object is a distractor.
        resting_probability: The probability that a mesh rests on one of its sides, instead of being in any pose.
        casts_shadows: Whether objects cast shadows on what is behind them.
        has_photo_backgrounds: Whether most built-in backgrounds are mosaics of photos instead of collages.
        camera: The ranges of the lights and the camera effects. Its geometric ranges are ignored.

    Raises:
        ToughenError: If a value is out of range.
    """

    size: int = DEFAULT_SCENE_SIZE
    setting_weights: tuple[float, float, float] | None = None
    min_object_size: int = 16
    distractor_fraction: float = 0.35
    empty_probability: float = 0.03
    resting_probability: float = 0.75
    casts_shadows: bool = True
    has_photo_backgrounds: bool = True
    camera: SceneRanges = CAMERA_RANGES

    def __post_init__(self) -> None:
        require_range("a scene size", self.size, MIN_SCENE_SIZE, MAX_SCENE_SIZE)
        require_range("min_object_size", self.min_object_size, 4, self.size // 2)
        require_range("distractor_fraction", self.distractor_fraction, 0, 1)
        require_range("empty_probability", self.empty_probability, 0, 1)


class DetectionScene(NamedTuple):
    """A rendered scene with N labeled instances.

    Attributes:
        pixels: uint8 (3, size, size).
        instance_map: uint16 (size, size): 1 + the index of the instance that is visible in each pixel, or 0.
        boxes: int64 (N, 4): the left, top, right and bottom of each instance's visible pixels, the last two exclusive.
        labels: int64 (N,) class indices.
        object_indices: int64 (N,) indices into the generator's objects.
        visible_fractions: (N,) the fraction of each instance that is neither occluded nor outside the frame.
        setting: One of `SETTINGS`.
    """

    pixels: np.ndarray
    instance_map: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    object_indices: np.ndarray
    visible_fractions: np.ndarray
    setting: str


class DetectionSceneGenerator:
    """Renders scenes, each a function of its seed. It is thread-safe.

    Args:
        objects: The cut-outs and meshes.
        labels: The class index of each object. Every class is shown equally often.
        config: The distribution of scenes, or None for the default.
        backgrounds: The user's background images, or None for the built-in ones.

    Raises:
        ToughenError: If there is no object, or `labels` has another length.
    """

    def __init__(
        self,
        objects: Sequence[SceneObject],
        labels: Sequence[int],
        config: DetectionSceneConfig | None = None,
        backgrounds: BackgroundImages | None = None,
    ) -> None:
        if not 0 < len(objects) == len(labels):
            raise ToughenError(f"Expected at least one object and a label for each, got {len(objects)}, {len(labels)}.")
        self.objects = objects
        self.labels = np.array(labels, np.int64)
        self.config = config or DetectionSceneConfig()
        self.backgrounds = backgrounds
        self._indices_by_class = [np.flatnonzero(self.labels == label).tolist() for label in np.unique(self.labels)]
        shapes = [objects[self.sample_object_index(random.Random(seed))].shape for seed in range(32)]
        default_weights = np.mean([SETTING_WEIGHTS_BY_SHAPE[shape] for shape in shapes], axis=0).tolist()
        self._setting_weights = self.config.setting_weights or default_weights
        self.get_distractor = functools.cache(self._build_distractor)

    def render(self, seed: int) -> DetectionScene:
        """Render the scene of `seed`, an integer of 0 or more."""
        rng = random.Random(seed)
        (setting,) = rng.choices(SETTINGS, self._setting_weights)
        builder = _SceneBuilder(self, rng)
        {"shelf": builder.fill_shelves, "table": builder.fill_table, "wall": builder.fill_wall}[setting]()
        return builder.finish(setting)

    def sample_object_index(self, rng: random.Random) -> int:
        """Return the index of a random object of a random class."""
        return rng.choice(rng.choice(self._indices_by_class))

    def _build_distractor(self, index: int) -> SceneObject:
        if index % 4 == 3:
            return build_photo_distractor(index)
        return build_distractor(self.objects[self.sample_object_index(random.Random(index))], index)


class _Item(NamedTuple):
    """An object in a pose whose size is not chosen yet. `object_index` is None for a distractor."""

    scene_object: SceneObject
    object_index: int | None
    pose: Pose


class _SceneBuilder:
    """The state of one scene while its objects are placed from back to front."""

    def __init__(self, generator: DetectionSceneGenerator, rng: random.Random) -> None:
        self._generator, self._config, self._rng = generator, generator.config, rng
        self._size = size = self._config.size
        (self._camera,) = self._config.camera.sample(1, rng.getrandbits(31))
        self._lighting = build_lighting(self._camera)
        is_empty = rng.random() < self._config.empty_probability
        self._distractor_probability = 1.0 if is_empty else self._config.distractor_fraction * rng.uniform(0.5, 1.5)
        self._shadow = None
        if self._config.casts_shadows:
            light_x = self._camera.lights[0].position[0] if self._camera.lights else 0.0
            self._shadow = Shadow(
                -0.015 * light_x, rng.uniform(0.01, 0.06), rng.uniform(0.02, 0.07), rng.uniform(0, 0.6)
            )
        image = generator.backgrounds.get_image(self._camera.seed) if generator.backgrounds else None
        is_mosaic = self._config.has_photo_backgrounds and rng.random() < (0.3 if image else 0.9)
        if is_mosaic:
            image = build_photo_mosaic(size, size, rng)
        background = build_background(
            size, pack_background(image), rng.random() < 0.9, 2 ** rng.uniform(-0.7, 1), rng, not is_mosaic
        )
        pixels = np.empty((3, size, size), np.uint8)
        view = size * np.array([[1, 0, 0.5], [0, 1, 0.5]])
        render_surfaces([background], view, Lighting(exposure=self._lighting.exposure), pixels, antialias=False)
        self._canvas = Canvas(pixels)
        self._object_indices: list[int] = []

    def fill_wall(self) -> None:
        """Scatter objects of any size over the background. Some touch the previous one, as signs on a pole do."""
        rng, size = self._rng, self._size
        min_size = self._config.min_object_size
        max_size = _sample_log_uniform(rng, max(min_size, 0.12 * size), 0.8 * size)
        # Smaller objects are more numerous, so that every scene is about equally full.
        count = round(rng.uniform(0.5, 1.3) * min(40, 9 * size / max_size))
        sizes = [_sample_log_uniform(rng, min_size, max_size) for _ in range(count)]
        if max_size > 0.6 * size:
            sizes[0] = rng.uniform(0.6, 0.92) * size
        x, y, previous_size = size / 2, size / 2, 0.0
        for object_size in sorted(sizes, reverse=True):
            if previous_size and rng.random() < 0.3:
                angle = rng.randrange(4) * math.pi / 2 + rng.gauss(0, 0.2)
                distance = (previous_size + object_size) / 2 * rng.uniform(0.7, 1.05)
                x, y = x + distance * math.cos(angle), y + distance * math.sin(angle)
            else:
                x, y = (rng.uniform(0.3 * object_size, size - 0.3 * object_size) for _ in range(2))
            item = self._sample_item()
            if sprite := self._render_item(item, object_size):
                self._paste(item, sprite, x, y + sprite.mask.shape[0] / 2, _sample_log_uniform(rng, 0.45, 1.3))
            previous_size = object_size

    def fill_table(self) -> None:
        """Crowd objects on a table, so that the nearer ones are larger and occlude those behind them."""
        rng, size = self._rng, self._size
        horizon = rng.uniform(-0.2, 0.35)
        if rng.random() < 0.4:
            self._canvas.paste(build_table_top(size, horizon, rng), 0, 0, False, math.sqrt(self._lighting.exposure))
        typical_size = _sample_log_uniform(rng, 0.11, 0.38)
        count = min(round(rng.uniform(0.5, 1.1) / typical_size**2) + 3, rng.randint(20, 36))
        spread = min(0.5, rng.uniform(0.4, 0.7) * typical_size * math.sqrt(count))
        center_x = rng.uniform(spread, 1 - spread)
        far_y = max(horizon + 0.1, 0.7 * typical_size)
        near_y = min(1.05, far_y + 2 * spread)
        y_offset = rng.uniform(0, 1.05 - near_y)
        for y in sorted(y_offset + rng.uniform(far_y, near_y) for _ in range(count)):
            item = self._sample_item()
            object_size = min(0.9, typical_size * (0.7 + 0.5 * y) * _sample_log_uniform(rng, 0.65, 1.4))
            if sprite := self._render_item(item, size * object_size):
                x = center_x + rng.uniform(-spread, spread)
                self._paste(item, sprite, size * x, size * y, rng.uniform(0.8, 1.1))

    def fill_shelves(self) -> None:
        """Fill shelves with runs of touching, upright copies."""
        rng, size = self._rng, self._size
        self._canvas.pixels *= rng.uniform(0.15, 0.7)
        spacing = max(size * _sample_log_uniform(rng, 0.16, 0.55), 1.8 * self._config.min_object_size)
        slope, yaw = rng.gauss(0, 0.03), rng.gauss(0, 10)
        board_height = max(3, round(spacing * rng.uniform(0.06, 0.22)))
        board_color = sample_furniture_color(rng, rng.random(), 0.6 * rng.random() ** 3)
        floor = spacing * rng.uniform(0.4, 1)
        while floor < size + 0.6 * spacing:
            clearance = spacing - board_height
            x = -rng.uniform(0, 0.5) * clearance
            while x < size:
                x = self._place_run(x, floor, clearance, slope, yaw)
            board = build_shelf_board(size, board_height, slope, board_color, rng)
            top = round(floor - abs(slope) * size / 2 - 0.15 * board_height)
            self._canvas.paste(board, 0, top, False, math.sqrt(self._lighting.exposure))
            floor += spacing

    def finish(self, setting: str) -> DetectionScene:
        """Apply the camera effects, and return the scene with its annotations."""
        pixels = np.clip(self._canvas.pixels + 0.5, 0, 255).astype(np.uint8)
        blur_scale = DEFAULT_SCENE_SIZE / self._size
        blurs = {name: blur_scale * getattr(self._camera, name) for name in ("blur", "motion_blur")}
        apply_camera_effects(pixels, replace(self._camera, **blurs))
        instance_map = self._canvas.instance_map
        boxes = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(instance_map)]
        object_indices = np.array(self._object_indices, np.int64)
        return DetectionScene(
            pixels,
            instance_map.astype(np.uint16),
            np.array(boxes, np.int64).reshape(-1, 4),
            self._generator.labels[object_indices],
            object_indices,
            self._canvas.visible_fractions,
            setting,
        )

    def _place_run(self, x: float, floor: float, clearance: float, slope: float, yaw: float) -> float:
        """Place copies of one object on a shelf from column `x` on, and return the column after them."""
        rng = self._rng
        item = self._sample_item()
        width, height = item.scene_object.extent
        # Tall objects stand alone. Cans and flat packages are often stacked.
        stack_count = rng.randint(2, 4) if rng.random() < min(0.7, 0.35 * width / height) else 1
        stack_count = max(1, min(stack_count, int(clearance / (2.2 * self._config.min_object_size))))
        object_size = min(clearance * rng.uniform(0.6, 0.97) / (stack_count * height), 1.3 * clearance)
        # A mesh has no known front, so it keeps its pose.
        if item.scene_object.shape != "scan":
            pose = Pose(0, yaw + rng.gauss(0, 6), rng.uniform(-14, 6), math.degrees(slope) + rng.gauss(0, 1.5))
            item = item._replace(pose=pose._replace(variation=item.pose.variation))
        sprite = self._render_item(item, object_size)
        if sprite is None:
            return x + max(1.0, object_size * width)
        sprite_height, sprite_width = sprite.mask.shape
        max_layer_count = max(1, min(4, int(clearance / sprite_height)))
        run_gain = rng.uniform(0.75, 1.1)
        for _ in range(rng.choice((1, 1, 2, 2, 3, 4))):
            center = x + sprite_width / 2
            bottom = floor + slope * (center - self._size / 2) - clearance * 0.04 * rng.random() ** 3
            for layer in range(max(1, max_layer_count - (rng.random() < 0.25))):
                self._paste(
                    item, sprite, center, bottom - layer * (sprite_height - 1), run_gain * rng.uniform(0.88, 1.05)
                )
            x += max(2.0, sprite_width * rng.uniform(0.92, 1.04))
        return x + clearance * rng.random() ** 6

    def _sample_item(self) -> _Item:
        """Draw an object or a distractor, in a pose from its own scene ranges."""
        rng, object_index = self._rng, None
        if rng.random() < self._distractor_probability:
            source = self._generator.get_distractor(rng.randrange(DISTRACTOR_POOL_SIZE))
        else:
            object_index = self._generator.sample_object_index(rng)
            source = self._generator.objects[object_index]
        (scene,) = source.ranges(1).sample(1, rng.getrandbits(31))
        roll = scene.roll + (scene.placement.turn if scene.placement else 0)
        pose = Pose(0, scene.yaw, scene.pitch, roll, 1 - scene.own_shape)
        if isinstance(source, Mesh) and rng.random() < self._config.resting_probability:
            pose = Pose(0, *sample_resting_angles(source.resting_directions, rng.uniform(*ELEVATION_RANGE), rng))
        return _Item(source.select_variant(scene.placement), object_index, pose)

    def _render_item(self, item: _Item, object_size: float) -> Sprite | None:
        pose = item.pose._replace(size=max(object_size, self._config.min_object_size / max(item.scene_object.extent)))
        return render_sprite(item.scene_object, pose, self._lighting, compute_gloss(self._camera), self._rng)

    def _paste(self, item: _Item, sprite: Sprite, center_x: float, bottom: float, gain: float) -> None:
        height, width = sprite.mask.shape
        left, top = round(center_x - width / 2), round(bottom - height)
        is_pasted = self._canvas.paste(sprite, left, top, item.object_index is not None, gain, self._shadow)
        if is_pasted and item.object_index is not None:
            self._object_indices.append(item.object_index)


def _sample_log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
