import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from covers import make_cover, place_in_scene
from PIL import Image, ImageDraw
from skimage import data

import toughen
from toughen import Cutout
from toughen.models.backbones.siglip2 import SIGLIP2_NAME, Siglip2Backbone
from toughen.training import render_network
from toughen.training.presets import DINOV2_SMALL, RenderNetworkConfig
from toughen.training.tasks import objects

# The first two are each other's mirror image.
SYMBOLS = {
    "left": [(25, 50), (70, 25), (70, 75)],
    "right": [(75, 50), (30, 25), (30, 75)],
    "bar": [(20, 43), (80, 43), (80, 57), (20, 57)],
}


def draw_symbol(name):
    image = Image.new("RGBA", (100, 100))
    ImageDraw.Draw(image).ellipse((1, 1, 98, 98), (10, 70, 170))
    ImageDraw.Draw(image).polygon(SYMBOLS[name], "white")
    return image


def make_real_image(name, index):
    """Pasted on a real photo, by none of the renderer's code."""
    rng = np.random.default_rng(index)
    top, left = rng.integers(0, 200, 2)
    image = Image.fromarray(data.astronaut()[top : top + 120, left : left + 120])
    sign = draw_symbol(name).rotate(rng.uniform(-8, 8))
    image.paste(sign, tuple(rng.integers(4, 16, 2).tolist()), sign)
    return image.point(lambda level: level * 0.6)


def write_dataset(directory, make_image, count=1):
    for name in SYMBOLS:
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            make_image(name, index).save(directory / name / f"{len(list((directory / name).iterdir()))}.png")
    return directory


def test_synth_writes_scenes_that_replay(tmp_path):
    toughen.synth(
        write_dataset(tmp_path / "in", lambda name, _: draw_symbol(name)), tmp_path / "out", "cutouts", count=4, size=32
    )
    rows = [json.loads(line) for line in (tmp_path / "out" / "manifest.jsonl").read_text().splitlines()]
    assert len(rows) >= 4
    for row in rows:
        donor = Cutout.from_picture(row["donor"]) if row.get("donor") else None
        (replayed,) = Cutout.from_picture(row["source"]).render(toughen.Scene.from_dict(row["scene"]), 32, donor=donor)
        assert torch.equal(replayed, toughen.read_image(tmp_path / "out" / row["file"]))


@pytest.fixture
def short_schedule(monkeypatch):
    """The default method, on a backbone that costs a thirtieth of SigLIP 2 and with a briefly trained network."""
    network = RenderNetworkConfig(image_size=24, step_limits=(60, 60), fine_tuning_steps=30, validation_render_count=48)
    preset = replace(objects.TEMPLATES, model=DINOV2_SMALL, size=70, render_network=network)
    monkeypatch.setattr(objects, "TEMPLATES", preset)
    monkeypatch.setitem(objects.ObjectsTask.presets, preset.name, preset)


def test_drawings_alone_classify_real_images_of_mirrored_classes(tmp_path, short_schedule):
    directory = write_dataset(tmp_path / "in", lambda name, _: draw_symbol(name))
    toughen.train(directory, run := tmp_path / "run", model=SIGLIP2_NAME, size=224)
    classifier = toughen.load(run)
    rows = classifier.predict([make_real_image(name, index) for name in SYMBOLS for index in range(5)])
    assert [row["label"] for row in rows] == [name for name in SYMBOLS for _ in range(5)]
    assert sum(row["unknown"] for row in rows) <= 2
    assert classifier.predict(Image.fromarray(data.grass()))[0]["unknown"]
    assert json.loads((run / "results.json").read_text()).get("accuracy") is None
    assert "flat: left" in (run / "report.html").read_text()


def test_real_images_among_templates_are_listed_and_scored(tmp_path, short_schedule):
    directory = write_dataset(
        write_dataset(tmp_path / "in", lambda name, _: draw_symbol(name)),
        lambda name, n: make_real_image(name, n + 9 * len(name)),
        4,
    )
    toughen.train(directory, run := tmp_path / "run")
    results = json.loads((run / "results.json").read_text())
    assert results["count"] == 12
    assert results["accuracy"] > 0.9
    assert len(results["remarks"]) == 12


def test_update_fine_tunes_the_network_for_a_new_class(tmp_path, short_schedule, monkeypatch):
    monkeypatch.setattr(render_network, "MAX_FINE_TUNED_FRACTION", 0.4)
    directory = write_dataset(tmp_path / "in", lambda name, _: draw_symbol(name))
    (directory / "bar").rename(tmp_path / "bar")
    toughen.train(directory, run := tmp_path / "run", task="objects")
    step_counts, train_classifier = [], render_network.train_classifier

    def record_steps(network, loader, *arguments):
        step_counts.append(loader.step_count)
        train_classifier(network, loader, *arguments)

    monkeypatch.setattr(render_network, "train_classifier", record_steps)
    (tmp_path / "bar").rename(directory / "bar")
    toughen.train(directory, run, update=True)
    rows = toughen.predict(run, [make_real_image(name, index) for name in SYMBOLS for index in range(5)])
    assert [row["label"] for row in rows] == [name for name in SYMBOLS for _ in range(5)]
    assert step_counts == [30]

    weights = toughen.load(run).backbone.trained_head.weight
    (directory / "left").rename(tmp_path / "left")
    assert torch.equal(toughen.train(directory, run, update=True).backbone.trained_head.weight, weights[[0, 2]])
    assert step_counts == [30]


def test_default_run_on_covers_rejects_a_lookalike_in_every_interface(tmp_path):
    covers = {name: make_cover(name) for name in ("astronaut", "coffee")}
    for split, images in {
        "in": covers,
        "test": {name: place_in_scene(image) for name, image in covers.items()},
    }.items():
        for name, image in images.items():
            (tmp_path / split / name).mkdir(parents=True)
            image.save(tmp_path / split / name / "0.png")
    toughen.train(tmp_path / "in", run := tmp_path / "run", task="objects")
    classifier = toughen.load(run)
    assert isinstance(classifier.backbone, Siglip2Backbone)  # Printed templates need no network.
    lookalike = Image.merge("RGB", covers["coffee"].split()[::-1])
    images = [*sorted(tmp_path.glob("test/*/*")), place_in_scene(lookalike)]
    rows = classifier.predict(images)
    assert [(row["label"], row["unknown"]) for row in rows] == [
        ("astronaut", False),
        ("coffee", False),
        ("coffee", True),
    ]

    archive_rows = toughen.predict(toughen.export(run, tmp_path / "model.zip"), images)
    assert [row["score"] for row in archive_rows] == pytest.approx([row["score"] for row in rows], abs=0.05)
    classifier.keypoints = None
    assert classifier.predict(images[2])[0]["score"] < rows[2]["score"] - 0.5
    (run / "keypoints.safetensors").write_bytes(b"damaged")
    with pytest.raises(toughen.ToughenError, match="damaged"):
        toughen.load(run)
