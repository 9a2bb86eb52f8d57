import json
import pickle
from dataclasses import fields, replace

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

from toughen import Cuboid, Face, Light, NoFaceError, Scene, SceneRanges, ToughenError, Worn
from toughen.faces import landmark_indices
from toughen.faces.search import find_face
from toughen.render.camera import measure_brightness
from toughen.render.scene import Hand
from toughen.render.subject import SceneAssets
from toughen.runtime.image_tensors import Preprocessing

VALUE_BY_SCENE_FIELD = {
    **dict.fromkeys(("shine", "makeup", "age", "smile", "open_mouth", "closed_eyes", "flash", "unlight"), 1),
    **dict.fromkeys(("glasses", "sunglasses", "mask", "scarf", "cap"), Worn()),
    "hand": Hand(),
    **dict.fromkeys(("yaw", "pitch", "roll", "jpeg"), 20),
    **dict.fromkeys(("ambient", "exposure", "saturation", "resolution", "zoom", "own_shape", "contrast"), 0.5),
    **dict.fromkeys(("noise", "blur", "motion_blur"), 0.02),
    **dict.fromkeys(("haze", "auto_gain"), 0.5),
    "tint": (1.2, 1, 0.8),
    "shift": (0.1, 0),
    "lights": (Light(),),
    "cuboid": Cuboid(),
    "surroundings": 1,
    "blend": 0.5,
    "gamma": 1.8,
    "seed": 1,
}


def compute_mean_absolute_error(a, b):
    return (a.float() - b.float()).abs().mean().item()


@pytest.mark.parametrize("crop", ["face", "none"])
def test_default_scene_reproduces_source_image(portrait, crop):
    image = Image.open(portrait).crop((100, 10, 350, 300))
    rendered = Face.from_photo(image, crop).render(Scene(), 120)[0]
    assert compute_mean_absolute_error(rendered, Preprocessing(120, crop)(image)) < 3


@pytest.mark.parametrize("name", [field.name for field in fields(Scene) if field.name != "placement"])
def test_every_scene_field_changes_the_render(face, name):
    other_face = replace(face, texture=face.texture.T.copy(), _texture_by_size={})
    # `seed` needs noise to have an effect, and `auto_gain` needs an exposure to correct.
    base_scene = Scene(yaw=10, noise=0.01 if name == "seed" else 0, exposure=-2 if name == "auto_gain" else 0)
    baseline, changed = face.render(
        [base_scene, replace(base_scene, **{name: VALUE_BY_SCENE_FIELD[name]})], donor=other_face, twin=other_face
    )
    assert (baseline.int() - changed.int()).abs().max() > 5


@pytest.mark.parametrize(("yaw", "pitch"), [(30, 0), (-30, 0), (0, 20), (0, -20)])
def test_estimated_pose_matches_requested_rotation(face, yaw, pitch):
    estimated_pose = Face.from_photo(face.render(Scene(yaw=yaw, pitch=pitch, zoom=0.8), 256)[0]).pose
    assert np.subtract(estimated_pose, face.pose) == pytest.approx((yaw, pitch), abs=9)


def test_side_facing_the_light_is_brighter(face):
    image = face.render(Scene(lights=(Light((3, 0, -1), shadows=True),), ambient=0.14, unlight=1))[0].float()
    assert image[:, 50:90, 70:90].mean() > 2 * image[:, 50:90, 30:50].mean()


def test_unlight_removes_side_lighting_of_source_image(face):
    side_lit_image = face.render(Scene(lights=(Light((3, 0, -2)),), ambient=0.39, unlight=1, zoom=0.8), 256)[0]
    original, delighted = Face.from_photo(side_lit_image).render([Scene(), Scene(unlight=1)]).float()

    def compute_asymmetry(image):
        return abs(image[:, 55:80, 70:88].mean() - image[:, 55:80, 32:50].mean())

    assert compute_asymmetry(delighted) < compute_asymmetry(original) / 2


