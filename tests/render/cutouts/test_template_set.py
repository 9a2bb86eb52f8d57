"""Tests of the choices that depend on all files of a data set, and of the renders that follow from them."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from skimage import data

from toughen.datasets.scanning import Sample
from toughen.render.cutouts.cutout import Cutout
from toughen.render.cutouts.template_set import TemplateSet
from toughen.render.placement import Placement
from toughen.render.scene import Scene
from toughen.runtime.image_tensors import Preprocessing


def draw_word(text, color="black"):
    image = Image.new("RGBA", (200, 120))
    ImageDraw.Draw(image).text((100, 60), text, color, ImageFont.load_default(64), anchor="mm", stroke_width=2)
    return image


def fit_cutouts(directory, images_by_class):
    samples = []
    for class_name, images in images_by_class.items():
        for index, image in enumerate(images):
            samples.append(Sample(str(directory / f"{class_name}-{index}.png"), class_name))
            image.save(samples[-1].path)
    fit_subject = TemplateSet(samples)
    return [fit_subject(sample.path, Preprocessing(32)) for sample in samples]


def test_real_images_beside_a_template_stay_real_and_every_class_is_rendered(tmp_path):
    photo, cover = Image.fromarray(data.coffee()[:300, :400]), Image.fromarray(data.astronaut()[:350, 100:350])
    images_by_class = {"logo": [photo, draw_word("ab")], "cover": [photo, cover], "photos": [photo, photo.rotate(180)]}
    shapes = [cutout and cutout.shape for cutout in fit_cutouts(tmp_path, images_by_class)]
    assert shapes == [None, "flat", None, "card", "card", None]


def test_objects_turn_unless_a_turn_makes_another_class(tmp_path):
    images_by_class = {text: [draw_word(text)] for text in ("Fy", "4k", "R2")}
    for cutout in fit_cutouts(tmp_path, images_by_class):
        turns = np.array([scene.placement.turn for scene in cutout.ranges().sample(200, 0)])
        assert 0.7 < (turns == 0).mean() < 0.95
        assert np.abs(turns).max() == 180
    for cutout in fit_cutouts(tmp_path, images_by_class | {"turned": [draw_word("Fy").rotate(90, expand=True)]}):
        assert not any(scene.placement.turn for scene in cutout.ranges().sample(200, 0))


def test_logos_keep_their_colors_if_another_class_differs_only_in_color(tmp_path):
    images_by_class = {"a": [draw_word("Zip", "red")], "b": [draw_word("Zip", "blue")], "c": [draw_word("Home")]}
    styles = [
        {scene.placement.print_style for scene in cutout.ranges().sample(40, 0)}
        for cutout in fit_cutouts(tmp_path, images_by_class)
    ]
    assert styles == [{"original"}, {"original"}, {"original", "monochrome"}]


@pytest.mark.parametrize("color", ["white", "black", "red"])
@pytest.mark.parametrize("print_style", ["original", "monochrome"])
def test_printed_logo_is_legible_and_fills_a_tight_crop(color, print_style):
    cutout = Cutout.from_picture(draw_word("HIMH", color))
    scenes = [Scene(seed=seed, placement=Placement(crop=1, print_style=print_style)) for seed in range(20)]
    lumas = np.einsum("ncyx,c->nyx", cutout.render(scenes, 48).numpy(), (0.299, 0.587, 0.114))
    for rows in (slice(6, 10), slice(38, 42)):
        assert np.ptp(lumas[:, rows], axis=(1, 2)).min() > 60


def test_mottling_shades_the_render_smoothly_and_replays():
    cutout = Cutout.from_picture(draw_word("ab", "red"))
    plain, mottled = (Scene(placement=Placement(cluttered=False, mottling=opacity)) for opacity in (0, 0.2))
    images = cutout.render([plain, mottled, Scene.from_dict(mottled.to_dict())], 80).float()
    noise = (images[1] - 0.8 * images[0])[0]
    assert noise.std() > 3 * noise.diff().abs().mean() > 0
    assert images[1].equal(images[2])


def test_placement_of_an_older_manifest_serializes_unchanged():
    stored = {"layout": "row", "scale": 0.7, "distractors": 2, "cluttered": True, "backlight": 0.0}
    assert Scene.from_dict({"placement": stored}).to_dict()["placement"] == stored
