import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
import skimage.data
import timm
import torch
from PIL import Image
from samples import require_equal_rows, write_classes

import toughen
from toughen.core.atomic_files import write_files_atomically
from toughen.models import onnx_export
from toughen.models.backbones.backbone import EnsembleBackbone
from toughen.models.heads.prototype_head import EnsembleHead
from toughen.models.serialization import serialize_classifier


@pytest.fixture(scope="module")
def large_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large_images")
    for name, size in {"chelsea": (2100, 1400), "coffee": (601, 1333), "rocket": (1027, 1027)}.items():
        Image.fromarray(getattr(skimage.data, name)()).resize(size).save(directory / f"{name}.jpg")
    return directory


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("small_dataset"), 2)


@pytest.fixture(scope="module")
def frozen_run(small_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("frozen_run")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), directory / "model", safe_serialization=True)
    toughen.train(small_dataset, directory / "run", "none", model=directory / "model", freeze=True)
    return directory / "run"


@pytest.fixture(scope="module")
def default_run(small_dataset, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("default_run") / "run"
    toughen.train(small_dataset, run_directory, "none", size=112)
    return run_directory


def compile_in_openvino(path):
    # On some processors OpenVINO would otherwise compute in 16 bits.
    return openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})


def export_and_compare(run_directory, images, output_path):
    """Assert that onnxruntime and OpenVINO agree with `toughen.predict`, and return the metadata and description."""
    session = onnxruntime.InferenceSession(toughen.export(run_directory, output_path))
    openvino_model = compile_in_openvino(output_path)
    assert [output.name for output in session.get_outputs()] == ["logits", "label", "confidence", "unknown", "score"]
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    for row in toughen.predict(run_directory, images, device="cpu"):
        pixels = np.asarray(Image.open(row["path"])).transpose(2, 0, 1)[None]
        _, label, confidence, unknown, score = (values[0] for values in session.run(None, {"images": pixels}))
        assert (metadata["classes"][label], unknown) == (row["label"], row["unknown"])
        assert (score, confidence) == pytest.approx((row["score"], row["confidence"]), rel=1e-4, abs=1e-4)
        # A backbone in 8-bit integers amplifies the differences in rounding between runtimes.
        _, openvino_label, *_, openvino_score = (values[0] for values in openvino_model(pixels).to_tuple())
        assert openvino_score == pytest.approx(score, abs=0.05)
        assert openvino_label == label or row["top"][1]["confidence"] > 0.5 * confidence
    return metadata, session.get_modelmeta().description


def export_portable_and_compare(run_directory, images, output_path):
    """Assert that the portable model gives the same outputs in three runtimes, with its metadata's preprocessing."""
    toughen.export(run_directory, output_path, portable=True)
    model = onnx.load(output_path)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    assert {tensor.data_type for tensor in model.graph.initializer} <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    session, openvino_model = onnxruntime.InferenceSession(output_path), compile_in_openvino(output_path)
    opencv_model = cv2.dnn.readNetFromONNX(str(output_path))
    size, output_names = metadata["preprocessing"]["size"], [output.name for output in session.get_outputs()]
    assert [(value.name, value.type, value.shape) for value in session.get_inputs()] == [
        ("images", "tensor(float)", [1, 3, size, size])
    ]
    assert output_names[0] == "logits"
    rows = toughen.predict(run_directory, images, device="cpu")
    assert len({row["label"] for row in rows}) == 3
    for row in rows:
        image = Image.open(row["path"])
        filter_name = metadata["preprocessing"]["upscale_filter" if image.width < size else "downscale_filter"]
        pixels = np.asarray(image.resize((size, size), Image.Resampling[filter_name.upper()]), np.float32)
        inputs = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] * np.float32(metadata["preprocessing"]["scale"]))
        expected_outputs = session.run(None, {"images": inputs})
        assert metadata["classes"][expected_outputs[1][0]] == row["label"]
        assert expected_outputs[4][0] == pytest.approx(row["score"], abs=0.05)
        opencv_model.setInput(inputs)
        for outputs in (opencv_model.forward(output_names), openvino_model(inputs).to_tuple()):
            for output, expected in zip(outputs, expected_outputs, strict=True):
                np.testing.assert_allclose(output.astype(float).ravel(), expected.astype(float).ravel(), 1e-3, 1e-3)


