import json
import shutil

import pytest
from crashes import read_all_files, snapshot_crash_states

import toughen
from toughen import ToughenError
from toughen.runs.file_names import CLASSIFIER_FILE, METADATA_FILE
from toughen.runs.output_directory import acquire_output_directory

SETTINGS = {"size": 112, "seed": 0, "data": "aa"}


def get_refusal(directory, format_version, **changes):
    metadata = {"format_version": format_version, "kind": "train", "settings": SETTINGS}
    (directory / METADATA_FILE).write_text(json.dumps(metadata))
    (directory / CLASSIFIER_FILE).touch()
    with pytest.raises(ToughenError) as error, acquire_output_directory(directory, "train", SETTINGS | changes):
        pass
    return str(error.value).replace(str(directory), "RUN")


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_other_preprocessing_is_not_reported_as_other_images(tmp_path, format_version):
    message = get_refusal(tmp_path, format_version, size=224, data="bb")
    assert "size 112, not 224" in message
    assert "images" not in message
    assert (f"format {format_version}" in message) == (format_version < 3)


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_only_a_hash_of_the_current_format_proves_other_images(tmp_path, format_version):
    message = get_refusal(tmp_path, format_version, data="bb")
    assert "--update" in message
    assert ("other images" in message) == (format_version == 3)


def test_trained_network_of_format_1_is_not_replaced_by_a_frozen_one(tmp_path):
    assert "freeze False, not True" in get_refusal(tmp_path, 1, freeze=True)


def test_killed_calibration_is_all_or_nothing_and_can_be_repeated(run, tmp_path):
    run_directory = shutil.copytree(run, tmp_path / "run")
    snapshots = snapshot_crash_states(run_directory, lambda: toughen.calibrate(run_directory, 0.7), tmp_path / "states")
    expected_files = read_all_files(run_directory)
    thresholds = {toughen.load(run).threshold: False, toughen.load(run_directory).threshold: True}
    assert len(thresholds) == 2
    for snapshot in snapshots:
        is_calibrated = thresholds[toughen.load(snapshot).threshold]
        assert (snapshot / "calibration.json").exists() == is_calibrated
        toughen.calibrate(snapshot, 0.7)
        assert read_all_files(snapshot) == expected_files
