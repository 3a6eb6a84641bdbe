"""Conversion of columns to the Arrow types that a `Table` holds, and assignment of column names."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.io.normalization import WHITESPACE, mask_strings
from tune_titanic.io.table import Table
from tune_titanic.utils.parallel import map_columns

_MAX_EXACT_INTEGER = 2**53


def is_period(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.BaseExtensionType) and data_type.extension_name == "pandas.period"


def is_temporal(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a timestamp, duration or period type."""
    return pa.types.is_timestamp(data_type) or pa.types.is_duration(data_type) or is_period(data_type)


def normalize_columns(columns: list[Any]) -> None:
    """Convert `columns` to the types of `Table` in place, so that a large table is not in memory twice."""

    def normalize_column_at(index: int) -> None:
        columns[index] = _normalize_column(columns[index])

    map_columns(normalize_column_at, range(len(columns)), len(columns[0]) if columns else 0)


def _normalize_column(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        return _normalize_column(column.dictionary).take(column.indices)
    if pa.types.is_decimal(data_type):
        return _convert_decimal_column(column)
    if pa.types.is_float16(data_type):
        return column.cast(pa.float64())
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_boolean(data_type):
        return column
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return column.cast(pa.timestamp("s", getattr(data_type, "tz", None)), safe=False)
    if pa.types.is_duration(data_type) or is_period(data_type):
        return column
    if pa.types.is_nested(data_type) or isinstance(data_type, pa.BaseExtensionType):
        is_interval = getattr(data_type, "extension_name", "") == "pandas.interval"
        cells = column.to_pandas() if is_interval else column.to_pylist()
        column = pa.array([str(cell) for cell in cells], pa.string(), mask=column.is_null().to_numpy(False))
    text = column.cast(pa.string())
    if np.frombuffer(text.buffers()[2] or b"", np.int8).min(initial=127) <= ord(" "):  # else it is visible ASCII
        text = pc.utf8_trim(text, WHITESPACE)
    is_empty = pc.equal(pc.binary_length(text), 0)
    return mask_strings(text, is_empty) if is_empty.true_count else text


def _convert_decimal_column(column: pa.Array) -> pa.Array:
    """Return `column` as float64, or as int64 or text if it holds integer codes that float64 could merge.

    Databases also store such codes with a nonzero scale, as in BigQuery's `NUMERIC(38, 9)`.
    """
    if column.type.scale != 0:
        floats = column.cast(pa.float64())
        if (pc.max(pc.abs(floats)).as_py() or 0) < _MAX_EXACT_INTEGER:
            return floats
        try:
            column = column.cast(pa.decimal256(76, 0))
        except pa.ArrowInvalid:  # a value has a fractional part
            return floats
    try:
        return column.cast(pa.int64())
    except pa.ArrowInvalid:
        return column.cast(pa.string())


def add_named_columns(names: list[str], columns: list[pa.Array], table: Table) -> Table:
    """Add `columns` to `table` under `names`. Name unnamed columns as pandas does, and drop exact duplicates."""
    for index, (raw_name, column) in enumerate(zip(names, columns, strict=True)):
        name = raw_name.strip().strip("\ufeff") or f"Unnamed: {index}"
        if not raw_name.strip() and column.null_count == len(column):
            continue
        if name in table.columns:
            if column.equals(table.columns[name]):
                continue
            table.duplicate_names.add(name)
            candidates = (f"{name}.{suffix}" for suffix in range(1, len(names) + 1))
            name = next(candidate for candidate in candidates if candidate not in table.columns)
        table.columns[name] = column
    return table
