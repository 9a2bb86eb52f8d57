"""The distributions from which scenes are sampled."""

import dataclasses
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

from toughen.core.errors import ToughenError, require_range
from toughen.render.placement import PlacementRanges
from toughen.render.scene import Cuboid, Hand, Light, Scene, Triple, Worn
from toughen.runtime import seeds


class Span(NamedTuple):
    """A uniform distribution that applies with some probability. Otherwise the scene keeps its default.

    Attributes:
        low: The lower bound.
        high: The upper bound.
        probability: The probability that a value is sampled.
    """

    low: float
    high: float
    probability: float = 1.0


Range = Span | tuple[float, float]
OFF = Span(0, 0, 0)

# The fields of `Scene` that are each one independent sample. Their order fixes the sequence of random numbers.
_SCALAR_FIELDS = (
    "yaw", "pitch", "roll", "zoom", "own_shape", "flash", "exposure", "shine", "makeup", "age", "smile", "open_mouth",
    "closed_eyes", "contrast", "gamma", "surroundings", "blend", "saturation", "blur", "resolution", "noise", "jpeg",
    "motion_blur", "haze", "auto_gain",
)  # fmt: skip
# Conflicting occluders are skipped, since a face with both eyes and mouth hidden is unrecognizable.
_CONFLICTS_BY_OCCLUDER = {
    "sunglasses": (),
    "glasses": ("sunglasses",),
    "mask": ("sunglasses",),
    "scarf": ("sunglasses", "mask"),
    "cap": ("mask", "scarf"),
    "hand": ("sunglasses", "mask", "scarf", "cuboid"),
}
# HSV: surgical blue, surgical green, white, black and navy.
_MASK_COLORS = ((0.55, 0.3, 0.88), (0.45, 0.25, 0.78), (0.0, 0.0, 0.9), (0.0, 0.0, 0.14), (0.63, 0.5, 0.25))


