"""Drawn images of many kinds. Each function takes a class index and a random generator."""

import functools

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

WORDS = ["NORTH", "Harbor", "SILVER", "Meadow", "WINTER", "Falcon", "GARDEN", "Rocket", "ISLAND", "Thunder"]
COLORS = ["#c0392b", "#1f618d", "#1e8449", "#b9770e", "#7d3c98", "#117a8b", "#5d4037", "#c2185b"]
_SCENES = ("coffee", "chelsea", "rocket", "immunohistochemistry")


def write_dataset(directory, draw_image, class_count, image_count):
    rng = np.random.default_rng(0)
    for label in range(class_count):
        (directory / f"class-{label}").mkdir(parents=True, exist_ok=True)
        for index in range(image_count):
            draw_image(label, rng).save(
                directory / f"class-{label}" / f"{draw_image.__name__}-{index}.png", compress_level=1
            )
    return directory


@functools.cache
def _read_sample(name):
    return getattr(skimage.data, name)()


def _create_canvas(size, color, mode="RGB"):
    image = Image.new(mode, size, color)
    return image, ImageDraw.Draw(image)


def _write_text(draw, position, text, size, color, anchor="mm"):
    draw.text(position, text, color, ImageFont.load_default(size), anchor=anchor)


def _create_noise(rng, size, cell_count, amplitude):
    cells = Image.fromarray(rng.normal(0, amplitude, (cell_count, cell_count)).astype(np.float32))
    return np.asarray(cells.resize(size, Image.Resampling.BICUBIC))[..., None]


def _add_texture(image, rng, background, amplitude=18):
    pixels = np.asarray(image, np.float32)
    is_foreground = np.abs(pixels - background).max(axis=2, keepdims=True) > 10
    noise = _create_noise(rng, image.size, 12, amplitude) + _create_noise(rng, image.size, 60, amplitude / 2)
    return Image.fromarray((pixels + is_foreground * noise).clip(0, 255).astype(np.uint8))


def draw_scene(label, rng, size=(320, 240)):
    scene = Image.fromarray(_read_sample(_SCENES[label % len(_SCENES)]))
    left, top = rng.integers(0, 50, 2).tolist()
    return ImageOps.fit(scene.crop((left, top, scene.width - 50 + left, scene.height - 50 + top)), size)


def draw_texture(label, rng):
    texture = (skimage.data.brick, skimage.data.grass, skimage.data.gravel)[label % 3]()
    top, left = rng.integers(0, 250, 2)
    return Image.fromarray(texture[top : top + 200, left : left + 200])


def draw_cover(label, rng, size=(280, 400)):
    image = draw_scene(label, rng, size)
    _write_text(ImageDraw.Draw(image), (size[0] / 2, 45), WORDS[label % 10], 48, "white")
    return image


def draw_album_cover(label, rng):
    return draw_cover(label, rng, (360, 360))


def draw_logo(label, rng, background="white", mode="RGB"):
    image, draw = _create_canvas((360, 240), background, mode)
    draw.regular_polygon((180, 85, 65), 3 + label, fill=COLORS[label % 8])
    _write_text(draw, (180, 195), WORDS[label % 10], 50, COLORS[(label + 3) % 8])
    return image


def draw_transparent_logo(label, rng):
    return draw_logo(label, rng, (0, 0, 0, 0), "RGBA")


def draw_logo_on_black(label, rng):
    return draw_logo(label, rng, "black")


def draw_flag(label, rng):
    image, draw = _create_canvas((300, 200), COLORS[label % 8])
    draw.rectangle((100, 0, 200, 200) if label % 2 else (0, 66, 300, 133), "white")
    return image


