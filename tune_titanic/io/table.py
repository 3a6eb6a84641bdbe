"""The `Table` of unparsed cells that every reader returns. `tune_titanic.schema` infers the column types."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeGuard

import pandas as pd
import pyarrow as pa

from tune_titanic.exceptions import UserError, make_unknown_name_error
from tune_titanic.io.normalization import DecimalMark, normalize_name


class ArrowStream(Protocol):
    """An object with the Arrow stream interface, such as a polars DataFrame or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


@dataclass
class Table:
    """Columns of trimmed text (null where empty), or of numbers, booleans and times where the source has types."""

    columns: dict[str, pa.Array]
    row_count: int
    source: str
    separator: str | None = None
    is_typed: bool = False
    duplicate_names: set[str] = field(default_factory=set)
    """Names that the header gives to several columns with different contents."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user about how the source was read."""
    categorical: set[str] = field(default_factory=set)
    """The numeric columns that the source declares as categorical."""
    encoding: str | None = None
    """The code page of a text file. None for ASCII and Unicode."""
    headerless: bool = False
    error_hint: str = ""
    """A possible cause of a missing column, appended to the error message."""
    decimal_mark: DecimalMark | None = None
    """For a chunk of a file, the decimal mark that was detected in an earlier chunk."""

    def find_column(self, name: str) -> str | None:
        """Return the column name that equals `name`, exactly or else uniquely after normalization, or None."""
        if name in self.columns:
            return name
        matches = [other for other in self.columns if normalize_name(other) == normalize_name(name)]
        return matches[0] if len(matches) == 1 else None

    def require_column(self, name: str) -> str:
        column_name = self.find_column(name)
        if column_name is None:
            raise UserError(
                f"{make_unknown_name_error(f'column of {self.source} called', name, self.columns)}{self.error_hint}"
            )
        return column_name

    def filter_rows(self, row_mask: Any) -> None:
        mask = pa.array(row_mask)
        if mask.false_count:
            for name, column in self.columns.items():
                self.columns[name] = column.filter(mask)
            self.row_count = mask.true_count

    def slice_rows(self, start: int, stop: int) -> "Table":
        """Return rows `[start, stop)` without copying cells. Only a slice with `start == 0` has the notes."""
        start, stop, _ = slice(start, stop).indices(self.row_count)
        row_count = max(stop - start, 0)
        columns = {name: column.slice(start, row_count) for name, column in self.columns.items()}
        return replace(self, columns=columns, row_count=row_count, notes=[] if start else list(self.notes))

    def add_note(self, message: str) -> None:
        self.notes.append(f"{Path(self.source).name}: {message}")


Source: TypeAlias = (
    str
    | os.PathLike[str]
    | pd.DataFrame
    | pd.Series
    | ArrowStream
    | Table
    | Mapping[str, Any]
    | Sequence[Mapping[str, Any]]
)


def is_single_row(source: object) -> TypeGuard[Mapping[str, Any]]:
    """Return whether `source` is a dict of scalars. With any list value, scalars broadcast as in `pd.DataFrame`.

    A nested dict is a cell, unless all values are dicts, as from `DataFrame.to_dict()`.
    """
    if not isinstance(source, Mapping):
        return False
    collections = list(filter(pd.api.types.is_list_like, source.values()))
    return len(collections) < len(source) and all(isinstance(value, Mapping) for value in collections)
