"""A misfiled or faceless held-out photo must not admit strangers, whichever command sets the threshold."""

import shutil

import pytest
import skimage.data
from PIL import Image

import toughen
from toughen.preprocessing import NO_FACE

PERSON_COUNT, IMAGES_PER_PERSON = 3, 5


@pytest.fixture(scope="module")
def people(real_data):
    """The image paths of 100 people, as one sorted list for each person."""
    return [sorted(directory.iterdir()) for directory in sorted((real_data / "celebrities" / "train").iterdir())]


def copy_images(people, directory, start_index):
    for label, paths in enumerate(people[:PERSON_COUNT]):
        (directory / str(label)).mkdir(parents=True)
        for path in paths[start_index : start_index + IMAGES_PER_PERSON]:
            shutil.copy(path, directory / str(label))
    return directory


@pytest.fixture(scope="module")
def clean_root(people, tmp_path_factory):
    """A directory with `data/train`, the `run` that was trained on it, and other images of its people in `val`."""
    root = tmp_path_factory.mktemp("people")
    copy_images(people, root / "data" / "train", 0)
    copy_images(people, root / "val", IMAGES_PER_PERSON)
    toughen.train(root / "data", root / "run", "none")
    return root


@pytest.fixture
def root(clean_root, tmp_path):
    return shutil.copytree(clean_root, tmp_path / "copy")


def require_few_errors(run, people):
    classifier = toughen.load(run)
    strangers = classifier.predict([paths[0] for paths in people[10:50]])
    known = classifier.predict([path for paths in people[:PERSON_COUNT] for path in paths[-4:]])
    assert sum(not row["unknown"] for row in strangers) <= 4
    assert sum(row["unknown"] for row in known) <= 3


def test_stranger_in_the_val_split(root, people, caplog):
    shutil.copy(people[-1][0], root / "val" / "0" / "stranger.webp")
    shutil.move(root / "val", root / "data")
    toughen.train(root / "data", root / "new-run", "none")
    assert "stranger.webp" in caplog.text
    require_few_errors(root / "new-run", people)


def test_stranger_and_photo_without_a_face_in_calibrate_val(root, people, caplog):
    Image.fromarray(skimage.data.coffee()).save(root / "val" / "0" / "cup.png")
    threshold = toughen.calibrate(root / "run", val=root / "val")["threshold"]
    assert NO_FACE in caplog.text
    require_few_errors(root / "run", people)
    shutil.copy(people[-1][0], root / "val" / "0" / "stranger.webp")
    assert toughen.calibrate(root / "run", val=root / "val")["threshold"] == pytest.approx(threshold, abs=0.02)


def test_misfiled_training_photo_and_lower_rates(root, people):
    shutil.copy(people[-1][0], root / "data" / "train" / "0" / "stranger.webp")
    thresholds = [toughen.train(root / "data", root / "run", update=True).threshold]
    require_few_errors(root / "run", people)
    thresholds += [toughen.calibrate(root / "run", accept)["threshold"] for accept in (0.95, 0.9, 0.7)]
    assert thresholds == sorted(thresholds, reverse=True)
    assert thresholds[0] == thresholds[1] > thresholds[-1]
