"""`toughen export` for runs that train a whole network."""

import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import toughen


def test_onnxruntime_matches_predict(shell, run, data, unknown, portrait, tmp_path):
    onnx_path = tmp_path / "model.onnx"
    assert shell("export", run, "--out", onnx_path).status == 0
    session = onnxruntime.InferenceSession(onnx_path)
    classifier = toughen.load(run)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata == {"classes": classifier.classes, "threshold": classifier.threshold, "size": 16, "crop": "none"}
    assert b"site-packages" not in onnx_path.read_bytes()
    Image.open(portrait).resize((50, 31)).save(tmp_path / "wide.png")
    Image.open(portrait).resize((9, 12)).save(tmp_path / "tiny.png")
    paths = [data / "test", unknown, portrait, tmp_path / "wide.png", tmp_path / "tiny.png"]
    for prediction in classifier.predict(paths):
        images = np.stack([toughen.read_image(prediction["path"])] * 3)
        _, label, confidence, is_unknown = session.run(None, {"images": images})[:4]
        assert (metadata["classes"][label[2]], is_unknown[2]) == (prediction["label"], prediction["unknown"])
        assert confidence[2] == pytest.approx(prediction["confidence"], abs=0.01)


def test_export_does_not_overwrite_another_file(shell, run, tmp_path):
    onnx_path = tmp_path / "model.onnx"
    onnx_path.write_text("user content")
    result = shell("export", run, "--out", onnx_path)
    assert result.status == 2
    assert str(onnx_path) in result.err
    assert onnx_path.read_text() == "user content"


@pytest.mark.parametrize(("model", "size"), [("paper-cnn", 120), ("paper-cnn", 90), ("test_efficientnet", 32)])
def test_exported_logits_match_for_other_networks(data, tmp_path, model, size):
    options = {"model": model, "pretrained": False, "size": size, "steps": 2, "batch_size": 4}
    classifier = toughen.train(data / "train", tmp_path / "run", **options)
    session = onnxruntime.InferenceSession(toughen.export(tmp_path / "run", tmp_path / "model.onnx"))
    image = toughen.read_image(data / "test" / "red" / "000.png")
    expected = classifier(classifier.preprocessing(image)[None]).detach()
    np.testing.assert_allclose(session.run(["logits"], {"images": image[None].numpy()})[0], expected, atol=0.01)
