"""The `toughen compare` command."""

import json

import pytest
from samples import FAST_FLAGS, FAST_OPTIONS, read_files

import toughen
from toughen.training import loop


def test_variants_get_equal_steps_and_finished_runs_are_reused(shell, data, unknown, tmp_path):
    arguments = "compare", data, "--out", tmp_path, "--ood", unknown, "--augment", "flip", "--augment", "rfc"
    flags = *FAST_FLAGS, "--steps", 4
    assert "flip: accuracy" in shell(*arguments, *flags).out
    weights_path = tmp_path / "rfc" / "seed-0" / "weights.safetensors"
    modification_time = weights_path.stat().st_mtime_ns
    metrics = json.loads(shell(*arguments, *flags, "--seeds", 2, "--json").out)
    assert weights_path.stat().st_mtime_ns == modification_time
    assert weights_path.read_bytes() != (tmp_path / "rfc" / "seed-1" / weights_path.name).read_bytes()
    assert (metrics["baseline"], list(metrics["arms"]), metrics["seeds"]) == ("flip", ["flip", "rfc"], 2)
    assert {json.loads(path.read_text())["settings"]["steps"] for path in tmp_path.rglob("toughen.json")} == {4}
    assert toughen.load(weights_path.parent).classes == ["blue", "green", "red"]


def test_interrupted_comparison_resumes_to_identical_files(data, tmp_path, monkeypatch):
    options = FAST_OPTIONS | {"steps": 4}
    expected = toughen.compare(data, tmp_path / "uninterrupted", ["flip", "apr"], **options)
    save_checkpoint = loop.save_checkpoint
    saved_variants = []

    def save_and_interrupt(path, *state):
        save_checkpoint(path, *state)
        saved_variants.append(path.parent.parent.name)
        if saved_variants[-1] == "apr":
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "save_checkpoint", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        toughen.compare(data, tmp_path / "resumed", ["flip", "apr"], **options)
    assert toughen.compare(data, tmp_path / "resumed", ["flip", "apr"], **options) == expected
    assert saved_variants == ["flip", "apr"]
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "uninterrupted")
