"""Samples from a CSV or TSV table of images and classes. Every row is either used or reported."""

import html
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from toughen.core.errors import ToughenError, format_truncated_list
from toughen.core.progress import logger
from toughen.datasets.names import match_split_name, normalize_class_name, parse_split_name
from toughen.datasets.path_resolver import PathResolver
from toughen.datasets.scanning import Sample
from toughen.datasets.table_columns import (
    BOOLEAN_VALUES,
    TRUE_VALUES,
    Row,
    TableColumns,
    find_columns,
    has_image_extension,
    make_unclosed_quote_error,
    normalize_cell,
    normalize_integer,
    read_rows,
)
from toughen.imaging.video import is_video_path, make_frame_path

TABLE_EXTENSIONS = (".csv", ".tsv")
# The missing-value markers of pandas, R, databases and spreadsheets.
MISSING_VALUE_PATTERN = re.compile(r"|NaN|nan|NAN|NA|<NA>|[Nn]/[Aa]|NULL|null|\\N|#(N/A|[A-Z/0]+[!?])")
# These are valid class names, except in a table whose other classes are all numbers.
MISSING_NUMBER_VALUES = ("None", "none", "-", "?", "inf", "-inf", "Inf", "Infinity", "-Infinity")
# The apostrophes that `predict --csv` inserts so that a spreadsheet does not evaluate or convert a cell.
ESCAPE_PATTERN = re.compile(r"^'|(?<=[;\t\r\n])'(?=[\s\"]*[-=+@'\uff1d\uff0b\uff0d\uff20])")
NUMBER_PATTERN = re.compile(r"[+-]?\d+([.,]\d+)?")


class _Record(NamedTuple):
    line_number: int
    path_cell: str
    class_name: str
    split: str
    frame_index: int | None = None


def read_table(table_path: Path) -> dict[str, list[Sample]]:
    """Read a label table.

    Args:
        table_path: The table. Its image paths are relative to its directory.

    Returns:
        The samples of each split, sorted by class and path. If neither a column nor the leading directories of the
        paths give a split, all samples are in "train".

    Raises:
        ToughenError: The table cannot be parsed, or a row is invalid or ambiguous. The message has the line number.
    """
    rows, separator = read_rows(table_path)
    resolver = PathResolver(table_path.parent)
    _require_closed_quotes(table_path, rows, separator, resolver)
    columns = find_columns(table_path, rows, resolver)
    unknown_column = columns.find_extra_column("unknown")
    if unknown_column is not None:
        columns.data_rows = _filter_predictions(table_path, columns, unknown_column, resolver)
    records = [_parse_record(table_path, row, columns) for row in columns.data_rows]
    if columns.split_column is None:
        records = _infer_splits_from_paths(records)
    records = _filter_labeled_records(table_path, records)
    _require_consistent_spelling(table_path, records)

    splits = {}
    for split in dict.fromkeys(record.split for record in records):
        preferred_split = split
        if columns.split_column is None:
            # In test.csv, "7" is test/7.jpg and not train/7.jpg.
            preferred_split = parse_split_name(table_path.stem)[0] or split
        split_records = [record for record in records if record.split == split]
        class_by_path: dict[str, str] = {}
        for record, path in _resolve_records(table_path, split_records, resolver, preferred_split):
            if record.frame_index is not None and is_video_path(path):
                path = make_frame_path(path, record.frame_index)
            first_class = class_by_path.setdefault(path, record.class_name)
            if first_class != record.class_name:
                problem = f"{record.path_cell!r} is both {first_class!r} and {record.class_name!r}"
                raise _make_row_error(table_path, record, f"{problem}. Keep one class")
        samples = [Sample(path, class_name) for path, class_name in class_by_path.items()]
        splits[split] = sorted(samples, key=lambda sample: (sample.class_name, sample.path))
    return splits


def _make_row_error(table_path: Path, row: Row | _Record, message: str) -> ToughenError:
    return ToughenError(f"{table_path}, line {row.line_number}: {message}.")


def _require_closed_quotes(table_path: Path, rows: list[Row], separator: str, resolver: PathResolver) -> None:
    """Reject a multi-line cell that contains the row of another image. Other multi-line cells are valid."""
    for row in rows:
        continuation_lines = [line for cell in row.cells if "\n" in cell for line in cell.split("\n")[1:]]
        for line in continuation_lines:
            if separator not in line:
                continue
            cells = [cell.strip(' "') for cell in line.split(separator)]
            if any(has_image_extension(cell) or resolver.find_matches(cell) for cell in cells):
                raise make_unclosed_quote_error(table_path, row.line_number)


