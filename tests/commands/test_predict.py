import csv
import io
import json
import os
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from samples import read_files

import toughen
from toughen import ToughenError
from toughen.render.cutouts.template import read_template


def test_rows_have_the_thresholded_score_and_the_top_classes(run, data, unknown):
    classifier = toughen.load(run)
    rows = classifier.predict([data / "test" / "red", unknown])
    assert {row["unknown"] for row in rows} == {True, False}
    for row in rows:
        assert row["unknown"] == (row["score"] > classifier.threshold)
        assert row["top"][0] == {"label": row["label"], "confidence": row["confidence"]}
        assert sorted(entry["label"] for entry in row["top"]) == classifier.classes
        confidences = [entry["confidence"] for entry in row["top"]]
        assert confidences == sorted(confidences, reverse=True)
        assert sum(confidences) == pytest.approx(1)


def test_arrays_bytes_and_open_files_give_the_same_row_as_a_path(run, data):
    classifier, path = toughen.load(run), data / "test" / "green" / "003.png"
    (expected,) = classifier.predict(path)
    array = np.asarray(Image.open(path))
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, path.read_bytes())
    os.close(write_descriptor)
    with path.open("rb") as file, os.fdopen(read_descriptor, "rb") as stream:
        for source in (array, array / 255, path.read_bytes(), io.BytesIO(path.read_bytes()), file, stream):
            assert classifier.predict(source) == [expected | {"path": None}]
        assert not file.closed
    assert [row["label"] for row in classifier.predict(np.stack([array] * 2))] == ["green"] * 2
    assert [row["label"] for row in toughen.predict(run, [array, path, path.read_bytes()])] == ["green"] * 3
    assert len(classifier.predict(array[..., 0])) == 1
    with pytest.raises(toughen.UnreadableImageError, match=r"image 1\b"):
        classifier.predict([array, b"not an image"])


def test_read_image_and_face_accept_arrays_bytes_and_open_files(portrait, face):
    scenes = toughen.SceneRanges().sample(1, seed=0)
    with portrait.open("rb") as file:
        for source in (np.asarray(Image.open(portrait)), portrait.read_bytes(), file):
            assert torch.equal(toughen.read_image(source), toughen.read_image(portrait))
            assert torch.equal(toughen.Face.from_photo(source).render(scenes, 32), face.render(scenes, 32))


def test_template_alpha_is_read_from_arrays_bytes_and_open_files(tmp_path):
    pixels, path = np.full((80, 80, 4), 255, np.uint8), tmp_path / "white.png"
    pixels[..., 3] = np.pad(np.full((40, 40), 255), 20)
    Image.fromarray(pixels).save(path)
    expected = read_template(path, 80).alpha
    with path.open("rb") as file:
        for source in (pixels, path.read_bytes(), file):
            assert np.array_equal(read_template(source, 80).alpha, expected)
    assert expected.mean() == 0.25


def test_csv_matches_json_and_is_replaced_only_if_no_line_is_lost(shell, run, data, tmp_path):
    csv_path, image_directory = tmp_path / "new" / "predictions.csv", data / "test" / "red"
    json_rows = json.loads(shell("predict", run, image_directory, "--csv", csv_path, "--json").out)
    with csv_path.open(encoding="utf-8-sig", newline="") as file:
        csv_rows = list(csv.DictReader(file))
    for row, expected in zip(csv_rows, json_rows, strict=True):
        assert (row["path"], row["label"], row["unknown"]) == (expected["path"], "red", str(expected["unknown"]))
        assert float(row["score"]) == pytest.approx(expected["score"], abs=1e-6)
        assert row["label_2"] == expected["top"][1]["label"]
    assert shell("predict", run, image_directory, "--csv", csv_path).status == 0
    for user_content in (csv_path.read_text().replace('"red"', '"corrected"', 1), "name,age\n"):
        csv_path.write_text(user_content)
        result = shell("predict", run, image_directory, "--csv", csv_path)
        assert result.status == 2
        assert str(csv_path) in result.err
        assert "--csv" in result.err
        assert csv_path.read_text() == user_content


def test_sort_into_copies_each_image_once_and_overwrites_nothing(shell, run, data, unknown, tmp_path):
    input_directory = tmp_path / "images"
    for name, source in {"a": data / "test" / "red", "b": data / "val" / "red", "c": unknown}.items():
        shutil.copytree(source, input_directory / name)
    shutil.copytree(input_directory / "a", input_directory / "duplicates")
    original_files = read_files(input_directory)
    output_directory = input_directory / "sorted"
    (output_directory / "red").mkdir(parents=True)
    (output_directory / "red" / "000.png").write_text("existing content")
    rows = json.loads(shell("predict", run, input_directory, "--sort-into", output_directory, "--json").out)
    copies = read_files(output_directory)
    assert copies.pop("red/000.png") == b"existing content"
    expected = [
        ("unknown" if row["unknown"] else row["label"], original_files[os.path.relpath(row["path"], input_directory)])
        for row in rows
    ]
    assert len(expected) == len(original_files)
    assert sorted((name.split("/")[0], content) for name, content in copies.items()) == sorted(expected)
    assert {directory_name for directory_name, _ in expected} >= {"red", "unknown"}
    files_after_sorting = read_files(input_directory)
    assert original_files.items() <= files_after_sorting.items()
    assert shell("predict", run, input_directory, "--sort-into", output_directory).status == 0
    assert read_files(input_directory) == files_after_sorting


def test_invalid_sort_arguments_are_rejected_before_anything_is_written(run, data, tmp_path):
    file_path = tmp_path / "file"
    file_path.write_text("")
    with pytest.raises(ToughenError, match=f"{re.escape(str(file_path))}.*--sort-into"):
        toughen.predict(run, data / "test", sort_into=file_path)
    with pytest.raises(ToughenError, match=r"--sort-into.*ndarray"):
        toughen.predict(run, np.zeros((9, 9, 3)), sort_into=tmp_path / "output")
    assert os.listdir(tmp_path) == ["file"]