def test_occluded_skin_is_filled_with_mirrored_texture(face):
    rotated_face = Face.from_photo(face.render(Scene(yaw=45, zoom=0.8), 256)[0])
    assert rotated_face.head.occlusion[landmark_indices.RIGHT_SIDE] == 1
    assert rotated_face.head.occlusion[landmark_indices.LEFT_SIDE] == 0
    # Set the texture beyond the far cheek to opaque black.
    texture = rotated_face.texture.copy()
    cheek_column = int(rotated_face.uv[: landmark_indices.LANDMARK_COUNT, 0].max() * len(texture))
    texture[:, cheek_column - 12 :] = np.int32(-(2**24))
    filled = replace(rotated_face, texture=texture)
    unfilled = replace(filled, head=rotated_face.head._replace(occlusion=np.zeros_like(rotated_face.head.occlusion)))
    far_cheek, frontal_scene = np.s_[0, 0, 60:80, 84:96], Scene(yaw=-rotated_face.pose[0])
    assert unfilled.render(frontal_scene)[far_cheek].min() < 30
    assert filled.render(frontal_scene)[far_cheek].min() > 100


@pytest.mark.parametrize("crop", ["face", "none"])
def test_mesh_covers_every_pixel_in_any_pose(portrait, crop):
    face = Face.from_photo(portrait, crop, size=64)
    white_face = replace(face, texture=np.full_like(face.texture, -1))
    scenes = SceneRanges.none(yaw=(-90, 90), pitch=(-60, 60), roll=(-30, 30), zoom=(0.6, 1.2), open_mouth=(0, 0))
    assert white_face.render(scenes.sample(100, seed=0), 64).min() == 255


def test_paper_scenes_stay_in_bounds_and_are_distinct(face):
    scenes = SceneRanges.paper().sample(250, seed=0)
    for scene in scenes:
        assert abs(scene.yaw) <= 25
        assert -25 <= scene.pitch <= 10
        assert scene.cuboid is not None
        assert scene.own_shape == 0
    images = face.render(scenes)
    assert (images.shape, images.dtype) == ((250, 3, 120, 120), torch.uint8)
    assert len({image.numpy().tobytes() for image in images}) == 250


def test_scenes_and_faces_round_trip_through_json_and_pickle(face):
    scenes = SceneRanges().sample(80, seed=3)
    restored_scenes = [
        Scene.from_dict(values) for values in json.loads(json.dumps([scene.to_dict() for scene in scenes]))
    ]
    assert restored_scenes == scenes == SceneRanges().sample(80, seed=3)
    assert torch.equal(pickle.loads(pickle.dumps(face)).render(restored_scenes, 48), face.render(scenes, 48))


@pytest.mark.parametrize(
    ("cls", "field_name", "value"),
    [(Scene, "yaw", float("nan")), (SceneRanges, "yaw", (5, -5)), (SceneRanges, "mask", 2)],
)
def test_invalid_value_raises_error_that_names_field_and_value(cls, field_name, value):
    with pytest.raises(ToughenError, match=field_name) as error:
        cls(**{field_name: value})
    assert str(value) in str(error.value)


def test_largest_face_is_selected_and_face_count_is_logged(portrait, caplog):
    head_image, group_image = Image.open(portrait).crop((130, 20, 330, 220)), Image.new("RGB", (600, 340), "gray")
    group_image.paste(head_image, (20, 60))
    group_image.paste(head_image.resize((320, 320)), (260, 10))
    assert find_face(group_image, 120).points[:, 0].min() > 300
    Face.from_photo(group_image)
    assert "2 faces" in caplog.text


@pytest.mark.parametrize("name", ["coffee", "chelsea", "rocket", "brick", "coins", "page", "moon"])
def test_image_without_face_raises_no_face_error(name):
    with pytest.raises(NoFaceError):
        Face.from_photo(Image.fromarray(getattr(skimage.data, name)()))


@pytest.mark.parametrize("brightness_divisor", [1, 3])
def test_random_scenes_preserve_source_brightness(portrait, brightness_divisor):
    face = Face.from_photo(Image.open(portrait).point(lambda level: level // brightness_divisor), size=48)
    source_brightness, *render_brightnesses = (
        measure_brightness(image) for image in face.render([Scene(), *SceneRanges().sample(200, seed=0)], 48).numpy()
    )
    low, high = np.percentile(render_brightnesses, [3, 97]) / source_brightness
    assert 0.55 < low < high < 1.4


def test_aligned_render_matches_aligned_crop(portrait):
    preprocessing = Preprocessing(150, "aligned")
    rendered = Face.fit_file(str(portrait), preprocessing).render_sample(Scene(), preprocessing, SceneAssets())
    assert compute_mean_absolute_error(rendered, preprocessing(portrait)) < 4
