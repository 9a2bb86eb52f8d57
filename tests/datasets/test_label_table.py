import re
from pathlib import Path

import pytest

from toughen import ToughenError
from toughen.datasets.index import list_splits

CLASS_BY_FILE = {"a.jpg": "cat", "b.jpg": "dog", "c.png": "cat"}


@pytest.fixture
def load_table(tmp_path):
    def write_and_read(text, files=CLASS_BY_FILE, name="labels.csv"):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        (tmp_path / name).write_bytes(text.encode())
        return {
            split: {Path(sample.path).relative_to(tmp_path).as_posix(): sample.class_name for sample in samples}
            for split, samples in list_splits(tmp_path / name).items()
        }

    return write_and_read


@pytest.mark.parametrize("directory", ["", "train/", "train_images/train_images/", "JPEGs/"])
@pytest.mark.parametrize(
    "text",
    [
        "id,breed\na,cat\nb,dog\nc,cat\n",
        "a;cat\nb;dog\nc;cat\n",
        "Survey,2024\nphoto no,animal\na,cat\nb,dog\nc.png,cat\n",
        "a,cat\nb.jpg,dog\nc.png,cat\n",
        ",file,animal\n0,A.JPG,cat\n1,b.jpg,dog\n2,c.png,cat\n",
        "filename, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1\nc.png, 1, 0\n",
        "image,width,cat,dog,bird\na,640,1.0,0.0,0.0\nb,640,0.0,1.0,0.0\nc,800,1.0,0.0,0.0\n",
        "image\tcat\tdog\na\tx\t\nb\t\tX\nc\tTRUE\tFALSE\n",
        "id,url,label,label_name\na,http://x/1.jpg,0,cat\nb,http://x/2.jpg,1,dog\nc,http://x/3.jpg,0,cat\n",
        'path,label,note\na.jpg,cat,"asleep,\nas ever"\nb.jpg,dog\u00a0,\n\ufeffpath,label,note\nc.png,\u200bcat,\n',
    ],
)
def test_rows_resolve_to_images_and_classes(load_table, text, directory, caplog):
    expected = {directory + file: name for file, name in CLASS_BY_FILE.items()}
    assert load_table(text, expected) == {"train": expected}
    assert not caplog.text


def test_ids_repeated_across_directories_resolve_to_the_table_split(load_table, caplog):
    files = [f"{directory}/{index:03}.jpg" for directory in ("train", "test", "train_masks") for index in range(10)]
    text = "id,label\n" + "".join(f"{index},{index % 2}\n" for index in range(11))
    files.append("test/010.jpg")
    assert load_table(text, files) == {"train": {f"train/{index:03}.jpg": str(index % 2) for index in range(10)}}
    assert "line 12: 10" in caplog.text
    assert set(load_table(text, files, "test.csv")["train"]) == {f"test/{index:03}.jpg" for index in range(11)}


def test_file_names_repeated_across_classes_resolve_by_class(load_table):
    expected = {"cat/1.jpg": "cat", "dog/1.jpg": "dog"}
    assert load_table("1.jpg,cat\n1.jpg,dog\n", expected) == {"train": expected}


def test_absolute_paths_from_another_machine_resolve_by_suffix(load_table):
    expected = {"pets/a.jpg": "cat", "pets/b.jpg": "dog"}
    assert load_table("C:\\Ada\\pets\\a.jpg,cat\n/content/pets/b.jpg,dog\n", expected) == {"train": expected}


@pytest.mark.parametrize(
    ("header", "train_value", "other_value", "split"),
    [
        ("subset", "train", "test", "test"),
        ("data set", "Train", "valid", "val"),
        ("Usage", "Training", "PublicTest", "test"),
        ("whatever", "TRAIN", "Validation", "val"),
        ("is_valid", "False", "True", "val"),
        ("is_training_img", "1", "0", "test"),
        (None, "train", "test", "test"),
    ],
)
def test_split_column_is_detected_under_any_header(load_table, header, train_value, other_value, split):
    text = (
        f"path,animal,{header}\n" if header else ""
    ) + f"a.jpg,cat,{train_value}\nb.jpg,dog,{train_value}\nc.png,cat,{other_value}"
    assert load_table(text) == {"train": {"a.jpg": "cat", "b.jpg": "dog"}, split: {"c.png": "cat"}}


