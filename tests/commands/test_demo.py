"""The `toughen demo` command on stand-in networks. .ci/check-installs measures it with the real ones."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from samples import read_results
from stand_ins import use_small_models

import toughen
from toughen.datasets import demo_digits
from toughen.models.backbones.siglip2 import Siglip2Backbone

TEST_IMAGE_COUNT = 30
# The ten templates, and four renders of each.
TRAINING_IMAGE_COUNT = 50


def read_pixels(paths):
    return np.array([np.asarray(Image.open(path).resize((64, 64))).ravel() for path in paths])


def test_demo_trains_with_no_options_and_compares_with_the_nearest_template(tmp_path, monkeypatch, shell):
    use_small_models(monkeypatch)
    monkeypatch.setattr(demo_digits, "TEST_IMAGES_PER_CLASS", TEST_IMAGE_COUNT // 10)
    batch_sizes, extract_features = [], Siglip2Backbone.extract_features

    def record_batch_size(backbone, images):
        batch_sizes.append(len(images))
        return extract_features(backbone, images)

    monkeypatch.setattr(Siglip2Backbone, "extract_features", record_batch_size)
    stdout = shell("demo", "--out", tmp_path).out
    assert sum(batch_sizes) < TRAINING_IMAGE_COUNT + 2 * TEST_IMAGE_COUNT, "A test image was embedded twice."

    metrics, baselines = read_results(tmp_path), json.loads((tmp_path / "baselines.json").read_text())
    options = json.loads((tmp_path / "run" / "config.json").read_text())["options"]
    assert set(options.values()) == {None}
    assert (metrics["settings"]["task"], metrics["count"]) == ("objects", TEST_IMAGE_COUNT)
    test_paths = sorted(tmp_path.glob("data/test/*/*"))
    labels = np.array([int(path.parent.name) for path in test_paths])
    predicted_labels = [int(row["label"]) for row in toughen.predict(tmp_path / "run", test_paths)]
    assert metrics["accuracy"] == pytest.approx(np.mean(predicted_labels == labels))
    correlations = np.corrcoef(read_pixels(sorted(tmp_path.glob("data/train/*/*"))), read_pixels(test_paths))
    assert baselines["pixels"]["accuracy"] == pytest.approx(np.mean(correlations[10:, :10].argmax(axis=1) == labels))
    accuracies = [metrics["accuracy"], baselines["features"]["accuracy"], baselines["pixels"]["accuracy"]]
    assert re.findall(r"reads ([\d.]+%)", stdout) == [f"{accuracy:.1%}" for accuracy in accuracies]
    assert baselines["features"]["gain"] == pytest.approx(accuracies[0] - accuracies[1])

    page = (tmp_path / "report.html").read_text()
    assert len(re.findall(r"<figcaption>(\?|\d [✓✗])</figcaption>", page[: page.index("<h2")])) == TEST_IMAGE_COUNT
