"""CSV parsing for spreadsheet exports, and detection of the path, class and split columns of a label table."""

import csv
import functools
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from toughen.core.errors import ToughenError, format_truncated_list
from toughen.datasets.names import match_split_name, parse_split_name
from toughen.datasets.path_resolver import PathResolver
from toughen.datasets.scanning import IMAGE_AND_VIDEO_EXTENSIONS

# The comma is last so that it loses ties, because it is the most likely to be part of a cell.
SEPARATORS = "\t;|,"
# The size of the samples that the separator and the path column are detected from.
SAMPLE_CHARACTER_COUNT, SAMPLE_ROW_COUNT = 100_000, 200

# Headers are compared after `_normalize_header`.
PATH_HEADER_PATTERN = re.compile(r"(image|img|file|photo|picture)s?(file)?(name|path|id)?s?|(rel)?path|fname|id|idcode")
CLASS_HEADERS = ("class", "label", "category", "classname", "labelname", "categoryname", "classlabel")
LIKELY_CLASS_HEADERS = (
    *("labels", "classes", "target", "classid", "labelid", "categoryid"),
    *("species", "breed", "diagnosis", "dx"),
)
INDEX_HEADERS = ("", "unnamed0", "index", "id", "no", "row")
SPLIT_HEADERS = ("split", "splits", "datasplit", "partition")
LIKELY_SPLIT_HEADERS = ("subset", "set", "dataset", "usage", "phase", "stage", "fold", "mode")
# The header of a boolean split column, such as is_valid.
SPLIT_FLAG_HEADER_PATTERN = re.compile(r"is(train|training|val|valid|validation|test)(img|image|set)?")
MAX_DISTINCT_SPLIT_VALUES = 12
TRUE_VALUES, FALSE_VALUES = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n", "")
BOOLEAN_VALUES = TRUE_VALUES + FALSE_VALUES


class Row(NamedTuple):
    """A CSV row: the 1-based `line_number` at which it starts, and its stripped `cells`."""

    line_number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        """Return the cell at index `column`, or "" if the row is shorter."""
        return self.cells[column] if column < len(self.cells) else ""


@dataclass
class TableColumns:
    """The structure of a label table.

    Attributes:
        header: The header row, if there is one.
        data_rows: The rows below the header.
        path_column: The index of the column of image paths or ids.
        class_columns: The index of the class column or, in a one-hot table, one index per class.
        split_column: The index of the split column, if there is one.
        flagged_split: The split that a true value selects, if the split column is boolean.
    """

    header: Row | None
    data_rows: list[Row]
    path_column: int
    class_columns: list[int]
    split_column: int | None
    flagged_split: str | None

    def find_extra_column(self, name: str) -> int | None:
        """Return the index of the column whose normalized header is `name`, unless it has another role."""
        used_columns = (self.path_column, self.split_column, *self.class_columns)
        cells = enumerate(self.header.cells if self.header else [])
        return next(
            (index for index, cell in cells if _normalize_header(cell) == name and index not in used_columns), None
        )


