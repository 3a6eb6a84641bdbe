"""Column types and cell patterns of a sample of data rows, used to recognize headers and non-data rows."""

import re
from collections.abc import Iterable

from tune_titanic.io.normalization import MISSING_TOKENS, normalize_name
from tune_titanic.io.request import TrainingTableInfo

Row = list[str]
"""Trimmed cells. A missing value is the empty string."""

COMMENT_PATTERN = r"^(#|//)(\D.*\s|\s|#|$)"
"""The start of a comment. `#12` and `#sale` are values."""
_NUMBER_OR_DATE_PATTERN = re.compile(
    r"[-+\u2212($€£¥'\s]*[.,]?\d[\d\s.,'\u2019/:+-]*([eT][\d:.+-]+Z?)?[\s$€£¥%)]*", re.IGNORECASE
)
_DIGITS = re.compile(r"\d+")


def is_number_or_date(cell: str) -> bool:
    """Return whether `cell` is a number, or a date or a time written in digits."""
    return _NUMBER_OR_DATE_PATTERN.fullmatch(cell) is not None


def is_comment(row: Row) -> bool:
    return bool(row and re.match(COMMENT_PATTERN, row[0]))


def format_row(row: Row) -> str:
    return ", ".join(filter(None, row))


class RowSample:
    def __init__(self, rows: Iterable[Row], names: Row, training_info: TrainingTableInfo | None = None) -> None:
        self._missing_tokens = MISSING_TOKENS | {
            "",
            *(word.lower() for word in (training_info.missing_tokens if training_info else ())),
        }
        categories = {normalize_name(name) for name in training_info.categorical_columns} if training_info else set()
        self.columns: list[list[str]] = [[] for _ in names]
        for row in rows:
            for index, cell in self.get_non_missing_cells(row).items():
                self.columns[index].append(cell)
        self.numeric = [
            sum(map(is_number_or_date, cells)) >= 0.8 * len(cells) > 0 and normalize_name(name) not in categories
            for name, cells in zip(names, self.columns, strict=True)
        ]
        self._cell_patterns: dict[int, set[str]] = {}

    def is_missing(self, cell: str) -> bool:
        return cell.lower() in self._missing_tokens

    def is_all_numeric(self, index: int) -> bool:
        return self.numeric[index] and all(map(is_number_or_date, self.columns[index]))

    def get_non_missing_cells(self, row: Row) -> dict[int, str]:
        """Return the non-missing cells of `row` by column index."""
        return {
            index: cell
            for index, cell in enumerate(row[: len(self.columns)])
            if cell.lower() not in self._missing_tokens
        }

    def matches_column(self, index: int, cell: str) -> bool:
        """Return whether `cell` is a number in a numeric column, or equals a cell of column `index` up to digits."""
        if self.numeric[index] and is_number_or_date(cell):
            return True
        if index not in self._cell_patterns:
            self._cell_patterns[index] = {_DIGITS.sub("0", other) for other in self.columns[index]}
        return _DIGITS.sub("0", cell) in self._cell_patterns[index]

    def is_inconsistent_with_column(self, index: int, cell: str) -> bool:
        """Return whether `cell` is a word in a numeric column, or an unseen category in a categorical one."""
        return (self.numeric[index] or self.is_categorical(index)) and not self.matches_column(index, cell)

    def is_categorical(self, index: int) -> bool:
        cells = self.columns[index]
        return 0 < 3 * len(set(cells)) <= len(cells)
