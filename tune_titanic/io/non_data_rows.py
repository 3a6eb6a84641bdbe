"""Rows under the header that are not data: repeated headers, comments, titles, totals and footers.

A label or a prefix never suffices. The row must contradict the structure of the other rows, or be their sum or mean.
"""

import re
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_titanic.exceptions import UserError
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.sample import COMMENT_PATTERN, Row, format_row, is_comment, is_number_or_date
from tune_titanic.io.structure import TableStructure, extract_rows, find_indices
from tune_titanic.io.totals import TOTAL_LABEL_PATTERN, find_totals

_REPEATED_HEADER, _COMMENT, _TOTAL, _REMARK = "repeating the header", "as comments", "of totals", "as titles or remarks"
_MAX_CANDIDATES = 1000
"""If more rows than this have one unusual shape, they are data."""
_LAST_ROW_COUNT = 8
_ISOLATED_CELL_DISTANCE = 100
_REMARK_PATTERN = re.compile(r"^[(*©`]|\w:( |$)|^[-=_]{3,}$")

SkippedRows = dict[int, tuple[str, Row]]
"""The reason and the cells, by row index."""


def compute_nonempty_row_mask(columns: list[pa.Array]) -> NDArray[np.bool_]:
    return reduce(pc.or_, (column.is_valid() for column in columns)).to_numpy(zero_copy_only=False)


