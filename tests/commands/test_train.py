import shutil

import pytest
import torch
from PIL import Image
from samples import COLORS, FAST_OPTIONS, read_results, write_classes, write_images
from torch.utils.data import DataLoader, TensorDataset

import toughen
from toughen import ToughenError
from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import list_splits
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.config import AUGMENT_NAMES, RENDERERS, Augmentation
from toughen.synthesis.pipeline import SynthesisPipeline


@pytest.mark.parametrize("augment", sorted(set(AUGMENT_NAMES) - set(RENDERERS)))
def test_every_augmentation_learns(data, tmp_path, augment):
    toughen.train(data, tmp_path, augment, **FAST_OPTIONS)
    assert read_results(tmp_path)["accuracy"] > 0.9


@pytest.mark.parametrize(("augment", "crop"), [("faces", "face"), ("faces-paper", "none")])
def test_faces_train_and_an_image_without_one_is_kept_and_listed(portrait, tmp_path, augment, crop):
    for name, mode in (("color", "RGB"), ("grey", "L")):
        (tmp_path / "data" / "train" / name).mkdir(parents=True)
        Image.open(portrait).convert(mode).save(tmp_path / "data" / "train" / name / "face.png")
    write_images(tmp_path / "data" / "train" / "grey", (90, 90, 90), 1)
    write_images(tmp_path / "data" / "test" / "grey", (90, 90, 90), 2, seed=1)
    toughen.train(tmp_path / "data", tmp_path / "run", augment, crop=crop, **FAST_OPTIONS | {"steps": 3})
    metrics = read_results(tmp_path / "run")
    assert (metrics["settings"]["training_images"], metrics["count"]) == (3, 2)
    assert "train/grey/000.png" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(("crop", "shifted"), [("face", False), ("none", True)])
def test_renders_are_shifted_only_where_the_images_are_not_aligned(portrait, tmp_path, crop, shifted):
    (tmp_path / "ada").mkdir()
    shutil.copy(portrait, tmp_path / "ada")
    images = ImageSet.read(
        list_splits(tmp_path)["train"], Preprocessing(32, crop), "Reading", fit_subject=toughen.Face.fit_file
    )
    (origin,) = SynthesisPipeline(images, Augmentation.parse("faces"))(torch.arange(1)).origins
    assert ("flip" in origin, "shift" in origin) == (True, shifted)


def test_without_a_test_split_a_fifth_is_held_out_and_no_copy_leaks(tmp_path):
    root = write_classes(tmp_path / "data", 10)
    shutil.copytree(root / "red", root / "red" / "copies")
    toughen.train(root, tmp_path / "run", **FAST_OPTIONS)
    # Two images of each class, and the copies of the red ones.
    assert (read_results(tmp_path / "run")["count"], read_results(tmp_path / "run")["settings"]["training_images"]) == (
        8,
        32,
    )
    assert not read_results(tmp_path / "run")["remarks"]


def test_uneven_classes_mixed_sizes_and_a_class_of_one(tmp_path):
    for (name, color), count, size in zip(COLORS.items(), (80, 4, 1), (16, 40, 300), strict=True):
        write_images(tmp_path / "data" / name, color, count, image_size=size)
    Image.new("RGB", (90, 7), COLORS["blue"]).save(tmp_path / "data" / "blue" / "wide.jpg")
    classifier = toughen.train(tmp_path / "data", tmp_path / "run", "rfc", **FAST_OPTIONS | {"steps": 100})
    for name in COLORS:
        assert {row["label"] for row in classifier.predict(tmp_path / "data" / name)} == {name}
    assert classifier.threshold is not None
    assert "'red'" in read_results(tmp_path / "run")["verdict"]


def test_one_image_per_class_trains_and_says_that_it_was_not_tested(tmp_path):
    toughen.train(write_classes(tmp_path / "data", 1), tmp_path / "run", **FAST_OPTIONS)
    assert "not tested" in read_results(tmp_path / "run")["verdict"]


def test_bad_files_are_named_counted_and_change_no_weight(data, run, tmp_path, caplog):
    root = shutil.copytree(data, tmp_path / "data")
    (root / "train" / "red" / "empty.jpg").touch()
    (root / "train" / "red" / ".DS_Store").write_text("clutter")
    (root / "train" / "blue" / "cut.png").write_bytes((root / "train" / "blue" / "000.png").read_bytes()[:200])
    (root / "train" / "blue" / "gone.png").symlink_to(tmp_path / "nowhere")
    shutil.copy(root / "train" / "red" / "000.png", root / "test" / "red" / "twin.png")
    toughen.train(root, tmp_path / "run", "rfc+apr", **FAST_OPTIONS)

    assert (tmp_path / "run" / "weights.safetensors").read_bytes() == (run / "weights.safetensors").read_bytes()
    assert "3 of 39 files" in caplog.text
    for name in ("empty.jpg", "cut.png", "gone.png", "twin.png"):
        assert name in caplog.text
        assert name in (tmp_path / "run" / "report.html").read_text()