def test_portable_default_run_agrees_in_opencv_and_openvino(default_run, small_dataset, tmp_path):
    export_portable_and_compare(default_run, small_dataset, tmp_path / "model.onnx")


def test_portable_trained_network_agrees_in_opencv_and_openvino(run, small_dataset, tmp_path):
    # With an input of 50 px, the graph downscales to the network's 16 px, as it does for an ensemble.
    path = shutil.copytree(run, tmp_path / "run") / "classifier.json"
    description = json.loads(path.read_text())
    description["preprocessing"]["size"] = 50
    path.write_text(json.dumps(description))
    export_portable_and_compare(path.parent, small_dataset, tmp_path / "model.onnx")


def test_portable_tanh_gelu_agrees_in_opencv_and_openvino(small_dataset, tmp_path):
    network = timm.create_model("test_convnext")
    assert "GELUTanh" in str(network)  # As in SigLIP 2.
    timm.models._hub.save_for_hf(network, tmp_path / "model", safe_serialization=True)
    toughen.train(small_dataset, tmp_path / "run", "none", model=tmp_path / "model", freeze=True)
    export_portable_and_compare(tmp_path / "run", small_dataset, tmp_path / "model.onnx")


def test_archive_of_default_run_agrees_with_predict(default_run, small_dataset, large_images, tmp_path):
    images, archive = [large_images, small_dataset], toughen.export(default_run, tmp_path / "model.zip")
    require_equal_rows(toughen.predict(archive, images), toughen.predict(default_run, images, device="cpu"))


def test_archive_is_reproducible_and_cannot_be_portable(run, archive, tmp_path):
    copy = toughen.export(shutil.copytree(run, tmp_path / "run"), tmp_path / "a.ZIP")
    assert copy.read_bytes() == archive.read_bytes()
    with pytest.raises(toughen.ToughenError, match="--portable"):
        toughen.export(run, tmp_path / "b.zip", portable=True)


def test_default_run_agrees_with_predict_on_large_jpegs(default_run, small_dataset, large_images, tmp_path):
    images = [large_images, small_dataset / "red"]
    metadata, description = export_and_compare(default_run, images, tmp_path / "model.onnx")
    assert (sorted(metadata), description) == (["classes", "crop", "size", "threshold"], "")


def test_frozen_timm_backbone_exports_with_large_weights_in_a_second_file(
    frozen_run, large_images, tmp_path, monkeypatch
):
    monkeypatch.setattr(onnx_export, "MAX_EMBEDDED_WEIGHT_BYTES", 1000)
    metadata, _ = export_and_compare(frozen_run, large_images, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.data").stat().st_size > (tmp_path / "model.onnx").stat().st_size
    assert metadata["classes"] == ["blue", "green", "red"]


def test_ensemble_exports_with_its_intensity_levels(frozen_run, run, large_images, tmp_path):
    frozen, network = toughen.load(frozen_run), toughen.load(run)
    ensemble_weights = {
        "logit_weights": torch.tensor([1.0, 0.1]),
        "score_weights": torch.tensor([1.0, 0.2]),
        "class_weights": torch.rand(3),
    }
    ensemble = toughen.Classifier(
        EnsembleBackbone(frozen.backbone, network.backbone, network.head),
        EnsembleHead(frozen.head.state_dict() | ensemble_weights),
        frozen.classes,
        replace(frozen.preprocessing, levels=(100.0, 4000.0)),
    )
    ensemble.threshold = frozen.threshold
    write_files_atomically(shutil.copytree(frozen_run, tmp_path / "run"), serialize_classifier(ensemble))
    metadata, description = export_and_compare(tmp_path / "run", large_images, tmp_path / "model.onnx")
    assert metadata["levels"] == [100, 4000]
    assert [word for word in description.replace(",", "").split() if word.isdigit()][-4:] == ["100", "0", "4000", "255"]


def test_run_stored_without_full_decode_keeps_reduced_size_decoding(run, large_images, tmp_path):
    path = shutil.copytree(run, tmp_path / "run") / "classifier.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"preprocessing": {"size": 16, "crop": "none"}}))
    image_path = large_images / "chelsea.jpg"
    with Image.open(image_path) as image:
        image.draft(None, (256, 256))
        expected = np.asarray(image.resize((16, 16), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    assert np.array_equal(toughen.load(path.parent).preprocessing(image_path), expected)
    assert not np.array_equal(toughen.load(run).preprocessing(image_path), expected)
