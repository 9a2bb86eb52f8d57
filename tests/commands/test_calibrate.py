import errno
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from samples import FAST_OPTIONS, read_files, write_classes, write_images
from stored.test_formats import compute_outputs

import toughen
from toughen import ToughenError
from toughen.core import atomic_files
from toughen.datasets.image_set import compute_digest
from toughen.runs.file_names import LOCK_FILE, THRESHOLD_POLICY_FILE

STORED = Path(__file__).parent.parent / "stored" / "format-1"


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.fixture(scope="module")
def new_images(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("fresh"), 50, seed=7)


def measure_acceptance(run, images):
    return np.mean([not row["unknown"] for row in toughen.predict(run, images)])


def test_only_the_threshold_changes_and_acceptance_is_printed(shell, run_copy, data, unknown):
    before, initial_threshold = toughen.predict(run_copy, data / "val"), toughen.load(run_copy).threshold
    metrics = json.loads(shell("calibrate", run_copy, "--accept", 0.7, "--ood", unknown, "--json").out)
    assert metrics["threshold"] == toughen.load(run_copy).threshold < metrics["previous_threshold"] == initial_threshold
    assert (
        metrics["accepted"] == pytest.approx(measure_acceptance(run_copy, data / "val")) == pytest.approx(0.7, abs=0.02)
    )
    assert metrics["ood"]["grey"]["accepted"] == pytest.approx(measure_acceptance(run_copy, unknown))
    for old, new in zip(before, toughen.predict(run_copy, data / "val"), strict=True):
        assert new | {"unknown": None} == old | {"unknown": None}
    evaluated = toughen.evaluate(run_copy, data / "val")
    assert (evaluated["settings"]["accept"], evaluated["accepted"]) == (0.7, pytest.approx(metrics["accepted"]))
    printed = shell("calibrate", run_copy, "--accept", 0.95, "--ood", unknown).out
    assert "Known: accepts 95." in printed
    assert "Unknown, grey: accepts" in printed
    assert toughen.load(run_copy).threshold == pytest.approx(initial_threshold)


def test_unknown_images_alone_change_nothing(run_copy, unknown):
    before = read_files(run_copy)
    assert toughen.calibrate(run_copy, ood=unknown)["ood"]["grey"]["count"] == 20
    assert read_files(run_copy) == before


def test_measuring_writes_nothing_to_a_read_only_run(run_copy, unknown):
    # A directory in place of the lock file prevents even root from locking the run.
    (run_copy / LOCK_FILE).unlink(missing_ok=True)
    (run_copy / LOCK_FILE).mkdir()
    modification_times = {path: path.stat().st_mtime_ns for path in [run_copy, *run_copy.iterdir()]}
    assert toughen.calibrate(run_copy, ood=unknown)["ood"]["grey"]["count"] == 20
    assert {path: path.stat().st_mtime_ns for path in [run_copy, *run_copy.iterdir()]} == modification_times


def test_val_excludes_training_duplicates_and_is_stored(run_copy, data, new_images, tmp_path, caplog):
    val = tmp_path / "val"
    shutil.copytree(new_images / "red", val / "red")
    shutil.copytree(data / "train" / "blue", val / "blue")
    assert toughen.calibrate(run_copy, 0.8, val)["count"] == 50
    assert "12 val images" in caplog.text
    assert measure_acceptance(run_copy, val / "red") == pytest.approx(0.8, abs=0.07)
    shutil.rmtree(val)
    assert toughen.calibrate(run_copy, 0.6)["count"] == 50
    assert measure_acceptance(run_copy, new_images / "red") == pytest.approx(0.6, abs=0.07)


def test_a_run_of_format_1_needs_val(data, new_images, tmp_path):
    compute_outputs(STORED, tmp_path)
    run_copy = tmp_path / "run"
    digests = [
        compute_digest(toughen.read_image(path).permute(1, 2, 0).numpy()) for path in (new_images / "red").iterdir()
    ]
    np.array(digests, "<u8").tofile(run_copy / "training-digests.bin")
    scores = [row["score"] for row in toughen.predict(run_copy, data / "test")]
    with pytest.raises(ToughenError, match="Give --val"):
        toughen.calibrate(run_copy, 0.8)
    assert toughen.calibrate(run_copy, 0.8, new_images)["count"] == 100
    assert measure_acceptance(run_copy, [new_images / "blue", new_images / "green"]) == pytest.approx(0.8, abs=0.02)
    assert [row["score"] for row in toughen.predict(run_copy, data / "test")] == pytest.approx(scores, rel=1e-4)


