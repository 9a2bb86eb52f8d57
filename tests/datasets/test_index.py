import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torchvision
from PIL import Image
from samples import write_classes, write_images

from toughen import ToughenError
from toughen.datasets.index import list_splits


def list_file_names(data):
    return {
        split: [(Path(sample.path).name, sample.class_name) for sample in samples]
        for split, samples in list_splits(data).items()
    }


def test_hidden_and_system_files_are_ignored_even_under_a_hidden_directory(tmp_path, caplog):
    root = write_classes(tmp_path / ".hidden" / "data", 2)
    expected = list_splits(root)
    for directory in ("__MACOSX/red", ".ipynb_checkpoints", "red/.ipynb_checkpoints"):
        write_images(root / directory, (0, 0, 0), 1)
    for name in (".DS_Store", "red/._000.png", "red/Thumbs.db", "red/notes.txt", "README.md"):
        (root / name).write_text("clutter")
    assert list_splits(root) == expected
    assert not caplog.text


def test_nested_directories_symlinks_and_unicode_names(tmp_path):
    root = tmp_path / "data"
    write_images(root / "猫 cat" / "2024" / "summer", (1, 1, 1), 1)
    (root / "猫 cat" / "loop").symlink_to(root)
    (root / unicodedata.normalize("NFD", "café")).symlink_to(write_images(tmp_path / "elsewhere", (2, 2, 2), 1))
    (root / "猫 cat" / "UP.JPG").symlink_to(tmp_path / "elsewhere" / "000.png")
    assert list_file_names(root) == {"train": [("000.png", "café"), ("000.png", "猫 cat"), ("UP.JPG", "猫 cat")]}


def test_split_directory_names_are_case_insensitive(tmp_path):
    for name in ("Train", "valid", "TEST"):
        write_classes(tmp_path / name, 1)
    assert set(list_file_names(tmp_path)) == {"train", "val", "test"}


def test_class_can_be_named_train(tmp_path):
    write_classes(tmp_path, 1, colors={"bus": (1, 1, 1), "train": (2, 2, 2)})
    assert list_file_names(tmp_path) == {"train": [("000.png", "bus"), ("000.png", "train")]}


def test_warnings_name_empty_classes_and_unlabeled_images(tmp_path, caplog):
    write_images(write_classes(tmp_path, 1), (0, 0, 0), 1)
    (tmp_path / "purple").mkdir()
    assert len(list_file_names(tmp_path)["train"]) == 3
    assert "'purple'" in caplog.text
    assert "'000.png'" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "path,class\na/1.jpg,cat\nb/2.PNG,é dog\n",
        "a/1.jpg,cat\nb/2.PNG,é dog",
        "\ufeffFile Name;Label\r\na\\1.jpg;cat\r\n;\r\nb\\2.PNG;é dog\r\n",
        'sep=,\nMy pets,,\n\nid,Label,image\n1, "cat" ,a/1.jpg\n2,é dog,./b/2.PNG\n',
        "photo\tanimal\t\nb/2.PNG\té dog\t\na/1.jpg\tcat\t\na/1.jpg\tcat\t\n",
    ],
)
def test_spreadsheet_export_formats_are_parsed(tmp_path, text):
    (tmp_path / "labels.CSV").write_bytes(text.encode())
    expected = [(str(tmp_path / "a/1.jpg"), "cat"), (str(tmp_path / "b/2.PNG"), "é dog")]
    assert list_splits(tmp_path / "labels.CSV") == {"train": expected}


def test_table_can_have_a_split_column(tmp_path):
    (tmp_path / "a.csv").write_text("path,class,split\n1.jpg,cat,Train\n2.jpg,cat,test\n")
    assert list_file_names(tmp_path / "a.csv") == {"train": [("1.jpg", "cat")], "test": [("2.jpg", "cat")]}


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (b"path,class\n1.jpg,cat\n2.jpg,\n", "line 3.*'2.jpg'"),
        (b"path,class\n1.jpg,cat\n1.jpg,dog\n", "line 3.*'cat'.*'dog'"),
        (b"path,class\n1.jpg,cat\n2,dog\n", "line 3.*'2'"),
        (b"path,class\n1.jpg,cat, black\n", "line 2\\D+2\\D+3"),
        (b"path,class\n1.jpg,cat\n2.jpg,Cat\n", "line 3.*'Cat'.*'cat'"),
        (b"path,class\n1.jpg,cat\n2.jpg,cat.\n", "line 3.*'cat.'.*'cat'"),
        (b"path,class\n1.jpg,cat\n2.jpg,<b>cat</b>&nbsp;\n", "line 3.*nbsp.*'cat'"),
        (b"path,colour,animal\n1.jpg,red,cat\n", "'colour', 'animal'"),
        ("path,class\n1.jpg,café\n".encode("cp1252"), "CSV UTF-8"),
        (b"", "cat/1.jpg,cat"),
    ],
)
def test_invalid_table_error_names_the_cause(tmp_path, content, pattern):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ToughenError, match=pattern):
        list_splits(tmp_path / "a.csv")


def test_torchvision_dataset_is_unpacked_once(tmp_path, monkeypatch):
    class FakeDataset(list):
        classes = ("cat", "t-shirt/top")

        def __init__(self, root, download, train):
            super().__init__((Image.new("RGB", (4, 4)), label) for label in ([0, 1] if train else [1]))

    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", FakeDataset)
    expected = {"train": [("00000.png", "cat"), ("00001.png", "t-shirt-top")], "test": [("00000.png", "t-shirt-top")]}
    assert list_file_names("cifar10") == expected
    monkeypatch.delattr(torchvision.datasets, "CIFAR10")
    assert list_file_names("cifar10") == expected


def test_indexing_does_not_import_torch(tmp_path):
    program = (
        "import sys; from toughen.datasets import image_reader, index;"
        "assert len(index.list_splits(sys.argv[1])['train']) == 3;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, write_classes(tmp_path, 1)], check=True)
