"""Commands under a killed process, a full disk, changed inputs, concurrent use and a read-only installation."""

import errno
import logging
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from samples import FAST_FLAGS, FAST_OPTIONS, read_files, read_results, run_command, write_classes, write_images

import toughen
from toughen import ToughenError
from toughen.core import atomic_files
from toughen.runtime.output_lock import lock_output_directory

CHECKPOINT_EVERY_STEP_SCRIPT = (
    "from toughen.training import loop; from toughen.cli import main; "
    "loop.CHECKPOINT_INTERVAL_SECONDS = 0; loop.MAX_CHECKPOINT_TIME_FRACTION = 1; main()"
)


def test_training_resumes_after_sigkill_and_a_full_disk(data, run, tmp_path):
    arguments = ["train", data, "--out", tmp_path, "--augment", "rfc+apr", *FAST_FLAGS]
    checkpoint_path = tmp_path / "checkpoint.safetensors"
    with subprocess.Popen([sys.executable, "-c", CHECKPOINT_EVERY_STEP_SCRIPT, *map(str, arguments)]) as process:
        while not checkpoint_path.exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    checkpoint_bytes = checkpoint_path.read_bytes()

    result = run_command(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)))
    assert result.returncode == 2
    assert re.search(r"step [1-9]\d* of 40", result.stderr)
    assert f"checkpoint.safetensors: {os.strerror(errno.EFBIG)}" in result.stderr
    assert checkpoint_path.read_bytes() == checkpoint_bytes

    toughen.train(data, tmp_path, "rfc+apr", **FAST_OPTIONS)
    assert read_files(tmp_path) == read_files(run)
    assert not list(tmp_path.glob(atomic_files.PARTIAL_PREFIX + "*"))


def test_run_with_other_settings_or_images_is_not_overwritten(data, run, tmp_path):
    run_directory = shutil.copytree(run, tmp_path / "run")
    data_directory = shutil.copytree(data, tmp_path / "data")
    with pytest.raises(ToughenError, match=r"seed\D+0\D+1\b"):
        toughen.train(data_directory, run_directory, "rfc+apr", seed=1, **FAST_OPTIONS)

    # Only the pixels change. The file name and the timestamps stay the same.
    image_path = data_directory / "train" / "red" / "000.png"
    original_stat = image_path.stat()
    write_images(image_path.parent, (210, 50, 40), 1)
    os.utime(image_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    with pytest.raises(ToughenError, match=r"images.*--update"):
        toughen.train(data_directory, run_directory, "rfc+apr", **FAST_OPTIONS)
    assert read_files(run_directory) == read_files(run)


def test_face_is_refitted_after_its_file_changes(portrait, tmp_path):
    image_path = Path(shutil.copy(portrait, tmp_path / "000.png"))
    toughen.synth(image_path, tmp_path / "before", "faces", count=1)
    write_images(tmp_path, (9, 9, 9), 1)
    with pytest.raises(toughen.NoFaceError):
        toughen.synth(image_path, tmp_path / "after", "faces", count=1)


def test_locked_output_directory_is_rejected(data, tmp_path):
    with lock_output_directory(tmp_path, "synth", {}):
        result = run_command("synth", data, "--out", tmp_path, "--augment", "flip")
    assert result.returncode == 2
    assert str(tmp_path) in result.stderr
    assert "--out" in result.stderr
    assert list(read_files(tmp_path)) == ["toughen.json"]
    # The lock was the only obstacle.
    toughen.synth(data, tmp_path, "flip", count=1)


def test_output_inside_the_data_directory_is_not_a_class(tmp_path, caplog):
    write_classes(tmp_path, 5)
    (tmp_path / "runs").mkdir()
    toughen.synth(tmp_path, tmp_path / "runs" / "synthetic", "rfc", count=3)
    for _ in range(2):
        classifier = toughen.train(tmp_path, tmp_path / "run", **FAST_OPTIONS | {"steps": 2})
        assert classifier.classes == ["blue", "green", "red"]
    # A warning about a skipped directory would contain its path.
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert not [warning for warning in warnings if str(tmp_path) in warning]
    assert read_results(tmp_path / "run")["remarks"] == []


def test_kernels_compile_without_a_writable_cache_directory(tmp_path):
    # A file in place of each of numba's cache directories prevents even root from writing there.
    package = shutil.copytree(Path(toughen.__file__).parent, tmp_path / "toughen", ignore=lambda *_: ["__pycache__"])
    for directory in [package, *filter(Path.is_dir, list(package.rglob("*")))]:
        (directory / "__pycache__").touch()
    code = (
        "import numpy as np, toughen.render.rasterizer as rasterizer; print(rasterizer.__file__); "
        "print(rasterizer.project_vertices(np.ones((1, 3), 'f4'), np.ones((3, 4), 'f4')))"
    )
    environment = {"PATH": os.environ["PATH"], "HOME": str(package / "__pycache__")}
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == [str(package / "render" / "rasterizer.py"), "[[4. 4. 4.]]"], result.stderr
