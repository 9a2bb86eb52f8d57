"""Simulates a kill at every point between the file operations of a function."""

import os
import shutil

import pytest

FILE_OPERATIONS = ("replace", "rename", "link", "unlink", "fsync", "utime")


def snapshot_crash_states(directory, function, snapshots_directory):
    """Call `function`, and return a copy of `directory` as it was before each file operation, and at the end."""
    snapshots = []
    is_copying = False

    def take_snapshot():
        nonlocal is_copying
        if not is_copying:
            is_copying = True
            snapshots.append(shutil.copytree(directory, snapshots_directory / str(len(snapshots))))
            is_copying = False

    def wrap_operation(operation):
        def run_operation(*arguments, **options):
            take_snapshot()
            return operation(*arguments, **options)

        return run_operation

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in FILE_OPERATIONS:
            monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))
        function()
    take_snapshot()
    return snapshots


def read_all_files(directory):
    """Return the content of every file under `directory` by relative path, including hidden files except the lock."""
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != ".toughen.lock"]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
