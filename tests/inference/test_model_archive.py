import json
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import pytest

import toughen
from toughen import ToughenError
from toughen.faces.framing import Framing
from toughen.inference import model_archive
from toughen.inference.model_archive import GRAPH_MEMBER, MANIFEST_MEMBER, WEIGHTS_MEMBER, ModelArchive
from toughen.preprocessing import ArrayPreprocessing


def read_members(path):
    with zipfile.ZipFile(path) as zip_file:
        return {name: zip_file.read(name) for name in zip_file.namelist()}


def write_members(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as zip_file:
        for name, content in members.items():
            zip_file.writestr(name, content)
    return path


def require_load_error(path, expected_text=""):
    with pytest.raises(ToughenError) as error_info:
        toughen.Predictor(path)
    assert str(path) in str(error_info.value)
    assert expected_text in str(error_info.value)


def test_archive_round_trips_every_field(tmp_path):
    framing = Framing(160, 160, 80.5, 90, 100, 0.1, True)
    preprocessing = ArrayPreprocessing(32, "face", (1.0, 900.0), framing, True, True, faceless_classes=("nobody",))
    expected = ModelArchive(["绿\udcff", "nobody"], preprocessing, None, 0.5, b"graph", b"", {"model.tflite": b"data"})
    (tmp_path / "model.zip").write_bytes(expected.to_bytes())
    assert ModelArchive.from_file(tmp_path / "model.zip") == expected


def test_archive_holds_no_thumbnail_or_path(archive, run, data):
    assert set(read_members(archive)) == {MANIFEST_MEMBER, GRAPH_MEMBER, WEIGHTS_MEMBER}
    content = archive.read_bytes()
    for text in (str(data), str(run), "site-packages", "src/toughen", ".py", ".png"):
        # The weights may contain any short byte sequence.
        assert text.encode() not in content.replace(read_members(archive)[WEIGHTS_MEMBER], b"")


def test_recompressed_archive_gives_the_same_predictions(archive, unknown, tmp_path):
    path = write_members(tmp_path / "model.zip", read_members(archive), zipfile.ZIP_DEFLATED)
    assert toughen.Predictor(path).predict(unknown) == toughen.Predictor(archive).predict(unknown)


def test_truncated_or_corrupted_file_is_reported(archive, tmp_path):
    content, path = archive.read_bytes(), tmp_path / "model.zip"
    for length in (0, 10, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        require_load_error(path, "damaged")
    for offset in (60, len(content) // 2):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        require_load_error(path, "CRC")


@pytest.mark.parametrize("name", [MANIFEST_MEMBER, GRAPH_MEMBER, WEIGHTS_MEMBER])
@pytest.mark.parametrize("content", [None, b"", b"[]"])
def test_missing_or_invalid_member_is_reported(archive, tmp_path, name, content):
    members = {key: value for key, value in (read_members(archive) | {name: content}).items() if value is not None}
    require_load_error(write_members(tmp_path / "model.zip", members), "toughen export")


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"format": "other"}, "not a toughen model"),
        ({"classes": ["a", "b"]}, "shapes"),
        ({"classes": [1, 2, 3]}, "classes"),
        ({"threshold": "high"}, "high"),
        ({"preprocessing": {"size": 32}}, "shapes"),
        ({"preprocessing": {"size": 1}}, "size"),
        ({"preprocessing": {"size": 16, "crop": "face"}}, ".tflite"),
    ],
)
def test_invalid_manifest_is_reported(archive, tmp_path, fields, expected_text):
    members = read_members(archive)
    members[MANIFEST_MEMBER] = json.dumps(json.loads(members[MANIFEST_MEMBER]) | fields)
    require_load_error(write_members(tmp_path / "model.zip", members), expected_text)


def test_size_limits_apply_before_decompression(archive, tmp_path, monkeypatch):
    members = read_members(archive)
    zeros = {WEIGHTS_MEMBER: bytes(2 * model_archive.MAX_EXEMPT_BYTES)}
    require_load_error(write_members(tmp_path / "zeros.zip", members | zeros, zipfile.ZIP_DEFLATED), "unpacks to")
    require_load_error(write_members(tmp_path / "bzip2.zip", members, zipfile.ZIP_BZIP2), "compression")
    monkeypatch.setattr(model_archive, "MAX_UNPACKED_BYTES", sum(map(len, members.values())) - 1)
    require_load_error(archive, "unpacks to")


def test_graph_cannot_read_a_file_outside_the_archive(archive, tmp_path, monkeypatch):
    content = ModelArchive.from_file(archive)
    (tmp_path / "private.data").write_bytes(content.weights)
    model = onnx.load_from_string(content.graph)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    next(entry for entry in tensor.external_data if entry.key == "location").value = "private.data"
    (tmp_path / "model.zip").write_bytes(replace(content, graph=model.SerializeToString()).to_bytes())
    monkeypatch.chdir(tmp_path)
    require_load_error(tmp_path / "model.zip", "private.data")


def test_nan_weights_give_an_error_instead_of_a_label(archive, unknown, tmp_path):
    content = ModelArchive.from_file(archive)
    weights = np.full(len(content.weights) // 4, np.nan, np.float32).tobytes()
    (tmp_path / "model.zip").write_bytes(replace(content, weights=weights).to_bytes())
    with pytest.raises(ToughenError, match="NaN"):
        toughen.predict(tmp_path / "model.zip", unknown)
