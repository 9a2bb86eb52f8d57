from pathlib import PureWindowsPath

import pytest

from toughen.evaluation.evaluator import _assign_unique_names


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ([r"C:\data\ood", r"D:\data\ood", r"D:\noise"], ["C:/data/ood", "D:/data/ood", "noise"]),
        ([r"C:\data\near\ood", r"C:\data\far\ood"], ["near/ood", "far/ood"]),
        ([], []),
    ],
)
def test_directories_get_distinct_names_on_any_drives(paths, expected):
    assert list(_assign_unique_names(list(map(PureWindowsPath, paths)))) == expected
