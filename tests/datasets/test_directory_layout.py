from collections import Counter

import pytest

from toughen import ToughenError
from toughen.datasets.index import (
    list_meshes,
    list_splits,
    list_splits_with_meshes,
    list_synthesis_sources,
    list_test_images,
)

PET_COUNTS = {"cat": 2, "dog": 2}


def build_tree(root, *patterns):
    """Create empty files. In a pattern, * expands to cat/ and dog/, and a trailing / to 1.jpg and 2.jpg."""
    for pattern in patterns:
        paths = [pattern.replace("*", f"{name}/") for name in PET_COUNTS] if "*" in pattern else [pattern]
        if paths[0].endswith("/"):
            paths = [f"{directory}{index}.jpg" for directory in paths for index in (1, 2)]
        for path in paths:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).touch()
    return root


def count_samples(splits):
    return {split: dict(Counter(sample.class_name for sample in samples)) for split, samples in splits.items()}


@pytest.mark.parametrize(
    "patterns",
    [
        {"train": "*", "test": "test/*"},
        {"train": "*", "val": "Valid/*", "test": "my_test_photos/*"},
        {"train": "Training/*", "test": "Testing/*"},
        {"train": "TrainSet/*", "val": "Validation Data/*", "test": "testdata/*"},
        {"train": "train2017/*", "val": "dev/*", "test": "test-v2/*"},
        {"train": "training_set/training_set/*", "test": "test_set/test_set/*"},
        {"train": "seg_train/seg_train/*", "test": "seg_test/seg_test/*"},
        {"train": "pets_train/*", "test": "final test/*"},
        {"train": "archive/Pets/train/*", "val": "archive/Pets/val/*"},
        {"train": "train/images/*", "test": "test/pets/*"},
        {"train": "Pets (Augmented)/Pets/train/*", "val": "Pets (Augmented)/Pets/valid/*", "test": "test/test/*"},
        {"train": "PetImages/*"},
        {"train": "drawings/*", "test": "test/*"},
        {"train": "*train/", "test": "*test/"},
        {"train": "train/*", "val": "train/val/*"},
        {"val": "val/*", "test": "test/*"},
    ],
    ids=lambda patterns: " ".join(patterns.values()),
)
def test_splits_are_found_in_common_download_layouts(tmp_path, patterns, caplog):
    splits = list_splits(build_tree(tmp_path, *patterns.values()))
    assert count_samples(splits) == dict.fromkeys(patterns, PET_COUNTS)
    for split, samples in splits.items():
        assert {sample.path for sample in samples} == {
            str(tmp_path / f"{patterns[split].replace('*', name + '/')}{index}.jpg")
            for name in PET_COUNTS
            for index in (1, 2)
        }
    assert list_test_images(tmp_path) == splits.get("test", splits.get("val")) or len(splits) == 1
    assert not caplog.text


@pytest.mark.parametrize("training", ["train/*", "*"])
@pytest.mark.parametrize("test", ["test/", "test1/test1/", "test/images/", "Test/unknown/"])
def test_unlabeled_test_split_is_skipped_with_a_warning(tmp_path, caplog, training, test):
    assert count_samples(list_splits(build_tree(tmp_path, training, "validation/*", test))) == {
        "train": PET_COUNTS,
        "val": PET_COUNTS,
    }
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert str(tmp_path / test.split("/")[0]) in caplog.text


@pytest.mark.parametrize(
    ("patterns", "excluded"),
    [
        (("seg_train/seg_train/*", "seg_test/seg_test/*", "seg_pred/seg_pred/"), "seg_pred"),
        (("train/*", "test/*", "pets/train/*", "pets/test/*"), "pets"),
        (("train/*", "test/*", "train_masks/*"), "train_masks"),
        (("*", "test/*", "pets/*"), "pets"),
    ],
)
def test_other_directories_are_skipped_with_a_warning(tmp_path, caplog, patterns, excluded):
    assert count_samples(list_splits(build_tree(tmp_path, *patterns))) == {"train": PET_COUNTS, "test": PET_COUNTS}
    assert repr(excluded) in caplog.text


