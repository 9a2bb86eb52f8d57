import csv
import errno
import re
from pathlib import Path

import pytest

import toughen
from toughen import ToughenError
from toughen.inference.csv_writer import require_replaceable, write_csv


def make_row(path, label, **optional_fields):
    return {"path": path, "label": label, "confidence": 0.5, "unknown": False, "score": -1.5, **optional_fields}


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_text_that_a_spreadsheet_would_convert_is_escaped(tmp_path):
    escaped = ["=1+1", "+a", "-a", "@a", "\ta", " =a", "'a", "007", "1e5", "1.10", "1-2", "MARCH1", "TRUE", "9" * 13]
    unchanged = ["cat", "7", "1024", "may", "e1", "Zoë", 'a,"b"\nc', "a=b", "3M tape"]
    csv_path = tmp_path / "rows.csv"
    write_csv(csv_path, [make_row(name, name) for name in escaped + unchanged])
    rows = read_csv(csv_path)
    expected = [f"'{name}" for name in escaped] + unchanged
    assert [row["label"] for row in rows] == expected
    assert [row["path"] for row in rows] == expected
    assert {row["score"] for row in rows} == {"-1.5"}
    assert csv_path.read_bytes().startswith(b"\xef\xbb\xbf")


def test_box_and_reason_have_columns(tmp_path):
    rows = [make_row("a", "ada", box=None, reason="no face found"), make_row("b", "ada", box=[1, 2, 3, 4], reason=None)]
    write_csv(tmp_path / "rows.csv", rows)
    cells = [(row["reason"], row["left"], row["bottom"]) for row in read_csv(tmp_path / "rows.csv")]
    assert cells == [("no face found", "", ""), ("", "1", "4")]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_cell_is_a_formula_with_any_delimiter(delimiter, tmp_path):
    names = ["x;=1+1;y", "x\t=1+1\ty", "x\n=1+1", "x\r@A1", 'x;"=1+1";y', "x; +A1", "x;\t-A1", "x,=1,y", "x;'y", "a;b"]
    write_csv(tmp_path / "rows.csv", [make_row(name, name) for name in names])
    with (tmp_path / "rows.csv").open(newline="") as file:
        cells = [cell for record in csv.reader(file, delimiter=delimiter) for cell in record]
    assert {cell for cell in cells if cell.lstrip('" \t').startswith(("=", "+", "-", "@"))} <= {"-1.5"}
    assert [re.sub(r"(^|[;\t\r\n])'", r"\1", row["label"]) for row in read_csv(tmp_path / "rows.csv")] == names


def test_file_that_is_open_in_a_spreadsheet_is_refused(tmp_path, monkeypatch):
    write_csv(tmp_path / "rows.csv", [])
    open_path = Path.open

    def open_shared_for_reading(path, mode="r", *arguments, **options):
        if mode not in ("r", "rb"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_shared_for_reading)
    with pytest.raises(ToughenError, match="Permission denied"):
        require_replaceable(tmp_path / "rows.csv")


def test_unusable_outputs_are_refused_before_predicting(run, data, unknown, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for _ in range(2):
        toughen.predict(run, unknown, csv=tmp_path / "rows.csv")
    monkeypatch.setattr(toughen.Classifier, "classify_batches", lambda *_: pytest.fail("An image was predicted."))
    for options in ({"csv": "file/rows.csv"}, {"csv": "rows.csv"}, {"sort_into": "file/sorted"}):
        with pytest.raises((ToughenError, OSError), match=re.escape(str(tmp_path))):
            toughen.predict(run, data / "test", **{name: tmp_path / path for name, path in options.items()})
