"""Header detection in the first rows of a text file or a sheet."""

import re
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from tune_titanic.exceptions import UserError
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.sample import Row, RowSample, is_comment, is_number_or_date

HEAD_ROWS = 200
_SAMPLE_ROWS = 60
_MIN_ROWS_FOR_CATEGORIES = 10
_DASHES = re.compile(r"[-=\u2013\u2014]+")


@dataclass(frozen=True)
class Header:
    names: Row
    """Empty if the file has no header."""
    titles: list[Row]
    rows: list[Row]
    """The header rows, including rows of units or alternative names."""

    @property
    def end(self) -> int:
        """The index of the first data row."""
        return len(self.titles) + len(self.rows)


def find_header(rows: list[Row], request: ReadRequest) -> Header:
    full_indices = _find_full_rows(rows, request)
    first = _find_first_row_after_comments(rows, full_indices, request)
    ignores_names = request.options.no_header and not request.training_info
    named_index = None if ignores_names else _find_row_with_expected_names(rows, full_indices, request)
    if named_index is None:
        headerless = request.options.no_header or (request.training_info and request.training_info.headerless)
        if headerless or _is_data_row(rows, first):
            return _build_empty_header(rows, first, request)
    start = first if named_index is None else named_index
    end = start + 1
    if start > first and start - 1 in full_indices:  # the expected names are in the second of two rows
        start -= 1
    while end < min(start + 4, len(rows)) and _is_subheader_row(
        rows, end, rows[end - 1 if named_index is None else named_index], request
    ):
        end += 1
    names = rows[start] if end == start + 1 else _merge_header_rows(rows[start], rows[start + 1], request)
    return Header(names, rows[:start], rows[start:end])


