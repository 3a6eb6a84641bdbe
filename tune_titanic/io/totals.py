"""Rows of totals or averages, recognised by their arithmetic."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_titanic.io.normalization import (
    DecimalMark,
    infer_decimal_mark,
    normalize_number_text,
    parse_normalized_numbers,
)
from tune_titanic.io.sample import Row, is_number_or_date
from tune_titanic.io.structure import TableStructure

_SUM_LABEL_PATTERN = (
    r"\b((sub|zwischen)?(tota(l|ls|le|al|ux)|sum|summe|suma|somme)|gesamt\w*|insgesamt)\b|[合总總小][计計]|итого"
)
_MEAN_LABEL_PATTERN = r"\b(average|avg|mean|mittelwert|durchschnitt|moyenne|promedio)\b|平均"
TOTAL_LABEL_PATTERN = f"{_SUM_LABEL_PATTERN}|{_MEAN_LABEL_PATTERN}"
_SUBTOTAL = re.compile("sub-?total|zwischensumme|小[计計]", re.IGNORECASE)
_BARE_LABEL = re.compile(f"(grand )?({TOTAL_LABEL_PATTERN}):?", re.IGNORECASE)
_MIN_TERM_COUNT = 8
"""A cell can equal the sum of fewer rows by chance."""
_MIN_ROWS_IN_CHUNK = 500
_SUM_TOLERANCE = 5e-4
_MAX_MEAN_ROUNDING = 0.02
"""In standard deviations. A cell that is rounded more coarsely can equal the mean by chance."""

Indices = NDArray[np.intp]
Numbers = NDArray[np.float64]


def find_totals(
    candidates: dict[int, Row],
    skipped: list[int],
    last_rows: list[int],
    structure: TableStructure,
    separator: str | None,
    *,
    is_chunk: bool,
) -> list[int]:
    """Return the indices of the `candidates` that are totals. A label that a data row has too is a category.

    Args:
        skipped: Indices of the rows that are known not to be data.
        is_chunk: Whether the columns are one chunk of a file, so that a total may cover other chunks too.
    """
    checker = _TotalChecker(structure, skipped, "," if separator == ";" else ".", is_chunk)
    labels: dict[int, tuple[int, str]] = {}
    categories, totals = set[tuple[int, str]](), []
    for index, row in candidates.items():
        cells = structure.sample.get_non_missing_cells(row)
        label = next((cell for cell in cells.items() if re.search(TOTAL_LABEL_PATTERN, cell[1], re.IGNORECASE)), None)
        if label is None:
            is_total = index in last_rows and checker.is_unlabelled_sum(index, cells)
        else:
            is_total = label not in categories and checker.is_total(index, row, label[0], index in last_rows)
            if is_total:
                labels[index] = label
            else:
                categories.add(label)
        if is_total:
            totals.append(index)
            checker.skipped.append(index)
    for (column, text), count in Counter(labels.values()).items():
        if pc.equal(structure.columns[column], text).true_count > count:
            categories.add((column, text))
    return [index for index in totals if labels.get(index) not in categories]


class _TotalChecker:
    def __init__(self, structure: TableStructure, skipped: list[int], mark: DecimalMark, is_chunk: bool) -> None:
        self._structure, self.skipped, self._decimal_mark, self._is_chunk = structure, list(skipped), mark, is_chunk
        self._numbers: dict[int, Numbers] = {}

    def is_total(self, index: int, row: Row, label_column: int, is_last: bool) -> bool:
        structure, label = self._structure, row[label_column]
        cells, numeric = structure.sample.get_non_missing_cells(row), structure.sample.numeric
        values = [column for column, cell in cells.items() if numeric[column] and is_number_or_date(cell)]
        word_count = sum(not is_number_or_date(cell) for cell in cells.values())
        if word_count > 2:
            return False
        is_bare = _BARE_LABEL.fullmatch(label) is not None
        if not values:  # formulas that were never computed
            has_no_data = len(cells) == 1 and structure.count_missing_required(row) >= 2
            return (
                is_last and is_bare and has_no_data and re.search(_SUM_LABEL_PATTERN, label, re.IGNORECASE) is not None
            )
        lacks_text = any(
            not (cell or numeric[column]) and structure.is_required(column) for column, cell in enumerate(row)
        )
        is_irregular = lacks_text or structure.is_invalid_cell(label_column, label)
        is_repeated = pc.equal(structure.columns[label_column], label).true_count > 1
        may_be_category = not is_irregular or (not lacks_text and structure.sample.is_categorical(label_column))
        if is_repeated and may_be_category and not _SUBTOTAL.search(label):
            return False  # a category, as in Female, Male, Total
        if not (is_bare or lacks_text) and structure.is_free_text(label_column):
            return False
        if is_last and is_bare and word_count == 1 and structure.is_numeric(label_column):
            return True
        may_cover_other_chunks = self._is_chunk and is_bare and index >= _MIN_ROWS_IN_CHUNK
        spans = self._get_spans(index)
        if re.search(_MEAN_LABEL_PATTERN, label, re.IGNORECASE):
            if may_cover_other_chunks and is_irregular and is_last:
                return all(self._is_near_mean(column, index, spans[0]) for column in values)
            return any(self._is_mean_row(values, index, rows, is_irregular or is_last) for rows in spans)
        if (
            may_cover_other_chunks
            and (is_irregular or is_last)
            and any(self._is_above_sum(column, index, spans[1]) for column in values)
        ):
            return True
        return any(self._is_sum_row(values, index, rows, is_irregular) for rows in spans)

    def is_unlabelled_sum(self, index: int, cells: dict[int, str]) -> bool:
        if index < _MIN_TERM_COUNT or not all(map(is_number_or_date, cells.values())):
            return False
        sample = self._structure.sample
        values = [column for column in cells if sample.numeric[column]]
        for column in values[:3]:  # the sample rules out nearly every row without parsing a full column
            magnitudes = np.nan_to_num(np.abs(self._parse_numbers(pa.array([*sample.columns[column], cells[column]]))))
            if magnitudes[-1] > 2 * magnitudes[:-1].max():
                rows_above = self._get_spans(index)[0]
                cell, terms = self._get_cell_and_terms(column, index, rows_above)
                # A doubling series nearly sums to its next term.
                is_outlier = abs(cell) > 2 * np.abs(terms).max(initial=0)
                return is_outlier and all(self._is_sum(column, index, rows_above) for column in values)
        return False

    def _get_spans(self, index: int) -> tuple[Indices, Indices, Indices]:
        """Return what a total may cover: all rows above it, those since the last skipped row, and all rows below."""
        rows = np.delete(np.arange(len(self._structure.columns[0])), self.skipped)
        above, start = rows[rows < index], max((other for other in self.skipped if other < index), default=-1)
        return above, above[above > start], rows[rows > index]

    def _is_sum_row(self, values: list[int], index: int, rows: Indices, is_irregular: bool) -> bool:
        """Return whether the cells of row `index` in the columns `values` are sums of `rows`.

        Small integers match a sum by chance, so a sum must also exceed every ordinary cell unless `is_irregular`.
        """
        sums = [column for column in values if self._is_sum(column, index, rows)]
        if is_irregular and 2 * len(sums) > len(values):
            return True
        if len(sums) < len(values) and len(rows) < _MIN_TERM_COUNT:
            return False
        for column in sums:
            cell, ordinary_cells = self._get_cell_and_terms(column, index, np.r_[rows, self._structure.ordinary_rows])
            factor = 1 if len(sums) > 1 or (len(values) == 1 and len(rows) >= _MIN_TERM_COUNT) else 2
            if abs(cell) > factor * np.abs(ordinary_cells).max(initial=0):
                return True
        return False

    def _is_mean_row(self, values: list[int], index: int, rows: Indices, has_other_evidence: bool) -> bool:
        """Return whether the cells of row `index` in the columns `values` are means of `rows`.

        Most cells must equal their column's mean after rounding, and some with too many digits to match by chance.
        """
        match_count = precise_count = 0
        for column in values:
            cell, terms = self._get_cell_and_terms(column, index, rows)
            if len(terms) > 2 and np.isfinite(cell):
                decimals = next((count for count in range(6) if round(float(cell), count) == cell), 6)
                rounding = 0.501 * 10.0**-decimals
                if abs(cell - terms.mean()) <= rounding:
                    match_count += 1
                    is_new_fraction = decimals > 0 and not (terms % 1).any()
                    precise_count += is_new_fraction or rounding < _MAX_MEAN_ROUNDING * terms.std()
        return 2 * match_count > len(values) and precise_count >= (1 if has_other_evidence else 2)

    def _is_sum(self, column: int, index: int, rows: Indices) -> bool:
        cell, terms = self._get_cell_and_terms(column, index, rows)
        return bool(np.count_nonzero(terms) > 1 and np.isclose(cell, terms.sum(), rtol=_SUM_TOLERANCE, atol=0))

    def _is_above_sum(self, column: int, index: int, rows: Indices) -> bool:
        cell, terms = self._get_cell_and_terms(column, index, rows)
        return bool(len(terms) >= _MIN_ROWS_IN_CHUNK and abs(cell) > max(abs(terms.sum()), 10 * np.abs(terms).max()))

    def _is_near_mean(self, column: int, index: int, rows: Indices) -> bool:
        cell, terms = self._get_cell_and_terms(column, index, rows)
        return bool(len(terms) > 2 and abs(cell - terms.mean()) <= 0.1 * terms.std())

    def _get_cell_and_terms(self, column: int, index: int, rows: Indices) -> tuple[float, Numbers]:
        if column not in self._numbers:
            self._numbers[column] = self._parse_numbers(self._structure.columns[column])
        terms = self._numbers[column][rows]
        return self._numbers[column][index], terms[np.isfinite(terms)]

    def _parse_numbers(self, text: pa.Array) -> Numbers:
        encoded = text.dictionary_encode()
        normalized_text = normalize_number_text(encoded.dictionary)
        return (
            parse_normalized_numbers(normalized_text, infer_decimal_mark(normalized_text) or self._decimal_mark)
            .take(encoded.indices)
            .to_numpy(zero_copy_only=False)
        )
