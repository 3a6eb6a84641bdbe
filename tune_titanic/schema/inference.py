"""Type inference for the columns of a training table, and the reasons to exclude a column."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.exceptions import format_names
from tune_titanic.io.columns import is_temporal
from tune_titanic.schema.categories import (
    MAX_TEXT_CHARACTERS,
    MISSING,
    Categories,
    encode_raw_categories,
    is_na_a_category,
)
from tune_titanic.schema.column_names import ID_NAME, NAME_OR_ADDRESS, PERSON_NAME, split_name
from tune_titanic.schema.column_statistics import ColumnStatistics, compute_magnitudes, compute_statistics
from tune_titanic.schema.compounds import extract_part_values, find_parts
from tune_titanic.schema.dates import detect_day_first, normalize_dates
from tune_titanic.schema.identifiers import (
    ID_REASON,
    UNIQUE_TEXTS_REASON,
    can_be_serial_numbers,
    classify_serial_numbers,
    classify_unique_categories,
    has_frequent_category,
    has_shared_words,
)
from tune_titanic.schema.kinds import detect_kind, detect_number_kind
from tune_titanic.schema.numbers import (
    DecimalMark,
    Numbers,
    detect_column_decimal_mark,
    find_percent_signs,
    parse_numbers,
)
from tune_titanic.schema.schema import Column, ColumnKind, ColumnValues
from tune_titanic.schema.units import detect_unit
from tune_titanic.schema.zones import describe_abbreviations, detect_zone

__all__ = ["ID_NAME", "ID_REASON", "InferredColumn", "infer_column"]

_SAMPLE_SIZE = 2000
_MIN_STORED_ROWS = 3
"""A value that occurs in fewer rows is not stored in any model or note."""
_MAX_MISSING_TOKENS = 1000


@dataclass(frozen=True)
class InferredColumn:
    column: Column
    values: ColumnValues
    exclusion_reason: str | None
    """Why the column is excluded from the inputs, or None."""
    is_possible_id: bool = False
    """Whether it may be an id, although it is learned from."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user about how the column was parsed."""


def infer_column(
    name: str,
    cells: pa.Array,
    decimal_mark: DecimalMark | None,
    categorical: Collection[str],
    numeric: Collection[str],
    text: Collection[str] = (),
) -> InferredColumn:
    """Infer and parse a column. One named in `categorical`, `numeric` or `text` has that kind, and is never an id."""
    sample = _sample_cells(cells)
    if name in text or name in categorical:
        return _parse_column(name, cells, sample, decimal_mark, "text" if name in text else "category")
    kind, mixed = detect_kind(name, sample, decimal_mark)
    if name in numeric:
        return _parse_column(name, cells, sample, decimal_mark, "time" if kind == "time" else "number")
    inferred = _parse_column(name, cells, sample, decimal_mark, kind, mixed)
    if inferred.column.kind in ("date", "time") and inferred.exclusion_reason == _describe_unparsable(kind):
        kind, mixed = detect_number_kind(name, sample, decimal_mark)
        inferred = _parse_column(name, cells, sample, decimal_mark, kind, mixed)
    primary_values = next(iter(inferred.values.values()))
    if inferred.exclusion_reason or kind not in ("number", "category"):
        return inferred
    if isinstance(primary_values, Categories):
        return _resolve_category(inferred, primary_values, cells, sample, decimal_mark)
    if inferred.column.unit or not can_be_serial_numbers(name, primary_values):
        return inferred
    if reason := classify_serial_numbers(name, primary_values):
        return replace(inferred, exclusion_reason=reason)
    note = f"Column {name!r} has a different integer in every row, and is learned from. If it is an id, pass `id`."
    return replace(inferred, is_possible_id=True, notes=[*inferred.notes, note])


def _sample_cells(cells: pa.Array) -> pa.Array:
    non_missing = cells.drop_null()
    return non_missing.take(np.linspace(0, len(non_missing) - 1, min(len(non_missing), _SAMPLE_SIZE)).astype(int))


def _resolve_category(
    inferred: InferredColumn,
    categories: Categories,
    cells: pa.Array,
    sample: pa.Array,
    decimal_mark: DecimalMark | None,
) -> InferredColumn:
    """Add the parts of compound `cells` to `inferred`, or keep what repeats in nearly unique ones.

    That may be their parts, numbers or words.
    """
    column, name = inferred.column, inferred.column.name
    reason, words = classify_unique_categories(name, categories), split_name(name)
    if ID_NAME.search(name) or PERSON_NAME.search(words):
        return replace(inferred, exclusion_reason=reason)
    if reason and column.mixed:
        return replace(
            _parse_column(name, cells, sample, decimal_mark, "number", mixed=True), is_possible_id=reason == ID_REASON
        )
    if not NAME_OR_ADDRESS.search(words):
        column.parts = find_parts(categories)
    if column.parts:
        parts = extract_part_values(name, categories, column.parts)
        return replace(
            inferred, values=parts if reason else inferred.values | parts, is_possible_id=reason == ID_REASON
        )
    if reason in (ID_REASON, UNIQUE_TEXTS_REASON) and pa.types.is_string(cells.type) and has_shared_words(sample):
        return replace(_parse_column(name, cells, sample, decimal_mark, "text"), is_possible_id=reason == ID_REASON)
    return replace(inferred, exclusion_reason=None if reason and has_frequent_category(categories) else reason)