def read_rows(table_path: Path) -> tuple[list[Row], str]:
    """Parse a table, detecting its separator.

    Args:
        table_path: A UTF-8 file, with or without a byte order mark.

    Returns:
        The non-blank rows, and the separator.

    Raises:
        ToughenError: The file is unreadable, is not UTF-8, or has an unclosed quote.
    """
    try:
        text = table_path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ToughenError(f'{table_path} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except OSError as error:
        raise ToughenError(f"Cannot read {table_path} ({error}). Check the path and the file.") from error
    # Concatenated files have a byte order mark in the middle, and fixed-width exports pad with NUL.
    text = text.replace("\ufeff", "").replace("\0", "")
    # Quotes are removed so that an unclosed one does not hide the following rows.
    sample = text[:SAMPLE_CHARACTER_COUNT].replace('"', "")
    separator = max(SEPARATORS, key=lambda candidate: _score_separator(_parse_rows(table_path, sample, candidate)))
    return _parse_rows(table_path, text, separator), separator


def find_columns(table_path: Path, rows: list[Row], resolver: PathResolver) -> TableColumns:
    """Detect the header and the role of each column.

    Args:
        table_path: The table, for error messages.
        rows: Its rows.
        resolver: The resolver for its directory.

    Returns:
        The structure of the table.

    Raises:
        ToughenError: There is no path column, or no unambiguous class column.
    """
    path_column = _find_path_column(table_path, rows, resolver)
    header, data_rows = _split_header(rows, path_column, resolver)
    column_count = max(len(row.cells) for row in data_rows) if header is None else len(header.cells)
    values, names = {}, {}
    for column in range(column_count):
        if column != path_column:
            values[column] = [normalize_cell(row.get_cell(column)) for row in data_rows]
            names[column] = _normalize_header(header.get_cell(column)) if header else ""
    split_column, flagged_split = _find_split_column(names, values)
    if split_column is not None:
        del names[split_column]
    if class_columns := _find_class_columns(names, values, header is not None):
        return TableColumns(header, data_rows, path_column, class_columns, split_column, flagged_split)
    candidates = [header.get_cell(column) for column in names if header.get_cell(column)] if header else []
    detail = f" among {format_truncated_list(candidates)}" if candidates else ""
    raise ToughenError(f"Cannot identify the class column of {table_path}{detail}. Name exactly one column `class`.")


def has_image_extension(cell: str) -> bool:
    """Return whether `cell` ends with an image or video file extension, in any case."""
    return cell.lower().endswith(IMAGE_AND_VIDEO_EXTENSIONS)


def normalize_integer(cell: str) -> str:
    """Return `cell` as "1" if it is pandas' "1.0" or NumPy's "1.000e+00". Other cells, like "1,000", are unchanged."""
    if re.fullmatch(r"-?\d+[.,]00?|-?\d\.0+|-?\d([.,]\d+)?[eE][+-]\d\d?", cell):
        value = float(cell.replace(",", "."))
        if value.is_integer() and abs(value) < 1e9:
            return str(int(value))
    return cell


@functools.lru_cache(maxsize=4096)
def normalize_cell(cell: str) -> str:
    """Return `normalize_integer(cell)` in lower case."""
    return normalize_integer(cell).lower()


def make_unclosed_quote_error(table_path: Path, line_number: int) -> ToughenError:
    """Return the error for an unclosed quote in the row at `line_number` of `table_path`."""
    return ToughenError(
        f'{table_path}, line {line_number}: a quote (") is not closed, so its cell spans the next rows. Remove it.'
    )


def _parse_rows(table_path: Path, text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows, line_number = [], 1
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                rows.append(Row(line_number, cells))
            line_number = reader.line_num + 1
    except csv.Error:  # A cell exceeds the csv module's limit of 128 kB.
        raise make_unclosed_quote_error(table_path, line_number) from None
    return rows


def _score_separator(rows: list[Row]) -> tuple[bool, int]:
    """Rank a parse by whether most rows have an image path cell, then by the rows of the most common length."""
    multi_cell_rows = [row.cells for row in rows if len(row.cells) > 1]
    path_row_count = sum(any(map(has_image_extension, cells)) for cells in multi_cell_rows)
    modal_length_count = max(Counter(map(len, multi_cell_rows)).values(), default=0)
    return 2 * path_row_count > len(rows), modal_length_count + path_row_count


def _normalize_header(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def _has_known_header(row: Row) -> bool:
    known_headers = (*CLASS_HEADERS, *LIKELY_CLASS_HEADERS, *SPLIT_HEADERS)
    names = map(_normalize_header, row.cells)
    return any(name in known_headers or PATH_HEADER_PATTERN.fullmatch(name) for name in names)


def _find_path_column(table_path: Path, rows: list[Row], resolver: PathResolver) -> int:
    sample_rows = [row for row in rows[:SAMPLE_ROW_COUNT] if len(row.cells) > 1]
    column_count = max((len(row.cells) for row in sample_rows), default=0)
    cells_by_column = [{row.get_cell(column) for row in sample_rows} - {""} for column in range(column_count)]
    file_counts = [sum(map(resolver.is_file, cells)) for cells in cells_by_column]
    if not any(file_counts):
        file_counts = [sum(bool(resolver.find_matches(cell)) for cell in cells) for cells in cells_by_column]
    extension_counts = [sum(map(has_image_extension, cells)) for cells in cells_by_column]
    if not any(file_counts) and not any(extension_counts):
        raise ToughenError(
            f"{table_path} has no row with an image path and a class, such as `cat/1.jpg,cat`, "
            f"and names no image under {table_path.parent}."
        )

    # Row numbers and numeric classes can match file names by coincidence.
    def rank_column(column: int) -> tuple[bool, ...]:
        cells = cells_by_column[column]
        has_path_header = any(PATH_HEADER_PATTERN.fullmatch(_normalize_header(cell)) for cell in cells)
        has_extensions = extension_counts[column] > 0
        has_most_files = file_counts[column] == max(file_counts)
        has_many_files = 2 * file_counts[column] > max(file_counts)
        has_paths = 2 * extension_counts[column] > len(cells) or (has_extensions and has_most_files)
        is_local = not any("://" in cell for cell in cells)
        return has_paths and is_local, has_many_files, has_extensions, has_path_header, has_most_files

    return max(range(column_count), key=rank_column)


def _split_header(rows: list[Row], path_column: int, resolver: PathResolver) -> tuple[Row | None, list[Row]]:
    """Return the header and the data rows.

    Rows above the header are titles. Every row below it is data, even if its image is missing.
    """

    def has_image_reference(row: Row) -> bool:
        cell = row.get_cell(path_column)
        if has_image_extension(cell) or resolver.is_file(cell):
            return True
        return not _has_known_header(row) and bool(resolver.find_matches(cell))

    first_data_index = next(
        (index for index, row in enumerate(rows) if len(row.cells) > 1 and has_image_reference(row)), 0
    )
    data_cells: set[tuple[int, str]] = set()
    for row in rows[first_data_index:]:
        data_cells.update((column, cell) for column, cell in enumerate(row.cells) if cell and column != path_column)
    candidate_indices = [index for index in range(first_data_index) if sum(map(bool, rows[index].cells)) > 1]
    header_indices = [
        index for index in candidate_indices if _has_known_header(rows[index]) and rows[index].get_cell(path_column)
    ]
    if not header_indices:
        # An unknown header is a row that shares no value with the data in the same column.
        header_indices = [index for index in candidate_indices if data_cells.isdisjoint(enumerate(rows[index].cells))]
    if not header_indices:
        image_row_indices = [index for index in range(first_data_index) if has_image_reference(rows[index])]
        return None, rows[min([*candidate_indices, *image_row_indices, first_data_index]) :]
    header = rows[header_indices[-1]]
    return header, [row for row in rows[header_indices[-1] + 1 :] if row.cells != header.cells]


def _find_split_column(names: dict[int, str], values: dict[int, list[str]]) -> tuple[int | None, str | None]:
    """Return `split_column` and `flagged_split` from the normalized header `names` and cell `values` by column."""
    for column, name in names.items():
        if name in SPLIT_HEADERS:
            return column, None
    has_other_columns = len(names) > 1
    for column, name in names.items():
        distinct_values = set(values[column])
        if name in (*CLASS_HEADERS, *LIKELY_CLASS_HEADERS) or len(distinct_values) > MAX_DISTINCT_SPLIT_VALUES:
            continue
        flag_match = SPLIT_FLAG_HEADER_PATTERN.fullmatch(name)
        if flag_match and distinct_values.issubset(BOOLEAN_VALUES) and has_other_columns:
            return column, match_split_name(flag_match[1])
        splits = {match_split_name(value) for value in distinct_values} - {None}
        # A single split word is not sufficient: "train" and "valid" can be class names.
        has_only_splits = "train" in splits and all(parse_split_name(value)[0] for value in distinct_values - {""})
        has_likely_header = bool(splits) and name in LIKELY_SPLIT_HEADERS
        if len(splits) > 1 or (has_other_columns and (has_only_splits or has_likely_header)):
            return column, None
    return None, None


def _find_class_columns(names: dict[int, str], values: dict[int, list[str]], has_header: bool) -> list[int]:
    """Return the class column or the one-hot columns, or an empty list if the choice is ambiguous."""
    for headers in (CLASS_HEADERS, LIKELY_CLASS_HEADERS):
        if named_columns := [column for column, name in names.items() if name in headers]:
            return _select_class_name_column(named_columns, values)

    # Each filter applies only if it leaves a candidate.
    candidates = [column for column in names if any(values[column]) or names[column]]
    candidates = [column for column in candidates if not _is_index_column(names[column], values[column])] or candidates
    candidates = [column for column in candidates if names[column]] or candidates

    boolean_fractions = {
        column: sum(value in BOOLEAN_VALUES for value in values[column]) / len(values[column]) for column in candidates
    }
    boolean_columns = [column for column in candidates if boolean_fractions[column] == 1]
    # A minority of non-boolean cells are errors, which are reported later with their line numbers.
    are_mostly_boolean = all(boolean_fractions[column] > 0.5 and any(values[column]) for column in candidates)
    if len(boolean_columns) < 2 and are_mostly_boolean:
        boolean_columns = candidates
    are_split_flags = all(match_split_name(names[column]) for column in boolean_columns)
    if has_header and len(boolean_columns) > 1 and not are_split_flags:
        boolean_rows = zip(*(values[column] for column in boolean_columns), strict=True)
        true_counts = [sum(value in TRUE_VALUES for value in row) for row in boolean_rows]
        if 2 * true_counts.count(1) > len(true_counts) or boolean_columns == candidates:
            return boolean_columns

    candidates = [column for column in candidates if any(values[column])] or candidates
    return candidates if len(candidates) == 1 else []


def _select_class_name_column(columns: list[int], values: dict[int, list[str]]) -> list[int]:
    """Prefer class names to class ids among `columns`. Return an empty list unless they correspond one to one."""
    if len(columns) == 1:
        return columns
    combination_count = len(set(zip(*(values[column] for column in columns), strict=True)))
    if any(len(set(values[column])) != combination_count for column in columns):
        return []
    return [min(columns, key=lambda column: all(value.isdigit() for value in values[column]))]


def _is_index_column(name: str, values: list[str]) -> bool:
    return name in INDEX_HEADERS and all(value.isdigit() for value in values) and len(set(values)) == len(values)
