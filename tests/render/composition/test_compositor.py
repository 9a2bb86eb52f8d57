"""Tests of the composition of cut-outs and meshes into scenes."""

import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image, ImageDraw

from toughen.core.errors import ToughenError
from toughen.render.cutouts.cutout import Cutout
from toughen.render.meshes.mesh import Mesh
from toughen.render.placement import LAYOUTS, Placement, PlacementRanges
from toughen.render.scene import Light, Scene

BLACK, WHITE = Image.new("RGB", (8, 8)), Image.new("RGB", (8, 8), "white")


def make_disc(color, shape, symbol_color=None):
    image = Image.new("RGBA", (100, 100))
    ImageDraw.Draw(image).ellipse((2, 2, 97, 97), color)
    if symbol_color:
        ImageDraw.Draw(image).rectangle((25, 30, 40, 70), symbol_color)
    return Cutout.from_picture(image, shape=shape)


def compute_channel_coverage(channel, images):
    """Return the fraction of each image's pixels in which only `channel` is bright."""
    other_channel_sum = images.int().sum(dim=-3) - images.select(-3, channel)
    return ((images.select(-3, channel) > 40) & (other_channel_sum < 20)).float().mean(dim=(-1, -2))


@pytest.fixture(scope="module", params=["flat", "boxy", "round", "scan"])
def red_object(request, tmp_path_factory):
    if request.param != "scan":
        return make_disc((255, 0, 0), request.param)
    ball = trimesh.creation.icosphere(4)
    ball.visual.vertex_colors = (255, 0, 0)
    path = tmp_path_factory.mktemp("scan") / "ball.ply"
    ball.export(path)
    return Mesh.from_file(path)


def test_scenes_restored_from_json_render_identically(red_object):
    scenes, donor = red_object.ranges().sample(24, 0), make_disc((0, 255, 0), "round")
    restored_scenes = [Scene.from_dict(json.loads(json.dumps(scene.to_dict()))) for scene in scenes]
    assert torch.equal(
        red_object.render(scenes, 32, donor=donor), red_object.render(restored_scenes[::-1], 32, donor=donor).flip(0)
    )


def test_object_coverage_matches_layout(red_object):
    scenes = [Scene(zoom=0.3, placement=Placement(layout), seed=1) for layout in LAYOUTS]
    coverage = dict(
        zip(LAYOUTS, compute_channel_coverage(0, red_object.render(scenes, 64, BLACK)).tolist(), strict=True)
    )
    assert coverage["alone"] == pytest.approx(np.pi * 0.15**2, rel=0.2)
    assert coverage["empty"] == 0 < coverage["held"] < coverage["alone"] < coverage["row"] / 1.5 < coverage["pile"]


def test_distractors_do_not_cover_image_center(red_object):
    scenes = [Scene(zoom=0.7, surroundings=1, placement=Placement(distractors=4), seed=seed) for seed in range(12)]
    images = red_object.render(scenes, 48, BLACK, make_disc((0, 255, 0), "round"))
    assert compute_channel_coverage(1, images).mean() > 0.05
    assert compute_channel_coverage(0, images[..., 18:30, 18:30]).min() > 0.95


def test_background_is_independent_of_object(red_object):
    scenes = [Scene(zoom=0.3, placement=Placement(), seed=seed) for seed in range(6)]
    red_backgrounds, blue_backgrounds = (
        scene_object.render(scenes, 48)[..., :10, :] for scene_object in (red_object, make_disc((0, 0, 255), "boxy"))
    )
    assert torch.equal(red_backgrounds, blue_backgrounds)
    assert len(red_backgrounds.flatten(1).unique(dim=0)) == 6


def test_yaw_foreshortens_flat_shape_but_not_round_shape():
    scenes = [Scene(zoom=0.6), Scene(zoom=0.6, yaw=60)]
    flat_coverage, round_coverage = (
        compute_channel_coverage(0, make_disc((255, 0, 0), shape).render(scenes, 64, BLACK))
        for shape in ("flat", "round")
    )
    assert flat_coverage[1] / flat_coverage[0] == pytest.approx(0.5, abs=0.05)
    assert round_coverage[1] / round_coverage[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("shape", ["flat", "boxy", "round"])
def test_front_face_is_lit_and_not_mirrored(shape):
    scene = Scene(zoom=0.9, ambient=0, lights=(Light(),))
    (image,) = make_disc((255, 0, 0), shape, symbol_color=(0, 255, 0)).render(scene, 40, BLACK)
    assert image[1, 20, 14] > 200
    assert image[0, 20, 26] > 200


def test_solid_casts_shadow_on_background():
    shadowless_scene = Scene(zoom=0.3, ambient=0.3, lights=(Light.towards(25, 0, 5),))
    shadow_scene = replace(shadowless_scene, lights=(replace(shadowless_scene.lights[0], shadows=True),))
    without_shadow, with_shadow = (
        make_disc((255, 0, 0), "round").render([shadowless_scene, shadow_scene], 64, WHITE)[:, 1].int()
    )
    is_shadow = without_shadow - with_shadow > 30
    assert is_shadow[:, :32].sum() > 100 > 10 * is_shadow[:, 32:].sum()


def test_template_variations_change_symbol_and_keep_outline():
    scenes = [Scene(own_shape=0, seed=seed) for seed in range(16)]
    images = make_disc((255, 0, 0), "flat", symbol_color=(0, 255, 0)).render(scenes, 64, BLACK)
    symbol_areas, object_areas = (
        compute_channel_coverage(1, images),
        (images.amax(dim=1) > 100).float().mean(dim=(1, 2)),
    )
    assert symbol_areas.max() > 1.5 * symbol_areas.min()
    assert object_areas.max() < 1.02 * object_areas.min()


def test_layout_frequencies_match_probabilities():
    rng, ranges = random.Random(0), PlacementRanges(held=0.5, row=0, pile=0.2)
    counts = Counter(ranges.sample(rng).layout for _ in range(2000))
    assert counts == pytest.approx({"held": 1000, "pile": 400, "alone": 600}, abs=70)


@pytest.mark.parametrize(
    ("construct", "expected_pattern"),
    [
        (lambda: Placement("heap"), "'heap'"),
        (lambda: Placement(scale=0), r"scale.*\b0\b(?!\.\d)"),
        (lambda: PlacementRanges(held=0.7, pile=0.7), r"1\.5"),
    ],
)
def test_invalid_placement_error_names_value(construct, expected_pattern):
    with pytest.raises(ToughenError, match=expected_pattern):
        construct()
