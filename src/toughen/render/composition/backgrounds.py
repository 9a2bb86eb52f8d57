"""Scene backgrounds: a crop of the user's image, a crop of a built-in collage, or a solid color.

The choice depends only on the scene's seed, so it carries no information about the class.
"""

import colorsys
import functools
import math
import random

import numpy as np
from PIL import Image, ImageDraw
from skimage import data

from toughen.core.jit import compile_kernel
from toughen.render.composition.mipmap import Mipmap
from toughen.render.primitives import build_grid_mesh
from toughen.render.scene import convert_hsv_to_linear_rgb
from toughen.render.surface import OPAQUE_TEXEL, WHITE_TEXTURE, Surface, pack_texture

COLLAGE_COUNT = 40
COLLAGE_SIZE = 384
MAX_PATCH_COUNT = 260
# The distance of the background behind the object, in image widths.
BACKGROUND_DEPTH = 0.7
# The fraction of the background's brightness that depends on the scene's lights.
BACKGROUND_LIGHTING_WEIGHT = 0.5

# The sum of a square of levels with this side fits in 16 bits.
_MAX_REDUCTION_FACTOR = 16
_QUAD_CORNERS = np.array([[(-0.5, -0.5), (0.5, -0.5)], [(-0.5, 0.5), (0.5, 0.5)]], np.float32)
_QUAD_MESH = build_grid_mesh(np.dstack([_QUAD_CORNERS, np.full((2, 2), BACKGROUND_DEPTH)]))
_QUAD_NORMALS = np.tile(np.array([0, 0, -1], np.float32), (4, 1))


def pack_background(image: Image.Image | None) -> np.ndarray | None:
    """Return the RGB `image` as a texture for any number of calls of `build_background`, or None for None."""
    return None if image is None else pack_texture(image)


def build_background(
    size: int,
    image: np.ndarray | None,
    is_cluttered: bool,
    brightness: float,
    rng: random.Random,
    is_cropped: bool = True,
) -> Surface:
    """Build a quad that fills the frame and receives the objects' shadows.

    Args:
        size: The width and height of the render, in pixels.
        image: A result of `pack_background` to take a random crop of, or None for a built-in background.
        is_cluttered: Whether the built-in background is a collage instead of a solid color.
        brightness: A linear factor on the background's color.
        rng: The scene's random number generator.
        is_cropped: False to show all of a square `image`.

    Returns:
        The background surface.
    """
    uv = _QUAD_CORNERS.reshape(4, 2) + 0.5
    color = 1.0, 1.0, 1.0
    if image is not None:
        image_size = image.shape[1], image.shape[0]
        left, top, right, bottom = map(
            round, _sample_square_box(image_size, rng) if is_cropped else (0, 0, *image_size)
        )
        # Reduce by an integer factor only. The renderer's bilinear sampling does the rest of the resizing.
        factor = min(max(1, round((right - left) / size)), _MAX_REDUCTION_FACTOR)
        if factor == 1 and min(right - left, bottom - top) >= 2:
            texture = np.ascontiguousarray(image[top:bottom, left:right])
        else:
            texture = _reduce_texture(image, factor, (left, top, right, bottom))
    elif is_cluttered:
        crop_fraction = rng.uniform(0.25, 0.7)
        angle = rng.gauss(0, 0.3) + rng.randrange(4) * math.pi / 2
        cos, sin = crop_fraction * math.cos(angle), crop_fraction * math.sin(angle)
        max_shift = (1 - abs(cos) - abs(sin)) / 2
        center = 0.5 + rng.uniform(-max_shift, max_shift), 0.5 + rng.uniform(-max_shift, max_shift)
        uv = _QUAD_CORNERS.reshape(4, 2) @ ((cos, sin), (-sin, cos)) + center
        collage = get_collage(rng.randrange(COLLAGE_COUNT))
        texture = collage.get_level(size / crop_fraction * rng.uniform(0.35, 1))
        color = convert_hsv_to_linear_rgb((rng.random(), 0.3 * rng.random() ** 2, rng.uniform(0.45, 1.3)))
    else:
        texture = WHITE_TEXTURE
        color = convert_hsv_to_linear_rgb((rng.random(), 0.5 * rng.random() ** 2, rng.uniform(0.1, 1.3)))
    return Surface(
        *_QUAD_MESH,
        normals=_QUAD_NORMALS,
        texture=texture,
        uv=uv,
        color=[brightness * channel for channel in color],
        lighting_weight=BACKGROUND_LIGHTING_WEIGHT,
        casts_shadow=False,
        is_backdrop=True,
    )


def sample_square_crop(image: Image.Image, size: int, rng: random.Random) -> Image.Image:
    """Return a square crop of `image`, drawn with `rng` and resized to `size` pixels."""
    return image.resize((size, size), Image.Resampling.BILINEAR, _sample_square_box(image.size, rng))


