import json
import shutil
from pathlib import Path

import pytest
import skimage.data
from PIL import Image
from stand_ins import override_preset

import toughen
from toughen import Scene, SceneRanges
from toughen.core.downloads import ModelUnavailableError
from toughen.datasets.index import DatasetIndex
from toughen.faces.framing import estimate_framing
from toughen.faces.search import find_face
from toughen.imaging.decode import to_pillow
from toughen.models.backbones import dlib_resnet
from toughen.models.heads.person_head import DEFAULT_THRESHOLD
from toughen.preprocessing import NO_FACE, NO_FACE_FRAMED
from toughen.runtime.image_tensors import Preprocessing
from toughen.training.options import TrainOptions
from toughen.training.run_records import TrainingLog
from toughen.training.selection import face_evidence
from toughen.training.tasks import people
from toughen.training.tasks.task import TaskRequest

COFFEE = Image.fromarray(skimage.data.coffee())


@pytest.fixture(scope="module", autouse=True)
def _reduce_view_count():
    with pytest.MonkeyPatch.context() as patch:
        override_preset(patch, "people", views_per_class=12)
        yield


def write_images_by_class(root, **classes):
    for name, images in classes.items():
        (root / name).mkdir(parents=True)
        for index, image in enumerate(images):
            image.save(root / name / f"{index}.png")
    return root


def is_people_dataset(root):
    index = DatasetIndex.from_source(root, root / "out", with_meshes=False)
    return people.PeopleTask(TaskRequest(index, TrainOptions(), [], freeze=True)).matches_dataset()


@pytest.fixture(scope="module")
def family(portraits, tmp_path_factory):
    root = tmp_path_factory.mktemp("family")
    write_images_by_class(root / "data", eileen=[portraits["eileen"]], second=[portraits["second"]])
    toughen.train(root / "data", root / "run")
    return root


def test_defaults_recognize_a_masked_person_and_reject_a_stranger(family, portraits, face):
    classifier = toughen.load(family / "run")
    assert json.loads((family / "run" / "toughen.json").read_text())["settings"]["task"] == "people"
    scenes = [Scene(yaw=20, smile=1, zoom=0.8), *SceneRanges.none(mask=1.0, zoom=(0.8, 0.8)).sample(2, seed=1)]
    turned, *masked, stranger, cup = classifier.predict([*face.render(scenes, 200), portraits["third"], COFFEE])
    assert [row["label"] for row in (turned, *masked)] == ["eileen"] * 3
    assert [(row["unknown"], row["reason"]) for row in (turned, stranger, cup)] == [
        (False, None),
        (True, None),
        (True, "no face found"),
    ]


def test_every_face_has_a_row_and_a_box(family, portraits, shell, tmp_path):
    group = COFFEE.resize((900, 600))
    group.paste(portraits["second"], (30, 300))
    group.paste(portraits["eileen"], (600, 50))
    group.save(tmp_path / "a.png")
    COFFEE.save(tmp_path / "b.png")
    left, right, cup = json.loads(shell("predict", family / "run", tmp_path, "--every-face", "--json").out)
    assert [(row["label"], row["unknown"]) for row in (left, right)] == [("second", False), ("eileen", False)]
    assert right["box"] == pytest.approx([668, 110, 762, 216], abs=12)
    assert (Path(cup["path"]).name, cup["box"], cup["unknown"]) == ("b.png", None, True)
    assert "unknown (no face found)" in shell("predict", family / "run", tmp_path / "b.png").out


def test_an_update_adds_a_person(family, portraits, tmp_path):
    root = Path(shutil.copytree(family, tmp_path / "family"))
    write_images_by_class(root / "data", third=[portraits["third"]])
    (row,) = toughen.train(root / "data", root / "run", update=True).predict(portraits["third"].rotate(8))
    assert (row["label"], row["unknown"]) == ("third", False)


def test_expressions_of_one_person_are_not_taken_for_people(face, tmp_path):
    def render_images(**effect):
        return map(to_pillow, face.render([Scene(yaw, zoom=0.8, **effect) for yaw in (-10, 10)], 160))

    assert not is_people_dataset(
        write_images_by_class(tmp_path, smiling=render_images(smile=1), neutral=render_images())
    )


