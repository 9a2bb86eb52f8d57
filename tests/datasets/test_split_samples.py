import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from samples import make_smooth_noise, write_classes, write_video

from toughen import ToughenError
from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import DatasetIndex, list_splits, list_synthesis_sources
from toughen.datasets.scanning import list_images
from toughen.inference.class_sorter import ClassSorter
from toughen.inference.csv_writer import write_csv
from toughen.runtime.image_tensors import Preprocessing
from toughen.training.training_data import Split


def create_files(root, names):
    for name in names.split("|"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def count_classes(samples):
    return dict(Counter(sample.class_name for sample in samples))


def count_training_classes(data):
    index = DatasetIndex.from_source(data, Path("run"), None)
    return count_classes(index.train + index.meshes)


@pytest.mark.parametrize(
    "stems",
    [
        "Alice|Bruno Díaz|陈",
        "iPhone 14|iPhone 15|Galaxy S23",
        "Rocky|Rocky 2|2001 A Space Odyssey",
        "SKU-0001|SKU-0002|SKU-0003",
        "3001|3003|3622",
        "4006381333931|9780306406157",
        "2_of_clubs|10_of_clubs|ace",
        "photo frame|video camera|P90|scanner",
    ],
)
def test_each_file_is_a_class_for_train_and_synth(tmp_path, stems):
    create_files(tmp_path, "|".join(f"{stem}.png" for stem in stems.split("|")))
    expected = dict.fromkeys(stems.split("|"), 1)
    assert count_training_classes(tmp_path) == count_classes(list_synthesis_sources(tmp_path, tmp_path)) == expected


@pytest.mark.parametrize(
    "stems",
    [
        "IMG_4821|IMG_4907|DSC01234",
        "1|2|3",
        "0007|0342",
        "2024-05-01 10.11.12|PXL_20240501_101112|Screenshot 2024-05-01 at 10.11.12",
        "0a1b2c3d4e5f6a7b|9f8e7d6c5b4a3f2e|550e8400-e29b-41d4-a716-446655440000",
        "cat_1|cat_2|cat_3",
        "cats 17|cats 52",
        "Alice|Alice (2)|Bruno|Chen",
        "only",
    ],
)
def test_generated_and_counted_names_are_not_classes(tmp_path, stems):
    directory = create_files(tmp_path / "cats", "|".join(f"{stem}.jpg" for stem in stems.split("|")))
    with pytest.raises(ToughenError, match="subdirectory"):
        list_splits(directory)
    assert count_classes(list_synthesis_sources(directory, tmp_path)) == {"cats": stems.count("|") + 1}


def test_file_classes_combine_with_directories_and_splits(tmp_path, caplog):
    create_files(tmp_path, "Alice.jpg|Bruno.jpg|Bruno.png|IMG_0042.jpg|Chen/1.jpg|test/alice.jpg|val/Bruno/1.jpg")
    counts = {split: count_classes(samples) for split, samples in list_splits(tmp_path).items()}
    assert counts == {"train": {"Alice": 1, "Bruno": 2, "Chen": 1}, "val": {"Bruno": 1}, "test": {"Alice": 1}}
    assert "IMG_0042.jpg" in caplog.text


def test_files_that_a_table_labels_are_not_classes(tmp_path):
    (create_files(tmp_path, "tom.jpg|rex.jpg") / "pets.csv").write_text("path,class\ntom.jpg,cat\nrex.jpg,dog\n")
    with pytest.raises(ToughenError, match=r"pets\.csv"):
        list_splits(tmp_path)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("a/1.jpg|b/1.jpg|c/2024/1.CR2", r"'c'.*RAW.*1\.CR2.*JPEG"),
        ("train/a/1.jpg|train/b/1.jpg|train/c/logo.eps", r"'c'.*EPS.*logo\.eps.*PNG"),
        ("a/train/1.jpg|a/test/1.jpg|b/train/1.jpg|c/train/1.nef", r"'c'.*RAW"),
        ("a.jpg|b.jpg|c.psd", r"'c'.*Photoshop"),
        ("a.stl|b.obj|c.step", r"'c'.*STEP.*c\.step.*STL"),
        ("a/x.stl|b/x.obj|c/x.usdz", r"'c'.*USDZ.*STL"),
        ("a/x.stl|b/x.obj|c/x.fbx|c/x.png", r"'c'.*FBX"),
        ("a/1.jpg|b/1.jpg|c/x.stl", r"'c'.*x\.stl.*--augment mesh"),
        ("a.step|b.fbx", r"STEP.*a\.step.*FBX.*b\.fbx"),
        ("a/1.dng|b/1.dng", r"RAW.*1\.dng"),
    ],
)
def test_class_in_an_unsupported_format_is_an_error(tmp_path, names, pattern):
    with pytest.raises(ToughenError, match=pattern):
        count_training_classes(create_files(tmp_path, names))


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("a/1.jpg|a/2.cr2|b/1.jpg", "RAW.*2.cr2"),
        ("train/a/1.jpg|train/b/1.jpg|test/a/1.cr2", "RAW.*1.cr2"),
        ("a/1.jpg|b/1.jpg|c.zip", "ZIP.*c.zip"),
        ("a/1.jpg|b/1.jpg|c.stl", "c.stl"),
        ("a.stl|b.stl|c.jpg", "c.jpg"),
        ("a/x.stl|b/x.stl|c/notes.txt", "'c'"),
        ("a/1.jpg|a/1.cr2|a/1.xmp|b/1.jpg|b.zip|LICENSE.pdf", None),
        ("a.stl|a.step|b.obj|b.mtl|b_normal.png", None),
    ],
)
def test_skipped_file_is_named_unless_it_has_a_counterpart(tmp_path, caplog, names, pattern):
    assert count_training_classes(create_files(tmp_path, names)) == {"a": 1, "b": 1}
    assert len(caplog.messages) == bool(pattern)
    assert pattern is None or re.search(pattern, caplog.text)


