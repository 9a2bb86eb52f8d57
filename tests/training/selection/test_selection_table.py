"""The task that is selected for each kind of data set. Nothing is trained."""

import shutil

import drawn_images as drawn
import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageDraw, ImageFont, ImageOps
from samples import write_video

from toughen.datasets.index import DatasetIndex
from toughen.faces.search import find_face
from toughen.training.options import TrainOptions
from toughen.training.selection import face_evidence, template_evidence
from toughen.training.tasks.registry import select_task
from toughen.training.tasks.task import TaskRequest


def select(directory):
    index = DatasetIndex.from_source(directory, directory / "out", with_meshes=None)
    task, assumption = select_task(TaskRequest(index, TrainOptions(), [], freeze=True))
    return task.name, assumption


def copy_classes(source, destination, class_count, image_count):
    for directory in sorted(source.iterdir())[:class_count]:
        (destination / directory.name).mkdir(parents=True, exist_ok=True)
        for path in sorted(directory.iterdir())[:image_count]:
            shutil.copy(path, destination / directory.name)
    return destination


def write_classes(directory, images_by_class):
    for name, images in images_by_class.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(images):
            image.save(directory / name / f"added-{index}.jpg", quality=92)
    return directory


@pytest.mark.parametrize(
    ("draw_image", "image_count", "expected"),
    [
        (drawn.draw_cover, 1, "objects"),
        (drawn.draw_album_cover, 2, "objects"),
        (drawn.draw_logo, 1, "objects"),
        (drawn.draw_logo_on_black, 1, "objects"),
        (drawn.draw_transparent_logo, 3, "objects"),
        (drawn.draw_flag, 1, "objects"),
        (drawn.draw_playing_card, 1, "objects"),
        (drawn.draw_business_card, 1, "objects"),
        (drawn.draw_sign, 1, "objects"),
        (drawn.draw_product_shot, 1, "objects"),
        (drawn.draw_product_shot, 3, "objects"),
        (drawn.draw_product_on_black, 2, "objects"),
        (drawn.draw_scene, 1, "photos"),
        (drawn.draw_scene, 4, "photos"),
        (drawn.draw_texture, 1, "photos"),
        (drawn.draw_handwriting, 8, "photos"),
        (drawn.draw_document, 1, "photos"),
        (drawn.draw_document, 3, "photos"),
        (drawn.draw_chart, 2, "photos"),
        (drawn.draw_unlabeled_chart, 2, "photos"),
        (drawn.draw_chart, 3, "photos"),
        (drawn.draw_mri, 3, "photos"),
        (drawn.draw_inverted_mri, 2, "photos"),
        (drawn.draw_fundus, 2, "photos"),
        (drawn.draw_cell, 3, "photos"),
        (drawn.draw_fluorescent_cells, 2, "photos"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_drawn_dataset(tmp_path, draw_image, image_count, expected):
    assert select(drawn.write_dataset(tmp_path, draw_image, 3, image_count))[0] == expected


@pytest.mark.parametrize(
    ("source", "class_count", "image_count", "expected"),
    [
        ("covers/train", 8, 1, "objects"),
        ("products/train", 8, 1, "objects"),
        ("logos/train", 8, 1, "objects"),
        ("tiles/train", 8, 1, "objects"),
        ("signs/drawings", 8, 1, "objects"),
        ("groceries/catalogue", 4, 1, "objects"),
        ("scans/meshes", 2, 1, "objects"),
        ("masks/train", 8, 1, "people"),
        ("relatives/train", 4, 1, "people"),
        ("pointing04/train", 2, 1, "people"),
        ("yaleb/train", 5, 1, "people"),
        ("celebrities/train", 3, 8, "people"),
        ("masks/test", 4, 3, "people"),
        ("covers/test", 5, 3, "photos"),
        ("groceries/train", 5, 1, "photos"),
        ("groceries/train", 3, 5, "photos"),
        ("steel/train", 6, 10, "photos"),
        ("signs/val", 6, 7, "photos"),
        ("cifar10/train", 10, 20, "photos"),
    ],
)
def test_real_dataset(real_data, tmp_path, source, class_count, image_count, expected):
    assert select(copy_classes(real_data / source, tmp_path, class_count, image_count))[0] == expected


@pytest.fixture(scope="module")
def london(real_data):
    """A neutral and a smiling portrait of each of six people."""
    paths = sorted((real_data / "london" / "neutral").iterdir())[:6]
    return [[Image.open(real_data / "london" / kind / path.name) for kind in ("neutral", "smiling")] for path in paths]


def cover_face(image, top_fraction, bottom_fraction, color):
    left, top, right, bottom = find_face(image, 150).box
    image, height = image.copy(), bottom - top
    box = left, top + top_fraction * height, right, top + bottom_fraction * height
    ImageDraw.Draw(image).rounded_rectangle(box, 20, color)
    return image


def add_text(image, text, size):
    image = image.copy()
    position = image.width / 2, image.height - size
    ImageDraw.Draw(image).text(position, text, "darkred", ImageFont.load_default(size), anchor="mm")
    return image


def test_occluders_on_one_person_are_photos(london, tmp_path):
    neutral, smiling = london[0]
    images_by_class = {
        "bare": [neutral],
        "sunglasses": [cover_face(smiling, 0.17, 0.42, "#111")],
        "scarf": [cover_face(smiling, 0.55, 1.2, "#a22")],
    }
    task_name, assumption = select(write_classes(tmp_path, images_by_class))
    assert task_name == "photos"
    assert "--task people" in assumption


@pytest.mark.parametrize("image_count", [1, 4])
def test_mask_and_no_mask_are_photos(real_data, tmp_path, image_count):
    people = sorted((real_data / "masks" / "train").iterdir())[:image_count]
    images_by_class = {
        name: [Image.open(min((real_data / "masks" / split / person.name).iterdir())) for person in people]
        for name, split in (("bare", "train"), ("mask", "test"))
    }
    assert select(write_classes(tmp_path, images_by_class))[0] == "photos"


def test_expressions_of_several_people_are_photos(london, tmp_path):
    neutral, smiling = zip(*london[:4], strict=True)
    assert select(write_classes(tmp_path, {"neutral": neutral, "smiling": smiling}))[0] == "photos"


def test_one_portrait_a_class_states_the_assumption(london, tmp_path):
    images_by_class = {str(index): portraits[:1] for index, portraits in enumerate(london[:4])}
    task_name, assumption = select(write_classes(tmp_path, images_by_class | {"duplicate": london[0][1:]}))
    assert task_name == "people"
    assert "--task photos" in assumption


@pytest.mark.parametrize(("text_size", "expected"), [(20, "people"), (70, "objects")])
def test_portraits_with_a_caption_are_people_and_with_a_title_are_covers(london, tmp_path, text_size, expected):
    images_by_class = {
        name: [add_text(ImageOps.fit(portraits[0], (480, 675)), name.upper(), text_size)]
        for name, portraits in zip(drawn.WORDS, london[:3], strict=False)
    }
    assert select(write_classes(tmp_path, images_by_class))[0] == expected


@pytest.mark.parametrize(("person_count", "image_count"), [(3, 1), (3, 2), (1, 2)])
def test_people_and_a_class_without_faces_are_people(london, tmp_path, person_count, image_count):
    images_by_class = {str(index): portraits[:image_count] for index, portraits in enumerate(london[:person_count])}
    rooms = [drawn.draw_scene(0, np.random.default_rng(seed)) for seed in range(image_count)]
    assert select(write_classes(tmp_path, images_by_class | {"nobody": rooms}))[0] == "people"


@pytest.mark.parametrize("stray_kind", ["stranger", "other class", "logo", "corrupt"])
@pytest.mark.parametrize("image_count", [1, 2])
def test_one_file_does_not_change_people(london, tmp_path, stray_kind, image_count):
    write_classes(tmp_path, {name: london[index][:image_count] for index, name in enumerate("ab")})
    stray_images = {"stranger": london[5][0], "other class": london[1][1], "logo": drawn.draw_logo(0, None)}
    if stray_kind in stray_images:
        stray_images[stray_kind].save(tmp_path / "a" / "stray.jpg")
    else:
        (tmp_path / "a" / "stray.jpg").write_bytes(b"not an image")
    assert select(tmp_path)[0] == "people"


@pytest.mark.parametrize(
    ("draw_image", "image_count", "expected"),
    [(drawn.draw_scene, 2, "photos"), (drawn.draw_mri, 2, "photos"), (drawn.draw_product_shot, 1, "objects")],
)
@pytest.mark.parametrize("stray_kind", ["portrait", "document"])
def test_one_file_does_not_change_other_tasks(tmp_path, draw_image, image_count, expected, stray_kind):
    drawn.write_dataset(tmp_path, draw_image, 2, image_count)
    stray_images = {
        "portrait": Image.fromarray(skimage.data.astronaut()),
        "document": drawn.draw_document(0, np.random.default_rng(0)),
    }
    stray_images[stray_kind].save(tmp_path / "class-0" / "stray.png")
    assert select(tmp_path)[0] == expected


@pytest.mark.parametrize(
    ("draw_train_image", "draw_val_image", "expected"),
    [
        (drawn.draw_product_on_black, drawn.draw_scene, "objects"),
        (drawn.draw_product_shot, drawn.draw_product_shot, "photos"),
    ],
)
def test_val_images_decide_for_many_isolated_objects(tmp_path, draw_train_image, draw_val_image, expected):
    drawn.write_dataset(tmp_path / "train", draw_train_image, 3, 4)
    drawn.write_dataset(tmp_path / "val", draw_val_image, 3, 2)
    assert select(tmp_path)[0] == expected


def test_one_logo_does_not_make_photos_objects(tmp_path):
    drawn.write_dataset(tmp_path, drawn.draw_scene, 2, 1)
    drawn.draw_logo(0, None).save(tmp_path / "class-0" / "stray.png")
    assert select(tmp_path)[0] == "photos"


def write_still_video(path, image, frame_count=32):
    return write_video(path, [np.asarray(image.convert("RGB").resize((320, 240)))] * frame_count)


@pytest.mark.parametrize(
    ("draw_image", "expected"), [(drawn.draw_product_shot, "objects"), (drawn.draw_scene, "photos")]
)
def test_one_video_does_not_change_the_task(tmp_path, draw_image, expected):
    drawn.write_dataset(tmp_path, draw_image, 2, 1)
    draw_frame = drawn.draw_scene if expected == "objects" else drawn.draw_product_shot
    for label in range(2 if expected == "objects" else 1):
        write_still_video(tmp_path / f"class-{label}" / "clip.mp4", draw_frame(label, np.random.default_rng(9)))
    assert select(tmp_path)[0] == expected


def test_videos_of_scenes_with_print_are_photos(tmp_path):
    for label, word in enumerate(drawn.WORDS[:3]):
        scene = drawn.draw_scene(label, np.random.default_rng(label), (320, 240))
        write_still_video(tmp_path / word / "clip.mp4", add_text(scene, word.upper(), 40), frame_count=4)
    assert select(tmp_path)[0] == "photos"


def test_one_video_of_each_person_states_the_assumption(london, tmp_path):
    for index, portraits in enumerate(london[:2]):
        frames = [np.asarray(portraits[0].resize((320, 320)))] * 8
        frames[4] = np.zeros_like(frames[4])  # The middle frame has no face.
        write_video(tmp_path / str(index) / "clip.mp4", frames)
    assert select(tmp_path) == ("people", face_evidence.PEOPLE_ASSUMPTION)


def test_a_misfiled_video_does_not_make_a_person_a_faceless_class(london, tmp_path):
    write_classes(tmp_path, {name: london[index] for index, name in enumerate("ab")})
    write_still_video(tmp_path / "a" / "clip.mp4", drawn.draw_scene(0, np.random.default_rng(0)))
    index = DatasetIndex.from_source(tmp_path, tmp_path / "out", with_meshes=None)
    assert face_evidence.find_faceless_classes(index, is_pre_cropped=False) == ()
    assert select(tmp_path)[0] == "people"


def test_cost_does_not_grow_with_the_dataset(tmp_path, monkeypatch):
    drawn.draw_scene(0, np.random.default_rng(0), (96, 96)).save(image_path := tmp_path / "image.png")
    for label in range(100):
        (tmp_path / "data" / str(label)).mkdir(parents=True)
        for index in range(13):
            (tmp_path / "data" / str(label) / f"{index}.png").hardlink_to(image_path)
    paths = []
    for module, name in ((face_evidence, "open_image"), (template_evidence, "has_plain_background")):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda path, *args, call=function: paths.append(path) or call(path, *args))
    assert select(tmp_path / "data")[0] == "photos"
    assert 0 < len(paths) < 100
