"""Excel and OpenDocument workbooks. A sheet is read as the text that it would have in a CSV file."""

import io
import os
import pickle
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tune_titanic.exceptions import UserError, format_names, make_unknown_name_error
from tune_titanic.io.delimited import decode_head_lines, read_cells
from tune_titanic.io.grid import Grid
from tune_titanic.io.header import find_header
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.sample import Row
from tune_titanic.io.separator import split_rows
from tune_titanic.io.table import Table

_BASE_MEMORY = 500_000_000
_MEMORY_PER_BYTE = 100
_TRAINING_SHEET = re.compile(r"train(ing)?[ _-]?(data|set)?", re.IGNORECASE)
_PREDICTION_SHEET = re.compile(r"(test(ing)?|new|predict(ion)?s?)[ _-]?(data|set|rows)?", re.IGNORECASE)
_OUT_OF_MEMORY_PATTERN = re.compile("MemoryError|memory allocation|limit exceeded")
_CELL_REFERENCE = re.compile(rb' r="([A-Z]*)(\d+)"')
_MAX_EMPTY_ROWS = 1000
_MAX_SPARSE_XML_BYTES = 100_000_000


@dataclass
class _Sheet:
    name: str
    visible: bool
    width: int
    text: bytes

    @cached_property
    def head(self) -> list[Row]:
        """The first rows, without leading empty rows."""
        self.text = re.sub(rb'\A(?:(?:,*|"")\r\n)+', b"", self.text, count=1)
        return split_rows(decode_head_lines(self.text), ",")[0]


def read_workbook(data: bytes, request: ReadRequest) -> Grid:
    max_memory_bytes = _BASE_MEMORY + _MEMORY_PER_BYTE * Path(request.source).stat().st_size
    sheets = _read_sheets_in_subprocess(data, max_memory_bytes, request.source)
    if sheets is None and zipfile.is_zipfile(io.BytesIO(data)):
        sheets = _read_sheets_in_subprocess(_compact_workbook(data), max_memory_bytes, request.source)
    if sheets is None:
        raise UserError(
            f"{request.source} expands to more than {max_memory_bytes:,} bytes, the limit for a workbook of its size. "
            "Clear any long texts and isolated cells, or save the sheet as a CSV file."
        )
    sheets = [sheet for sheet in sheets if sheet.head]
    if not sheets:
        raise UserError(f"{request.source} is empty.")
    sheet, table = _choose_sheet(sheets, request), Table({}, 0, request.source)
    if other_names := format_names(other.name for other in sheets if other is not sheet):
        table.add_note(f"read the sheet {sheet.name!r}. To read another ({other_names}), pass `sheet`.")
        table.error_hint = f" The sheet {sheet.name!r} was read; to read another ({other_names}), pass `sheet`."
    header = find_header(sheet.head, request)
    columns = [column[header.end :] for column in read_cells(sheet.text, sheet.width, ",", table, has_quotes=True)]
    return Grid(table, header, list(header.names), columns)


def _read_sheets_in_subprocess(data: bytes, max_memory_bytes: int, source: str) -> list[_Sheet] | None:
    """Return the sheets of the workbook `data`, or None if reading needs more than `max_memory_bytes`."""
    process = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("sheets_process.py"), str(max_memory_bytes)],
        input=data,
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    errors = process.stderr.decode(errors="replace").strip()
    result = errors.rpartition("\n")[2] if process.returncode else pickle.loads(process.stdout)
    if process.returncode < 0 or (isinstance(result, str) and _OUT_OF_MEMORY_PATTERN.search(result + errors)):
        return None
    if isinstance(result, str):
        raise UserError(f"{source} cannot be read as a workbook: {result}")
    return [_Sheet(*sheet) for sheet in result]


def _compact_workbook(data: bytes) -> bytes:
    """Return the .xlsx file `data` without long runs of empty rows and columns, as before an isolated cell."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(result, "w") as compacted:
        if sum(part.file_size for part in archive.infolist()) > _MAX_SPARSE_XML_BYTES:
            return data
        for name in archive.namelist():
            is_sheet = "worksheets/" in name and name.endswith(".xml")
            compacted.writestr(name, _rewrite_cell_references(archive.read(name)) if is_sheet else archive.read(name))
    return result.getvalue()


def _rewrite_cell_references(xml: bytes) -> bytes:
    references = _CELL_REFERENCE.findall(xml)
    rows, previous, number = {}, 0, 0
    for row in sorted({int(row) for _, row in references}):
        number += min(row - previous, _MAX_EMPTY_ROWS)
        rows[row], previous = number, row
    used_letters = sorted({letters for letters, _ in references}, key=lambda letters: (len(letters), letters))
    columns = {b"": b""} | {
        letters: _format_column_letters(index) for index, letters in enumerate(filter(None, used_letters))
    }
    xml = re.sub(rb"<(\w+:)?dimension [^>]*/>", b"", xml, count=1)
    return _CELL_REFERENCE.sub(lambda reference: b' r="%s%d"' % (columns[reference[1]], rows[int(reference[2])]), xml)


def _format_column_letters(index: int) -> bytes:
    """Return the letters of the column `index`: A for 0, AA for 26."""
    return (_format_column_letters(index // 26 - 1) if index >= 26 else b"") + bytes([ord("A") + index % 26])


def _choose_sheet(sheets: list[_Sheet], request: ReadRequest) -> _Sheet:
    if (requested := request.options.sheet) is not None:
        matches = [sheet for sheet in sheets if sheet.name.strip().casefold() == requested.strip().casefold()]
        if matches or (request.training_info and len(sheets) == 1):  # the option may be meant for the training file
            return (matches or sheets)[0]
        raise make_unknown_name_error(
            f"sheet with cells in {request.source} called", requested, (sheet.name for sheet in sheets)
        )

    ranks = [(max(map(request.count_expected_names, sheet.head[:30])), sheet.visible) for sheet in sheets]
    sheets = [sheet for sheet, rank in zip(sheets, ranks, strict=True) if rank == max(ranks)]
    matches = [
        sheet
        for sheet in sheets
        if (_PREDICTION_SHEET if request.training_info else _TRAINING_SHEET).fullmatch(sheet.name)
    ]
    if len(matches) == 1:
        return matches[0]
    largest = max(sheets, key=_estimate_cell_count)
    names = set(find_header(largest.head, request).names)
    candidates = [
        sheet
        for sheet in sheets
        if 2 * _estimate_cell_count(sheet) > _estimate_cell_count(largest)
        or (names and any(set(row) == names for row in sheet.head[:30]))
    ]
    if len(candidates) > 1:
        candidate_names = format_names(sheet.name for sheet in candidates)
        raise UserError(f"{request.source} has several candidate sheets: {candidate_names}. Select one with `sheet`.")
    return largest


def _estimate_cell_count(sheet: _Sheet) -> int:
    """Estimate the number of non-empty cells in `sheet` from its first rows."""
    return sum(map(bool, (cell for row in sheet.head for cell in row))) * sheet.text.count(b"\n") // len(sheet.head)