@pytest.mark.parametrize("are_models_cached", [False, True])
def test_images_without_faces_are_not_people(tmp_path, monkeypatch, are_models_cached):
    monkeypatch.setattr(face_evidence, "are_face_models_cached", lambda: are_models_cached)
    if not are_models_cached:
        monkeypatch.setattr(face_evidence, "detect_boxes", lambda *_: pytest.fail("The face models would be fetched."))
    assert not is_people_dataset(
        write_images_by_class(tmp_path, cup=[COFFEE], wall=[Image.fromarray(skimage.data.brick())])
    )


def test_unavailable_weights_raise_with_the_cause_and_the_fix(portraits, tmp_path, monkeypatch):
    def raise_unavailable(*_):
        raise ModelUnavailableError("Cannot download it.")

    monkeypatch.setattr(dlib_resnet, "read_weights", raise_unavailable)
    root = write_images_by_class(tmp_path, eileen=[portraits["eileen"]], second=[portraits["second"]])
    with pytest.raises(ModelUnavailableError, match=r"Cannot download it\..*--task photos"):
        is_people_dataset(root)


def test_crop_without_a_detected_face_uses_the_training_framing(portrait):
    crop = Image.open(portrait).crop((180, 78, 268, 172))
    framing = estimate_framing(
        [find_face(crop.point(lambda level, divisor=divisor: level // divisor), 150) for divisor in (1, 2, 3)],
        "aligned",
    )
    preprocessing = Preprocessing(150, "aligned", framing=json.loads(json.dumps(framing)))
    assert framing[2:5] == pytest.approx((44, 52, 112), abs=12)
    assert preprocessing.prepare(Image.new("RGB", crop.size)).warning == NO_FACE_FRAMED
    assert preprocessing.prepare(COFFEE).warning == NO_FACE
    assert estimate_framing([find_face(portrait, 150)] * 3, "aligned") is None


def test_images_of_one_session_do_not_set_the_threshold_too_low(portraits, tmp_path):
    scenes = [Scene(yaw, pitch, zoom=0.8) for yaw in (-30, 0, 30) for pitch in (-15, 15)]
    faces = {name: toughen.Face.from_photo(portraits[name], size=160) for name in ("eileen", "second")}
    renders = {name: map(to_pillow, face.render(scenes, 160)) for name, face in faces.items()}
    write_images_by_class(tmp_path / "data", **renders)
    default, lower = (
        toughen.train(tmp_path / "data", tmp_path / str(accept), "none", accept=accept).threshold
        for accept in (None, 0.7)
    )
    assert default == pytest.approx(DEFAULT_THRESHOLD)
    assert lower < default


def test_a_person_in_two_classes_is_reported(family, portraits, face, tmp_path):
    other_image = to_pillow(face.render(Scene(yaw=15, smile=1, zoom=0.8), 200)[0])
    write_images_by_class(tmp_path / "data", visitor=[other_image], **{name: [portraits[name]] for name in portraits})
    toughen.train(tmp_path / "data", tmp_path / "run", "none", task="people")
    (warning,) = TrainingLog.load(tmp_path / "run").warnings
    assert [name for name in (*portraits, "visitor") if name in warning] == ["eileen", "visitor"]
    assert TrainingLog.load(family / "run").warnings == []


@pytest.mark.parametrize("split", ["train", "val"])
def test_held_out_strangers_do_not_admit_other_strangers(real_data, tmp_path, split):
    directories = sorted((real_data / "celebrities/train").iterdir())
    for directory in directories[:90:30]:
        for index, path in enumerate(sorted(directory.iterdir())[:6]):
            target = tmp_path / "data" / (split if index else "train") / directory.name
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    shutil.copy(min(directories[99].iterdir()), target / "stranger.webp")
    COFFEE.save(target / "cup.png")
    default, lower = (
        toughen.train(tmp_path / "data", tmp_path / str(accept), "none", accept=accept) for accept in (None, 0.9)
    )
    strangers = [min(directory.iterdir()) for directory in directories[1:81:2]]
    assert sum(not row["unknown"] for row in default.predict(strangers)) <= 4
    assert lower.threshold <= default.threshold


def test_relatives_who_are_no_class_are_rejected_with_a_val_split(real_data, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(real_data / "relatives" / split, tmp_path / "data" / split)
    classifier = toughen.train(tmp_path / "data", tmp_path / "run", "none")
    rows = classifier.predict(real_data / "relatives/unknown-val")
    assert sum(not row["unknown"] for row in rows) <= 0.1 * len(rows)