def find_non_data_rows(
    names: Row, columns: list[pa.Array], headers: list[Row], separator: str | None, request: ReadRequest
) -> SkippedRows:
    if len(columns) == 1:
        return {}
    skipped = _find_repeated_headers(columns, headers, request.source)
    rows = np.flatnonzero(compute_nonempty_row_mask(columns))
    single_cell_rows = rows[~compute_nonempty_row_mask(columns[1:])[rows]]
    prefixed_rows = find_indices(
        pc.match_substring_regex(columns[0], f"{COMMENT_PATTERN}|{TOTAL_LABEL_PATTERN}", ignore_case=True)
    )
    unusual_rows = {
        index
        for indices in (single_cell_rows, prefixed_rows)
        if len(indices) <= _MAX_CANDIDATES
        for index in indices.tolist()
    }
    ordinary_rows = rows[:-1][~np.isin(rows[:-1], [*unusual_rows, *skipped])]
    if not len(ordinary_rows):
        return skipped
    ordinary_rows = ordinary_rows[: max(len(ordinary_rows) - _LAST_ROW_COUNT, len(ordinary_rows) // 2 + 1)]
    structure = TableStructure(names, columns, ordinary_rows, request.training_info)

    last_rows = rows[-_LAST_ROW_COUNT:].tolist()
    candidates = extract_rows(columns, sorted({*unusual_rows, *last_rows} - {*skipped}))
    comments = {index: row for index, row in candidates.items() if is_comment(row)}
    skipped |= {index: (_COMMENT, row) for index, row in comments.items() if _is_comment(row, structure)}
    if not _has_single_cell_data(single_cell_rows, candidates, skipped, structure):
        for index, row in candidates.items():
            position = int(np.searchsorted(rows, index))
            next_reason = skipped.get(rows[position + 1], ("",))[0] if position + 1 < len(rows) else ""
            is_distant = index in last_rows and position > 0 and index - rows[position - 1] > _ISOLATED_CELL_DISTANCE
            if index not in skipped and _is_title(row, structure, is_distant or next_reason == _REPEATED_HEADER):
                skipped[index] = _REMARK, row
    remaining = {index: row for index, row in candidates.items() if index not in skipped}
    totals = find_totals(remaining, list(skipped), last_rows, structure, separator, is_chunk=request.is_chunked)
    skipped |= {index: (_TOTAL, candidates[index]) for index in totals}
    allows_single_cell = any(
        index not in skipped and index not in last_rows for index in single_cell_rows[:_MAX_CANDIDATES].tolist()
    )
    for index in reversed(last_rows):
        if index not in skipped:
            if not _is_footer(candidates[index], structure, allows_single_cell):
                break
            skipped[index] = _REMARK, candidates[index]
    return dict(sorted(skipped.items()))


def _find_repeated_headers(columns: list[pa.Array], headers: list[Row], source: str) -> SkippedRows:
    """Find the headers of concatenated files. A row of names that are all categories of their columns is data."""
    repeated: SkippedRows = {}
    for header in headers:
        names = {name for name in header if name}
        named_columns = [(column, name) for column, name in zip(columns, header, strict=False) if name]
        if not named_columns:
            continue
        indices = find_indices(pc.is_in(named_columns[0][0], pa.array(names)))
        for column, _ in named_columns[1:]:
            if len(indices):
                indices = indices[find_indices(pc.is_in(column.take(indices), pa.array(names)))]
        if not len(indices):
            continue
        rows = extract_rows(columns, indices[: 100 * _MAX_CANDIDATES].tolist())
        header_count = sum(format_row(row) == format_row(header) for row in rows.values())
        permuted = [row for row in rows.values() if format_row(row) != format_row(header) and set(row) - {""} == names]
        if all(pc.equal(column, name).true_count > header_count + len(permuted) for column, name in named_columns):
            continue
        if permuted and len(names) > 2:
            raise UserError(
                f"{source} repeats its header with the columns in another order: {format_row(permuted[0])[:120]!r}. "
                "Use the same column order throughout the file."
            )
        repeated |= {
            index: (_REPEATED_HEADER, row) for index, row in rows.items() if format_row(row) == format_row(header)
        }
    return repeated


def _has_single_cell_data(
    single_cell_rows: NDArray[np.intp], candidates: dict[int, Row], skipped: SkippedRows, structure: TableStructure
) -> bool:
    """Return whether a row with only its first cell is evidently data, so that other such rows can be too."""
    if len(single_cell_rows) > _MAX_CANDIDATES:
        return True
    return any(
        structure.sample.matches_column(0, candidates[index][0])
        for index in set(single_cell_rows.tolist()) - {*skipped}
    )


def _is_comment(row: Row, structure: TableStructure) -> bool:
    """Return whether a row that starts with `#` or `//` has words in a numeric or id column, and no data cells."""
    cells = structure.sample.get_non_missing_cells(row)
    match_count = sum(structure.sample.matches_column(*cell) for cell in cells.items())
    if structure.is_numeric(0):
        return match_count < (len(row) - 1) / 2
    if match_count:
        return False
    conflict_count = sum(structure.is_invalid_cell(*cell) for cell in cells.items())
    is_incomplete = structure.count_missing_required(row) > 0
    return conflict_count >= 2 or (conflict_count == 1 and is_incomplete and not structure.is_free_text(0))


def _is_title(row: Row, structure: TableStructure, is_isolated: bool) -> bool:
    """Return whether the row's only cell is words in a first column of numbers or ids, or `is_isolated`."""
    cells = structure.sample.get_non_missing_cells(row)
    if len(cells) != 1 or structure.sample.matches_column(*next(iter(cells.items()))):
        return False
    if is_isolated:
        return structure.count_missing_required(row) > 0
    if (
        0 not in cells
        or not structure.is_invalid_cell(0, row[0])
        or structure.sample.matches_column(0, row[0].split()[0])
    ):
        return False
    # One word beside one missing value, such as "refused,", may be a row of missing values.
    is_word = structure.is_numeric(0) and not re.search(r"\d", row[0]) and structure.count_missing_required(row) >= 2
    return " " in row[0] or is_word


def _is_footer(row: Row, structure: TableStructure, allows_single_cell: bool) -> bool:
    """Return whether a last row is a remark such as `Source: ...` in a first column that cannot hold one."""
    cells = structure.sample.get_non_missing_cells(row)
    if 0 not in cells or len(cells) > max(2, len(row) / 2) or structure.sample.matches_column(0, row[0]):
        return False
    first_cells, missing_count = structure.sample.columns[0], structure.count_missing_required(row)
    is_remark = bool(_REMARK_PATTERN.search(row[0])) and not any(map(_REMARK_PATTERN.search, first_cells))
    word_count = len(row[0].split())
    is_sentence = word_count > max((len(cell.split()) for cell in first_cells), default=word_count) + 2
    has_values = any(
        is_number_or_date(cell) or structure.sample.matches_column(index, cell) for index, cell in cells.items()
    )
    if structure.is_invalid_cell(0, row[0]):
        if row[0].endswith(":"):
            return True
        return (is_remark or is_sentence) and (
            len(cells) == 1 or (missing_count > 0 and (not has_values or ": " in row[0]))
        )
    if allows_single_cell or structure.is_free_text(0) or (has_values and not row[0].endswith(":")):
        return False
    return (is_remark or is_sentence) and missing_count >= (1 if structure.sample.is_categorical(0) else 2)
