"""The parameters of one render, as immutable and serializable values."""

import colorsys
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from toughen.core.errors import ToughenError, require_range
from toughen.render.placement import Placement

Triple = tuple[float, float, float]


def convert_hsv_to_linear_rgb(hsv: Triple) -> Triple:
    """Return the linear RGB color of `hsv`, an encoded (hue, saturation, value) whose hue wraps around at 1."""
    red, green, blue = colorsys.hsv_to_rgb(hsv[0] % 1, hsv[1], hsv[2])
    return red * red, green * green, blue * blue


@dataclass(frozen=True)
class Light:
    """A point light in a `Scene`.

    Args:
        position: In subject widths from the subject's center: x right, y down, z away from the camera.
        colour: Hue, saturation and value, from 0 to 1. The value is the intensity, and may exceed 1.
        shadows: Whether the light casts shadows.
    """

    position: Triple = (0.0, 0.0, -3.0)
    colour: Triple = (0.0, 0.0, 1.0)
    shadows: bool = False

    @classmethod
    def towards(cls, azimuth: float, elevation: float, distance: float, **fields: Any) -> Light:
        """Create a light from spherical coordinates around the subject.

        Args:
            azimuth: Degrees from the camera toward the right of the image.
            elevation: Degrees above the camera.
            distance: In subject widths.
            **fields: `colour` and `shadows`.

        Returns:
            A light whose position is rounded to 4 decimals.
        """
        azimuth, elevation = math.radians(azimuth), math.radians(elevation)
        direction = (
            math.sin(azimuth) * math.cos(elevation),
            -math.sin(elevation),
            -math.cos(azimuth) * math.cos(elevation),
        )
        x, y, z = (round(distance * component, 4) for component in direction)
        return cls((x, y, z), **fields)


@dataclass(frozen=True)
class Cuboid:
    """The box occluder of Ohnishi and Zen. It rotates with the head.

    Args:
        size: Width, height and depth, in subject widths.
        position: The center, in subject widths from the subject's center.
        colour: Hue, saturation and value, from 0 to 1.
        transparency: From 0 (opaque) to 1 (invisible).
    """

    size: Triple = (0.5, 0.25, 0.1)
    position: Triple = (0.0, 0.2, -0.4)
    colour: Triple = (0.6, 0.5, 0.8)
    transparency: float = 0.0


@dataclass(frozen=True)
class Worn:
    """An accessory on the head: glasses, sunglasses, a mask, a scarf or a cap.

    Args:
        colour: Hue, saturation and value, from 0 to 1.
        size: A factor on the default size.
        style: From 0 to 1: round to square lenses, a low to a high mask or scarf, or a short to a long visor.
        variant: The seed of the shape, pattern and tint of sunglasses, a mask or a scarf. 0 selects the basic
            sunglasses and mask.
    """

    colour: Triple = (0.0, 0.0, 0.15)
    size: float = 1.0
    style: float = 0.5
    variant: int = 0


@dataclass(frozen=True)
class Hand:
    """A hand in front of the face, in the face's skin color. It rotates with the head.

    Args:
        position: The x and y of the knuckles, in face widths from the center of the face.
        angle: The direction of the fingers, in degrees clockwise from straight up.
        spread: From 0 (fingers together) to 1 (fingers apart).
    """

    position: tuple[float, float] = (0.0, 0.35)
    angle: float = 60.0
    spread: float = 0.2


_OCCLUDER_TYPE_BY_FIELD = {
    **dict.fromkeys(("glasses", "sunglasses", "mask", "scarf", "cap"), Worn),
    "cuboid": Cuboid,
    "hand": Hand,
}

_BOUNDS_BY_FIELD = {
    **dict.fromkeys(("own_shape", "unlight", "shine", "makeup", "age", "smile", "open_mouth"), (0, 1)),
    **dict.fromkeys(("closed_eyes", "noise", "blur", "surroundings", "blend"), (0, 1)),
    **dict.fromkeys(("motion_blur", "haze", "auto_gain"), (0, 1)),
    **dict.fromkeys(("ambient", "flash", "saturation"), (0, 100)),
    **dict.fromkeys(("yaw", "pitch"), (-180, 180)),
    "roll": (-360, 360),
    **dict.fromkeys(("contrast", "gamma"), (0.1, 10)),
    "zoom": (0.25, 8),
    "exposure": (-16, 16),
    "resolution": (0.01, 1),
    "jpeg": (1, 100),
}


