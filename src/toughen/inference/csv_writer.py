"""Writing predictions as a CSV file whose text a spreadsheet does not reinterpret."""

import csv
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toughen.core.atomic_files import create_writable_directory, write_atomically
from toughen.core.errors import ToughenError
from toughen.core.progress import logger
from toughen.inference.prediction import Row

_LEADING_COLUMNS = ("path", "label", "confidence", "unknown", "score")
_BOX_COLUMNS = ("left", "top", "right", "bottom")
_DECIMAL_COUNT = 6

_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?"
)
# Text that starts with an apostrophe gets a second one, so that removing one always restores the text.
_FORMULA_PREFIXES = "[-=+@'＝＋－＠]"  # noqa: RUF001
_FORMULA = re.compile(rf"[\t\r\n]|\s*{_FORMULA_PREFIXES}")
# A spreadsheet that splits at semicolons or tabs ignores the quotes, so it starts a cell after each of these.
_EMBEDDED_FORMULA = re.compile(rf'(?<=[;\t\r\n])(?=[\s"]*{_FORMULA_PREFIXES})')
_NUMBER_OR_DATE = re.compile(rf"(?=.*\d)([\d\s.,:/%$€£()+-]|(?<=\d)e(?=[-+\d])|[ap]m|{_MONTH})+|true|false", re.I)
# A spreadsheet shows a longer integer with an exponent, and then rounds it.
_SAFE_INTEGER = re.compile(r"0|[1-9][0-9]{0,10}")


def require_replaceable(path: Path, sources: Sequence[object] = ()) -> None:
    """Check before predicting that a CSV file can be written, and create its directory.

    Args:
        path: The value of `--csv`.
        sources: The images and directories that will be predicted.

    Raises:
        ToughenError: If `path` is not a regular file, cannot be written, does not start with the header of a
            predictions file, or has a row for an image file outside `sources`.
    """
    if path.is_dir():
        raise ToughenError(f"{path} is a directory. Give --csv a file name.")
    try:
        lines = _read_lines(path)
        if path.exists():
            path.open("r+b").close()  # On Windows this fails while a spreadsheet has the file open.
        create_writable_directory(path.parent)
    except OSError as error:
        raise ToughenError(
            f"Cannot write {path}: {error.strerror}. Close any program that has it open, or choose another --csv."
        ) from error
    if lines and not lines[0].startswith(_format_csv([list(_LEADING_COLUMNS)]).rstrip()):
        raise ToughenError(f"{path} already exists. Choose another --csv, or delete it.")
    source_paths = {Path(os.path.abspath(source)) for source in sources if isinstance(source, str | os.PathLike)}
    for record in csv.reader(line for line in lines[1:] if source_paths):
        if record and os.path.isfile(record[0]):
            image_path = Path(os.path.abspath(record[0]))
            if source_paths.isdisjoint([image_path, *image_path.parents]):
                raise _make_other_rows_error(path)


def write_csv(path: Path, rows: list[Row]) -> None:
    """Write predictions to a CSV file, atomically.

    Args:
        path: The output file.
        rows: The predictions. `box` becomes four columns, and `top` becomes `label_2`, `confidence_2` and so on.

    Raises:
        ToughenError: If `path` has a line that the new content lacks, since the user may have edited the file.
    """
    flat_rows = [_flatten_row(row) for row in rows]
    columns = list(dict.fromkeys([*_LEADING_COLUMNS, *(name for row in flat_rows for name in row)]))
    records = [[_format_cell(row.get(name)) for name in columns] for row in flat_rows]
    text = _format_csv([columns, *records]).encode(errors="backslashreplace").decode()
    if set(_read_lines(path)) - set(text.splitlines()):
        raise _make_other_rows_error(path)
    # Excel reads a file as UTF-8 only if it has a byte order mark, which some other readers reject.
    write_atomically(path, text.encode("ascii" if text.isascii() else "utf-8-sig"))
    logger.info(f"Wrote {len(rows):,} rows to {path}.")


def _make_other_rows_error(path: Path) -> ToughenError:
    return ToughenError(f"{path} already exists, with other rows. Choose another --csv, or delete it.")


def _flatten_row(row: Row) -> dict[str, Any]:
    cells = {name: value for name, value in row.items() if name not in ("top", "box")}
    cells |= dict(zip(_BOX_COLUMNS, row.get("box") or (), strict=False))
    for rank, entry in enumerate((row.get("top") or [])[1:], start=2):
        cells |= {f"{name}_{rank}": value for name, value in entry.items()}
    return cells


def _format_cell(value: Any) -> Any:
    """Round a float, and prefix an apostrophe to text that a spreadsheet would evaluate or convert, as 007 to 7."""
    if not isinstance(value, str):
        return round(value, _DECIMAL_COUNT) if isinstance(value, float) else value
    is_converted = _NUMBER_OR_DATE.fullmatch(value) and not _SAFE_INTEGER.fullmatch(value)
    prefix = "'" if _FORMULA.match(value) or is_converted else ""
    return prefix + _EMBEDDED_FORMULA.sub("'", value)


def _format_csv(records: list[list[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(records)
    return buffer.getvalue()


def _read_lines(path: Path) -> list[str]:
    if not path.exists():
        return []
    if not path.is_file():
        raise ToughenError(f"{path} is not a regular file. Give --csv a file name.")
    return path.read_bytes().decode("utf-8-sig", errors="replace").splitlines()
