"""Detection of a truncated last cell in a text file that ends without a line terminator."""

import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.io.request import ReadRequest
from tune_titanic.io.sample import is_number_or_date
from tune_titanic.io.table import Table

_MIN_ROWS_PER_CATEGORY = 4


def mask_truncated_cell(
    names: list[str], columns: list[pa.Array], field_count: int, table: Table, request: ReadRequest
) -> None:
    """Replace the last row's last cell with null if it looks truncated, and add a note. The row is kept.

    Many complete files have no final terminator. So a cell that prediction uses or copies only gets the note.

    Args:
        field_count: The number of fields in the unterminated last line.
    """
    if not 0 < field_count <= len(columns):
        return
    name, column = names[field_count - 1], columns[field_count - 1]
    if (cell := column[-1].as_py()) is None:
        return
    is_only_short_row = field_count < len(columns) and columns[-1].null_count == 1 < len(column)
    if not (is_only_short_row or _is_prefix_of_category(cell, column[:-1])):
        return
    message = f"the last line has no line terminator and may be truncated at {cell[:40]!r} in column {name!r}"
    if request.training_info and (
        request.count_expected_names([name]) or name == request.training_info.id_column or is_number_or_date(cell)
    ):
        table.add_note(f"{message}.")
    else:
        columns[field_count - 1] = pa.concat_arrays([column[:-1], pa.nulls(1, column.type)])
        table.add_note(f"{message}, so that cell counts as missing. If it is complete, end the file with a newline.")


def _is_prefix_of_category(cell: str, other_cells: pa.Array) -> bool:
    """Return whether `cell` is not among `other_cells`, but starts one of their few distinct values."""
    if pc.equal(other_cells, cell).true_count or not pc.starts_with(other_cells, cell).true_count:
        return False
    return bool(_MIN_ROWS_PER_CATEGORY * pc.count_distinct(other_cells).as_py() <= pc.count(other_cells).as_py())