@functools.cache
def get_collage(index: int) -> Mipmap:
    """Return a cached dead-leaves image: overlapping patches of decreasing size, with a scene's edges and spectrum.

    Args:
        index: Identifies and seeds the collage. It is below `COLLAGE_COUNT`.

    Returns:
        An RGB texture of `COLLAGE_SIZE` pixels.
    """
    rng = random.Random(index)
    source_images = _load_source_images()
    collage = sample_square_crop(source_images[index % len(source_images)], COLLAGE_SIZE, rng)
    draw = ImageDraw.Draw(collage)
    max_saturation = rng.uniform(0.3, 1)

    def sample_color() -> tuple[int, ...]:
        color = colorsys.hsv_to_rgb(rng.random(), max_saturation * rng.random() ** 2, rng.uniform(0.03, 1))
        return tuple(round(255 * channel) for channel in color)

    for patch_index in range(round(MAX_PATCH_COUNT * rng.random() ** 1.5)):
        patch_size = COLLAGE_SIZE * 0.55 / (1 + patch_index) ** 0.5
        stretch = math.exp(rng.gauss(0, 0.6))
        type_selector = rng.random()
        width, height = max(3, round(patch_size * stretch)), max(3, round(patch_size / stretch))
        x, y = rng.randrange(-width // 2, COLLAGE_SIZE), rng.randrange(-height // 2, COLLAGE_SIZE)
        if type_selector < 0.55:
            patch = sample_square_crop(rng.choice(source_images), round(patch_size) + 2, rng).resize((width, height))
            if rng.random() < 0.6:
                highlight_fill = Image.new("RGB", patch.size, sample_color())
                shadow_fill = Image.new("RGB", patch.size, sample_color())
                patch = Image.composite(highlight_fill, shadow_fill, patch.convert("L"))
            collage.paste(patch, (x, y))
        elif type_selector < 0.65:
            dx, dy = rng.choice(((COLLAGE_SIZE, 0), (0, COLLAGE_SIZE), (4 * width, -4 * height)))
            draw.line((x - dx, y - dy, x + dx, y + dy), sample_color(), rng.randint(1, 7))
        elif type_selector < 0.85:
            draw.rectangle((x, y, x + width, y + height), sample_color(), sample_color(), rng.randint(0, 6))
        else:
            draw.regular_polygon((x, y, patch_size / 2), rng.choice((3, 4, 5, 24)), rng.uniform(0, 360), sample_color())
    return Mipmap(collage)


@compile_kernel
def _reduce_texture(texture: np.ndarray, factor: int, box: tuple[int, int, int, int]) -> np.ndarray:
    """Return the means of squares of `factor` texels in `box`, whose last row and column repeat. It is at least 2×2."""
    left, top, right, bottom = box
    height, width = max(2, -(-(bottom - top) // factor)), max(2, -(-(right - left) // factor))
    result, scale = np.empty((height, width), np.int32), np.float32(1 / factor**2)
    # Red and blue share an accumulator.
    red_and_blue, green = np.empty(width * factor, np.uint32), np.empty(width * factor, np.uint32)
    outer_sums, middle_sums = np.empty(width, np.uint32), np.empty(width, np.uint32)
    for y in range(height):
        for x in range(width * factor):
            red_and_blue[x] = green[x] = 0
        for row in range(top + y * factor, top + (y + 1) * factor):
            texels = texture[min(row, bottom - 1), left:right]
            for x in range(len(texels)):
                red_and_blue[x] += texels[x] & 0xFF00FF
                green[x] += texels[x] >> 8 & 0xFF
        for x in range(right - left, width * factor):
            red_and_blue[x], green[x] = red_and_blue[x - 1], green[x - 1]
        for x in range(width):
            outer_sums[x] = middle_sums[x] = 0
        for phase in range(factor):
            for x in range(width):
                outer_sums[x] += red_and_blue[np.uintp(x * factor + phase)]
                middle_sums[x] += green[np.uintp(x * factor + phase)]
        for x in range(width):
            red, blue = outer_sums[x] & 0xFFFF, outer_sums[x] >> 16
            result[y, x] = (
                OPAQUE_TEXEL
                | _scale_sum(red, scale)
                | _scale_sum(middle_sums[x], scale) << 8
                | _scale_sum(blue, scale) << 16
            )
    return result


@compile_kernel
def _scale_sum(total: int, scale: np.float32) -> np.int32:
    return np.int32(np.float32(np.int32(total)) * scale + np.float32(0.5))


def _sample_square_box(image_size: tuple[int, int], rng: random.Random) -> tuple[float, float, float, float]:
    """Return (left, top, right, bottom) of a random square with 40% to 100% of the shorter side of `image_size`."""
    box_size = max(1, min(image_size) * rng.uniform(0.4, 1))
    left = rng.uniform(0, image_size[0] - box_size)
    top = rng.uniform(0, image_size[1] - box_size)
    return left, top, left + box_size, top + box_size


@functools.cache
def _load_source_images() -> list[Image.Image]:
    """Return the sample images that are installed with scikit-image and show no person or animal."""
    garage = data.stereo_motorcycle()[0]
    arrays = garage, data.rocket(), data.brick(), garage[:220], data.grass(), data.gravel(), data.page(), data.coffee()
    return [Image.fromarray(array).convert("RGB").reduce(1 + len(array) // 450) for array in arrays]
