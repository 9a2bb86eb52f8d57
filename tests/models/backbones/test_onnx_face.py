import pytest
import skimage.data
import torch
from face_networks import FivePointNetwork, export_network
from PIL import Image
from torch import nn

import toughen
from toughen import Scene
from toughen.faces.search import find_face
from toughen.models.backbones import onnx_face
from toughen.models.backbones.onnx_face import OnnxFaceBackbone
from toughen.runtime.image_tensors import stack_images


@pytest.fixture(autouse=True)
def _reduce_probe_count(monkeypatch):
    monkeypatch.setattr(onnx_face, "_PROBE_FACE_COUNT", 8)


def build_linear_network(output_count=32):
    return nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(147, output_count))


@pytest.mark.parametrize(
    ("convention", "metadata", "pixel_range"),
    [
        ({"black": 0, "white": 255, "is_channels_last": True}, {}, "0..255"),
        ({"is_bgr": True}, {"channel_order": "BGR"}, "-1..1"),
        ({"black": 0, "white": 1}, {}, "0..1"),
    ],
)
def test_each_input_convention_gives_the_same_embedding(portrait, tmp_path, convention, metadata, pixel_range):
    shape = (1, 112, 112, 3) if convention.get("is_channels_last") else (1, 3, 112, 112)
    path = export_network(FivePointNetwork(**convention), tmp_path / "network.onnx", shape, **metadata)
    backbone = OnnxFaceBackbone.from_file(str(path))
    assert backbone.architecture.arguments["pixel_range"] == pixel_range
    crops = stack_images([find_face(portrait, 112).crop_image(112, "five-point")]) / 255
    with torch.no_grad():
        expected = FivePointNetwork(0, 1)(torch.cat([crops, crops.flip(3)])).sum(dim=0)
    assert backbone.extract_features(crops)[0] == pytest.approx(expected / expected.norm(), abs=1e-3)


def test_metadata_sets_the_input_convention(tmp_path):
    path = export_network(build_linear_network(), tmp_path / "a.onnx", pixel_range="0..1", channel_order="BGR")
    arguments = OnnxFaceBackbone.from_file(str(path)).architecture.arguments
    assert (arguments["pixel_range"], arguments["channel_order"]) == ("0..1", "BGR")


def test_a_run_predicts_updates_and_exports_without_the_file(portrait, face, tmp_path):
    second, stranger = (
        Image.fromarray((255 * face).astype("uint8")).resize((120, 120)) for face in skimage.data.lfw_subset()[1:3]
    )

    def add_person(name, image):
        (tmp_path / "data" / name).mkdir(parents=True)
        image.save(tmp_path / "data" / name / "0.png")

    add_person("eileen", Image.open(portrait))
    add_person("second", second)
    path = export_network(FivePointNetwork(), tmp_path / "network.onnx", has_dynamic_batch=False)
    toughen.train(tmp_path / "data", tmp_path / "run", "none", model=path)
    path.unlink()
    queries = [face.render(Scene(yaw=20, smile=1, zoom=0.8), 200)[0].permute(1, 2, 0).numpy(), stranger]
    known_row, stranger_row = rows = toughen.load(tmp_path / "run").predict(queries)
    assert (known_row["label"], known_row["unknown"], stranger_row["unknown"]) == ("eileen", False, True)

    toughen.export(tmp_path / "run", tmp_path / "model.zip")
    scores = [prediction.score for prediction in toughen.Predictor(tmp_path / "model.zip").predict(queries)]
    assert scores == pytest.approx([row["score"] for row in rows], abs=1e-3)

    add_person("third", stranger)
    (row,) = toughen.train(tmp_path / "data", tmp_path / "run", update=True).predict(stranger.rotate(8))
    assert (row["label"], row["unknown"]) == ("third", False)


def test_files_that_are_not_face_networks_are_refused(tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    (tmp_path / "empty.onnx").touch()
    constant_network = build_linear_network()
    nn.init.zeros_(constant_network[-1].weight)
    paths = [
        tmp_path / "missing.onnx",
        tmp_path / "text.onnx",
        tmp_path / "empty.onnx",
        export_network(nn.Flatten(), tmp_path / "size.onnx", (1, 3, 224, 224)),
        export_network(nn.Flatten(), tmp_path / "map.onnx"),
        export_network(build_linear_network(2), tmp_path / "classifier.onnx"),
        export_network(build_linear_network(), tmp_path / "batch.onnx", (4, 3, 112, 112), has_dynamic_batch=False),
        export_network(build_linear_network(), tmp_path / "metadata.onnx", pixel_range="1..2"),
        export_network(constant_network, tmp_path / "constant.onnx"),
    ]
    for path in paths:
        with pytest.raises(toughen.ToughenError, match=path.name):
            OnnxFaceBackbone.from_file(str(path))
