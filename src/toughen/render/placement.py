"""The layout of an object in a scene, and the ranges from which layouts are sampled."""

import math
import random
from dataclasses import dataclass, fields, replace
from typing import Any

from toughen.core.errors import ToughenError, require_choice, require_range

LAYOUTS = ("alone", "held", "row", "pile", "empty")
PRINT_STYLES = ("none", "original", "monochrome")
MAX_DISTRACTOR_COUNT = 32
_MIN_SCALE = 0.05
_ALWAYS_STORED_FIELDS = ("layout", "scale", "distractors", "cluttered", "backlight")
_EFFECT_FIELDS = ("alternative", "turn", "crop", "printed", "monochrome", "mottling")
CROP_RANGE = (0.72, 1.05)
MOTTLING_RANGE = (0.1, 0.45)


@dataclass(frozen=True)
class Placement:
    """The layout of a cut-out or mesh in a scene.

    `Scene.seed` determines the rest: the position of each instance, the hand's skin color and the background.

    Args:
        layout: "alone", "held", "row", "pile" or "empty". An empty scene shows only its background.
        scale: A factor on `Scene.zoom`, from 0.05 to 4. A smaller scale puts more instances in a row or pile.
        distractors: The number of instances of the `donor`, an object of any class, near the image border. 0 to 32.
        cluttered: Whether the generated background is a collage rather than one color.
        backlight: The illumination of the background relative to the object, in stops, from -16 to 16.
        alternative: Whether an ambiguous template is shown in its second cut.
        turn: Degrees clockwise that are added to `Scene.roll`, from -360 to 360.
        crop: Above 0, the image is a tight crop that is resized to a square, as a detector's box would be. The object
            then spans this fraction, up to 2, of both the width and the height.
        print_style: "original" or "monochrome" prints a cut-out on a surface, in its own colors or in one ink.
        mottling: The opacity of Perlin noise over the image, from 0 to 1.

    Raises:
        ToughenError: If `layout` or `print_style` is unknown or a value is out of range.
    """

    layout: str = "alone"
    scale: float = 1.0
    distractors: int = 0
    cluttered: bool = True
    backlight: float = 0.0
    alternative: bool = False
    turn: float = 0.0
    crop: float = 0.0
    print_style: str = "none"
    mottling: float = 0.0

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ToughenError(f"Expected layout to be one of {', '.join(LAYOUTS)}, got {self.layout!r}.")
        require_range("scale", self.scale, _MIN_SCALE, 4)
        require_range("distractors", self.distractors, 0, MAX_DISTRACTOR_COUNT)
        require_range("backlight", self.backlight, -16, 16)
        require_range("turn", self.turn, -360, 360)
        require_range("crop", self.crop, 0, 2)
        require_choice("print_style", self.print_style, PRINT_STYLES)
        require_range("mottling", self.mottling, 0, 1)

    def to_dict(self) -> dict[str, Any]:
        """Serialize the placement.

        Returns:
            Field values by name. Those from `alternative` on are omitted at their defaults, so that a placement from
            an older manifest serializes unchanged.
        """
        items = [(field.name, getattr(self, field.name), field.default) for field in fields(self)]
        return {name: value for name, value, default in items if name in _ALWAYS_STORED_FIELDS or value != default}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Placement:
        """Deserialize a placement.

        Args:
            values: Field values by name, as in the `placement` entry of `Scene.to_dict`.

        Returns:
            The placement.

        Raises:
            ToughenError: If a value is out of range.
        """
        return cls(**values)


