"""Tests of the decision of what the object in a template is."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from skimage import data

from toughen.imaging.decode import open_image
from toughen.render.cutouts.cutout import Cutout
from toughen.render.cutouts.printing import extract_ink
from toughen.render.cutouts.template import classify_appearance
from toughen.render.placement import Placement
from toughen.render.scene import Scene

TRANSPARENT = (0, 0, 0, 0)


def make_product():
    """Return a shaded green ellipse with an aspect ratio of 0.7."""
    y, x = np.mgrid[:300, :210]
    shading = 1.1 - y / 700 + 0.12 * np.sin(x / 14) + np.random.default_rng(0).normal(0, 0.02, x.shape)
    product = Image.fromarray((shading[..., None] * (60, 160, 40)).astype(np.uint8))
    mask = Image.new("L", product.size)
    ImageDraw.Draw(mask).ellipse((0, 0, 209, 299), 255)
    product.putalpha(mask)
    return product


def paste_centered(foreground, background="white", size=(420, 420)):
    canvas = background.convert("RGBA") if isinstance(background, Image.Image) else Image.new("RGBA", size, background)
    offset = (canvas.width - foreground.width) // 2, (canvas.height - foreground.height) // 2
    canvas.alpha_composite(foreground.convert("RGBA"), offset)
    return canvas


def draw_text(image, center, text, font_size, color):
    ImageDraw.Draw(image).text(center, text, color, ImageFont.load_default(font_size), anchor="mm", stroke_width=2)
    return image


def encode_jpeg(image):
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def get_aspect_ratio(cutout):
    left, top, right, bottom = cutout.image.getchannel("A").getbbox()
    return (right - left) / (bottom - top)


def get_opaque_colors(cutout):
    pixels = np.asarray(cutout.image).astype(int)
    return pixels[pixels[..., 3] > 127, :3]


def make_product_shot(fault):
    product = make_product()
    image = paste_centered(product)
    draw = ImageDraw.Draw(image)
    match fault:
        case "thin border":
            draw.rectangle((0, 0, 419, 419), outline="gray", width=2)
        case "inset border":
            draw.rectangle((12, 12, 407, 407), outline="navy", width=6)
        case "bars":
            image = paste_centered(image, "black", (420, 600))
        case "badge":
            draw.ellipse((10, 10, 90, 90), "red")
        case "ribbon":
            draw.polygon([(420, 420), (320, 420), (420, 320)], "purple")
        case "copies":
            image = Image.new("RGBA", (560, 400), "white")
            for left in (30, 310):
                image.alpha_composite(product, (left, 50))
        case "shadow":
            shadow = Image.new("L", image.size)
            shadow.paste(product.getchannel("A"), (80, 85))
            background = Image.new("RGB", image.size, "white")
            background.paste((120, 120, 120), mask=shadow.filter(ImageFilter.GaussianBlur(5)))
            image = paste_centered(product, background)
        case "reflection":
            reflection = ImageOps.flip(product)
            opacity = np.linspace(0.55, -0.5, 300).clip(0, 1)[:, None]
            reflection.putalpha(Image.fromarray((np.asarray(reflection.getchannel("A")) * opacity).astype(np.uint8)))
            image = Image.new("RGBA", (420, 560), "white")
            image.alpha_composite(reflection.crop((0, 0, 210, 200)), (105, 332))
            image.alpha_composite(product, (105, 30))
        case "checkerboard":
            cells = (np.indices((420, 420)) // 16).sum(axis=0) % 2
            image = paste_centered(product, Image.fromarray(np.where(cells, 215, 250).astype(np.uint8)))
        case "padding":
            return paste_centered(image, TRANSPARENT, (560, 500))
        case "margin":
            image = paste_centered(product, size=(2400, 2000))
    return encode_jpeg(image)


@pytest.mark.parametrize(
    "fault",
    [
        *("thin border", "inset border", "bars", "padding", "badge", "ribbon", "copies"),
        *("shadow", "reflection", "checkerboard", "margin"),
    ],
)
def test_product_is_cut_without_what_surrounds_it(fault):
    source = make_product_shot(fault)
    cutout = Cutout.from_picture(source, size=224)
    colors = get_opaque_colors(cutout)
    assert classify_appearance(source) in ("plain", "transparent")
    assert cutout.shape == "round"
    assert get_aspect_ratio(cutout) == pytest.approx(0.7, rel=0.05)
    assert (colors[:, 1] - colors[:, 0] > 30).mean() > 0.98
    assert cutout.image.height >= 224


def test_ambiguous_template_is_rendered_in_both_cuts():
    cutout = pickle.loads(pickle.dumps(Cutout.from_picture(make_product_shot("copies"))))
    assert get_aspect_ratio(cutout.alternative) == pytest.approx(490 / 300, rel=0.05)
    assert {scene.placement.alternative for scene in cutout.ranges().sample(30, 0)} == {False, True}
    scene = Scene(placement=Placement(alternative=True))
    assert cutout.render(scene, 32).equal(cutout.alternative.render(Scene(), 32))


@pytest.mark.parametrize("color", ["darkorange", "black", "white"])
def test_cover_is_a_whole_card(color):
    cover = paste_centered(Image.fromarray(data.coffee()[:220, 200:420]), color, (300, 440))
    draw_text(cover, (150, 50), "MORNING", 44, "white" if color == "black" else "navy")
    cutout = Cutout.from_picture(encode_jpeg(cover))
    assert cutout.shape == "card"
    assert get_aspect_ratio(cutout) == pytest.approx(300 / 440, rel=0.01)


@pytest.mark.parametrize("margin", [0, 40])
def test_white_playing_card_on_white_is_whole(margin):
    card = Image.new("RGB", (200, 290), "white")
    draw = ImageDraw.Draw(card)
    draw.rounded_rectangle((0, 0, 199, 289), 14, outline="gray", width=2)
    for y in (80, 210):
        draw.regular_polygon((100, y, 24), 4, 45, "crimson")
    draw_text(card, (26, 30), "2", 30, "crimson")
    cutout = Cutout.from_picture(ImageOps.expand(card, margin, "white"))
    assert get_aspect_ratio(cutout) == pytest.approx(200 / 290, rel=0.04)
    assert len(get_opaque_colors(cutout)) > 0.9 * cutout.image.width * cutout.image.height


@pytest.mark.parametrize("is_tight", [False, True])
def test_logo_keeps_every_letter_and_no_background(is_tight):
    logo = draw_text(Image.new("RGBA", (380, 300), TRANSPARENT), (190, 250), "ROAD Bistro", 52, "black")
    ImageDraw.Draw(logo).regular_polygon((190, 110, 95), 5, fill="orangered")
    logo = logo.crop(logo.getbbox()) if is_tight else logo
    cutout = Cutout.from_picture(encode_jpeg(paste_centered(logo, size=logo.size)))
    colors, expected_colors = get_opaque_colors(cutout), get_opaque_colors(Cutout.from_picture(logo))
    assert cutout.is_mark
    assert (colors.max(axis=1) < 60).sum() == pytest.approx((expected_colors.max(axis=1) < 60).sum(), rel=0.1)
    assert (colors.min(axis=1) > 235).mean() < 0.01


@pytest.mark.parametrize("character", "0689BDa")
def test_bold_character_with_counters_is_printed_as_its_strokes(character):
    image = Image.new("RGB", (300, 300), "white")
    ImageDraw.Draw(image).text((150, 150), character, "navy", ImageFont.load_default(256), "mm", stroke_width=8)
    strokes = image.getchannel("R").point(lambda level: 255 * (level < 128))
    ink = Image.fromarray(extract_ink(Cutout.from_picture(image, 256).image) > 0.5)
    expected, actual = (
        np.asarray(mask.crop(mask.getbbox()).convert("L").resize((64, 64))) > 127 for mask in (strokes, ink)
    )
    assert (expected & actual).sum() / (expected | actual).sum() > 0.95


def test_round_sign_keeps_its_white_interior():
    image = Image.new("RGB", (300, 300), "white")
    ImageDraw.Draw(image).circle((150, 150), 130, outline="red", width=36)
    cutout = Cutout.from_picture(image, 256)
    assert cutout.image.getpixel((cutout.image.width // 2, cutout.image.height // 2)) == (255, 255, 255, 255)


def test_white_logo_is_visible_when_decoded_and_white_when_cut():
    logo = draw_text(Image.new("RGBA", (300, 120), TRANSPARENT), (150, 60), "LUMO", 80, "white")
    assert np.ptp(np.asarray(open_image(logo))) > 150
    assert get_opaque_colors(Cutout.from_picture(logo, size=256)).min() > 240


def test_glass_belongs_to_the_object_and_a_soft_shadow_does_not():
    jar = Image.new("RGBA", (300, 300), TRANSPARENT)
    draw = ImageDraw.Draw(jar)
    draw.rectangle((100, 50, 199, 249), (200, 220, 255, 70))
    draw.rectangle((100, 150, 199, 190), "red")
    assert get_aspect_ratio(Cutout.from_picture(jar)) == pytest.approx(0.5, rel=0.03)
    shadow = Image.new("RGBA", (420, 420), TRANSPARENT)
    ImageDraw.Draw(shadow).ellipse((40, 330, 380, 380), (0, 0, 0, 100))
    product = paste_centered(make_product(), shadow.filter(ImageFilter.GaussianBlur(10)))
    assert get_aspect_ratio(Cutout.from_picture(product)) == pytest.approx(0.7, rel=0.03)


def test_wire_keeps_its_color_and_its_hole():
    image = Image.new("RGB", (600, 600), "white")
    ImageDraw.Draw(image).ellipse((100, 60, 500, 540), outline=(180, 110, 50), width=3)
    cutout = Cutout.from_picture(image)
    colors = get_opaque_colors(cutout)
    assert 500 < len(colors) < 0.06 * cutout.image.width * cutout.image.height
    assert (colors[:, 0] - colors[:, 2] > 40).mean() > 0.95


def test_tight_product_shot_keeps_its_white_label():
    can = Image.fromarray(data.coffee()[:300, 200:400]).convert("RGBA")
    ImageDraw.Draw(can).rectangle((0, 120, 199, 190), "white")
    mask = Image.new("L", can.size)
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, 199, 299), 45, 255)
    can.putalpha(mask)
    source = encode_jpeg(paste_centered(can, size=can.size))
    assert classify_appearance(source) == "tight"
    assert len(get_opaque_colors(Cutout.from_picture(source))) == pytest.approx(np.count_nonzero(mask), rel=0.02)