def _filter_predictions(
    table_path: Path, columns: TableColumns, unknown_column: int, resolver: PathResolver
) -> list[Row]:
    """Return the accepted rows of a table that `predict --csv` wrote, with their original text."""
    rows = []
    for row in columns.data_rows:
        flag = row.get_cell(unknown_column)
        if normalize_cell(flag) not in BOOLEAN_VALUES:
            raise _make_row_error(table_path, row, f"the column `unknown` has {flag!r}. Use True or False")
        if normalize_cell(flag) in TRUE_VALUES:
            continue
        cells = [ESCAPE_PATTERN.sub("", cell) for cell in row.cells]
        # `predict` writes paths relative to its working directory, which need not contain the table.
        path = row._replace(cells=cells).get_cell(columns.path_column)
        if not resolver.is_file(path) and resolver.is_file(os.path.abspath(path)):
            cells[columns.path_column] = os.path.abspath(path)
        rows.append(row._replace(cells=cells))
    rejected_count, fix = len(columns.data_rows) - len(rows), "correct its label and set `unknown` to False"
    if not rows:
        raise ToughenError(f"Every row of {table_path} was rejected as unknown. To use one, {fix}.")
    if rejected_count:
        logger.warning(f"Left out {rejected_count:,} rows of {table_path}, rejected as unknown. To use one, {fix}.")
    return rows


def _parse_record(table_path: Path, row: Row, columns: TableColumns) -> _Record:
    if any("\n" in row.get_cell(column) for column in (columns.path_column, *columns.class_columns)):
        message = 'a path or class spans several lines. Remove the line break or the unmatched quote (")'
        raise _make_row_error(table_path, row, message)
    if columns.header and any(row.cells[len(columns.header.cells) :]):
        problem = f"expected {len(columns.header.cells)} cells as in the header, got {len(row.cells)}"
        raise _make_row_error(table_path, row, f"{problem}. Quote cells that contain a comma")
    class_name, split = _parse_class_name(table_path, row, columns), _parse_split(table_path, row, columns)
    path_cell = row.get_cell(columns.path_column)
    frame_column = columns.find_extra_column("frame") if is_video_path(path_cell) else None
    frame_cell = "" if frame_column is None else normalize_cell(row.get_cell(frame_column))
    return _Record(row.line_number, path_cell, class_name, split, int(frame_cell) if frame_cell.isdecimal() else None)


def _parse_class_name(table_path: Path, row: Row, columns: TableColumns) -> str:
    if columns.header is None or len(columns.class_columns) == 1:
        return normalize_integer(normalize_class_name(row.get_cell(columns.class_columns[0])))
    class_names = []
    for column in columns.class_columns:
        cell = row.get_cell(column)
        if normalize_cell(cell) not in BOOLEAN_VALUES:
            message = f"expected 0 or 1 in each class column, got {cell!r}. Correct or remove the row"
            raise _make_row_error(table_path, row, message)
        if normalize_cell(cell) in TRUE_VALUES:
            class_names.append(columns.header.get_cell(column))
    if len(class_names) > 1:
        problem = f"{row.get_cell(columns.path_column)!r} has the classes {format_truncated_list(class_names)}"
        raise _make_row_error(table_path, row, f"{problem}. Keep one class")
    return normalize_class_name(class_names[0]) if class_names else ""


def _parse_split(table_path: Path, row: Row, columns: TableColumns) -> str:
    if columns.split_column is None:
        return "train"
    cell = row.get_cell(columns.split_column)
    if columns.flagged_split:
        if normalize_cell(cell) in TRUE_VALUES:
            return columns.flagged_split
        return "test" if columns.flagged_split == "train" else "train"
    if split := parse_split_name(cell)[0]:
        return split
    raise _make_row_error(table_path, row, f"the split is {cell!r}. Use train, val or test")


def _infer_splits_from_paths(records: list[_Record]) -> list[_Record]:
    """Assign splits if every path starts with a split directory, as in train/1.jpg and test/2.jpg."""
    first_components = [re.sub(r"^\./|/.*|^[^/]*$", "", record.path_cell.replace("\\", "/")) for record in records]
    split_by_component = {}
    for component in set(first_components):
        split = match_split_name(component)
        if split is None:
            return records
        split_by_component[component] = split
    class_names = {record.class_name for record in records}
    if "train" not in split_by_component.values() or split_by_component.keys() & class_names:
        return records
    return [
        record._replace(split=split_by_component[component])
        for record, component in zip(records, first_components, strict=True)
    ]