@pytest.mark.parametrize(
    "patterns",
    [
        ("bus/", "train/2023/", "car/"),
        ("bullet_train/", "test_tube/", "train station/"),
        ("valid/", "invalid/"),
        ("contest/", "trainers/", "images/"),
        ("cat/2023/", "dog/2023/"),
    ],
)
@pytest.mark.parametrize("with_test", [False, True])
def test_class_names_can_resemble_split_names(tmp_path, patterns, with_test):
    build_tree(tmp_path, *patterns)
    if with_test:
        build_tree(tmp_path / "test", *patterns)
    expected = {pattern.split("/")[0]: 2 for pattern in patterns}
    assert count_samples(list_splits(tmp_path)) == dict.fromkeys(
        ["train", "test"] if with_test else ["train"], expected
    )


def test_single_class_with_subdirectories_is_one_class(tmp_path):
    build_tree(tmp_path, "train/*", "test/Cat/indoors/", "test/Cat/outdoors/", "one/ada/2023/", "one/ada/2024/")
    assert count_samples(list_splits(tmp_path))["test"] == {"cat": 4}
    assert {sample.class_name for sample in list_test_images(tmp_path / "test")} == {"Cat"}
    assert {sample.class_name for sample in list_synthesis_sources(tmp_path / "one", tmp_path / "out")} == {"ada"}


def test_numbered_classes_can_contain_numbered_directories(tmp_path):
    build_tree(tmp_path, "1/1/", "1/2/", "1/3/", "2/1/", "3/1/")
    assert count_samples(list_splits(tmp_path)) == {"train": {"1": 6, "2": 2, "3": 2}}


def test_split_shards_are_merged_and_competing_splits_rejected(tmp_path):
    assert count_samples(list_splits(build_tree(tmp_path / "a", "train/*", "test1/*", "test2/*")))["test"] == {
        "cat": 4,
        "dog": 4,
    }
    with pytest.raises(ToughenError, match="'depth_train', 'rgb_train'"):
        list_splits(build_tree(tmp_path / "b", "rgb_train/*", "depth_train/*", "rgb_test/*"))


@pytest.mark.parametrize("train", ["train", "train/train", "images"])
@pytest.mark.parametrize("name", ["{}.{}.jpg", "{}_00{}.png"])
def test_error_lists_classes_found_in_file_names(tmp_path, train, name):
    build_tree(tmp_path, "test1/", *(f"{train}/{name.format(pet, index)}" for pet in PET_COUNTS for index in (1, 2)))
    with pytest.raises(ToughenError, match="'cat', 'dog'"):
        list_splits(tmp_path)


def test_error_names_a_table_next_to_flat_splits(tmp_path):
    with pytest.raises(ToughenError, match=r"train\b.*labels\.csv'\.$"):
        list_splits(build_tree(tmp_path, "train/", "test/", "labels.csv", "sample_submission.csv"))


def test_roboflow_export_is_read_from_its_tables(tmp_path):
    for split in ("train", "valid"):
        build_tree(tmp_path, f"{split}/")
        (tmp_path / split / "_classes.csv").write_text("filename, cat, dog\n1.jpg, 1, 0\n2.jpg, 0, 1\n")
    assert count_samples(list_splits(tmp_path)) == {split: {"cat": 1, "dog": 1} for split in ("train", "val")}


def test_broken_cyclic_and_ancestor_symlinks_are_skipped(tmp_path):
    root = build_tree(tmp_path / "data", "*")
    build_tree(tmp_path, "private/")
    for link, target in {"cat/loop": "loop", "a": "b", "b": "a", "dog/up": "../..", "gone": "nowhere"}.items():
        (root / link).symlink_to(target)
    assert count_samples(list_splits(root)) == {"train": PET_COUNTS}


@pytest.mark.parametrize("prefix", ["", "train/", "Train/Train/", "meshes/"])
@pytest.mark.parametrize("meshes", [("cat.glb", "dog.ply"), ("cat/a.obj", "dog/scan/b.obj")])
def test_meshes_are_found_next_to_real_test_images(tmp_path, prefix, meshes):
    build_tree(tmp_path, "test/*", *(prefix + mesh for mesh in meshes))
    mesh_samples, splits = list_splits_with_meshes(tmp_path, tmp_path / "out")
    assert mesh_samples == list_meshes(tmp_path) == [(str(tmp_path / (prefix + mesh)), mesh[:3]) for mesh in meshes]
    assert count_samples(splits) == {"train": {}, "test": PET_COUNTS}
