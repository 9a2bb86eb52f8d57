"""Scenes with many objects, checked against their own pixels."""

import random

import numpy as np
import pytest
import trimesh
from PIL import Image, ImageDraw

from toughen.render.composition.sprites import MIN_VISIBLE_FRACTION, Pose, render_sprite
from toughen.render.cutouts.cutout import Cutout, SceneConstraints
from toughen.render.cutouts.distractors import build_distractor
from toughen.render.lighting import Lighting
from toughen.render.meshes.mesh import Mesh
from toughen.render.scene_ranges import SceneRanges
from toughen.synthesis.detection_scenes import DetectionSceneConfig, DetectionSceneGenerator

SETTING_WEIGHTS = {"shelf": (1, 0, 0), "table": (0, 1, 0), "wall": (0, 0, 1)}


def make_cutout(color, shape):
    """Return a ring, so that what lies behind it shows through its hole."""
    image = Image.new("RGBA", (70, 100), (*color, 0))
    ImageDraw.Draw(image).ellipse((0, 0, 69, 99), outline=(*color, 255), width=22)
    return Cutout(image, shape, constraints=SceneConstraints(is_logo=False))


def make_mesh(color, directory):
    cone = trimesh.creation.cone(1, 2)
    cone.visual.vertex_colors = (*color, 255)
    cone.export(directory / "cone.ply")
    return Mesh.from_file(directory / "cone.ply")


@pytest.mark.parametrize("setting", SETTING_WEIGHTS)
@pytest.mark.parametrize("shape", ["card", "round", "scan"])
def test_masks_and_boxes_cover_exactly_the_pixels_that_depend_on_the_object(setting, shape, tmp_path):
    config = DetectionSceneConfig(
        160, SETTING_WEIGHTS[setting], distractor_fraction=0, empty_probability=0, camera=SceneRanges.none()
    )
    occluder = make_cutout((0, 200, 0), "boxy")
    generators = [
        DetectionSceneGenerator(
            [make_mesh(color, tmp_path) if shape == "scan" else make_cutout(color, shape), occluder], [0, 1], config
        )
        for color in ((255, 0, 0), (0, 0, 255))
    ]
    instance_count = 0
    for seed in range(4):
        scene, recolored_scene = (generator.render(seed) for generator in generators)
        difference = np.abs(scene.pixels[0].astype(int) - recolored_scene.pixels[0])
        class_mask = np.isin(scene.instance_map, 1 + np.flatnonzero(scene.labels == 0))
        # An object covers at most half of a pixel outside its mask, and its brightness gain is at most 1.3.
        # The exception is a pixel in which the antialiased edges of several instances add up.
        assert (difference[~class_mask] > 0.5 * 1.3 * 255 + 1).sum() <= 0.005 * class_mask.sum()
        assert (difference[class_mask] > 20).sum() >= 0.99 * class_mask.sum()
        for number, box in enumerate(scene.boxes.tolist(), 1):
            rows, columns = np.nonzero(scene.instance_map == number)
            assert box == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert scene.setting == setting
        assert scene.instance_map.max() == len(scene.labels) == len(scene.boxes)
        assert (scene.visible_fractions >= MIN_VISIBLE_FRACTION).all()
        instance_count += (scene.labels == 0).sum()
    assert instance_count >= 6


def test_scenes_have_small_large_and_occluded_objects_of_every_class():
    objects = [make_cutout((200, 40 * index, 0), "card") for index in range(4)]
    generator = DetectionSceneGenerator(objects, [0, 0, 0, 1], DetectionSceneConfig(256, (0, 0, 1)))
    scenes = [generator.render(seed) for seed in range(30)]
    boxes = np.concatenate([scene.boxes for scene in scenes])
    sizes = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    assert np.percentile(sizes, 10) < 24
    assert sizes.max() > 0.6 * 256
    assert (np.concatenate([scene.visible_fractions for scene in scenes]) < 0.8).mean() > 0.1
    assert np.concatenate([scene.labels for scene in scenes]).mean() == pytest.approx(0.5, abs=0.12)
    assert np.array_equal(generator.render(3).pixels, scenes[3].pixels)


def test_distractors_are_unlabeled_solids_in_the_colors_of_a_class():
    source = make_cutout((250, 200, 0), "round")
    distractors = [build_distractor(source, seed) for seed in range(8)]
    assert {distractor.shape for distractor in distractors} == {"round", "scan"}
    for distractor in distractors:
        sprite = render_sprite(distractor, Pose(48), Lighting(), 0, random.Random(0))
        assert np.abs(np.median(sprite.colors[:, sprite.coverage > 0.99], axis=1) - (250, 200, 0)).max() < 10
    config = DetectionSceneConfig(96, (1, 0, 0), empty_probability=1, camera=SceneRanges.none())
    scene = DetectionSceneGenerator([source], [0], config).render(0)
    assert scene.boxes.shape == (0, 4)
    assert (scene.pixels[0].astype(int) - scene.pixels[2] > 150).mean() > 0.1
