import math

import pytest
import skimage.data
import torch
from PIL import Image
from samples import FAST_OPTIONS, read_files, read_results

import toughen
from toughen import ToughenError
from toughen.training import loop


def interrupt_after_step(monkeypatch, interrupt_step):
    """Make training save a checkpoint at every step, and raise KeyboardInterrupt after that of `interrupt_step`."""
    save_checkpoint = loop.save_checkpoint

    def save_and_interrupt(path, step, *state):
        save_checkpoint(path, step, *state)
        if step == interrupt_step:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(loop, "MAX_CHECKPOINT_TIME_FRACTION", math.inf)
    monkeypatch.setattr(loop, "save_checkpoint", save_and_interrupt)


@pytest.mark.parametrize("model", ["compact", "paper-cnn", "test_efficientnet"])
def test_an_interrupted_run_resumes_to_identical_files(data, tmp_path, monkeypatch, model):
    options = FAST_OPTIONS | {"model": model, "steps": 8, "pretrained": False}
    toughen.train(data, tmp_path / "uninterrupted", "strong2d+rfc+mixup", **options)
    interrupt_after_step(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        toughen.train(data, tmp_path / "resumed", "strong2d+rfc+mixup", **options)
    with pytest.raises(ToughenError, match="not finished"):
        toughen.load(tmp_path / "resumed")
    toughen.train(data, tmp_path / "resumed", "mixup+rfc+strong2d", **options)
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "uninterrupted")


def test_an_interrupted_run_with_mining_resumes_to_identical_files(portrait, tmp_path, monkeypatch):
    for class_name, mode in (("color", "RGB"), ("gray", "L")):
        (tmp_path / "people" / class_name).mkdir(parents=True)
        Image.open(portrait).convert(mode).save(tmp_path / "people" / class_name / "0.png")
    options = FAST_OPTIONS | {"augment": "faces", "mine": True, "crop": "face", "steps": 6}
    toughen.train(tmp_path / "people", tmp_path / "uninterrupted", **options)
    interrupt_after_step(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        toughen.train(tmp_path / "people", tmp_path / "resumed", **options)
    toughen.train(tmp_path / "people", tmp_path / "resumed", **options)
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "uninterrupted")


def test_compact_network_learns_grayscale_textures(tmp_path):
    for class_name in ("brick", "gravel", "page"):
        texture = getattr(skimage.data, class_name)()
        (tmp_path / "data" / class_name).mkdir(parents=True)
        for index, (y, x) in enumerate(torch.randint(160, (200, 2)).tolist()):
            Image.fromarray(texture[y : y + 24, x : x + 24]).save(tmp_path / "data" / class_name / f"{index}.png")
    options = FAST_OPTIONS | {"size": 24, "steps": 150}
    classifier = toughen.train(tmp_path / "data", tmp_path / "run", "standard", **options)
    assert max(weight.abs().max() for weight in classifier.backbone.network.blocks.parameters()) < 10
    assert read_results(tmp_path / "run")["accuracy"] > 0.75


def test_a_nan_loss_stops_the_run(data, tmp_path, monkeypatch):
    def forward_to_nan(classifier, images):
        return classifier.head(classifier.backbone.extract_features(images / 255)) * torch.nan

    monkeypatch.setattr(toughen.Classifier, "forward", forward_to_nan)
    with pytest.raises(ToughenError, match="NaN"):
        toughen.train(data, tmp_path / "run", **FAST_OPTIONS)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_train_and_load_preserve_the_global_rng_state(data, tmp_path):
    rng_state = torch.get_rng_state()
    toughen.train(data, tmp_path, **FAST_OPTIONS | {"steps": 2})
    toughen.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), rng_state)
