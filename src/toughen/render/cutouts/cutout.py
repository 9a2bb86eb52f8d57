"""`Cutout`: a renderable object that is built from one template image."""

import functools
import io
import os
import random
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image, ImageOps

from toughen.core.errors import ToughenError, require_choice, require_range
from toughen.imaging.decode import ImageSource, encode_png, open_image
from toughen.preprocessing import PreparedImage
from toughen.render.composition.backgrounds import pack_background
from toughen.render.composition.compositor import render_composite
from toughen.render.composition.mipmap import Mipmap
from toughen.render.composition.scene_object import LOGO_RANGES, SCENE_RANGES_BY_SHAPE, SceneObject, require_uncropped
from toughen.render.cutouts.cutting import cut_template
from toughen.render.cutouts.printing import PrintedLogo, is_plate
from toughen.render.cutouts.shape_estimation import (
    PLANAR_SHAPES,
    SHAPES,
    build_cutout_surface,
    guess_shape,
    is_recognizable_in_pile,
    is_translucent,
)
from toughen.render.cutouts.template_variations import TemplateVariations
from toughen.render.placement import Placement
from toughen.render.scene import Scene
from toughen.render.scene_ranges import SceneRanges
from toughen.render.scene_rendering import MAX_RENDER_SIZE, render_scenes
from toughen.render.subject import SceneAssets
from toughen.render.surface import Surface
from toughen.runtime.image_tensors import Preprocessing, read_image

# Matting needs this resolution even if the renders are smaller.
MIN_TEMPLATE_SIZE = 256
UNPICKLE_CACHE_SIZE = 256
# In degrees.
MAX_ROTATION_BY_SHAPE = {"flat": 25.0, "card": 25.0, "boxy": 45.0, "round": 40.0}
TURN_PROBABILITY_BY_SHAPE = {"flat": 0.15, "card": 0.2, "boxy": 0.1, "round": 0.2}
ALTERNATIVE_PROBABILITY = 0.3
# A tight crop stretches a symbol that is narrower than this. One that is nearly square gains nothing from such scenes.
MAX_STRETCHED_ASPECT_RATIO = 0.82
# The area, as a fraction of the longest side squared, for which `PlacementRanges.pile_scale` is chosen.
PILE_REFERENCE_AREA = 0.5


class SceneConstraints(NamedTuple):
    """What the other classes of a data set permit in a cut-out's scenes. The defaults are safe for any classes.

    Attributes:
        can_turn: Whether the object may lie at any angle, because no turn makes it another class.
        can_recolor: Whether a logo may be printed in one ink, because no other class differs only in color.
        is_logo: Whether to print it on surfaces, or None to decide from its outline.
    """

    can_turn: bool = False
    can_recolor: bool = False
    is_logo: bool | None = None


