"""Separator detection from the first lines of a text file."""

import re
from collections import Counter

from tune_titanic.exceptions import UserError
from tune_titanic.io.csv_parser import create_csv_reader
from tune_titanic.io.normalization import WHITESPACE
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.sample import Row, is_comment, is_number_or_date

_SEPARATORS = "\t;|,"
"""In order of preference for ties. The comma is last because it also occurs inside numbers."""
_SEPARATORS_BY_NAME = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def choose_separator(lines: list[str], request: ReadRequest) -> str:
    if (requested := request.options.separator) is not None:
        separator = _SEPARATORS_BY_NAME.get(requested.lower(), requested)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
            raise UserError(f"`separator` must be one ASCII character, 'tab' or 'space', got {requested!r}.")
        return separator
    if request.training_info and len(request.expected_names) == 1 and request.count_expected_names(lines[:1]):
        return "\t"  # the first line is the name of the only column

    rows = {separator: [row for row in split_rows(lines, separator)[0] if any(row)] for separator in _SEPARATORS + " "}
    expected_name_counts = {
        separator: max(map(request.count_expected_names, rows[separator][:30]), default=0) for separator in rows
    }
    best = max(
        _SEPARATORS, key=lambda separator: (expected_name_counts[separator], _count_consistent_rows(rows[separator]))
    )
    space_row_count, best_row_count = _count_consistent_rows(rows[" "]), _count_consistent_rows(rows[best])
    if expected_name_counts[" "] > expected_name_counts[best]:
        return " " if space_row_count >= best_row_count and space_row_count > len(rows[" "]) / 2 else best
    has_values = any(is_number_or_date(cell) for row in rows[" "] for cell in row)
    return " " if not expected_name_counts[best] and has_values and space_row_count > 2 * best_row_count else best


def split_rows(lines: list[str], separator: str) -> tuple[list[Row], list[int]]:
    """Split `lines` at `separator`. Return the rows, and the number of the line on which each row ends."""
    if separator == " ":  # the `#` before NumPy's header is not a cell
        lines = [re.sub("^# +", "#\xa0", line.replace("\t", " ").strip(" \r\n")) + "\n" for line in lines]
    reader = create_csv_reader(lines, separator)
    numbered = [([cell.strip(WHITESPACE) for cell in row], reader.line_num) for row in reader]
    return [row for row, _ in numbered], [line for _, line in numbered]


def _count_consistent_rows(rows: list[Row]) -> int:
    """Score a separator by the `rows` that it yields, starting at the first row with at least the modal width.

    A row with several cells, but no more than that first row, adds 1. A row with one cell subtracts 1.
    """
    widths = [len(row) for row in rows if not is_comment(row)]
    counts = Counter(widths)
    modal_width = max(counts, key=lambda width: (counts[width] * (3 if width > 1 else 1), width), default=1)
    if modal_width == 1:
        return 0
    widths = widths[next(index for index, width in enumerate(widths) if width >= modal_width) :]
    return max(sum(-1 if width == 1 else width <= widths[0] for width in widths), 1)
