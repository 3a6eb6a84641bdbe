"""Conversion of pandas DataFrames and Arrow tables, whose columns are typed."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tune_titanic.io.binary import decode_binary_column, has_binary_type
from tune_titanic.io.columns import add_named_columns, normalize_columns
from tune_titanic.io.pandas_index import get_index_columns, restore_index_columns
from tune_titanic.io.table import Table

_NUMERIC_CODE_PATTERN = re.compile(r"-?\d+(\.\d+)?")


def get_column_names(labels: pd.Index) -> list[str]:
    return [" ".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in labels]


def from_pandas(frame: pd.DataFrame, source: str) -> Table:
    names = get_column_names(frame.columns)
    index_columns = get_index_columns(frame, names)
    all_series = [*(series for _, series in frame.items()), *index_columns.values()]
    return _build_typed_table([*names, *index_columns], list(map(_convert_series, all_series)), len(frame), source)


def from_arrow(contents: pa.Table, source: str, required_names: Collection[str], row_offset: int = 0) -> Table:
    """Convert `contents` to a `Table`. `required_names` and `row_offset` are passed to `restore_index_columns`."""
    contents = restore_index_columns(contents, required_names, row_offset)
    return _build_typed_table(contents.column_names, contents.columns, len(contents), source)


def _build_typed_table(names: list[str], columns: list[Any], row_count: int, source: str) -> Table:
    categorical = {name.strip() for name, column in zip(names, columns, strict=True) if _is_numeric_categorical(column)}
    table = Table({}, row_count, source, is_typed=True, categorical=categorical)
    for index, name in enumerate(names):
        if has_binary_type(columns[index].type):
            columns[index] = decode_binary_column(columns[index])
            if columns[index] is None:  # keep a null column, so that `drop` can refer to it
                columns[index] = pa.nulls(row_count, pa.string())
                table.add_note(f"column {name!r} holds binary data and is excluded.")
    normalize_columns(columns)
    return add_named_columns(names, columns, table)


def _is_numeric_categorical(column: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether `column` is an unordered dictionary of repeating values that would be inferred as numbers."""
    if not pa.types.is_dictionary(column.type) or column.type.ordered:
        return False
    categories = (column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column).dictionary
    first_categories = [str(category) for category in categories[:100].to_pylist()]
    return 0 < len(categories) <= len(column) / 2 and all(map(_NUMERIC_CODE_PATTERN.fullmatch, first_categories))


def _convert_series(series: pd.Series) -> pa.Array:
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        native_dtype = np.float64 if series.dtype.itemsize > 8 else series.dtype.newbyteorder("=")
        return pa.array(series.to_numpy().astype(native_dtype, copy=False), from_pandas=True)
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):  # cells of mixed types
        return pa.array(series.astype(object).map(_format_cell, na_action="ignore"), pa.string(), from_pandas=True)


def _format_cell(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
