"""The scripts in examples/ must run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("name", "min_result"),
    [("synth_dataset", 0.9), ("plain_loop", 0.9), ("collate", 180), ("with_lightning", 0.9), ("with_datasets", 180)],
)
def test_example_script_runs(name, min_result, data, tmp_path):
    data_directory = shutil.copytree(data / "val", tmp_path / "photos")
    result = subprocess.run(
        [sys.executable, ROOT / "examples" / f"{name}.py", data_directory],
        env=os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) >= min_result
