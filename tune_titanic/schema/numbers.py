"""Parsing of numbers with decimal commas, thousands separators, units and percent signs."""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_titanic.exceptions import UserError
from tune_titanic.io.normalization import (
    DecimalMark,
    infer_decimal_mark,
    is_missing_token,
    normalize_number_text,
    parse_normalized_numbers,
)
from tune_titanic.io.table import Table
from tune_titanic.schema.categories import convert_temporal_column
from tune_titanic.schema.units import remove_unit

Numbers: TypeAlias = NDArray[np.float64]

_SAMPLE_SIZE = 500
_MAX_ISOLATED_FRACTION = 0.01
_MIN_ROWS_FOR_ISOLATED = 5
_AMBIGUOUS_NUMBER_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def detect_table_decimal_mark(table: Table) -> DecimalMark | None:
    """Return the decimal mark of the first rows of `table`, or None if they are ambiguous."""
    text = [column[:_SAMPLE_SIZE] for column in table.columns.values() if pa.types.is_string(column.type)]
    return detect_column_decimal_mark(pa.concat_arrays(text)) if text and not table.is_typed else None


def detect_column_decimal_mark(text: pa.Array, unit: str | None = None) -> DecimalMark | None:
    text = remove_unit(text, unit) if unit else text
    return infer_decimal_mark(normalize_number_text(text.filter(pc.match_substring_regex(text, r"\d[.,]\d"))))


def is_isolated(count: int, row_count: int) -> bool:
    """Return whether `count` invalid cells among `row_count` are too few to contradict the column's format."""
    return count <= max(1, _MAX_ISOLATED_FRACTION * row_count) and row_count >= _MIN_ROWS_FOR_ISOLATED


def parse_numbers(
    name: str,
    column: pa.Array,
    decimal_mark: DecimalMark | None,
    enforce_format: bool = False,
    *,
    unit: str | None = None,
    lenient: bool = False,
) -> tuple[Numbers, pa.Array]:
    """Return the numbers in `column`, and its unparsable cells. Missing and unparsable cells are NaN.

    `decimal_mark` decides only values like `1,234`. The column's other values override it, unless `enforce_format` is
    set. Cells may have `unit`. An ambiguous decimal mark is an error, except in isolated cells if `lenient`.
    """
    unparsable = pa.array([], pa.string())
    if not pa.types.is_string(column.type):
        numbers = convert_temporal_column(column).cast(pa.float64(), safe=False)
    elif (numbers := _cast_plain_numbers(column) if decimal_mark != "," else None) is None:
        encoded = column.dictionary_encode()
        normalized = normalize_number_text(remove_unit(encoded.dictionary, unit) if unit else encoded.dictionary)
        distinct = _parse_distinct(name, normalized, encoded.indices if lenient else None, decimal_mark, enforce_format)
        numbers = distinct.take(encoded.indices)
        is_unparsable = pc.and_not(distinct.is_null(), is_missing_token(encoded.dictionary))
        unparsable = column.filter(is_unparsable.take(encoded.indices))
    values = numbers.to_numpy(zero_copy_only=False)
    is_infinite = np.isinf(values)
    return np.where(is_infinite, np.nan, values) if is_infinite.any() else values, unparsable


def _parse_distinct(
    name: str, normalized: pa.Array, indices: pa.Array | None, decimal_mark: DecimalMark | None, enforce_format: bool
) -> pa.Array:
    """Parse the distinct cells `normalized`. Given each row's index in `indices`, isolated cells raise no error."""
    inferred_mark = infer_decimal_mark(normalized)
    is_ambiguous = pc.match_substring_regex(normalized, _AMBIGUOUS_NUMBER_PATTERN)

    def are_isolated(mask: pa.Array) -> bool:
        return indices is not None and is_isolated(mask.take(indices).true_count, len(indices))

    if enforce_format and decimal_mark and inferred_mark and inferred_mark != decimal_mark and is_ambiguous.true_count:
        training_values, inferred_values = (
            parse_normalized_numbers(normalized, decimal_mark),
            parse_normalized_numbers(normalized, inferred_mark),
        )
        if are_isolated(pc.and_not(inferred_values.is_valid(), training_values.is_valid())):
            return pc.coalesce(training_values, inferred_values)
        raise UserError(
            f"Column {name!r} had the decimal mark {decimal_mark!r} in training and has {inferred_mark!r} here, so "
            f"{normalized.filter(is_ambiguous)[0].as_py()!r} could be read in two ways. "
            "Write the numbers as in the training file."
        )
    if (
        not (inferred_mark or decimal_mark)
        and (has_comma := pc.and_(is_ambiguous, pc.match_substring(normalized, ","))).true_count
    ):
        if are_isolated(has_comma):
            return parse_normalized_numbers(pc.if_else(has_comma, "", normalized), ".")
        raise UserError(
            f"In column {name!r}, the comma in {normalized.filter(has_comma)[0].as_py()!r} could mark decimals or "
            "thousands. Save the numbers with a decimal point and no thousands separator."
        )
    numbers = parse_normalized_numbers(normalized, inferred_mark or decimal_mark or ".")
    if indices is not None and numbers.null_count:  # a cell that is valid only with the other mark is not ambiguous
        return pc.coalesce(
            numbers, parse_normalized_numbers(normalized, "." if (inferred_mark or decimal_mark) == "," else ",")
        )
    return numbers


def find_percent_signs(column: pa.Array) -> NDArray[np.bool_]:
    """Return whether each cell has a percent sign."""
    if pa.types.is_string(column.type):
        data = np.frombuffer(column.buffers()[2] or b"", np.int8)
        if (data == ord("%")).any() or data.min(initial=0) < 0:  # else it is ASCII without a percent sign
            return pc.match_substring_regex(column, r"[%\x{ff05}]").fill_null(False).to_numpy(zero_copy_only=False)
    return np.zeros(len(column), bool)


def _cast_plain_numbers(column: pa.Array) -> pa.Array | None:
    """Return the numbers if a cast parses every cell, which is the fast path."""
    try:
        column[:_SAMPLE_SIZE].cast(pa.float64())
        return column.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
