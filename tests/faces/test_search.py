from unittest import mock

import numpy as np
import pytest
import skimage.data
import skimage.transform
from PIL import Image

from toughen import Scene, SceneRanges, Worn
from toughen.datasets.scanning import list_images
from toughen.faces import litert_models
from toughen.faces.alignment import compute_aligned_frame, compute_five_point_frame
from toughen.faces.detector import has_face_candidate
from toughen.faces.landmarks import fit_occluded_face
from toughen.faces.search import find_face, find_faces, has_distant_face
from toughen.imaging.crop import Frame
from toughen.imaging.decode import to_pillow

# The center (x, y) of the face in the `portrait` fixture.
FACE_CENTER = np.array([224, 122])
ORIENTATION_TAG = 0x0112


def find_aligned_frame(image):
    return compute_aligned_frame(find_face(image, 150).points)


def test_occluded_face_is_located_like_the_unoccluded_face(face):
    scenes = SceneRanges.none(mask=0.7, scarf=1.0, yaw=(-25, 25), zoom=(0.8, 0.8)).sample(12, seed=0)
    for scene in scenes:
        occluded, unoccluded = map(find_aligned_frame, face.render([scene, Scene(scene.yaw, zoom=0.8)], 160))
        assert (occluded.x, occluded.y) == pytest.approx((unoccluded.x, unoccluded.y), abs=8)


def test_occluded_fit_accepts_masked_face_and_rejects_cup(face):
    masked_image = to_pillow(face.render(Scene(mask=Worn((0, 0, 0.1), variant=3), zoom=0.8), 160)[0])
    assert fit_occluded_face(masked_image, Frame(80, 88, 95, 95))
    assert not fit_occluded_face(Image.fromarray(skimage.data.coffee()), Frame(290, 150, 240, 240))


def test_portrait_takes_one_run_of_each_model_and_matches_the_full_search(portrait):
    image = Image.open(portrait).crop((80, 0, 380, 300))
    with (
        mock.patch("toughen.faces.detector.run_model", wraps=litert_models.run_model) as detector,
        mock.patch("toughen.faces.landmarks.run_model", wraps=litert_models.run_model) as landmark_model,
    ):
        points = find_face(image, 150).points
    assert (detector.call_count, landmark_model.call_count) == (1, 1)
    assert np.abs(points - find_face(image, 150, quick=False).points).mean() < 1


def test_distant_face_beside_a_portrait_is_detected(portrait):
    image = Image.open(portrait).crop((130, 0, 430, 300)).resize((900, 900))
    assert not has_distant_face(image)
    image.paste(Image.open(portrait).crop((130, 20, 330, 240)), (650, 600))
    assert has_distant_face(image)
    assert find_face(image, 150).box[0] < 200


def test_underexposed_face_is_found(portrait):
    detected_face = find_face(Image.open(portrait).point(lambda level: level // 16), 150)
    assert detected_face.points[:, :2].mean(axis=0) == pytest.approx(FACE_CENTER, abs=8)


def test_boxes_in_large_rotated_image_use_upright_coordinates(portrait, tmp_path):
    image = Image.fromarray(skimage.data.coffee()).resize((4000, 3000))
    head = Image.open(portrait).crop((100, 0, 356, 256))
    placements = [(300, 2200, 0.5), (1200, 300, 3), (3300, 900, 1)]
    for x, y, scale in placements:
        head_size = round(256 * scale)
        image.paste(head.resize((head_size, head_size)), (x, y))
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "group.jpg", exif=exif)
    boxes = np.array([detected_face.box for detected_face in find_faces(tmp_path / "group.jpg")])
    assert len(boxes) == len(placements)
    for box, (x, y, scale) in zip(boxes, placements, strict=True):
        assert (box[:2] + box[2:]) / 2 == pytest.approx((FACE_CENTER - (100, 0)) * scale + (x, y), abs=10 * scale)
        assert box[2] - box[0] == pytest.approx(94 * scale, rel=0.15)


@pytest.mark.parametrize("angle", [90, 180, 270])
def test_every_face_of_a_rotated_group_is_found_with_its_rotation(portrait, angle):
    group = Image.fromarray(skimage.data.coffee()).resize((1000, 600))
    for index in range(4):
        group.paste(Image.open(portrait).crop((130, 20, 330, 240)), (20 + 240 * index, 90 * index))
    frames = [compute_aligned_frame(face.points) for face in find_faces(group.rotate(angle, expand=True))]
    assert len(frames) == 4
    assert all(np.cos(frame.angle + np.radians(angle)) > 0.95 for frame in frames)


def test_five_point_frame_maps_the_keypoints_to_the_template(portrait):
    points = find_face(Image.open(portrait).rotate(20), 112).points
    keypoints = [points[[33, 133]].mean(axis=0), points[[362, 263]].mean(axis=0), *points[[4, 61, 291]]]
    template = np.array([[38.29, 51.7], [73.53, 51.5], [56.03, 71.74], [41.55, 92.37], [70.73, 92.2]]) + 0.5
    expected = skimage.transform.estimate_transform("similarity", np.array(keypoints)[:, :2], template).params[:2]
    assert compute_five_point_frame(points).compute_image_to_crop(112, 112) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["coffee", "brick"])
def test_image_without_face_has_no_detection_or_candidate(name):
    image = Image.fromarray(getattr(skimage.data, name)())
    assert find_faces(image) == []
    assert has_face_candidate(image) is False


def test_portrait_has_face_candidate(portrait):
    assert has_face_candidate(Image.open(portrait)) is True


def test_aligned_frame_size_scales_with_square_root_of_yaw_cosine(face):
    frontal, rotated = map(find_aligned_frame, face.render([Scene(), Scene(yaw=40)], 200))
    assert rotated.width == pytest.approx(frontal.width * np.cos(np.radians(40)) ** 0.5, rel=0.07)


def test_detection_rate_on_real_masked_faces(real_data):
    assert np.mean([find_face(path, 150) is not None for path in list_images(real_data / "masks/test")]) >= 0.97