def _find_full_rows(rows: list[Row], request: ReadRequest) -> list[int]:
    """Return the indices of the `rows` with about as many non-empty cells as the table has. Titles have fewer."""
    cell_counts = [sum(map(bool, row)) for row in rows]
    sorted_counts = sorted(filter(None, cell_counts), reverse=True)
    if not sorted_counts:
        raise UserError(f"{request.source} is empty.")
    return [index for index, count in enumerate(cell_counts) if count > 0.6 * sorted_counts[len(sorted_counts) // 10]]


def _find_first_row_after_comments(rows: list[Row], full_indices: list[int], request: ReadRequest) -> int:
    """Return the index of the first full row that is not a comment.

    A comment directly above the data counts as the header, because NumPy writes headers that way.
    """
    first = next((index for index in full_indices if not _is_comment_line(rows, index)), full_indices[0])
    is_header = first - 1 in full_indices and len(rows[first - 1]) == len(rows[first]) and not request.options.no_header
    return first - 1 if is_header and _is_data_row(rows, first) else first


def _is_comment_line(rows: list[Row], index: int) -> bool:
    """Return whether the row starts with `#` or `//`, and is not a data row whose first cell is such a text."""
    row = rows[index]
    if not is_comment(row):
        return False
    rows_below = _get_rows_below(rows, index)
    sample = RowSample(rows_below, [""] * len(row))
    cells = sample.get_non_missing_cells(row)
    has_table_width = 2 * sum(len(other) == len(row) for other in rows_below) > len(rows_below)
    has_conflict = any(sample.numeric[column] and not is_number_or_date(cell) for column, cell in cells.items())
    return has_conflict or not (has_table_width and any(sample.matches_column(*cell) for cell in cells.items()))


def _find_row_with_expected_names(rows: list[Row], full_indices: list[int], request: ReadRequest) -> int | None:
    counts = {
        index: request.count_expected_names(row) for index, row in enumerate(rows[: full_indices[0] + _SAMPLE_ROWS])
    }
    best_index = max(counts, key=lambda index: (counts[index], index in full_indices, not is_comment(rows[index])))
    if counts[best_index] > 1:
        return best_index
    return (
        best_index
        if counts[best_index]
        and (best_index in full_indices or request.training_info)
        and not _is_data_row(rows, best_index)
        else None
    )


def _build_empty_header(rows: list[Row], first: int, request: ReadRequest) -> Header:
    """Return a `Header` without names. Rows above `first` are data if they differ only by missing values."""
    sample = RowSample(rows[first : first + _SAMPLE_ROWS], rows[first])
    while first and len(row_above := rows[first - 1]) > 1 and not _is_comment_line(rows, first - 1):
        cells = sample.get_non_missing_cells(row_above)
        if not (any(sample.matches_column(*cell) for cell in cells.items()) if cells else request.training_info):
            break
        first -= 1
    return Header([], rows[:first], [])


def _get_rows_below(rows: list[Row], index: int) -> list[Row]:
    return [row for row in rows[index + 1 : index + _SAMPLE_ROWS] if row != rows[index]]


def _is_data_row(rows: list[Row], index: int) -> bool:
    """Return whether `rows[index]` matches the types and categories of the rows below it."""
    sample = RowSample(_get_rows_below(rows, index), [""] * len(rows[index]))
    cells = sample.get_non_missing_cells(rows[index])
    matching_columns = [column for column, cell in cells.items() if sample.matches_column(column, cell)]
    conflicting_columns = [column for column, cell in cells.items() if sample.is_inconsistent_with_column(column, cell)]
    values = [cells[column] for column in matching_columns if sample.numeric[column]]
    category_count = len(matching_columns) - len(values)
    if any(sample.numeric[column] for column in conflicting_columns) or len(conflicting_columns) > category_count:
        return False
    if not category_count:
        return 2 * len(values) >= len(cells) > 0 and not _are_numbered_names(values)
    return 2 * len(matching_columns) > len(cells)


def _are_numbered_names(values: list[str]) -> bool:
    """Return whether `values` are years or an arithmetic sequence, such as pandas' default names 0, 1, 2."""
    if not all(value.isdecimal() and len(value) < 10 for value in values):
        return False
    numbers = [int(value) for value in values]
    steps = {after - before for before, after in pairwise(numbers)}
    return all(1900 <= number <= 2100 for number in numbers) or (
        len(numbers) > 2 and len(steps) == 1 and 0 not in steps
    )


def _is_subheader_row(rows: list[Row], index: int, names: Row, request: ReadRequest) -> bool:
    """Return whether `rows[index]` holds units or more names: words or dashes above numeric cells."""
    row, rows_below = rows[index], [other for other in _get_rows_below(rows, index) if other != names]
    if len(names) == 1 or is_comment(row) or row == names or any(map(is_number_or_date, row)):
        return False
    sample = RowSample(rows_below, names, request.training_info)
    cells = sample.get_non_missing_cells(row)
    if all(_DASHES.fullmatch(cell) for cell in row if cell):
        is_missing_marker = any(cell and cell in other for other in rows_below for cell in set(row))
        return any(row) and len(row) > 1 and any(sample.numeric) and not is_missing_marker
    if any(sample.matches_column(*cell) for cell in cells.items()) or not any(map(sample.is_all_numeric, cells)):
        return False
    has_enough_rows = len(rows_below) >= _MIN_ROWS_FOR_CATEGORIES
    conflict_count = sum(
        sample.is_all_numeric(column)
        or (has_enough_rows and not sample.numeric[column] and sample.is_inconsistent_with_column(column, cell))
        for column, cell in cells.items()
    )
    return conflict_count >= min(2, len(cells))


def _merge_header_rows(upper: Row, lower: Row, request: ReadRequest) -> Row:
    """Return the combination of `upper` and `lower` with the most expected names, then the most distinct names."""
    pairs = list(zip_longest(upper, lower, fillvalue=""))
    candidates = (upper, [second or first for first, second in pairs], [" ".join(filter(None, pair)) for pair in pairs])
    return max(candidates, key=lambda names: (request.count_expected_names(names), len(set(names) - {""})))
