"""Generators of small datasets, and helpers that run the command line in a subprocess."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
from PIL import Image

COLORS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (200, 50, 40)}
FAST_OPTIONS = {"model": "compact", "size": 16, "steps": 40, "batch_size": 16}
FAST_FLAGS = [argument for name, value in FAST_OPTIONS.items() for argument in (f"--{name.replace('_', '-')}", value)]
# The default backbone on 5×5 patches, which is ten times as fast.
FROZEN_OPTIONS = {"size": 70}
TEXTURES = ("brick", "grass", "immunohistochemistry")


def write_images(directory, color, count, seed=0, image_size=16):
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng([seed, *color])
    for index in range(count):
        pixels = rng.normal(color, 25, (image_size, image_size, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index:03}.png")
    return directory


def write_classes(root, count=12, seed=0, colors=COLORS):
    for name, color in colors.items():
        write_images(root / name, color, count, seed)
    return root


def build_command(*arguments):
    return [sys.executable, "-m", "toughen", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(build_command(*arguments), capture_output=True, text=True, timeout=300, **options)


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def require_equal_rows(rows, expected_rows, tolerance=1e-3):
    """Assert that two results of `predict` are equal, up to `tolerance` in each score and probability."""
    for row, expected in zip(rows, expected_rows, strict=True):
        approximations = {
            key: pytest.approx(expected[key], rel=tolerance, abs=tolerance) for key in ("score", "confidence")
        }
        assert row == expected | approximations | {"top": row["top"]}
        confidences, expected_confidences = ([entry["confidence"] for entry in item["top"]] for item in (row, expected))
        assert confidences == pytest.approx(expected_confidences, abs=tolerance)


def make_smooth_noise(rng, image_size=48):
    """Return a unique low-frequency image that carries no class information."""
    low_resolution_image = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8))
    return low_resolution_image.resize((image_size, image_size), Image.Resampling.BICUBIC)


def write_patches(root, names, count, seed=0, image_size=48):
    """Write patches of scikit-image's sample images, one class per image. The patches of one call do not overlap."""
    for name in names:
        image = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
        (root / name).mkdir(parents=True, exist_ok=True)
        corners = [
            (x, y)
            for x in range(0, image.width - image_size, image_size)
            for y in range(0, image.height - image_size, image_size)
        ]
        for index, (x, y) in enumerate(np.random.default_rng(0).permutation(corners)[seed : seed + count].tolist()):
            image.crop((x, y, x + image_size, y + image_size)).save(root / name / f"{seed + index:03}.png")
    return root


def run_with_torchrun(*arguments):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
    return subprocess.run(
        [*launcher, "--master-addr", "127.0.0.1", "--master-port", str(port), *build_command(*arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )


def write_video(path, frames, frame_rate=10, codec="mp4v"):
    """Encode `frames`, uint8 RGB arrays (H, W, 3), in the container that the extension of `path` names."""
    import cv2

    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), frame_rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return path
