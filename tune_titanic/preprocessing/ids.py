"""Repeating ids as salted hashes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from tune_titanic.io.normalization import WHITESPACE, normalize_name
from tune_titanic.io.table import Table
from tune_titanic.preprocessing.hashing import derive_salt, hash_values
from tune_titanic.schema.categories import Categories, convert_to_categories, normalize_category

IdHashes = NDArray[np.uint32]
"""[id columns, rows]. A missing id has the hash 0."""


class IdColumn(BaseModel):
    """A repeating id that is not a model input. New rows need not have the column."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    salt: int = Field(ge=0, lt=2**31)

    @classmethod
    def from_cells(cls, name: str, cells: pa.Array) -> "IdColumn":
        return cls(name=name, salt=derive_salt(convert_to_categories(cells).categories))

    def read_values(self, table: Table) -> Categories:
        if (name := table.find_column(self.name)) is None:
            return Categories([""], np.zeros(table.row_count, np.int32))
        return convert_to_categories(table.columns[name]).rename_categories(_normalize_id)


def _normalize_id(value: str) -> str:
    """Remove the leading zeros of an integer, as pandas and spreadsheets do."""
    return value.lstrip("0") or "0" if value.isdecimal() else value


def hash_table_ids(columns: list[IdColumn], table: Table) -> IdHashes:
    hashes = np.zeros((len(columns), table.row_count), np.uint32)
    for index, column in enumerate(columns):
        values = column.read_values(table)
        hashes[index] = (hash_values(values.categories, column.salt) * ~values.get_missing_mask())[values.codes]
    return hashes


def hash_row_ids(columns: list[IdColumn], row: Mapping[str, Any]) -> IdHashes:
    """Return the result of `hash_table_ids` for a table that holds only `row`."""
    hashes = np.zeros((len(columns), 1), np.uint32)
    cells = {normalize_name(str(name)): cell for name, cell in row.items()} if columns else {}
    for index, column in enumerate(columns):
        cell = row.get(column.name, cells.get(normalize_name(column.name)))
        if cell is not None and (value := normalize_category(str(cell).strip(WHITESPACE), False)):
            hashes[index] = hash_values([_normalize_id(value)], column.salt)
    return hashes
