"""Runs with a truncated or missing file, and read-only directories."""

import errno
import shutil
import tempfile
from pathlib import Path

import pytest
from samples import FAST_OPTIONS, read_files

import toughen
from toughen import ToughenError


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:30])


@pytest.mark.parametrize("corrupt_file", [truncate_file, Path.unlink], ids=["truncated", "deleted"])
@pytest.mark.parametrize("file_name", ["weights.safetensors", "classifier.json", "toughen.json"])
def test_damaged_required_file_gives_status_2_and_a_recovery_hint(shell, run, data, tmp_path, file_name, corrupt_file):
    run_directory = shutil.copytree(run, tmp_path / "run")
    corrupt_file(run_directory / file_name)
    result = shell("predict", run_directory, data / "test" / "red" / "000.png")
    assert result.status == 2
    assert str(run_directory) in result.err
    assert "again" in result.err or "same command" in result.err


def test_deleting_classifier_json_retrains_damaged_weights(run, data, tmp_path):
    run_directory = shutil.copytree(run, tmp_path / "run")
    truncate_file(run_directory / "weights.safetensors")
    with pytest.raises(ToughenError, match=r"weights\.safetensors.*classifier\.json.*toughen train"):
        toughen.train(data, run_directory, "rfc+apr", **FAST_OPTIONS)
    (run_directory / "classifier.json").unlink()
    toughen.train(data, run_directory, "rfc+apr", **FAST_OPTIONS)
    assert read_files(run_directory)["weights.safetensors"] == read_files(run)["weights.safetensors"]


@pytest.mark.parametrize("file_name", ["notes.json", "training-signatures.safetensors"])
def test_damaged_record_can_be_deleted_and_damaged_image_grid_is_skipped(shell, run, data, tmp_path, file_name):
    run_directory = shutil.copytree(run, tmp_path / "run")
    truncate_file(run_directory / file_name)
    truncate_file(run_directory / "gallery.json")
    result = shell("evaluate", run_directory, "--test", data)
    assert result.status == 2
    assert str(run_directory / file_name) in result.err
    assert "delete" in result.err.lower()
    (run_directory / file_name).unlink()
    assert shell("evaluate", run_directory, "--test", data).status == 0


def test_evaluate_checks_write_permission_before_reading_images(shell, run, data, tmp_path, monkeypatch):
    run_directory = shutil.copytree(run, tmp_path / "run")
    create_temporary_file = tempfile.TemporaryFile

    # File permissions do not restrict root, which CI runs as.
    def reject_writes_under_tmp_path(dir):
        if dir.is_relative_to(tmp_path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return create_temporary_file(dir=dir)

    monkeypatch.setattr(tempfile, "TemporaryFile", reject_writes_under_tmp_path)
    files_before = read_files(run_directory)
    result = shell("evaluate", run_directory, "--test", data)
    assert (result.status, read_files(run_directory)) == (0, files_before)
    assert "100.0%" in result.out

    result = shell("evaluate", run_directory, "--test", tmp_path / "missing", "--out", tmp_path / "out")
    assert result.status == 2
    assert str(tmp_path / "out") in result.err
    assert "Permission denied" in result.err
