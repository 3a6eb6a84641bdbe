"""A script that converts a workbook's sheets to CSV under a memory limit.

Calamine holds every cell of a sheet's rectangle, each with its own copy of its text, and aborts the process if memory
runs out. It therefore runs in a subprocess, which imports nothing from this package.

Arguments: the limit in bytes. Standard input: the workbook. Standard output: a pickled list of each sheet's name,
whether it is visible, its width and its CSV; or a pickled error message.
"""

import contextlib
import csv
import io
import pickle
import sys

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

_MAX_EMPTY_ROWS = 1000


def _normalize_cell(cell: object) -> object:
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _convert_sheet_to_csv(sheet: CalamineSheet) -> tuple[int, bytes]:
    text, empty_row_count, width = io.StringIO(), 0, 0
    writer = csv.writer(text)
    for row in sheet.iter_rows() if sheet.start else ():
        row = row[len(row) - sheet.width :]
        width = len(row)
        empty_row_count = empty_row_count + 1 if row.count("") == width else 0
        if empty_row_count <= _MAX_EMPTY_ROWS:
            writer.writerow(map(_normalize_cell, row))
    return width, text.getvalue().encode()


def _read_sheets(data: bytes) -> list[tuple[str, bool, int, bytes]] | str:
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        return [
            (
                sheet.name,
                sheet.visible == SheetVisibleEnum.Visible,
                *_convert_sheet_to_csv(workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)),
            )
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet
        ]
    except CalamineError as error:
        return str(error)


if __name__ == "__main__":
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]), int(sys.argv[1])))
    pickle.dump(_read_sheets(sys.stdin.buffer.read()), sys.stdout.buffer)
