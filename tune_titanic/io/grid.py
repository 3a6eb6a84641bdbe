"""Conversion of the cells below the header of a text file or a sheet to a `Table`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_titanic.exceptions import format_names
from tune_titanic.io.columns import add_named_columns, normalize_columns
from tune_titanic.io.header import Header
from tune_titanic.io.non_data_rows import compute_nonempty_row_mask, find_non_data_rows
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.sample import Row, format_row
from tune_titanic.io.table import Table
from tune_titanic.io.truncation import mask_truncated_cell

_MAX_ISOLATED_CELLS = 3


@dataclass
class Grid:
    table: Table
    """The result's metadata and notes. Its columns are added by `extract_data_rows`."""
    header: Header
    names: Row
    """One name per column. Empty if the file has no header."""
    columns: list[Any]
    unterminated_field_count: int = 0
    """The number of fields in the last line, if the file ends without a line terminator."""


def fill_table(grid: Grid, request: ReadRequest) -> Table:
    normalize_columns(grid.columns)
    return extract_data_rows(grid, range(len(grid.columns[0])), request)


def extract_data_rows(grid: Grid, rows: range, request: ReadRequest) -> Table:
    """Return the data rows of `grid` whose indices are in `rows`.

    `grid.columns` must be normalized. Rows outside `rows` are only context for the detection of non-data rows.
    """
    table, header, names, columns = grid.table, grid.header, grid.names, grid.columns
    report_skipped_rows(table, "above the table", [format_row(row) for row in header.titles])
    report_skipped_rows(
        table, "as units or other names", [format_row(row) for row in header.rows if row != header.names]
    )
    _drop_sparse_trailing_columns(table, names, columns)
    if not names:
        names, table.headerless = [f"column{number + 1}" for number in range(len(columns))], True
        table.error_hint += " The file has no header row, so its columns are numbered."
        table.add_note(f"there is no header row, so the columns are called {names[0]} to {names[-1]}.")

    non_data_rows = find_non_data_rows(names, columns, header.rows, table.separator, request)
    skipped = [entry for index, entry in non_data_rows.items() if index in rows]
    for reason in dict.fromkeys(reason for reason, _ in skipped):
        report_skipped_rows(table, reason, [format_row(row) for other, row in skipped if other == reason])
    is_nonempty, is_non_data = compute_nonempty_row_mask(columns), np.zeros(len(columns[0]), bool)
    row_slice = slice(rows.start, rows.stop)
    is_non_data[list(non_data_rows)] = True
    if grid.unterminated_field_count and len(is_nonempty) and not is_non_data[-1]:
        mask_truncated_cell(names, columns, grid.unterminated_field_count, table, request)
    table.row_count = len(is_nonempty)
    add_named_columns(names, columns, table)
    columns.clear()
    is_kept = is_nonempty & ~is_non_data
    if request.training_info:
        has_ids = bool(request.training_info.id_column and table.find_column(request.training_info.id_column))
        is_kept |= _select_empty_rows_to_keep(is_nonempty, is_non_data, has_ids, row_slice, table)
    table.columns, table.row_count = {name: cells[row_slice] for name, cells in table.columns.items()}, len(rows)
    table.filter_rows(is_kept[row_slice])
    request.check_size(table.row_count, len(table.columns))
    return table


def report_skipped_rows(table: Table, reason: str, texts: list[str]) -> None:
    if texts := [text for text in texts if text]:
        count_text = "1 row" if len(texts) == 1 else f"{len(texts):,} rows"
        table.add_note(f"skipped {count_text} {reason}: {format_names(dict.fromkeys(texts))}.")


def _drop_sparse_trailing_columns(table: Table, names: Row, columns: list[Any]) -> None:
    """Remove unnamed trailing `columns` that have at most `_MAX_ISOLATED_CELLS` cells, and add a note to `table`."""
    max_cell_count = min(_MAX_ISOLATED_CELLS, max(len(column) - column.null_count for column in columns) // 4)
    isolated_cells: list[str] = []
    while (
        len(columns) > 1 and not (names and names[-1]) and len(columns[-1]) - columns[-1].null_count <= max_cell_count
    ):
        if not names and table.separator:  # a headerless text file's columns are identified by position
            break
        isolated_cells += columns.pop().drop_null().to_pylist()
        del names[-1:]
    if isolated_cells:
        table.add_note(f"skipped cells beside the table: {format_names(isolated_cells)}.")


def _select_empty_rows_to_keep(
    is_nonempty: NDArray[np.bool_], is_non_data: NDArray[np.bool_], has_ids: bool, row_slice: slice, table: Table
) -> NDArray[np.bool_]:
    """Return a mask of the empty rows that get a prediction, so that later rows keep their indices.

    Empty rows next to a title or a footer are dropped. So are the trailing ones that spreadsheets write: several, or
    even one if `has_ids`. Trailing empty rows are kept in a text file without ids that has one column, or that has
    empty rows between data rows.
    """
    is_kept = ~is_nonempty
    empty_rows, nonempty_rows = np.flatnonzero(is_kept), np.flatnonzero(is_nonempty)
    if len(empty_rows) and len(nonempty_rows):
        next_positions = np.searchsorted(nonempty_rows, empty_rows)
        next_rows, previous_rows = (
            nonempty_rows[next_positions.clip(max=len(nonempty_rows) - 1)],
            nonempty_rows[(next_positions - 1).clip(min=0)],
        )
        is_kept[empty_rows] = ~(is_non_data[next_rows] | is_non_data[previous_rows])
        allows_empty_rows = (
            table.separator and not has_ids and (len(table.columns) == 1 or is_kept[: nonempty_rows[-1]].any())
        )
        trailing_count = len(is_nonempty) - nonempty_rows[-1] - 1
        if row_slice.stop == len(is_nonempty) and not allows_empty_rows and trailing_count > (0 if has_ids else 1):
            is_kept[nonempty_rows[-1] :] = False
            table.add_note(f"skipped the empty rows at the end ({trailing_count:,}).")
    if is_kept[row_slice].any():
        table.add_note(
            f"empty rows are predicted too, so that later rows keep their indices ({is_kept[row_slice].sum():,})."
        )
    return is_kept