class Cutout(SceneObject):
    """An object that is textured with its image, with a 3D shape estimated from its outline.

    Create one with `from_picture`, which also removes the background.

    Args:
        image: The object as an RGBA image, cropped to its outline.
        shape: "flat", "card", "boxy" or "round". By default it is estimated from `image`.
        alternative: Another cut of an ambiguous template, which some scenes show instead.
        constraints: What the other classes permit in its scenes.

    Attributes:
        image: The RGBA image.
        shape: The given or estimated shape.
        alternative: The other cut, or None.
        constraints: The given constraints.

    Raises:
        ToughenError: `shape` is not one of those names.
    """

    def __init__(
        self,
        image: Image.Image,
        shape: str | None = None,
        alternative: Cutout | None = None,
        constraints: SceneConstraints | None = None,
    ) -> None:
        self.image = image
        self.alternative = alternative
        self.constraints = constraints or SceneConstraints()
        self.shape = shape or guess_shape(image)
        require_choice("shape", self.shape, SHAPES)
        self.extent = image.width / max(image.size), image.height / max(image.size)
        self.max_rotation = MAX_ROTATION_BY_SHAPE[self.shape]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_cutout, (encode_png(self.image), self.shape, self.alternative, self.constraints)

    @functools.cached_property
    def is_mark(self) -> bool:
        """Whether it is a drawing of loose strokes, such as a wordmark, which is legible only on a surface."""
        return self.shape == "flat" and not is_plate(self.image)

    @property
    def is_logo(self) -> bool:
        """Whether its scenes print it on surfaces."""
        return self.is_mark if self.constraints.is_logo is None else self.constraints.is_logo

    @functools.cached_property
    def _texture(self) -> Mipmap:
        # A planar cut-out takes its outline from the alpha channel, and a solid one from its mesh.
        has_alpha = self.shape in PLANAR_SHAPES or is_translucent(self.image)
        return Mipmap(self.image if has_alpha else self.image.convert("RGB"))

    @functools.cached_property
    def _prints(self) -> dict[str, PrintedLogo]:
        return {style: PrintedLogo(self.image, style == "monochrome") for style in ("original", "monochrome")}

    @functools.cached_property
    def _ranges(self) -> SceneRanges:
        ranges = LOGO_RANGES if self.is_logo else SCENE_RANGES_BY_SHAPE[self.shape]
        assert ranges.placement
        placement = replace(
            ranges.placement,
            alternative=ALTERNATIVE_PROBABILITY * (self.alternative is not None),
            turn=TURN_PROBABILITY_BY_SHAPE[self.shape] * self.constraints.can_turn,
            monochrome=ranges.placement.monochrome * self.constraints.can_recolor,
        )
        if self.shape == "flat" and not self.is_logo and min(self.extent) > MAX_STRETCHED_ASPECT_RATIO:
            placement = replace(placement, crop=0)
        if placement.pile and not is_recognizable_in_pile(self.image):
            placement = replace(placement, pile=0, row=placement.row + placement.pile / 3)
        elif placement.pile:
            # A slender object covers little of its square, so it is drawn larger to be as legible as a round one.
            area = np.asarray(self.image.getchannel("A")).mean() / 255 * self.extent[0] * self.extent[1]
            factor = float(np.clip((PILE_REFERENCE_AREA / area) ** 0.5, 1, 2))
            placement = replace(
                placement, pile_scale=(factor * placement.pile_scale[0], factor * placement.pile_scale[1])
            )
        return replace(ranges, placement=placement)

    @functools.cached_property
    def _surface(self) -> Surface:
        return build_cutout_surface(self.image, self.shape)

    @functools.cached_property
    def _variations(self) -> TemplateVariations:
        return TemplateVariations(self.image)

    @classmethod
    def from_picture(cls, picture: ImageSource, size: int = 384, shape: str | None = None) -> Cutout:
        """Cut an object out of an image. Without a plain or transparent background, the whole image is the object.

        Args:
            picture: A path, PIL image, tensor or other image source.
            size: The largest render size, from 1 to 4096 pixels, at which the texture stays sharp.
            shape: "flat", "card", "boxy" or "round". By default it is estimated.

        Returns:
            The cut-out.

        Raises:
            ToughenError: `picture` cannot be read or is blank, or `size` or `shape` is invalid.
        """
        require_range("a size", size, 1, MAX_RENDER_SIZE)
        cuts = cut_template(picture, max(size, MIN_TEMPLATE_SIZE))
        if not cuts:
            name = repr(os.fspath(picture)) if isinstance(picture, str | os.PathLike) else "the image"
            raise ToughenError(f"Cannot cut an object out of {name}, because it is blank. Use an image of the object.")
        alternative = cls(cuts[1].image, shape or cuts[1].shape) if len(cuts) > 1 else None
        return cls(cuts[0].image, shape or cuts[0].shape, alternative)

    @classmethod
    def fit_file(cls, path: str, preprocessing: Preprocessing, prepared: PreparedImage | None = None) -> Cutout | None:
        """Cut an object out of an image file for training. Implements `Subject.fit_file`.

        Args:
            path: The image file.
            preprocessing: Gives the render size. Its `crop` must be "none".
            prepared: Ignored, since matting decodes the file again with its alpha channel.

        Returns:
            The cut-out, or None if the image is blank.

        Raises:
            ToughenError: `preprocessing` crops to a face, or the file cannot be read.
        """
        require_uncropped(preprocessing)
        cuts = cut_template(path, max(preprocessing.size, MIN_TEMPLATE_SIZE))
        if not cuts:
            return None
        return cls(*cuts[0], alternative=cls(*cuts[1]) if len(cuts) > 1 else None)

    def ranges(self, class_size: int = 1) -> SceneRanges:
        """Return the default scene ranges for its shape and its `constraints`. Implements `Subject.ranges`.

        Args:
            class_size: The number of files in the object's class. It does not affect the ranges of an object.

        Returns:
            The ranges to sample scenes from, including a `placement`.
        """
        return self._ranges

    def select_variant(self, placement: Placement | None) -> SceneObject:
        """Return the object that a scene with `placement` shows: this cut or the alternative, bare or printed."""
        if placement is None:
            return self
        cutout = self.alternative if placement.alternative and self.alternative else self
        return cutout if placement.print_style == "none" else cutout._prints[placement.print_style]

    def render_sample(self, scene: Scene, preprocessing: Preprocessing, assets: SceneAssets) -> torch.Tensor:
        """Render one training sample. Implements `Subject.render_sample`.

        Args:
            scene: The scene parameters.
            preprocessing: Gives the render size.
            assets: The background image and the distractor object, if any.

        Returns:
            uint8 RGB (3, size, size).
        """
        donor = cast(SceneObject | None, assets.donor)
        return self._render_scenes(scene, preprocessing.size, assets.background, donor)[0]

    def render(
        self,
        scenes: Scene | Iterable[Scene],
        size: int = 120,
        background: ImageSource | None = None,
        donor: SceneObject | None = None,
    ) -> torch.Tensor:
        """Render the cut-out in each scene, in parallel on all cores. The result is deterministic.

        Args:
            scenes: One scene or several.
            size: The width and height of each image, from 1 to 4096 pixels.
            background: An image from which each scene takes a random crop. By default, each scene's seed selects a
                built-in background.
            donor: The `Cutout` or `Mesh` that is drawn as distractors.

        Returns:
            uint8 RGB (scene count, 3, size, size).

        Raises:
            ToughenError: `size` is out of range, or `background` cannot be read.
        """
        background_image = None if background is None else open_image(background, min_size=size)
        return self._render_scenes(scenes, size, background_image, donor)

    def render_preview(self, size: int = 112) -> torch.Tensor:
        """Draw the cut-out on a checkerboard, which reveals halos and holes in its mask.

        Args:
            size: The width and height of the preview, in pixels.

        Returns:
            uint8 RGB (3, size, size).
        """
        cell_indices = np.indices((size, size)) // 8
        checkerboard = np.where(cell_indices.sum(axis=0) % 2, 110, 150).astype(np.uint8)
        preview = Image.fromarray(checkerboard).convert("RGB")
        foreground = ImageOps.pad(self.image, (size, size))
        preview.paste(foreground, mask=foreground)
        return read_image(preview)

    def get_surfaces(self, pixel_size: float, variation: float, rng: random.Random) -> list[Surface]:
        """Return the textured surfaces. Implements `SceneObject.get_surfaces`.

        Args:
            pixel_size: The length of the cut-out's longest side in the render, in pixels.
            variation: From 0 to 1. Above 0, a flat cut-out is replaced by a random variation of its drawing.
            rng: Draws the variation.

        Returns:
            One surface, or two for a variation with a separate symbol.
        """
        if variation and self.shape == "flat":
            return self._variations.sample_surfaces(self._surface, pixel_size, variation, rng)
        return [replace(self._surface, texture=self._texture.get_level(pixel_size))]

    def _render_scenes(
        self, scenes: Scene | Iterable[Scene], size: int, background: Image.Image | None, donor: SceneObject | None
    ) -> torch.Tensor:
        texture = pack_background(background)

        def render_scene(scene: Scene, output: np.ndarray) -> None:
            render_composite(self.select_variant(scene.placement), scene, output, texture, donor)

        return render_scenes(scenes, size, render_scene)


@functools.lru_cache(UNPICKLE_CACHE_SIZE)
def _restore_cutout(png_bytes: bytes, shape: str, alternative: Cutout | None, constraints: SceneConstraints) -> Cutout:
    """Unpickle a cut-out. It is cached, because subjects are unpickled per render, and a mesh costs 20 renders."""
    return Cutout(Image.open(io.BytesIO(png_bytes)).convert("RGBA"), shape, alternative, constraints)
