"""Conversion of pandas index levels to columns: the named levels, and unnamed levels of dates."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tune_titanic.io.columns import is_period
from tune_titanic.io.normalization import normalize_name

_UNNAMED_LEVEL_PREFIX = "__index_level_"


def get_index_columns(frame: pd.DataFrame, column_names: Collection[str]) -> dict[str, pd.Series]:
    """Return the index levels to append to `column_names`. A level with a column's name is omitted."""
    columns = {}
    for level, name in enumerate(frame.index.names):
        if name is not None and any(normalize_name(str(name)) == normalize_name(other) for other in column_names):
            continue
        values = frame.index.get_level_values(level)
        if name is not None:
            columns[str(name)] = pd.Series(values)
        elif isinstance(values, pd.DatetimeIndex | pd.PeriodIndex):
            columns[_get_default_name(level, frame.index.nlevels, column_names)] = pd.Series(values)
    return columns


def restore_index_columns(contents: pa.Table, required_names: Collection[str], row_offset: int) -> pa.Table:
    """Apply the rule of `get_index_columns` to an Arrow table that pandas wrote. Unnamed columns are named "".

    Args:
        contents: The rows from `row_offset` on.
        required_names: Normalized names of a model's columns. An unnamed level that is one of them is kept.
        row_offset: The index of the first row in the file.
    """
    levels = _get_stored_levels(contents.schema)
    names, columns = [], []
    for index, (name, column) in enumerate(zip(contents.column_names, contents.columns, strict=True)):
        if name.startswith(_UNNAMED_LEVEL_PREFIX):
            level, name = levels.index(name) if name in levels else 0, ""
            if normalize_name(f"Unnamed: {index}") not in required_names:
                if pa.types.is_integer(column.type):
                    # An unnamed null column is dropped later, without changing the names of the following columns.
                    column = pa.nulls(len(column))
                elif pa.types.is_timestamp(column.type) or is_period(column.type):
                    name = _get_default_name(level, len(levels), contents.column_names)
        names.append(name)
        columns.append(column)
    for stored in levels:  # a RangeIndex is stored only as metadata
        if (
            isinstance(stored, dict)
            and stored["name"] is not None
            and normalize_name(str(stored["name"])) not in map(normalize_name, names)
        ):
            values = range(stored["start"], stored["stop"], stored["step"])[row_offset : row_offset + len(contents)]
            if len(values) == len(contents):
                names.append(str(stored["name"]))
                columns.append(pa.array(np.arange(values.start, values.stop, values.step)))
    return pa.table(columns, names=names) if columns else contents


def _get_stored_levels(schema: pa.Schema) -> list[Any]:
    return list((schema.pandas_metadata or {}).get("index_columns", []))


def _get_default_name(level: int, level_count: int, column_names: Collection[str]) -> str:
    """Return the name that `DataFrame.reset_index` gives an unnamed level."""
    return "index" if level_count <= 1 and "index" not in column_names else f"level_{level}"
