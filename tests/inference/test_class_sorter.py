import errno
import os

import pytest
from crashes import read_all_files, snapshot_crash_states
from samples import read_files, write_images

from toughen.inference.class_sorter import ClassSorter


@pytest.mark.parametrize("class_name", ["unknown", "Unknown", "../up", "a/b"])
def test_reserved_or_unsafe_class_name_gets_its_own_directory(class_name, tmp_path):
    known_path, unknown_path = sorted(write_images(tmp_path / "input", (9, 9, 9), 2).iterdir())
    output_directory = tmp_path / "output"
    rows = [
        {"path": str(known_path), "label": class_name, "unknown": False},
        {"path": str(unknown_path), "label": class_name, "unknown": True},
    ]
    ClassSorter(output_directory, [class_name, "cat"]).copy_files(rows)
    (known_copy,) = output_directory.glob(f"*/{known_path.name}")
    assert known_copy.parent.name.casefold() != "unknown"
    assert list((output_directory / "unknown").iterdir()) == [output_directory / "unknown" / unknown_path.name]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_sorting_again_after_a_kill_gives_the_same_files(has_hard_links, tmp_path, monkeypatch):
    def refuse_link(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse_link)
    paths = [write_images(tmp_path / str(seed), (9, 9, 9), 1, seed) / "000.png" for seed in range(2)]
    rows = [{"path": str(path), "label": "cat", "unknown": False} for path in paths]
    expected = {"cat/000.png": paths[0].read_bytes(), "cat/000-2.png": paths[1].read_bytes()}
    sorter = ClassSorter(tmp_path / "output", ["cat"])
    snapshots = snapshot_crash_states(tmp_path / "output", lambda: sorter.copy_files(rows), tmp_path / "snapshots")
    assert len(snapshots) > 4
    for snapshot in snapshots:
        assert read_files(snapshot).items() <= expected.items()
        ClassSorter(snapshot, ["cat"]).copy_files(rows)
        assert read_all_files(snapshot) == expected
