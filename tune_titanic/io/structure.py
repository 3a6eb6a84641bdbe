"""Properties that every ordinary row of a table has. A row is skipped only if it contradicts one of them."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_titanic.io.request import TrainingTableInfo
from tune_titanic.io.sample import Row, RowSample, is_number_or_date

_SAMPLE_ROW_COUNT = 100
_MIN_ROW_COUNT = 5
"""Fewer ordinary rows do not establish that a column is required or has one format."""
_FREE_TEXT_WORD_COUNT = 4
_ID_PATTERN = r"^\S*\d\S*$"


def find_indices(mask: pa.Array) -> NDArray[np.intp]:
    return np.flatnonzero(mask.fill_null(False).to_numpy(zero_copy_only=False))


def extract_rows(columns: list[pa.Array], indices: list[int]) -> dict[int, Row]:
    index_array = pa.array(indices, pa.int64())
    cells = [column.take(index_array).to_pylist() for column in columns]
    return {index: [cell or "" for cell in row] for index, *row in zip(indices, *cells, strict=True)}


def has_free_text(cells: Iterable[str]) -> bool:
    """Return whether a cell has several words. Scripts without spaces are measured in characters."""
    return any(
        len(cell.split()) >= _FREE_TEXT_WORD_COUNT or (len(cell) > 15 and not cell.isascii() and " " not in cell)
        for cell in cells
    )


class TableStructure:
    """Column properties, each checked lazily on all `ordinary_rows` when a candidate row depends on it."""

    def __init__(
        self,
        names: Row,
        columns: list[pa.Array],
        ordinary_rows: NDArray[np.intp],
        training_info: TrainingTableInfo | None,
    ) -> None:
        self.columns, self.ordinary_rows = columns, ordinary_rows
        sampled = ordinary_rows[:: len(ordinary_rows) // _SAMPLE_ROW_COUNT + 1].tolist()
        self.sample = RowSample(extract_rows(columns, sampled).values(), names, training_info)
        self._is_required: dict[int, bool] = {}
        self._is_numeric: dict[int, bool] = {}
        self._is_id: dict[int, bool] = {}

    def is_numeric(self, index: int) -> bool:
        """Return whether the column has only numbers, dates and missing values."""
        if index not in self._is_numeric:
            self._is_numeric[index] = self.sample.is_all_numeric(index) and all(
                map(is_number_or_date, self._find_mismatches(index, r"^[-+]?\d[\d.,:/ -]*$"))
            )
        return self._is_numeric[index]

    def is_invalid_cell(self, index: int, cell: str) -> bool:
        """Return whether `cell` is words in a column of numbers, or of ids such as `K001`."""
        if self.is_numeric(index):
            return not is_number_or_date(cell)
        return (" " in cell or not any(map(str.isdigit, cell))) and self._has_only_ids(index)

    def is_free_text(self, index: int) -> bool:
        return has_free_text(self.sample.columns[index])

    def is_required(self, index: int) -> bool:
        """Return whether no ordinary row leaves the column empty."""
        if index not in self._is_required:
            column = self.columns[index]
            self._is_required[index] = len(self.ordinary_rows) >= _MIN_ROW_COUNT and (
                not column.null_count or not column.is_valid().take(self.ordinary_rows).false_count
            )
        return self._is_required[index]

    def count_missing_required(self, row: Row) -> int:
        return sum(not cell and self.is_required(index) for index, cell in enumerate(row))

    def _has_only_ids(self, index: int) -> bool:
        if index not in self._is_id:
            cells = self.sample.columns[index]
            self._is_id[index] = (
                len(cells) >= _MIN_ROW_COUNT
                and all(re.match(_ID_PATTERN, cell[:200]) for cell in cells)
                and not self._find_mismatches(index, _ID_PATTERN)
            )
        return self._is_id[index]

    def _find_mismatches(self, index: int, pattern: str) -> list[str]:
        """Return the distinct cells of ordinary rows that neither match `pattern` nor stand for missing values."""
        cells = self.columns[index].take(self.ordinary_rows)
        mismatches = cells.filter(pc.invert(pc.match_substring_regex(cells, pattern))).unique().to_pylist()
        return [cell for cell in mismatches if not self.sample.is_missing(cell)]
