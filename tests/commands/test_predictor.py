"""`toughen.Predictor`, and `predict` on a MODEL.zip."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from samples import require_equal_rows

import toughen
from toughen import ToughenError

# Runs the command line as if only the light distribution's largest dependencies were installed.
LIGHT_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "timm", "numba", "scipy", "skimage", "sklearn", "onnx"]))
from toughen.cli import main
main()
"""


def run_without_torch(*arguments, **options):
    command = [sys.executable, "-c", LIGHT_SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def test_archive_and_run_give_the_same_predictions(archive, run, data, unknown, portrait):
    images = [data / "test", unknown, portrait.read_bytes()]
    expected_rows = toughen.predict(run, images, device="cpu")
    assert {row["unknown"] for row in expected_rows} == {True, False}
    require_equal_rows(toughen.predict(archive, images), expected_rows)
    for model in (archive, run):
        predictor = toughen.Predictor(model, device="cpu")
        assert predictor.classes == ["blue", "green", "red"]
        require_equal_rows([prediction.to_row() for prediction in predictor.predict(images)], expected_rows)


def test_threads_can_share_a_predictor(archive, run, data):
    paths = sorted(data.glob("test/*/*"))
    for model in (archive, run):
        predictor = toughen.Predictor(model, device="cpu")
        with ThreadPoolExecutor(8) as executor:
            assert list(executor.map(predictor.predict, paths)) == list(map(predictor.predict, paths))


def test_face_archive_needs_no_torch_cache_or_download(run, portrait, unknown, tmp_path):
    description_path = shutil.copytree(run, tmp_path / "run") / "classifier.json"
    description = json.loads(description_path.read_text())
    description["preprocessing"]["crop"] = "face"
    description_path.write_text(json.dumps(description))
    pair = Image.new("RGB", (1024, 512))
    for left in (0, 512):
        pair.paste(Image.open(portrait), (left, 0))
    pair.save(tmp_path / "pair.png")
    images = [tmp_path / "pair.png", unknown / "000.png"]
    expected_rows = toughen.predict(tmp_path / "run", images, every_face=True, device="cpu")
    assert [(row["box"] is None, row["reason"] is None) for row in expected_rows] == [(False, True)] * 2 + [
        (True, False)
    ]
    archive = toughen.export(tmp_path / "run", tmp_path / "model.zip")
    offline = {"TOUGHEN_CACHE": str(tmp_path / "cache"), "TOUGHEN_MODELS": "", "PIP_NO_INDEX": "1"}
    result = run_without_torch("predict", archive, *images, "--every-face", "--json", env=os.environ | offline)
    require_equal_rows(json.loads(result.stdout), expected_rows)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("command", ["predict", "export"])
def test_command_that_needs_torch_says_what_to_install(command, run, unknown, tmp_path):
    result = run_without_torch(command, run, *([unknown] if command == "predict" else ["--out", tmp_path / "a.zip"]))
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "pip install" in result.stderr


def test_unsupported_model_or_option_is_named(archive, run, unknown, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"")
    for model, device, expected_text in (
        (tmp_path / "missing.zip", None, "missing.zip"),
        (tmp_path / "model.onnx", None, "MODEL.zip"),
        (archive, "cuda", "--device"),
    ):
        with pytest.raises(ToughenError, match=expected_text):
            toughen.Predictor(model, device)
    for model in (archive, run):
        with pytest.raises(ToughenError, match="no object detector"):
            toughen.Predictor(model).predict(unknown, every_object=True)
