"""Tests of the extraction of a `Cutout` from a template image."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from skimage import data

from toughen.core.errors import ToughenError
from toughen.render.cutouts.cutout import Cutout
from toughen.render.cutouts.template import has_plain_background
from toughen.runtime.image_tensors import Preprocessing

BALL_BOX = (50, 40, 149, 139)


def compress_jpeg(image, quality=80):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer).convert("RGB")


def draw_ball(background):
    """Return `background` with a red ball on it that has the shading and noise of a real image."""
    shading = np.linspace(1.2, 0.7, 200)[:, None, None] + np.random.default_rng(0).normal(0, 0.02, (200, 200, 1))
    mask = Image.new("L", (200, 200))
    ImageDraw.Draw(mask).ellipse(BALL_BOX, 255)
    return Image.composite(Image.fromarray((shading * (190, 40, 30)).astype(np.uint8)), background, mask)


def make_plain_background(color="white"):
    return Image.new("RGB", (200, 200), color)


def make_shadow_background():
    background = make_plain_background()
    ImageDraw.Draw(background).ellipse((60, 120, 175, 155), (150, 150, 150))
    return background.filter(ImageFilter.GaussianBlur(8))


def make_gradient_background():
    return Image.fromarray(np.tile(np.linspace(235, 205, 200)[:, None, None], (1, 200, 3)).astype(np.uint8))


@pytest.mark.parametrize(
    "background",
    [
        make_plain_background(),
        make_plain_background("black"),
        make_plain_background((20, 160, 60)),
        make_shadow_background(),
        make_gradient_background(),
    ],
)
def test_ball_is_extracted_without_background_pixels(background):
    image = compress_jpeg(draw_ball(background))
    cutout = Cutout.from_picture(image)
    pixels = np.asarray(cutout.image).astype(int)
    assert has_plain_background(image)
    assert cutout.shape == "round"
    assert (pixels[..., 3] > 127).sum() == pytest.approx(np.pi * 50**2, rel=0.05)
    assert (pixels[..., 0] - pixels[..., 1] > 25).mean() > 0.995


def test_white_box_on_white_background_keeps_full_area():
    image = make_plain_background()
    draw = ImageDraw.Draw(image)
    for box in ((60, 20, 139, 50), (60, 165, 139, 179), (85, 90, 115, 120)):
        draw.rectangle(box, (20, 60, 160))
    cutout = Cutout.from_picture(compress_jpeg(image))
    assert (np.asarray(cutout.image)[..., 3] > 127).sum() == pytest.approx(80 * 160, rel=0.05)


def test_alpha_channel_preserves_holes_and_colors(tmp_path):
    image = Image.new("RGBA", (400, 400))
    ImageDraw.Draw(image).ellipse((20, 20, 379, 379), outline=(0, 0, 200, 255), width=60)
    image.resize((100, 100), Image.Resampling.BOX).save(tmp_path / "ring.png")
    cutout = Cutout.fit_file(str(tmp_path / "ring.png"), Preprocessing(64))
    pixels = np.asarray(cutout.image).astype(int)
    assert cutout.shape == "flat"
    assert pixels[len(pixels) // 2, len(pixels) // 2, 3] == 0
    assert np.abs(pixels[..., :3] - (0, 0, 200)).max() <= 4


def test_shaded_rectangle_is_classified_as_boxy():
    image = make_plain_background()
    image.paste(Image.fromarray(data.coffee()[:150, 200:290]), (55, 25))
    assert Cutout.from_picture(image).shape == "boxy"


@pytest.mark.parametrize("pixels", [data.coffee(), data.astronaut(), data.brick()])
def test_image_without_plain_background_is_a_card(pixels):
    cutout = Cutout.from_picture(pixels)
    assert not has_plain_background(pixels)
    assert cutout.shape == "card"
    assert cutout.image.width / cutout.image.height == pytest.approx(pixels.shape[1] / pixels.shape[0], rel=0.01)
    assert cutout.image.getchannel("A").getextrema() == (255, 255)


@pytest.mark.parametrize("color", ["white", (0, 0, 0, 0)])
def test_blank_image_is_rejected(color, tmp_path):
    path = tmp_path / "image.png"
    Image.new("RGBA", (64, 64), color).save(path)
    assert not has_plain_background(path)
    assert Cutout.fit_file(str(path), Preprocessing(64)) is None
    with pytest.raises(ToughenError, match=r"image\.png"):
        Cutout.from_picture(path)


@pytest.mark.parametrize("box", [(99, 10, 100, 190), (10, 99, 190, 100), (90, 90, 110, 110)])
@pytest.mark.parametrize("shape", ["flat", "card", "boxy", "round"])
def test_thin_and_small_objects_render_with_each_shape(box, shape):
    image = Image.new("RGBA", (200, 200))
    ImageDraw.Draw(image).rectangle(box, "red")
    cutout = Cutout.from_picture(image, shape=shape)
    assert cutout.render(cutout.ranges().sample(12, 0), 32).float().std() > 10
