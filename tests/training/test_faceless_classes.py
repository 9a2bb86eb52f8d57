import shutil

import drawn_images as drawn
import numpy as np
import onnxruntime
import pytest
from stand_ins import override_preset

import toughen


@pytest.fixture(scope="module", autouse=True)
def _reduce_view_count():
    with pytest.MonkeyPatch.context() as patch:
        override_preset(patch, "people", views_per_class=4)
        yield


@pytest.fixture(scope="module")
def images(portraits):
    rng = np.random.default_rng(0)
    return {
        "eileen": portraits["eileen"],
        "second": portraits["second"],
        "nobody": drawn.draw_scene(0, rng),
        "nobody again": drawn.draw_scene(0, rng),
        "stranger": portraits["third"],
        "unrelated": drawn.draw_texture(1, rng),
    }


def add_class(root, images, name):
    (root / "data" / name).mkdir(parents=True)
    images[name].save(root / "data" / name / "0.png")


@pytest.fixture(scope="module")
def root(images, tmp_path_factory):
    root = tmp_path_factory.mktemp("doorbell")
    for name in ("eileen", "nobody", "second"):
        add_class(root, images, name)
    toughen.train(root / "data", root / "run")
    return root


def predict_names(run, images):
    return [None if row["unknown"] else row["label"] for row in toughen.load(run).predict(images.values())]


def test_every_class_is_predicted_and_strangers_are_rejected(root, images):
    assert predict_names(root / "run", images) == ["eileen", "second", "nobody", "nobody", None, None]
    assert toughen.evaluate(root / "run", test=root / "data")["accepted"] == 1


def test_update_removes_and_adds_a_faceless_class(root, images, tmp_path):
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "data" / "nobody")
    toughen.train(tmp_path / "data", tmp_path / "run", update=True)
    assert predict_names(tmp_path / "run", images) == ["eileen", "second", None, None, None, None]
    add_class(tmp_path, images, "nobody")
    toughen.train(tmp_path / "data", tmp_path / "run", update=True)
    assert predict_names(tmp_path / "run", images) == ["eileen", "second", "nobody", "nobody", None, None]


def test_export_gives_the_same_decisions(root, images, tmp_path):
    classifier = toughen.load(root / "run")
    toughen.export(root / "run", tmp_path / "model.onnx")
    pixels = np.stack([classifier.preprocessing(image).numpy() for image in images.values()])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    labels, is_unknown = session.run(["label", "unknown"], {"images": pixels})
    assert [classifier.classes[label] for label in labels[:4]] == ["eileen", "second", "nobody", "nobody"]
    assert is_unknown.tolist() == [False] * 4 + [True] * 2


def test_people_task_without_any_face_is_refused(tmp_path):
    with pytest.raises(toughen.ToughenError, match="--task photos"):
        toughen.train(drawn.write_dataset(tmp_path / "data", drawn.draw_flag, 2, 1), tmp_path / "run", task="people")