def _filter_labeled_records(table_path: Path, records: list[_Record]) -> list[_Record]:
    """Drop a test split without any label, as competitions publish it. Reject any other record without a class."""
    class_names = {record.class_name for record in records}
    missing_values = set(filter(MISSING_VALUE_PATTERN.fullmatch, class_names))
    present_names = class_names - missing_values - set(MISSING_NUMBER_VALUES)
    if present_names and all(map(NUMBER_PATTERN.fullmatch, present_names)):
        missing_values.update(MISSING_NUMBER_VALUES)
    test_records = [record for record in records if record.split == "test"]
    if 0 < len(test_records) < len(records) and all(record.class_name in missing_values for record in test_records):
        logger.warning(f"Left out the {len(test_records):,} test rows of {table_path}, as they have no labels.")
        records = [record for record in records if record.split != "test"]
    for record in records:
        if record.class_name in missing_values:
            problem = f"expected a class for {record.path_cell!r}, got {record.class_name!r}"
            raise _make_row_error(table_path, record, f"{problem}. Fill it in, or remove the row")
    return records


def _require_consistent_spelling(table_path: Path, records: list[_Record]) -> None:
    first_record_by_class = {record.class_name: record for record in reversed(records)}
    first_record_by_key: dict[str | float, _Record] = {}
    for record in sorted(first_record_by_class.values()):
        first = first_record_by_key.setdefault(_make_spelling_key(record.class_name), record)
        if first is not record:
            problem = f"the class {record.class_name!r} is spelled {first.class_name!r} in line {first.line_number}"
            raise _make_row_error(table_path, record, f"{problem}. Use one spelling")
        # A quote after a digit is an inch mark.
        if record.class_name.count('"') % 2 and not re.search(r'\d"', record.class_name):
            message = f"the class {record.class_name!r} has an unmatched quote. Remove it"
            raise _make_row_error(table_path, record, message)


def _make_spelling_key(class_name: str) -> str | float:
    """Return a key that is equal for names that differ only in number format, case, markup or punctuation."""
    class_name = html.unescape(class_name).strip().rstrip(".,;:") or class_name
    if NUMBER_PATTERN.fullmatch(class_name) and not re.search(r"[.,]\d+0$", class_name):
        return float(class_name.replace(",", "."))
    key = unicodedata.normalize("NFKC", class_name).casefold().replace("\u2019", "'")
    # Pasted names can include markup and quotes.
    key = re.sub(r"</?[a-z]+>|\x1b\[[\d;]*m|\*\*|`", "", key) or key
    key = key.strip("\"'\u2018\u201c\u201d") or key
    return re.sub(r"(?<=[^\W\d_])[ _\u2010-\u2014-]+(?=[^\W\d_])", "", key)


def _resolve_records(
    table_path: Path, records: list[_Record], resolver: PathResolver, split: str
) -> Iterator[tuple[_Record, str]]:
    """Yield each record with its image path. In a table of ids, an id without an image is skipped with a warning."""
    paths_by_record = resolver.resolve_paths([Sample(record.path_cell, record.class_name) for record in records], split)
    resolved_id_count = sum(
        bool(paths) and not has_image_extension(record.path_cell)
        for record, paths in zip(records, paths_by_record, strict=True)
    )
    unresolved_rows = []
    for record, paths in zip(records, paths_by_record, strict=True):
        if len(paths) > 1:
            problem = f"{record.path_cell!r} matches several files: {format_truncated_list(paths)}"
            raise _make_row_error(table_path, record, f"{problem}. Write the full path")
        if paths:
            yield record, paths[0]
        elif not resolver.is_permitted(record.path_cell):
            raise _make_row_error(
                table_path, record, f"{record.path_cell!r} is outside the archive. Add the file to it"
            )
        elif has_image_extension(record.path_cell):
            # The missing file is reported when the images are decoded.
            yield record, resolver.join_path(record.path_cell)
        elif record.path_cell and 2 * resolved_id_count > len(records):
            unresolved_rows.append(f"line {record.line_number}: {record.path_cell}")
        else:
            message = f"expected an image path or name, got {record.path_cell!r}. Correct or remove the row"
            raise _make_row_error(table_path, record, message)
    if unresolved_rows:
        logger.warning(
            f"Left out {len(unresolved_rows):,} rows of {table_path}, as they match no image: "
            f"{format_truncated_list(unresolved_rows)}."
        )
