"""Code paths that need a GPU. When one is available, the other tests also train on it."""

import pytest
import torch
from samples import FAST_OPTIONS, FROZEN_OPTIONS, TEXTURES, write_patches

import toughen
from toughen.models.backbones.dlib_resnet import FaceResNet
from toughen.runtime import distributed
from toughen.training import loop

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@needs_gpu
@pytest.mark.parametrize("image_memory_fraction", [0.1, 0], ids=["device", "workers"])
@pytest.mark.parametrize("model", ["compact", "paper-resnet18-quarter"])
def test_training_steps_do_not_synchronize_with_the_gpu(model, image_memory_fraction, data, tmp_path, monkeypatch):
    def iter_steps_without_sync(steps, *_):
        try:
            for step in steps:
                # The first steps initialize state and the last one saves a checkpoint, so they may synchronize.
                torch.cuda.set_sync_debug_mode("error" if 30 < step < steps[-1] else "default")
                yield step
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(loop, "track_progress", iter_steps_without_sync)
    monkeypatch.setattr(loop, "get_worker_count", lambda _: 2)
    monkeypatch.setattr(loop, "MAX_IMAGE_MEMORY_FRACTION", image_memory_fraction)
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 1000)
    toughen.train(data, tmp_path / "run", "rfc+apr", **FAST_OPTIONS | {"model": model, "steps": 150})
    assert compute_accuracy(tmp_path / "run", data / "test") > 0.9


@needs_gpu
@pytest.mark.parametrize("options", [FROZEN_OPTIONS, FAST_OPTIONS], ids=["frozen", "network"])
def test_predictions_match_on_cpu_and_gpu(options, tmp_path):
    train_directory, test_directory = (
        write_patches(tmp_path / "a", TEXTURES, 8),
        write_patches(tmp_path / "b", TEXTURES, 10, seed=8),
    )
    toughen.train(train_directory, tmp_path / "run", device="cuda", **options)
    cpu_rows, gpu_rows = (toughen.load(tmp_path / "run", device).predict(test_directory) for device in ("cpu", "cuda"))
    assert [row["label"] for row in cpu_rows] == [row["label"] for row in gpu_rows]
    assert [row["score"] for row in cpu_rows] == pytest.approx([row["score"] for row in gpu_rows], rel=0.05, abs=0.05)


@needs_gpu
def test_face_embeddings_on_a_gpu_have_the_precision_of_float32():
    network, faces = FaceResNet().eval().requires_grad_(False), 255 * torch.rand(8, 3, 150, 150)
    expected = network(faces)
    # TF32 has a relative error above 1e-4.
    assert (network.cuda()(faces.cuda()).cpu() - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), False), ((7, 5), True), ((12, 0), True)])
def test_a_gpu_without_kernels_is_not_the_default(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"])
    assert distributed._has_supported_gpu() == expected


def test_out_of_memory_exits_with_the_options_to_change(shell, data, tmp_path, monkeypatch):
    def raise_out_of_memory(**_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(toughen, "train", raise_out_of_memory)
    result = shell("train", data, "--out", tmp_path)
    assert result.status == 2
    assert "--batch-size" in result.err


def compute_accuracy(run_directory, directory):
    rows = toughen.load(run_directory).predict(directory)
    return sum(f"/{row['label']}/" in row["path"] for row in rows) / len(rows)