@dataclass(frozen=True)
class SceneRanges:
    """A distribution of scenes. The defaults are the full ranges of `--augment faces`.

    A range is `(low, high)`, or `(low, high, probability)` for an effect that only some scenes get. A numeric field of
    `Scene` has a range of the same name and unit. An occluder (`cuboid`, `glasses`, `sunglasses`, `mask`, `cap`,
    `scarf`, `hand`) has a probability of the same name. The other arguments follow.

    Args:
        shift: The range of the x and of the y translation.
        lights: The range of the number of lights. A scene without lights keeps the lighting of the source image, and
            its `ambient` and `unlight` are not sampled.
        light_azimuth: The range of each light's azimuth, in degrees.
        light_elevation: The range of each light's elevation, in degrees.
        light_distance: The range of each light's distance, in subject widths.
        light_saturation: The range of each light's saturation. Its hue is uniform.
        light_value: The range of the first light's intensity. Further lights get half.
        shadows: The probability that the first light casts shadows.
        cuboid_size: The range of the cuboid's width and height, in subject widths. Its depth gets half.
        cuboid_offset: The range of the cuboid's x and y, in subject widths.
        cuboid_transparency: The range of the cuboid's transparency.
        tint: The range of the color cast in stops, from cool to warm. Green varies by a third as much.
        placement: The distribution of `Scene.placement`, or None for no placement.

    Raises:
        ToughenError: If a probability is outside 0 to 1, or if a range is malformed or has `low` above `high`.
    """

    yaw: Range = Span(-60, 60, 0.6)
    pitch: Range = Span(-30, 30, 0.6)
    roll: Range = Span(-8, 8)
    zoom: Range = Span(0.92, 1.1)
    shift: Range = Span(-0.04, 0.04)
    own_shape: Range = Span(0.7, 1)

    lights: Range = Span(1, 2, 0.8)
    light_azimuth: Range = Span(-110, 110)
    light_elevation: Range = Span(-45, 85)
    light_distance: Range = Span(2.5, 6)
    light_saturation: Range = Span(0, 0.2, 0.5)
    light_value: Range = Span(0.8, 1.4)
    shadows: float = 0.8
    ambient: Range = Span(0.12, 0.6)
    flash: Range = Span(0.3, 1.0, 0.08)
    exposure: Range = Span(-1, 0.7, 0.7)
    unlight: Range = Span(0.6, 1)

    cuboid: float = 0.05
    cuboid_size: Range = Span(0.15, 0.55)
    cuboid_offset: Range = Span(-0.45, 0.45)
    cuboid_transparency: Range = Span(0, 0.6)
    glasses: float = 0.06
    sunglasses: float = 0.03
    mask: float = 0.02
    cap: float = 0.03
    scarf: float = 0.02
    hand: float = 0.02

    shine: Range = Span(0, 0.8, 0.3)
    makeup: Range = Span(0.3, 1, 0.1)
    age: Range = Span(0.3, 1, 0.08)
    smile: Range = Span(0.2, 1, 0.2)
    open_mouth: Range = Span(0.2, 1, 0.12)
    closed_eyes: Range = Span(0.4, 1, 0.08)

    surroundings: Range = Span(1, 1, 0.3)
    blend: Range = Span(0.2, 0.8, 0.5)

    tint: Range = Span(-0.45, 0.45, 0.7)
    contrast: Range = Span(0.7, 1.5, 0.6)
    gamma: Range = Span(0.8, 1.7, 0.4)
    saturation: Range = Span(0.3, 1.4, 0.5)
    blur: Range = Span(0.002, 0.01, 0.15)
    resolution: Range = Span(0.3, 0.9, 0.15)
    noise: Range = Span(0.004, 0.025, 0.15)
    jpeg: Range = Span(25, 90, 0.15)
    motion_blur: Range = OFF
    haze: Range = OFF
    auto_gain: Range = Span(0.65, 1)

    placement: PlacementRanges | None = None

    def __post_init__(self) -> None:
        for field in _list_numeric_fields():
            value = getattr(self, field.name)
            if field.type is float:
                require_range(f"the probability of {field.name}", value, 0, 1)
            elif not isinstance(value, tuple | list) or len(value) not in (2, 3) or value[0] > value[1]:
                raise ToughenError(
                    f"Expected {field.name} as (low, high) or (low, high, probability) with low <= high, got {value!r}."
                )

    @classmethod
    def none(cls, **ranges: Any) -> SceneRanges:
        """Create ranges that disable every effect except the given ones, as in `SceneRanges.none(yaw=(-30, 30))`.

        Args:
            **ranges: Ranges and probabilities by field name.

        Returns:
            Ranges under which every other field of `Scene` but `seed` keeps its default.

        Raises:
            ToughenError: If a range or probability is invalid.
        """
        scene_field_names = {field.name for field in dataclasses.fields(Scene)}
        disabled: dict[str, Any] = {}
        for field in _list_numeric_fields():
            if field.name in scene_field_names:
                disabled[field.name] = 0.0 if field.type is float else OFF
        return cls(**disabled | ranges)

    @classmethod
    def mild(cls) -> SceneRanges:
        """Create ranges for people whose images already vary.

        Returns:
            Ranges with smaller rotations and softer lighting than the defaults.
        """
        return cls(
            yaw=Span(-25, 25, 0.7),
            pitch=Span(-12, 12, 0.7),
            lights=Span(1, 2, 0.6),
            light_azimuth=(-70, 70),
            light_elevation=(-45, 70),
            light_value=(0.8, 1.3),
            ambient=(0.45, 0.85),
            exposure=Span(-0.8, 0.9, 0.7),
            gamma=OFF,
            auto_gain=(0.3, 0.8),
            surroundings=Span(1, 1, 0.5),
        )

    @classmethod
    def objects(cls) -> SceneRanges:
        """Create the ranges of `--augment mesh`.

        Returns:
            Ranges that cover every orientation, since the up axis of a scan is unknown.
        """
        defaults = cls()
        inherited_fields = ("flash", "shine", "contrast", "blur", "resolution", "noise", "jpeg")
        return cls.none(
            yaw=(-180, 180),
            pitch=(-90, 90),
            roll=(-180, 180),
            zoom=(0.65, 1.35),
            shift=(-0.15, 0.15),
            lights=(1, 2),
            light_azimuth=(-100, 100),
            ambient=(0.3, 0.8),
            exposure=Span(-1.2, 0.8, 0.7),
            cuboid=0.3,
            cuboid_size=(0.1, 0.45),
            tint=Span(-0.3, 0.3, 0.7),
            saturation=Span(0.7, 1.3, 0.5),
            **{name: getattr(defaults, name) for name in inherited_fields},
        )

    @classmethod
    def paper(cls) -> SceneRanges:
        """Create ranges for the parameters in Table 2 of Ohnishi and Zen.

        Returns:
            Ranges whose yaw and pitch bounds are the paper's. The paper gives no bounds for the other parameters.
        """
        return cls.none(
            yaw=(-25, 25),
            pitch=(-25, 10),
            own_shape=(0, 0),
            lights=(1, 1),
            light_azimuth=(-70, 70),
            light_elevation=(-40, 60),
            light_saturation=(0, 0.35),
            light_value=(0.6, 1.3),
            shadows=0.0,
            ambient=(0.5, 0.5),
            cuboid=1.0,
            cuboid_size=(0.1, 0.55),
            cuboid_transparency=(0, 1),
        )

    def sample(self, count: int, seed: int | None = None) -> list[Scene]:
        """Sample scenes.

        Args:
            count: The number of scenes, from 0 to 10,000,000.
            seed: The random seed. By default it is drawn from torch's generator, so that it differs between
                DataLoader workers and between epochs.

        Returns:
            `count` scenes.

        Raises:
            ToughenError: If `count` is out of range, or if a sampled value is outside the bounds of `Scene`.
        """
        require_range("count", count, 0, 10**7)
        rng = random.Random(seeds.draw_seed() if seed is None else int(seed))
        return [self._sample_scene(rng) for _ in range(count)]

    def _sample_scene(self, rng: random.Random) -> Scene:
        fields: dict[str, Any] = {}
        for name in _SCALAR_FIELDS:
            value = _sample_range(getattr(self, name), rng, default=None)
            if value is not None:
                fields[name] = value
        fields["jpeg"] = round(fields.get("jpeg", 100))
        fields["shift"] = _sample_range(self.shift, rng), _sample_range(self.shift, rng)
        warm_stops, green_stops = _sample_range(self.tint, rng), _sample_range(self.tint, rng) / 3
        fields["tint"] = _round_triple(2**warm_stops, 2**green_stops, 2**-warm_stops)

        light_span = Span(*self.lights)
        if rng.random() < light_span.probability:
            light_count = rng.randint(int(light_span.low), int(light_span.high))
            fields["lights"] = tuple(self._sample_light(rng, is_key_light=index == 0) for index in range(light_count))
            fields["ambient"] = _sample_range(self.ambient, rng, default=1.0)
            fields["unlight"] = _sample_range(self.unlight, rng)

        if rng.random() < self.cuboid:
            fields["cuboid"] = self._sample_cuboid(rng)
        for name in ("sunglasses", "glasses", "mask", "scarf", "cap"):
            if rng.random() < getattr(self, name) and not _has_conflict(name, fields):
                fields[name] = _sample_accessory(name, rng)
        if rng.random() < self.hand and not _has_conflict("hand", fields):
            fields["hand"] = _sample_hand(rng)

        if self.placement:
            fields["placement"] = self.placement.sample(rng)
        return Scene(**fields, seed=rng.getrandbits(31))

    def _sample_light(self, rng: random.Random, is_key_light: bool) -> Light:
        azimuth, elevation = _sample_range(self.light_azimuth, rng), _sample_range(self.light_elevation, rng)
        distance = _sample_range(self.light_distance, rng, default=3.0)
        intensity = _sample_range(self.light_value, rng, default=1.0) * (1 if is_key_light else 0.5)
        color = _round_triple(rng.random(), _sample_range(self.light_saturation, rng), intensity)
        casts_shadows = is_key_light and rng.random() < self.shadows
        return Light.towards(azimuth, elevation, distance, colour=color, shadows=casts_shadows)

    def _sample_cuboid(self, rng: random.Random) -> Cuboid:
        width, height, depth = (_sample_range(self.cuboid_size, rng, default=0.3) for _ in range(3))
        x, y = _sample_range(self.cuboid_offset, rng), _sample_range(self.cuboid_offset, rng)
        return Cuboid(
            size=_round_triple(width, height, depth / 2),
            position=_round_triple(x, y, -rng.uniform(0.3, 0.45) - depth / 4),
            colour=_round_triple(rng.random(), rng.random(), rng.random()),
            transparency=_sample_range(self.cuboid_transparency, rng),
        )


