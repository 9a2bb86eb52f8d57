import stat
import zipfile
from pathlib import Path

import pytest

from toughen import ToughenError
from toughen.datasets import archives
from toughen.datasets.index import DatasetIndex, list_splits, list_synthesis_sources, list_test_images
from toughen.datasets.scanning import list_images

TABLE = "path,class\n1.jpg,cat\n2.jpg,dog\n"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_zip(directory, names, table=TABLE, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(directory / "data.zip", "w", compression) as archive:
        for name in names.split() if isinstance(names, str) else names:
            archive.writestr(name, table if str(name).endswith(".csv") else "content")
    return directory / "data.zip"


def get_classes(samples):
    return [sample.class_name for sample in samples]


@pytest.mark.parametrize(
    "names",
    [
        "cat/1.jpg dog/2.jpg __MACOSX/cat/._1.jpg README.md",
        "pets/cat/1.jpg pets/dog/2.jpg pets/README.pdf",
        r"pets\cat\1.jpg pets\dog\2.jpg",
        "a/b/train/cat/1.jpg a/b/train/dog/2.jpg a/b/test/cat/3.jpg",
        "cat.jpg dog.svg",
        "pets/cat.jpg pets/dog.jpg",
        "pets/cat.stl pets/dog.3mf",
        "cat/a.obj dog/a.ply",
        "1.jpg 2.jpg pets.csv",
        "pets/images/1.jpg pets/images/2.jpg pets/pets.csv",
        "monday/1.jpg friday/2.jpg labels.csv",
        "train/1.jpg train/2.jpg test/3.jpg train.csv test.csv sample_submission.csv",
        "cat/3.jpg dog/4.jpg metadata.csv",
    ],
)
def test_every_layout_is_read_from_a_zip(tmp_path, names):
    index = DatasetIndex.from_source(write_zip(tmp_path, names), tmp_path / "run", None)
    samples = index.train + index.meshes
    assert get_classes(samples) == ["cat", "dog"]
    assert [Path(sample.path).read_text() for sample in samples] == ["content"] * 2


def test_other_commands_read_a_zip(tmp_path):
    path = write_zip(tmp_path, "cat/1.jpg cat/2.jpg")
    assert get_classes(list_test_images(path)) == get_classes(list_synthesis_sources(path, tmp_path)) == ["cat"] * 2
    assert len(list_images(path)) == 2


def test_path_through_a_zip_selects_a_table(tmp_path):
    path = write_zip(tmp_path, "1.jpg 2.jpg a.csv b.csv")
    assert get_classes(list_splits(path / "b.csv")["train"]) == ["cat", "dog"]


def test_cache_follows_the_content_of_the_zip(tmp_path, cache_directory):
    path = write_zip(tmp_path, "cat/1.jpg dog/2.jpg eel/3.jpg")
    first_path = Path(list_splits(path)["train"][0].path)
    modification_time = first_path.stat().st_mtime_ns
    list_splits(path)
    assert first_path.stat().st_mtime_ns == modification_time
    first_path.unlink()
    assert get_classes(list_splits(path)["train"]) == ["cat", "dog", "eel"]
    assert get_classes(list_splits(write_zip(tmp_path, "cat/1.jpg dog/2.jpg"))["train"]) == ["cat", "dog"]
    assert not list(cache_directory.rglob("3.jpg"))


def test_utf8_names_without_the_flag_are_decoded(tmp_path):
    path = write_zip(tmp_path, "cafXX/1.jpg dog/2.jpg")
    path.write_bytes(path.read_bytes().replace(b"cafXX", "café".encode()))
    assert get_classes(list_splits(path)["train"]) == ["café", "dog"]


@pytest.mark.parametrize("name", ["../a.jpg", "cat/../../a.jpg", r"..\a.jpg", "{root}/a.jpg", "C:/a.jpg", ".. /a.jpg"])
def test_path_that_leaves_the_zip_is_refused_before_any_write(tmp_path, name):
    with pytest.raises(ToughenError, match="leaves"):
        list_splits(write_zip(tmp_path, ["cat/1.jpg", "dog/2.jpg", name.format(root=tmp_path)]))
    assert not list(tmp_path.rglob("*.jpg"))


def test_symbolic_link_and_table_row_cannot_leave_the_zip(tmp_path, cache_directory, caplog):
    (tmp_path / "outside.jpg").touch()
    link = zipfile.ZipInfo("cat/link.jpg")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert len(list_splits(write_zip(tmp_path, ["cat/1.jpg", "dog/2.jpg", link]))["train"]) == 2
    assert "link.jpg" in caplog.text
    assert not list(cache_directory.rglob("link.jpg"))
    with pytest.raises(ToughenError, match="line 4"):
        list_splits(write_zip(tmp_path, "1.jpg 2.jpg labels.csv", f"{TABLE}{tmp_path}/outside.jpg,cat\n"))


@pytest.mark.parametrize(
    "limits",
    [{"MAX_UNPACKED_BYTES": 10**5}, {"MIN_BYTES_FOR_RATIO_LIMIT": 10**5}, {"MAX_MEMBER_COUNT": 2}],
    ids=lambda limits: next(iter(limits)),
)
def test_zip_over_a_limit_is_refused_before_any_write(tmp_path, monkeypatch, limits):
    path = write_zip(tmp_path, "1.jpg 2.jpg labels.csv", "\n" * 10**6)
    for name, value in limits.items():
        monkeypatch.setattr(archives, name, value)
    with pytest.raises(ToughenError, match="limit"):
        list_splits(path)
    assert not list(tmp_path.rglob("*.jpg"))


@pytest.mark.parametrize(
    "damage", [lambda content: content[:-30], lambda content: content.replace(b"content", b"CONTENT")]
)
def test_damaged_zip_leaves_nothing_in_the_cache(tmp_path, damage):
    path = write_zip(tmp_path, "cat/1.jpg dog/2.jpg", compression=zipfile.ZIP_STORED)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ToughenError, match=r"data\.zip"):
        list_splits(path)
    assert not list(tmp_path.rglob("*.jpg"))
