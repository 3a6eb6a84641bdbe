"""A fast path for parsing one row given as a dict. Arrow takes longer per cell than a model takes per row."""

import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from tune_titanic.exceptions import DataWarning
from tune_titanic.io.normalization import WHITESPACE
from tune_titanic.schema.categories import MISSING, Categories, Texts, normalize_category
from tune_titanic.schema.compounds import extract_part_values
from tune_titanic.schema.dates import extract_date_parts
from tune_titanic.schema.numbers import Numbers
from tune_titanic.schema.schema import Column, ColumnValues, Schema

ROW_SOURCE = "the dict"
_SINGLE_ROW_CODES = np.zeros(1, np.int32)
_DECIMAL = re.compile(r"-?\d{1,15}(\.\d+)?", re.ASCII)
_CODE = re.compile(r"[A-Za-z]+\d+")
_ISO_DATE = re.compile(r"(19|20)\d\d-\d\d-\d\d([ T]\d\d:\d\d:\d\d(?P<zone>Z| ?[+-](0\d|1[0-4]):?[0-5]\d)?)?", re.ASCII)


def read_row(schema: Schema, row: Mapping[str, Any]) -> ColumnValues:
    """Return what `schema.parse_table` returns for a table of `row`, and warn about unparsable cells.

    Only the cells that have no fast path go through `schema.parse_table`.
    """
    values: ColumnValues = {}
    remaining = []
    for column in schema.columns:
        if column.name in row and (parsed := _parse_cell(column, row[column.name], schema)):
            values |= parsed
            if column.mixed and column.kind != "category":
                values[column.mixed_name] = Categories([MISSING], _SINGLE_ROW_CODES)
        else:
            remaining.append(column)
    if remaining:
        table = schema.open_table(row)
        table.source = ROW_SOURCE
        values |= schema.model_copy(update={"columns": remaining}).parse_table(table)
        for note in table.notes:
            warnings.warn(note, DataWarning, stacklevel=5)
    return values


def _parse_number(column: Column, cell: Any, schema: Schema) -> Numbers | None:
    """Return the cell as an array of one number, or None if it has no fast path."""
    has_sign = False
    if type(cell) is str:
        has_sign = cell.endswith("%") and not column.unit
        cell = cell.removesuffix(column.unit or "%").removesuffix(" ")
        if "," in (column.mark, schema.decimal) or not _DECIMAL.fullmatch(cell):
            return None
    elif _is_missing(cell):
        cell = math.nan
    elif type(cell) not in (int, float, bool) or abs(cell) >= 1e18:
        return None
    numbers = np.array([float(cell)])
    return column.align_percentages(numbers, np.array([has_sign])) if has_sign or column.percent_sign else numbers


def _is_missing(cell: Any) -> bool:
    return cell is None or (type(cell) is float and math.isnan(cell))


def _parse_cell(column: Column, cell: Any, schema: Schema) -> ColumnValues | None:
    """Return the cell's values, or None if it has no fast path."""
    name, kind = column.name, column.kind
    if isinstance(cell, np.integer | np.float64 | np.bool_):
        cell = cell.item()
    if kind == "number":
        return None if (numbers := _parse_number(column, cell, schema)) is None else {name: numbers}
    if kind in ("category", "text"):
        is_integer = type(cell) is float and cell.is_integer() and abs(cell) < 1e15
        if is_integer or type(cell) in (str, int, bool) or _is_missing(cell):
            text = MISSING if _is_missing(cell) else str(cell).strip(WHITESPACE)
            category = normalize_category(text, column.keep_na and kind == "category")
            categories = (Texts if kind == "text" else Categories)([category], _SINGLE_ROW_CODES)
            values = {name: categories} | extract_part_values(name, categories, column.parts)
            if not column.mixed:
                return values
            is_code = not column.unit and _CODE.fullmatch(text)
            numbers = _parse_number(column, None if is_code else cell, schema)
            return None if numbers is None else values | {column.mixed_name: numbers}
    elif kind == "date" and isinstance(cell, str | date) and (match := _ISO_DATE.fullmatch(str(cell))):
        with suppress(ValueError):
            if column.zone is not None if match["zone"] else column.zone in (None, "UTC"):
                timestamp = datetime.fromisoformat(str(cell))
                return {
                    **extract_date_parts(
                        name, np.array([timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()])
                    )
                }
    return None