def _parse_column(
    name: str,
    cells: pa.Array,
    sample: pa.Array,
    decimal_mark: DecimalMark | None,
    kind: ColumnKind,
    mixed: bool = False,
) -> InferredColumn:
    """Detect the format of `cells` as `kind`, and parse them. `mixed` allows the column a second value."""
    column = Column(name=name, kind=kind, strict=not (kind == "number" and is_temporal(cells.type)))
    is_string = pa.types.is_string(cells.type)
    if kind == "date":
        column.day_first = detect_day_first(name, cells)
        column.zone = detect_zone(normalize_dates(cells.unique()) if is_string else cells)
    if kind == "category":
        column.keep_na = is_na_a_category(encode_raw_categories(cells).categories, check_other_markers=True)
        column.mixed = mixed
    if kind == "number" or column.mixed:
        column.unit = detect_unit(sample, decimal_mark or ".") if is_string else None
        column.mark = (detect_column_decimal_mark(sample, column.unit) if is_string else None) or decimal_mark
    if kind == "number":
        _detect_percent_sign(column, cells, decimal_mark)
    values, unparsable = column.parse_cells(cells, decimal_mark)
    primary_values = next(iter(values.values()))
    column.statistics, column.missing_tokens = compute_statistics(primary_values), _find_repeated_words(unparsable)
    reason = _classify_constant(primary_values)
    if len(unparsable) and isinstance(primary_values, np.ndarray):
        rare_count = len(unparsable) - pc.is_in(unparsable, pa.array(column.missing_tokens, pa.string())).true_count
        if reason == "empty" or (kind != "number" and rare_count > (~np.isnan(primary_values)).sum()):
            reason = _describe_unparsable(kind)
    if mixed and column.missing_tokens:
        column.mixed = True
        values[column.mixed_name] = column.encode_missing_tokens(cells)
    return InferredColumn(column, values, reason, notes=_describe_parsing(column, cells, sample, len(unparsable)))


def _describe_unparsable(kind: ColumnKind) -> str:
    return f"not parsable as {kind}s"


def _detect_percent_sign(column: Column, cells: pa.Array, decimal_mark: DecimalMark | None) -> None:
    """Set `column.percent_sign`. If the cells mix both notations, set the magnitudes of the more frequent one too."""
    has_sign, column.percent_sign = find_percent_signs(cells), False
    if has_sign.any():
        numbers = parse_numbers(column.name, cells, decimal_mark, unit=column.unit)[0]
        column.percent_sign = bool(2 * has_sign.sum() >= (np.abs(numbers) > 0).sum())
        column.statistics = ColumnStatistics(magnitudes=compute_magnitudes(numbers[has_sign == column.percent_sign]))


def _find_repeated_words(unparsable: pa.Array) -> list[str]:
    """Return the `unparsable` cells that occur in at least `_MIN_STORED_ROWS` rows, the most frequent first."""
    words, counts = unparsable.value_counts().flatten()
    order = np.argsort(-counts.to_numpy(), kind="stable")[:_MAX_MISSING_TOKENS]
    return words.take(order[counts.to_numpy()[order] >= _MIN_STORED_ROWS]).to_pylist()


def _describe_parsing(column: Column, cells: pa.Array, sample: pa.Array, unparsable_count: int) -> list[str]:
    clauses = []
    if column.unit and (len(column.unit) > 1 or column.unit.isalpha()):
        clauses.append(f"the numbers have the unit {column.unit!r}")
    if column.kind == "category" and column.mixed:
        clauses.append("numbers and words are mixed, so the cells are used both as categories and as numbers")
    elif unparsable_count:
        clause = f"{unparsable_count:,} of {len(cells):,} cells cannot be parsed as {column.kind}s and count as missing"
        if column.missing_tokens:
            predicate = "also count as categories" if column.mixed else "are among them"
            clause += f"; {format_names(column.missing_tokens)} {predicate}"
        clauses.append(clause)
    if pa.types.is_string(cells.type) and column.kind == "date":
        clauses += describe_abbreviations(normalize_dates(sample))
    is_text = pa.types.is_string(cells.type) and column.kind == "text"
    if is_text and (long_count := pc.greater(pc.utf8_length(cells), MAX_TEXT_CHARACTERS).true_count):
        clauses.append(
            f"{long_count:,} texts are so long that only their first and last "
            f"{MAX_TEXT_CHARACTERS // 2:,} characters are read"
        )
    return [f"In column {column.name!r}, {clause}." for clause in clauses]


def _classify_constant(values: Numbers | Categories) -> str | None:
    if isinstance(values, Categories):
        is_empty, is_constant = values.categories == [MISSING], len(values.categories) == 1
    else:
        is_empty, is_constant = bool(np.isnan(values).all()), bool(values.min() == values.max())
    return "empty" if is_empty else "constant" if is_constant else None
