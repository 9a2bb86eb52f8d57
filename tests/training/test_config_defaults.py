import pytest
from PIL import Image

from toughen.datasets.index import DatasetIndex
from toughen.datasets.scanning import Sample
from toughen.models.backbones.siglip2 import SIGLIP2_NAME
from toughen.training.config_resolution import MOBILENET, resolve_config
from toughen.training.options import TrainOptions
from toughen.training.presets import DINOV2_SMALL
from toughen.training.tasks.photos import PHOTOS


def create_index(directory, image_count, image_size):
    """Return an index that lists one image `image_count` times."""
    Image.new("RGB", (image_size, image_size)).save(directory / "0.png")
    return DatasetIndex("data", [Sample(str(directory / "0.png"), "a")] * image_count, [], {})


@pytest.mark.parametrize(
    ("options", "image_count", "image_size", "expected"),
    [
        ({}, 300, 224, (SIGLIP2_NAME, True, 224)),
        ({}, 300, 65, (SIGLIP2_NAME, True, 224)),
        ({}, 300, 64, (DINOV2_SMALL, True, 64)),
        ({"size": 112}, 300, 224, (DINOV2_SMALL, True, 112)),
        ({}, 50_000, 32, (DINOV2_SMALL, True, 32)),
        ({"model": "resnet18"}, 300, 100, ("resnet18", True, 224)),
        ({"freeze": False}, 300, 224, (MOBILENET, False, 224)),
        ({"steps": 9}, 300, 32, (MOBILENET, False, 64)),
        ({"epochs": 2}, 50_000, 32, ("compact-wide", False, 32)),
        ({"lr": 0.1}, 10_000, 32, ("compact", False, 32)),
        ({"freeze": False, "crop": "face"}, 300, 224, (MOBILENET, False, 112)),
        ({"freeze": False, "model": DINOV2_SMALL}, 300, 224, (DINOV2_SMALL, False, 224)),
        ({"model": "paper-cnn"}, 300, 224, ("paper-cnn", False, 120)),
        ({"model": "resnet18", "pretrained": False, "size": 40}, 300, 224, ("resnet18", False, 40)),
    ],
)
def test_default_model_and_size_depend_on_the_data(options, image_count, image_size, expected, tmp_path):
    config = resolve_config(TrainOptions(task="photos", **options), create_index(tmp_path, image_count, image_size), [])
    assert (config.model, config.freeze, config.preprocessing.size) == expected


@pytest.mark.parametrize(
    ("image_count", "image_size", "expected_size"),
    [(300, 32, 224), (5000, 32, 168), (50_000, 32, 168), (50_000, 16, 140), (50_000, 64, 224), (9, 99, None)],
)
def test_upscaled_size_depends_on_image_count_and_size(image_count, image_size, expected_size, tmp_path):
    config = resolve_config(TrainOptions(), create_index(tmp_path, image_count, image_size), [], preset=PHOTOS)
    assert config.upscaled_size == expected_size