def test_few_images_are_refused_or_warned_of(run_copy, tmp_path, caplog):
    with pytest.raises(ToughenError, match=r"6.* 3"):
        toughen.calibrate(run_copy, val=write_classes(tmp_path / "three", 1, seed=8))
    toughen.calibrate(run_copy, 0.99, write_classes(tmp_path / "twelve", 4, seed=8))
    assert re.search(r"12 .* 0\.99.* 99", caplog.text)


def test_offset_of_a_run_without_a_stored_policy_is_preserved(data, tmp_path, caplog):
    run_copy = tmp_path / "run"
    toughen.train(data / "train", run_copy, "standard", **FAST_OPTIONS)
    baseline = toughen.calibrate(run_copy, 0.8)["threshold"]
    toughen.calibrate(run_copy, 0.95)
    (run_copy / THRESHOLD_POLICY_FILE).unlink()
    description = json.loads((run_copy / "classifier.json").read_text())
    (run_copy / "classifier.json").write_text(json.dumps(description | {"threshold": description["threshold"] + 3}))
    assert toughen.calibrate(run_copy, 0.8)["threshold"] == pytest.approx(baseline + 3)
    assert "Give --val" in caplog.text


def test_a_failure_changes_nothing(run_copy, new_images, tmp_path, monkeypatch):
    before, write_atomically = read_files(run_copy), atomic_files.write_atomically
    for arguments, message in [
        ({"accept": 80}, "accept from 0.5"),
        ({"accept": 0.8, "ood": tmp_path / "missing"}, "does not exist"),
        ({"val": write_images(tmp_path / "other" / "pink", (9, 9, 9), 9).parent}, "pink"),
    ]:
        with pytest.raises(ToughenError, match=message):
            toughen.calibrate(run_copy, **arguments)
    with FileLock(run_copy / LOCK_FILE), pytest.raises(ToughenError, match="Another toughen command"):
        toughen.calibrate(run_copy, 0.8)

    def write_to_full_disk(path, content):
        if path.name.endswith("calibration.json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write_atomically(path, content)

    monkeypatch.setattr(atomic_files, "write_atomically", write_to_full_disk)
    with pytest.raises(OSError, match="No space"):
        toughen.calibrate(run_copy, 0.8, new_images)
    assert read_files(run_copy) == before
    with pytest.raises(ToughenError, match="not a toughen run"):
        toughen.calibrate(tmp_path / "nothing", 0.8)
    assert not (tmp_path / "nothing").exists()


def test_training_again_keeps_the_threshold(run_copy, data, new_images):
    threshold = toughen.calibrate(run_copy, 0.7, new_images)["threshold"]
    for options in ({}, {"accept": 0.95}, {"accept": 0.7}, {"update": True}):
        assert toughen.train(data, run_copy, "rfc+apr", **FAST_OPTIONS, **options).threshold == threshold
    assert json.loads((run_copy / "results.json").read_text())["settings"]["accept"] == 0.7
    with pytest.raises(ToughenError, match="toughen calibrate --accept"):
        toughen.train(data, run_copy, "rfc+apr", **FAST_OPTIONS, accept=0.6)


def test_an_update_keeps_the_rate(run_copy, data, new_images, tmp_path, caplog):
    toughen.calibrate(run_copy, 0.7, new_images)
    more = shutil.copytree(data, tmp_path / "more")
    for count, options, rate in [(13, {}, 0.7), (14, {"accept": 0.95}, 0.7), (15, {"accept": 0.85}, 0.85)]:
        write_classes(more / "train", count)
        toughen.train(more, run_copy, update=True, steps=40, **options)
        assert measure_acceptance(run_copy, more / "val") == pytest.approx(rate, abs=0.02)
    assert caplog.text.count("with that --val again") == 1
