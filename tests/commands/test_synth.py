"""The `toughen synth` command."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from reference import formulas
from samples import read_files, write_classes

import toughen
from toughen.datasets.index import list_splits
from toughen.synthesis import dataset_writer


def read_manifest(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("augment", ["faces-paper", "faces"])
def test_one_image_gives_distinct_renders_that_the_manifest_reproduces(portrait, tmp_path, augment):
    records = read_manifest(toughen.synth(portrait, tmp_path, augment, count=250))
    images = torch.stack([toughen.read_image(tmp_path / record["file"]) for record in records])
    assert len({path.read_bytes() for path in (tmp_path / "astronaut").iterdir()}) == 250
    face = toughen.Face.from_photo(records[0]["source"], size=120)
    assert torch.equal(images, face.render([toughen.Scene.from_dict(record["scene"]) for record in records], 120))


def test_rfc_images_match_their_manifest_parameters(data, tmp_path):
    records = read_manifest(toughen.synth(data, tmp_path, "none+rfc", count=15))
    assert Counter(record["class"] for record in records) == {"blue": 15, "green": 15, "red": 15}
    for record in records:
        source, mix_source = record["source"], record["rfc"]["partner"]
        assert source != mix_source
        assert f"train/{record['class']}/" in mix_source
        expected = formulas.swap_bands(
            toughen.read_image(source), toughen.read_image(mix_source), record["rfc"]["radius"]
        )
        np.testing.assert_allclose(toughen.read_image(tmp_path / record["file"]), expected[0].clip(0, 255), atol=0.51)


def test_output_is_usable_as_a_training_split(data, tmp_path):
    toughen.synth(data, tmp_path / "train", "apr", count=4)
    write_classes(tmp_path / "test", 1)
    assert {split: len(items) for split, items in list_splits(tmp_path).items()} == {"train": 12, "test": 3}


def test_manifest_reproduces_a_render_with_donor_and_twin(portrait, tmp_path):
    (tmp_path / "ada").mkdir()
    for angle in (0, 10):
        Image.open(portrait).rotate(angle).save(tmp_path / "ada" / f"{angle}.png")
    records = read_manifest(toughen.synth(tmp_path / "ada", tmp_path / "out", "faces", count=30, size=48))
    record = next(record for record in records if "donor" in record and "twin" in record)
    assert record["source"] != record["twin"]
    face, donor, twin = (toughen.Face.from_photo(record[role], "none", 48) for role in ("source", "donor", "twin"))
    reproduced = face.render(toughen.Scene.from_dict(record["scene"]), 48, donor, twin)[0]
    assert torch.equal(reproduced, toughen.read_image(tmp_path / "out" / record["file"]))


def test_interrupted_job_resumes_to_identical_files(data, tmp_path, monkeypatch):
    toughen.synth(data, tmp_path / "uninterrupted", "apr+cutmix", count=70)
    write_chunk = dataset_writer._write_chunk
    attempted_chunks = []

    def write_or_interrupt(output_directory, chunk, *arguments, **options):
        attempted_chunks.append(chunk)
        if len(attempted_chunks) == 4:
            raise KeyboardInterrupt
        write_chunk(output_directory, chunk, *arguments, **options)

    monkeypatch.setattr(dataset_writer, "_write_chunk", write_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        toughen.synth(data, tmp_path / "resumed", "apr+cutmix", count=70)
    toughen.synth(data, tmp_path / "resumed", "apr+cutmix", count=70)
    assert len(attempted_chunks) == 6 + 1
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "uninterrupted")


def test_class_name_cannot_escape_the_output_directory(tmp_path):
    write_classes(tmp_path / "data", 1)
    (tmp_path / "a.csv").write_text("data/red/000.png,../escaped\ndata/blue/000.png,=1+1\n")
    records = read_manifest(toughen.synth(tmp_path / "a.csv", tmp_path / "out", "flip", count=1))
    path_by_class = {record["class"]: tmp_path / "out" / record["file"] for record in records}
    assert path_by_class["=1+1"] == tmp_path / "out" / "=1+1" / "0.png"
    assert path_by_class["../escaped"].resolve(strict=True).parent.parent == tmp_path / "out"
    assert not (tmp_path / "escaped").exists()