@dataclass(frozen=True)
class Scene:
    """All parameters of one render. The defaults reproduce the source image.

    Args:
        yaw: Degrees toward the right of the image, from -180 to 180, added to the pose in the source image.
        pitch: Degrees upward, from -180 to 180, added to the pose in the source image.
        roll: Degrees clockwise, from -360 to 360.
        zoom: The magnification, from 0.25 to 8.
        shift: The x and y translation, as fractions of the image size.
        own_shape: From 0 to 1. For a face, the weight of its landmarks' depth against the generic face's. For a
            cut-out of a drawing, a value below 1 varies the template.
        lights: Any number of point lights.
        ambient: The ambient intensity on the scale of a light's value, from 0 to 100.
        flash: The intensity of a light at the camera, from 0 to 100.
        exposure: In stops, from -16 to 16.
        unlight: The fraction of the source image's side lighting that is removed first, from 0 to 1.
        cuboid: A box that occludes the subject.
        glasses: Glasses with clear lenses.
        sunglasses: Glasses with dark lenses.
        mask: A mask over the nose and mouth.
        cap: A cap with a visor.
        shine: The strength of specular highlights, from 0 to 1.
        makeup: The opacity of makeup, from 0 to 1.
        age: The strength of wrinkles and sagging, from 0 to 1.
        smile: The strength of a smile, from 0 to 1.
        open_mouth: How far the mouth opens, from 0 to 1.
        closed_eyes: How far the eyes close, from 0 to 1.
        surroundings: The opacity of the hair, neck and background of the `donor` passed to `Face.render`, from 0 to
            1. With a `placement`, a value above 0 shows the `donor` as distractors.
        blend: The opacity of the skin of the `twin`, another image of the same person, from 0 to 1.
        tint: Gains on linear red, green and blue, each from 0 to 100.
        contrast: The slope of the tone curve at mid-gray, from 0.1 to 10.
        gamma: An exponent applied after the tone curve, from 0.1 to 10.
        saturation: A factor on chroma, from 0 to 100.
        blur: The standard deviation of a Gaussian blur as a fraction of the image size, from 0 to 1.
        resolution: The size of the sensor as a fraction of the image size, from 0.01 to 1.
        noise: The standard deviation of Gaussian noise as a fraction of white, from 0 to 1.
        jpeg: The JPEG quality, from 1 to 100. 100 disables compression.
        seed: The seed of the noise, the direction of motion blur, and the random details of a `placement`.
        motion_blur: The length of the blur as a fraction of the image size, from 0 to 1.
        haze: The fraction of the light that is uniform glare, as from fog or a dirty lens, from 0 to 1.
        auto_gain: The strength of the camera's exposure correction, from 0 (none) to 1 (full).
        scarf: A scarf over the lower face.
        hand: A hand in front of the face.
        placement: The layout and background of a cut-out or mesh.

    Raises:
        ToughenError: If a value is out of range, or if `shift` or `lights` holds a number that is not finite.
    """

    yaw: float = 0.0
    pitch: float = 0.0
    roll: float = 0.0
    zoom: float = 1.0
    shift: tuple[float, float] = (0.0, 0.0)
    own_shape: float = 1.0

    lights: tuple[Light, ...] = ()
    ambient: float = 1.0
    flash: float = 0.0
    exposure: float = 0.0
    unlight: float = 0.0

    cuboid: Cuboid | None = None
    glasses: Worn | None = None
    sunglasses: Worn | None = None
    mask: Worn | None = None
    cap: Worn | None = None

    shine: float = 0.0
    makeup: float = 0.0
    age: float = 0.0
    smile: float = 0.0
    open_mouth: float = 0.0
    closed_eyes: float = 0.0

    surroundings: float = 0.0
    blend: float = 0.0

    tint: Triple = (1.0, 1.0, 1.0)
    contrast: float = 1.0
    gamma: float = 1.0
    saturation: float = 1.0
    blur: float = 0.0
    resolution: float = 1.0
    noise: float = 0.0
    jpeg: int = 100
    seed: int = 0

    motion_blur: float = 0.0
    haze: float = 0.0
    auto_gain: float = 0.0
    scarf: Worn | None = None
    hand: Hand | None = None
    placement: Placement | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _BOUNDS_BY_FIELD.items():
            require_range(name, getattr(self, name), low, high)
        for gain in self.tint:
            require_range("tint", gain, 0, 100)
        unbounded_values = list(self.shift)
        for light in self.lights:
            unbounded_values += [*light.position, *light.colour]
        if not all(map(math.isfinite, unbounded_values)):
            raise ToughenError(
                f"Expected finite numbers in shift and lights, got shift={self.shift} and lights={self.lights}. "
                "Replace each NaN or infinity."
            )

    def to_dict(self) -> dict[str, Any]:
        """Serialize the scene.

        Returns:
            JSON-serializable field values by name, as a manifest stores them.
        """
        values = dataclasses.asdict(self, dict_factory=_drop_default_variant)
        return values | {"placement": self.placement and self.placement.to_dict()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Scene:
        """Deserialize a scene.

        Args:
            values: A result of `to_dict`. It may have passed through JSON, which turns tuples into lists.

        Returns:
            The scene. Missing fields have their defaults.

        Raises:
            ToughenError: If a value is out of range.
            TypeError: If a key is not a field name.
        """
        fields = _convert_lists_to_tuples(values)
        fields["lights"] = tuple(Light(**_convert_lists_to_tuples(light)) for light in values.get("lights", ()))
        for name, occluder_type in _OCCLUDER_TYPE_BY_FIELD.items():
            if values.get(name) is not None:
                fields[name] = occluder_type(**_convert_lists_to_tuples(values[name]))
        if values.get("placement") is not None:
            fields["placement"] = Placement.from_dict(values["placement"])
        return cls(**fields)


def _drop_default_variant(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Omit a `variant` of 0, so that a scene from a manifest that predates the field serializes unchanged."""
    return dict(item for item in items if item != ("variant", 0))


def _convert_lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