def draw_playing_card(label, rng):
    image, draw = _create_canvas((250, 350), "white")
    color = "red" if label % 2 else "black"
    draw.rounded_rectangle((1, 1, 248, 348), 16, outline="black", width=2)
    for position in ((25, 30), (225, 320)):
        _write_text(draw, position, str(label + 2), 36, color)
    for index in range(label + 2):
        draw.regular_polygon((85 + 80 * (index % 2), 80 + 62 * (index // 2), 26), 4, 45, color)
    return image


def draw_sign(label, rng):
    image, draw = _create_canvas((240, 240), "white")
    draw.ellipse((4, 4, 236, 236), "white", "red", 28)
    _write_text(draw, (120, 120), str(10 * label + 20), 100, "black")
    return image


def draw_product_shot(label, rng, background=(255, 255, 255)):
    image, draw = _create_canvas((300, 300), background)
    width, height = 45 + 22 * (label % 4) + rng.integers(12), 125 - 20 * (label % 3) - rng.integers(12)
    draw.rounded_rectangle((150 - width, 150 - height, 150 + width, 150 + height), 12 * (label % 5), COLORS[label % 8])
    draw.ellipse((120, 120, 180, 180), "wheat")
    return _add_texture(image, rng, background)


def draw_product_on_black(label, rng):
    return draw_product_shot(label, rng, (0, 0, 0))


def draw_document(label, rng):
    image, draw = _create_canvas((620, 877), "white")
    _write_text(draw, (60, 70), WORDS[label % 10], 28, "black", "lm")
    for y in range(130, 520 + 60 * (label % 5), 20):
        _write_text(draw, (60, y), " ".join(rng.choice(WORDS, rng.integers(5, 10))).lower(), 13, "black", "lm")
    if label % 2:
        draw.rectangle((50, 110, 570, 300), outline="black")
    return image


def draw_chart(label, rng):
    image, draw = _create_canvas((480, 360), "white")
    values = rng.integers(60, 290, 8).tolist()
    if label % 4 == 3:
        for index in range(5):
            draw.pieslice((110, 50, 370, 310), 72 * index + values[index] // 10, 72 * index + 100, COLORS[index])
        return image
    draw.line((50, 30, 50, 320, 450, 320), "black", 2)
    for index, value in enumerate(values):
        x = 80 + 48 * index
        _write_text(draw, (x, 335), str(index), 12, "black")
        _write_text(draw, (30, 320 - 40 * index), str(10 * index), 12, "black")
        if label % 4 == 0:
            draw.rectangle((x - 16, value, x + 16, 319), COLORS[1])
        elif label % 4 == 1:
            draw.line((x - 48 * (index > 0), values[max(index - 1, 0)], x, value), COLORS[0], 2)
        else:
            draw.circle((x, value), 5, COLORS[2])
    return image


def draw_unlabeled_chart(label, rng):
    image, draw = _create_canvas((320, 240), "white")
    draw.line((20, 10, 20, 220, 310, 220), "black", 2)
    for index, top in enumerate(rng.integers(30, 200, 7).tolist()):
        draw.rectangle((30 + 40 * index, top, 55 + 40 * index, 219), COLORS[label % 8])
    return image


def draw_business_card(label, rng):
    image, draw = _create_canvas((700, 400), "white")
    draw.ellipse((40, 40, 140, 140), COLORS[label % 8])
    for y, size, text in ((90, 44, WORDS[label % 10]), (230, 28, "Jordan Example"), (280, 20, "12 Harbor Street")):
        _write_text(draw, (170, y), text, size, "black", "lm")
    return image


def draw_mri(label, rng):
    pixels = 255 * np.sqrt(_read_sample("shepp_logan_phantom"))
    image = Image.fromarray(pixels.astype(np.uint8)).convert("RGB").rotate(rng.uniform(-10, 10)).resize((256, 256))
    ImageDraw.Draw(image).circle(rng.integers(100, 156, 2).tolist(), 1 + 6 * label, (220, 220, 220))
    return _add_texture(image, rng, 0)


def draw_inverted_mri(label, rng):
    return ImageOps.invert(draw_mri(label, rng))


def draw_fundus(label, rng):
    image = Image.fromarray(_read_sample("retina")[::5, ::5]).rotate(rng.uniform(0, 360))
    for position in rng.integers(80, 200, (4 * label, 2)).tolist():
        ImageDraw.Draw(image).circle(position, 3, "khaki")
    return image


def draw_cell(label, rng, background=(255, 255, 255)):
    image, draw = _create_canvas((200, 200), background)
    draw.circle((100, 100), rng.integers(60, 75), (205, 150, 190))
    for position in rng.integers(75, 125, (1 + label, 2)).tolist():
        draw.circle(position, 16, (100, 50, 140))
    return _add_texture(image.filter(ImageFilter.GaussianBlur(1)), rng, background, 10)


def draw_fluorescent_cells(label, rng):
    image, draw = _create_canvas((256, 256), "black")
    for position in rng.integers(25, 230, (8 + 4 * label, 2)).tolist():
        draw.circle(position, rng.integers(5, 9 + 2 * label), (20, 200, 60))
    return _add_texture(image.filter(ImageFilter.GaussianBlur(2)), rng, 0)


def draw_handwriting(label, rng):
    image, draw = _create_canvas((96, 96), "white")
    _write_text(draw, rng.integers(42, 54, 2).tolist(), str(label), int(rng.integers(50, 70)), "black")
    return image.rotate(rng.uniform(-15, 15), fillcolor="white")