@dataclass(frozen=True)
class PlacementRanges:
    """The distribution from which a `Placement` is sampled.

    The layout "alone" has the probability that `held`, `row`, `pile` and `empty` leave over.

    Args:
        held: The probability of the layout "held".
        row: The probability of the layout "row".
        pile: The probability of the layout "pile".
        empty: The probability of the layout "empty".
        cluttered: The probability of a collage background.
        row_scale: The (low, high) bounds of the log-uniform `scale` of a row. At least 0.05.
        pile_scale: The (low, high) bounds of the log-uniform `scale` of a pile. At least 0.05.
        backlight: The (low, high) bounds in stops of a triangular distribution whose mode is the value nearest to 0.
        distractors: The inclusive (low, high) bounds of the number of distractors. They are visible only in scenes
            with `surroundings`, since only those are given a donor.
        alternative: The probability of an ambiguous template's second cut.
        turn: The probability of a turn: half of the time by a multiple of 90 degrees, and otherwise by any angle.
        crop: The probability of a tight crop, in the layouts "alone" and "row".
        printed: The probability that a cut-out is printed on a surface.
        monochrome: The probability that such a print has one ink.
        mottling: The probability of Perlin noise.

    Raises:
        ToughenError: If a probability or the sum of the layout probabilities is outside 0 to 1, or if the lower bound
            of `row_scale`, `pile_scale` or `distractors` is too small or exceeds the upper bound.
    """

    held: float = 0.15
    row: float = 0.1
    pile: float = 0.1
    empty: float = 0.0
    cluttered: float = 0.9
    row_scale: tuple[float, float] = (0.55, 1.0)
    pile_scale: tuple[float, float] = (0.22, 0.6)
    backlight: tuple[float, float] = (-0.5, 1.5)
    distractors: tuple[int, int] = (1, 5)
    alternative: float = 0.0
    turn: float = 0.0
    crop: float = 0.0
    printed: float = 0.0
    monochrome: float = 0.0
    mottling: float = 0.0

    def __post_init__(self) -> None:
        for name in (*LAYOUTS[1:], "cluttered", *_EFFECT_FIELDS):
            require_range(f"the probability of {name}", getattr(self, name), 0, 1)
        require_range("the sum of the layout probabilities", round(sum(self._get_layout_probabilities()), 9), 0, 1)
        for name, minimum in (("row_scale", _MIN_SCALE), ("pile_scale", _MIN_SCALE), ("distractors", 0)):
            low, high = getattr(self, name)
            require_range(f"the lower bound of {name}", low, minimum, high)

    def sample(self, rng: random.Random) -> Placement:
        """Sample one placement.

        Args:
            rng: The source of randomness.

        Returns:
            A placement whose `scale` and `backlight` are rounded to 4 decimals.
        """
        probabilities = self._get_layout_probabilities()
        (layout,) = rng.choices(LAYOUTS, (max(0, 1 - sum(probabilities)), *probabilities))
        min_scale, max_scale = {"row": self.row_scale, "pile": self.pile_scale}.get(layout, (1, 1))
        scale = round(math.exp(rng.uniform(math.log(min_scale), math.log(max_scale))), 4)
        min_backlight, max_backlight = self.backlight
        backlight_mode = min(max(0, min_backlight), max_backlight)
        backlight = round(rng.triangular(min_backlight, max_backlight, backlight_mode), 4)
        placement = Placement(layout, scale, rng.randint(*self.distractors), rng.random() < self.cluttered, backlight)
        return replace(placement, **self._sample_effects(layout, rng))

    def _sample_effects(self, layout: str, rng: random.Random) -> dict[str, Any]:
        """Return the fields of `Placement` from `alternative` on. A probability of 0 consumes no random number."""
        drawn = {name for name in _EFFECT_FIELDS if getattr(self, name) and rng.random() < getattr(self, name)}
        effects: dict[str, Any] = {"alternative": "alternative" in drawn}
        if "turn" in drawn:
            is_quarter_turn = rng.random() < 0.5
            effects["turn"] = rng.choice((-90.0, 90.0, 180.0)) if is_quarter_turn else round(rng.uniform(-180, 180), 4)
        if "crop" in drawn and layout in ("alone", "row"):
            effects["crop"] = round(rng.uniform(*CROP_RANGE), 4)
        if "printed" in drawn:
            effects["print_style"] = "monochrome" if "monochrome" in drawn else "original"
        if "mottling" in drawn:
            effects["mottling"] = round(rng.uniform(*MOTTLING_RANGE), 4)
        return effects

    def _get_layout_probabilities(self) -> list[float]:
        """Return the probability of each of `LAYOUTS` except "alone"."""
        return [getattr(self, layout) for layout in LAYOUTS[1:]]