def test_a_table_trains_as_the_directory_does(data, run, tmp_path):
    rows = [f"{path};{path.parent.name};{path.parent.parent.name}\r\n" for path in data.rglob("*.png")]
    (tmp_path / "labels.csv").write_text("path;class;split\r\n" + "".join(rows), encoding="utf-8-sig")
    toughen.train(tmp_path / "labels.csv", tmp_path / "run", "rfc+apr", **FAST_OPTIONS)
    assert (tmp_path / "run" / "weights.safetensors").read_bytes() == (run / "weights.safetensors").read_bytes()


def test_labels_go_by_name_when_the_test_split_lacks_a_class(data, run, tmp_path):
    shutil.copytree(data / "test" / "red", tmp_path / "red")
    assert toughen.evaluate(toughen.load(run), tmp_path)["accuracy"] == 1
    write_images(tmp_path / "purple", (150, 0, 150), 1)
    with pytest.raises(ToughenError, match="'purple'"):
        toughen.evaluate(run, tmp_path)


def test_evaluate_reports_training_images_among_the_test_images(data, run, tmp_path):
    write_images(tmp_path / "test" / "red", COLORS["red"], 3, seed=9)
    shutil.copy(data / "train" / "red" / "005.png", tmp_path / "test" / "red" / "seen.png")
    (remark,) = toughen.evaluate(run, tmp_path / "test", out=tmp_path / "out")["remarks"]
    assert remark == {"path": str(tmp_path / "test" / "red" / "seen.png"), "text": "in both train and test"}


def test_the_threshold_accepts_known_images_and_refuses_others(data, run, unknown):
    classifier = toughen.load(run)
    assert sum(row["unknown"] for row in classifier.predict(data / "val")) == 8  # 5% of 180, less one.
    assert sum(row["unknown"] for row in classifier.predict(unknown)) >= 18


def test_predict_takes_paths_pil_images_and_tensors_alike(data, run):
    path, classifier = data / "test" / "green" / "000.png", toughen.load(run)
    tensor = toughen.read_image(path)
    rows = classifier.predict([path, Image.open(path), tensor]) + classifier.predict(tensor[None] / 255)
    assert [row["path"] for row in rows] == [str(path), None, None, None]
    assert [row["confidence"] for row in rows] == pytest.approx([classifier(tensor[None]).softmax(1).max().item()] * 4)


def classify_by_brightest_channel(images):
    return images.mean(dim=(2, 3)).flip(1) * 10


def test_a_users_own_model_on_directories(data, unknown, tmp_path):
    same_name = write_images(tmp_path / "other" / "grey", (250, 0, 0), 5)
    metrics = toughen.evaluate(
        classify_by_brightest_channel, data / "test", [unknown, same_name], size=16, out=tmp_path / "out"
    )
    assert (metrics["accuracy"], metrics["count"]) == (1, 60)
    assert [scores["auroc"] for scores in metrics["ood"].values()] == [1, 0]
    assert (tmp_path / "out" / "report.html").exists()
    assert (
        toughen.evaluate(classify_by_brightest_channel, data, size=16, classes=["red", "green", "blue"])["accuracy"]
        == 1 / 3
    )


def test_a_users_own_module_on_loaders_keeps_its_mode_and_statistics():
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Flatten())
    test = DataLoader(TensorDataset(torch.eye(3).view(3, 3, 1, 1), torch.tensor([0, 1, 1])), batch_size=2)
    metrics = toughen.evaluate(model, test, {"flat": [torch.zeros(4, 3, 1, 1)]})
    assert (metrics["accuracy"], metrics["ood"]["flat"]["auroc"]) == (2 / 3, 1)
    assert model[0].training
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (classify_by_brightest_channel, {}, "size="),
        (lambda images: images.flatten(1)[:, :5], {"size": 16}, "5 logits.*3 classes"),
        (lambda images: images, {"size": 16}, "return logits"),
    ],
)
def test_a_model_that_does_not_fit_is_named(data, model, options, message):
    with pytest.raises(ToughenError, match=message):
        toughen.evaluate(model, data, **options)