def _list_numeric_fields() -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(SceneRanges) if field.name != "placement"]


def _has_conflict(occluder_name: str, fields: dict[str, Any]) -> bool:
    return any(name in fields for name in _CONFLICTS_BY_OCCLUDER[occluder_name])


def _sample_range(span: Range, rng: random.Random, default: Any = 0.0) -> Any:
    """Return a uniform sample of `span` with its probability, and otherwise `default`."""
    if len(span) == 2 or rng.random() < span[2]:
        return round(rng.uniform(span[0], span[1]), 4)
    return default


def _round_triple(a: float, b: float, c: float) -> Triple:
    return round(a, 4), round(b, 4), round(c, 4)


def _sample_accessory(name: str, rng: random.Random) -> Worn:
    if name == "mask" and rng.random() < 0.75:
        color = rng.choice(_MASK_COLORS)
    elif name in ("mask", "scarf"):
        color = _round_triple(rng.random(), 0.8 * rng.random(), rng.uniform(0.1, 0.85))
    else:
        color = _round_triple(rng.random(), 0.8 * rng.random(), 0.1 + 0.65 * rng.random() ** 2)
    return Worn(color, round(rng.uniform(0.92, 1.1), 4), round(rng.random(), 4), rng.randrange(1, 2**31))


def _sample_hand(rng: random.Random) -> Hand:
    """Sample a hand over the mouth, the chin or a cheek, with the wrist below and to the outside."""
    x_sign, x_offset, y_offset = rng.choice((-1, 1)), rng.uniform(0.1, 0.5), rng.uniform(0.3, 0.55)
    x, y, angle = _round_triple(x_sign * x_offset, y_offset, -x_sign * rng.uniform(0, 170 * (0.6 - x_offset)))
    return Hand((x, y), angle, round(rng.random() ** 2, 4))
