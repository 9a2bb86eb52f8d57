import json
import shutil

import pytest

import toughen
from toughen import ToughenError


def test_a_newer_format_version_is_rejected(run, tmp_path):
    metadata_path = shutil.copytree(run, tmp_path / "run") / "toughen.json"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"format_version": 7}))
    with pytest.raises(ToughenError, match=r"version 7\b.*Upgrade"):
        toughen.load(metadata_path.parent)


@pytest.mark.parametrize("file_name", ["weights.safetensors", "classifier.json", "toughen.json"])
def test_a_truncated_file_is_reported_as_damaged(run, tmp_path, file_name):
    path = shutil.copytree(run, tmp_path / "run") / file_name
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(ToughenError, match="damaged") as error_info:
        toughen.load(path.parent)
    assert str(path.parent) in str(error_info.value)
