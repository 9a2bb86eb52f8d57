import json
import tempfile
from pathlib import Path

import pytest
from crashes import read_all_files, snapshot_crash_states

from toughen import ToughenError
from toughen.core import atomic_files
from toughen.core.atomic_files import JOURNAL_FILE, replay_journal, write_atomically, write_files_atomically
from toughen.core.downloads import are_model_files_cached, read_model_files
from toughen.datasets.disk_list import DiskList

SHA256_BY_NAME = {"model.bin": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "output").mkdir()
    return tmp_path / "output"


@pytest.fixture
def unwritable_home(tmp_path, monkeypatch):
    # A file in place of the home directory prevents even root from writing there.
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("TOUGHEN_CACHE", "XDG_CACHE_HOME", "TOUGHEN_MODELS"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


def test_repeating_a_killed_write_deletes_its_temporary_file(directory, tmp_path):
    snapshots = snapshot_crash_states(directory, lambda: write_atomically(directory / "m.onnx", b"new"), tmp_path)
    assert any(name.startswith(".partial-") for snapshot in snapshots for name in read_all_files(snapshot))
    for snapshot in snapshots:
        write_atomically(snapshot / "m.onnx", b"new")
        assert read_all_files(snapshot) == {"m.onnx": b"new"}


@pytest.mark.parametrize(("other_name", "expected"), [("a", {"a": b"3"}), ("b", {"a": b"12", "b": b"3"})])
def test_concurrent_writes_both_succeed(directory, other_name, expected):
    def iter_chunks():
        yield b"1"
        write_atomically(directory / other_name, b"3")
        yield b"2"

    write_atomically(directory / "a", iter_chunks())
    assert read_all_files(directory) == expected


def test_killed_transaction_leaves_all_old_files_or_all_new_files(directory, tmp_path):
    old_files, new_files = {"a": b"1", "b": b"1", "stale": b"1"}, {"a": b"2", "b": b"2", "c": b"2"}
    write_files_atomically(directory, old_files)
    states = []
    for snapshot in snapshot_crash_states(
        directory, lambda: write_files_atomically(directory, new_files, ["stale", "missing"]), tmp_path
    ):
        replay_journal(snapshot)
        states.append({name: content for name, content in read_all_files(snapshot).items() if name[0] != "."})
    commit_index = states.index(new_files)
    assert 0 < commit_index < len(states) - 3
    assert states == [old_files] * commit_index + [new_files] * (len(states) - commit_index)


def test_journal_cannot_name_a_file_outside_its_directory(directory, tmp_path):
    (tmp_path / "other").write_text("kept")
    (directory / JOURNAL_FILE).write_text(json.dumps({"replace": ["../other"], "delete": [str(tmp_path / "other")]}))
    replay_journal(directory)
    assert read_all_files(tmp_path) == {"other": b"kept"}


def test_unwritable_home_works_if_nothing_is_downloaded(unwritable_home, directory, monkeypatch):
    (directory / "model.bin").write_bytes(b"abc")
    monkeypatch.setenv("TOUGHEN_MODELS", str(directory))
    assert are_model_files_cached(SHA256_BY_NAME)
    assert not are_model_files_cached(["other.bin"])
    assert read_model_files(SHA256_BY_NAME, pytest.fail, "") == {"model.bin": b"abc"}
    items = DiskList()
    items.append("item")
    assert items[0] == "item"
    assert atomic_files.create_scratch_directory() == Path(tempfile.gettempdir())


def test_unwritable_cache_names_the_variable_before_any_download(unwritable_home, monkeypatch):
    with pytest.raises(ToughenError, match="TOUGHEN_CACHE"):
        read_model_files(SHA256_BY_NAME, pytest.fail, "")
    monkeypatch.setenv("TOUGHEN_CACHE", str(unwritable_home / "cache"))
    with pytest.raises(ToughenError, match="TOUGHEN_CACHE"):
        DiskList()
