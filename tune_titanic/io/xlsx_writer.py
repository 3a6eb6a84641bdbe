"""Writing rows to an Excel workbook, in which no cell is a formula."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from typing import IO, Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from tune_titanic.exceptions import UserError

MAX_ROWS = 1_048_576
_MAX_COLUMNS = 16_384
_MAX_CELL_LENGTH = 32_767
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
"""Characters that XML cannot hold or would normalize, and text that looks like their `_xHHHH_` escape."""


def write_xlsx(file: IO[bytes], rows: Iterable[Sequence[Any]]) -> None:
    """Write `rows`, the header included, to one sheet. Strings become text cells, whatever they start with."""
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")
    try:
        for row_count, row in enumerate(rows, 1):
            if row_count > MAX_ROWS or len(row) > _MAX_COLUMNS:
                raise UserError(
                    f"An .xlsx sheet holds at most {MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns. "
                    "Write a .csv or .parquet file."
                )
            sheet.append([_make_text_cell(sheet, value) if isinstance(value, str) else value for value in row])
    finally:
        sheet.close()
    with tempfile.TemporaryFile() as archive:  # openpyxl leaves its ZipFile open if a write to `file` fails
        workbook.save(archive)
        archive.seek(0)
        shutil.copyfileobj(archive, file)


def _make_text_cell(sheet: Any, text: str) -> Any:
    escaped = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    if len(escaped) > _MAX_CELL_LENGTH:
        raise UserError(
            f"An .xlsx cell holds at most {_MAX_CELL_LENGTH:,} characters, got {len(escaped):,}. "
            "Write a .csv or .parquet file."
        )
    cell = WriteOnlyCell(sheet, escaped)
    cell.data_type = "s"
    return cell