def test_unsupported_source_is_named(tmp_path):
    create_files(tmp_path, "data.tar.gz|raw/1.arw")
    with pytest.raises(ToughenError, match=r"tar format.*Unpack"):
        list_splits(tmp_path / "data.tar.gz")
    with pytest.raises(ToughenError, match=r"RAW.*1\.arw"):
        list_images(tmp_path / "raw")


def test_class_without_a_readable_image_is_named(tmp_path, caplog):
    create_files(write_classes(tmp_path, 1), "damaged/1.jpg|truncated/1.mp4")
    images = ImageSet.read(list_splits(tmp_path)["train"], Preprocessing(16), "")
    assert images.classes == ["blue", "green", "red"]
    assert "'damaged', 'truncated'" in caplog.text


def test_frames_of_each_video_form_one_group(tmp_path):
    rng = np.random.default_rng(0)
    for name, frame_count in {"a/long.mp4": 70, "a/short.AVI": 3, "b/clip.mkv": 5, "b/live.mov": 4}.items():
        write_video(tmp_path / name, [np.asarray(make_smooth_noise(rng)) for _ in range(frame_count)])
    make_smooth_noise(rng).save(tmp_path / "b/live.jpg")
    split = Split.from_images(ImageSet.read(list_splits(tmp_path)["train"], Preprocessing(32), ""))
    assert split.images.labels.tolist() == [0] * 35 + [1] * 6
    assert len(set(split.images.entries["digest"])) == 41
    assert sorted(np.bincount(split.groups)) == [1, 3, 5, 32]


def make_row(path, label, is_unknown, **columns):
    top = [{"label": label, "confidence": 0.7}, {"label": "other", "confidence": 0.3}]
    return {"path": path, "label": label, "confidence": 0.7, "unknown": is_unknown, "score": 0.1, "top": top, **columns}


def test_predictions_table_gives_its_accepted_rows(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(create_files(tmp_path, "new/1.jpg|new/2.jpg|new/3.jpg|new/4.jpg|=5.jpg|new/v.mp4|tables/.keep"))
    labels = {"new/1.jpg": "007", "new/2.jpg": "x;=1", "=5.jpg": "'s"}
    rows = [make_row(path, label, False) for path, label in labels.items()]
    rows += [make_row("new/3.jpg", "007", True), make_row("new/4.jpg", "cat", True)]
    rows += [make_row("new/v.mp4", "007", frame == 0, frame=frame) for frame in (0, 25)]
    write_csv(tmp_path / "tables/predictions.csv", rows)
    expected = {str(tmp_path / path): label for path, label in (labels | {"new/v.mp4#frame=25": "007"}).items()}
    assert dict(list_splits(tmp_path / "tables/predictions.csv")["train"]) == expected
    assert "3 rows" in caplog.text


def test_rejected_images_are_no_class_but_a_directory_of_that_name_is(tmp_path, caplog):
    source = create_files(tmp_path / "new", "cat/1.jpg|dog/2.jpg|unknown/3.jpg|unknown/4.jpg")
    assert count_training_classes(source) == {"cat": 1, "dog": 1, "unknown": 2}
    labels = {"cat/1.jpg": "cat", "dog/2.jpg": "dog", "unknown/3.jpg": "cat", "unknown/4.jpg": "dog"}
    rows = [make_row(str(source / path), label, "unknown" in path) for path, label in labels.items()]
    ClassSorter(tmp_path / "sorted", ["cat", "dog"]).copy_files(rows)
    assert count_training_classes(tmp_path / "sorted") == {"cat": 1, "dog": 1}
    assert "2 images" in caplog.text
    (tmp_path / "sorted/unknown").rename(tmp_path / "sorted/other")
    assert count_training_classes(tmp_path / "sorted") == {"cat": 1, "dog": 1, "other": 2}