def test_leading_directory_gives_the_split_unless_it_is_a_class(load_table):
    assert set(load_table("train/a.jpg,cat\n./test/b.jpg,cat\n", ())) == {"train", "test"}
    assert load_table("path,type\ntrain/a.jpg,train\nbus/b.jpg,bus\n", ()) == {
        "train": {"train/a.jpg": "train", "bus/b.jpg": "bus"}
    }


def test_unlabeled_test_rows_are_skipped_with_a_count(load_table, caplog):
    assert set(load_table("path,label,set\na.jpg,cat,train\nb.jpg,dog,train\nc.png,,test\n")) == {"train"}
    assert re.search(r"\b1 test\b.*labels\.csv", caplog.text)


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (("sea lion", "sea\u00a0lion", "sea  lion"), {"sea lion"}),
        (("3", "3.0", "-3"), {"3", "-3"}),
        (("12", "1.200e+01", "1E2"), {"12", "1E2"}),
        (("A+", "A-", "A"), {"A+", "A-", "A"}),
        (("none", "scratch", '15" dent'), {"none", "scratch", '15" dent'}),
    ],
)
def test_equivalent_spellings_are_merged_and_distinct_ones_kept(load_table, cells, classes):
    text = "".join(f"{file},{cell}\n" for file, cell in zip(CLASS_BY_FILE, cells, strict=True))
    assert set(load_table(text)["train"].values()) == classes


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        *((f"a.jpg,1\nb.jpg,2\nc.png,{cell}\n", f"line 3.*'{cell}'") for cell in ("NaN", "#N/A", "NULL", "None")),
        ("a.jpg,sea lion\nb.jpg,Sea_Lion\n", "line 2.*'Sea_Lion'.*'sea lion'.*line 1"),
        ("a.jpg,1\nb.jpg,01\n", "line 2.*'01'.*'1'"),
        ('path,label\na.jpg,"cat\nb.jpg,dog\nc.png,cat\n', "line 2.*quote"),
        ('path,label\n"a.jpg,cat\nb.jpg,dog\nc.png,cat\n', "line 2.*quote"),
        ('id,label,note\na,cat,"odd\nb,dog,"fine"\nc,cat,\n', "line 2.*quote"),
        ('a.jpg,cat\nb.jpg,dog"\n', "line 2.*quote"),
        pytest.param('a.jpg,cat\nb.jpg,"dog\n' + "c.png,cat\n" * 20_000, "line 2.*quote", id="long"),
        ("path,label\ngone,cat\nb.jpg,dog\nc.png,cat\n", "line 2.*'gone'"),
        ("gone,cat\nb.jpg,dog\nc.png,cat\n", "line 1.*'gone'"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,1,1\nc.png,0,1\n", "line 3.*'cat', 'dog'"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,0,0\nc.png,0,1\n", "line 3.*'b.jpg'.*''"),
        ("path,label,subset\na.jpg,cat,train\nb.jpg,dog,tset\n", "line 3.*'tset'"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,0.5,1\nc.png,0,1\n", "line 3.*'0.5'"),
        ("a.jpg,cat\nb.jpg,<b>cat</b>\n", "line 2.*'<b>cat</b>'.*'cat'"),
        ("path,subset\na.jpg,train\nb.jpg,test\n", "`class`"),
    ],
)
def test_invalid_row_error_names_the_line_and_value(load_table, text, pattern):
    with pytest.raises(ToughenError, match=pattern):
        load_table(text)


def test_ambiguous_id_error_names_both_files(load_table):
    with pytest.raises(ToughenError, match=r"line 1.*day/a\.jpg.*night/a\.jpg"):
        load_table("a,cat\nb,dog\n", ["day/a.jpg", "day/b.jpg", "night/a.jpg", "night/b.jpg"])
