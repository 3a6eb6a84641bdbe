"""The stored schema of a training table, and the parsing of new tables with it."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Literal, TypeAlias, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from tune_titanic.exceptions import UserError, format_names
from tune_titanic.io.chunks import read_chunks
from tune_titanic.io.columns import is_temporal
from tune_titanic.io.files import create_read_request
from tune_titanic.io.reader import read_table
from tune_titanic.io.request import FileOptions, TrainingTableInfo
from tune_titanic.io.table import Source, Table
from tune_titanic.schema.categories import MISSING, Categories, Texts, convert_to_categories, convert_to_text
from tune_titanic.schema.column_statistics import ColumnStatistics
from tune_titanic.schema.compounds import PartKind, extract_part_values, format_part_name
from tune_titanic.schema.dates import DATE_PARTS, detect_day_first, extract_date_parts, parse_epoch_seconds
from tune_titanic.schema.labels import Target
from tune_titanic.schema.numbers import (
    DecimalMark,
    Numbers,
    detect_table_decimal_mark,
    find_percent_signs,
    parse_numbers,
)
from tune_titanic.schema.times import parse_times
from tune_titanic.schema.units import get_percent_factor
from tune_titanic.utils.parallel import map_columns

ColumnKind: TypeAlias = Literal["number", "category", "date", "time", "text"]
ColumnValues: TypeAlias = dict[str, Numbers | Categories]
"""Parsed columns by name, ready to encode."""
_MIN_WRONG_TYPE_CELLS = 3


class Column(BaseModel):
    """One column that prediction needs. Booleans are numbers, and a time is a duration or a time of day."""

    model_config = ConfigDict(extra="forbid")

    name: str
    kind: ColumnKind
    keep_na: bool = False
    day_first: bool | None = None
    zone: str | None = "UTC"
    """The zone of the training table's dates, which is assumed for new dates without one."""
    mark: DecimalMark | None = None
    """The decimal mark of the training table's numbers."""
    unit: str | None = None
    """The unit or currency beside the training table's numbers. New cells have this one or none."""
    percent_sign: bool | None = None
    """Whether the training table's numbers had percent signs. None ignores the sign, as formats 1 and 2 do."""
    missing_tokens: list[str] = []
    """Words that several training rows had among the numbers, dates or times. Their value is missing."""
    mixed: bool = False
    """Whether the column has a second value: a category's cells as numbers, or else `missing_tokens` as a category."""
    strict: bool = False
    """Whether new rows must have the same `day_first`, no temporal type for numbers, and one column of this name."""
    statistics: ColumnStatistics = ColumnStatistics()
    parts: list[PartKind] = []
    """The kind of each part, for a category with compound cells."""

    @property
    def part_names(self) -> list[str]:
        return [format_part_name(self.name, number) for number in range(1, len(self.parts) + 1)]

    @property
    def mixed_name(self) -> str:
        """The name of the second value of a `mixed` column."""
        return f"{self.name}:{'number' if self.kind == 'category' else 'word'}"

    def parse_cells(
        self, cells: pa.Array, decimal_mark: DecimalMark | None, enforce_format: bool = False, lenient: bool = False
    ) -> tuple[ColumnValues, pa.Array]:
        """Return the values derived from `cells`, and the unparsable cells that are not in `missing_tokens`.

        `decimal_mark`, `enforce_format` and `lenient` are passed to `parse_numbers`.
        """
        values: ColumnValues
        unparsable = pa.array([], pa.string())
        if self.kind == "text":
            return {self.name: Texts(**vars(convert_to_categories(cells)))}, unparsable
        if self.kind == "category":
            categories = convert_to_categories(cells, self.keep_na)
            values = {self.name: categories} | extract_part_values(self.name, categories, self.parts)
            if self.mixed:
                values[self.mixed_name] = parse_numbers(
                    self.name, cells, decimal_mark or self.mark or ".", unit=self.unit
                )[0]
            return values, unparsable
        if self.kind == "date":
            day_first = detect_day_first(self.name, cells, self.day_first, self.strict and lenient)
            seconds, unparsable = parse_epoch_seconds(self.name, cells, day_first, self.zone)
            values = {**extract_date_parts(self.name, seconds)}
        elif self.kind == "time":
            seconds, unparsable = parse_times(cells)
            values = {self.name: seconds}
        else:
            numbers, unparsable = parse_numbers(
                self.name, cells, decimal_mark, enforce_format, unit=self.unit, lenient=lenient
            )
            values = {self.name: self.align_percentages(numbers, find_percent_signs(cells))}
        if self.missing_tokens and (tokens := self.encode_missing_tokens(cells)).codes.any():
            values = {name: np.where(tokens.codes, np.nan, cast(Numbers, numbers)) for name, numbers in values.items()}
        if self.mixed:
            values[self.mixed_name] = tokens
        return values, unparsable.filter(pc.invert(pc.is_in(unparsable, pa.array(self.missing_tokens, pa.string()))))

    def align_percentages(self, numbers: Numbers, has_sign: NDArray[np.bool_]) -> Numbers:
        """Return `numbers` on the training scale. `has_sign` marks those that were written with a percent sign."""
        needs_conversion = has_sign != self.percent_sign
        if self.percent_sign is None or self.statistics.magnitudes is None or not needs_conversion.any():
            return numbers
        factor = get_percent_factor(numbers[needs_conversion], self.percent_sign, self.statistics.magnitudes.central)
        return np.where(needs_conversion, numbers * factor if factor >= 1 else numbers / 100, numbers)

    def encode_missing_tokens(self, cells: pa.Array) -> Categories:
        """Encode `cells` with `missing_tokens` as the categories. Any other cell is `MISSING`."""
        codes = np.zeros(len(cells), np.int32)
        if pa.types.is_string(cells.type):
            codes += pc.index_in(cells, pa.array(self.missing_tokens, pa.string())).fill_null(-1).to_numpy() + 1
        return Categories([MISSING, *self.missing_tokens], codes)


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid")

    target: Target
    columns: list[Column]
    id_columns: list[str]
    """The columns that are copied into prediction files."""
    decimal: DecimalMark | None
    separator: str | None = None
    encoding: str | None = None
    numbered: list[str] = []
    """The names given to all columns of a training file that had no header."""

    @classmethod
    def from_table(
        cls, table: Table, target: Target, columns: list[Column], id_columns: list[str], decimal: DecimalMark | None
    ) -> "Schema":
        """Create the schema of the training `table`. Raise a `UserError` if column names collide."""
        parts = {f"{column.name}:{part}" for column in columns if column.kind == "date" for part in DATE_PARTS}
        parts.update(*(column.part_names for column in columns))
        parts.update(column.mixed_name for column in columns if column.mixed)
        for column in columns:
            _check_unique(table, column.name)
            if column.name in parts:
                raise UserError(
                    f"The name {column.name!r} is needed for a part of the cells in "
                    f"{column.name.rpartition(':')[0]!r}. Rename that column, or exclude it with `drop`."
                )
        return cls(
            target=target,
            columns=columns,
            id_columns=id_columns,
            decimal=decimal,
            separator=table.separator,
            encoding=table.encoding,
            numbered=list(table.columns) if table.headerless else [],
        )

    def _get_read_arguments(self) -> tuple[list[str], TrainingTableInfo]:
        categories = [column.name for column in self.columns if column.kind in ("category", "text")]
        tokens = [word for column in self.columns for word in column.missing_tokens]
        training_info = TrainingTableInfo(
            self.encoding, bool(self.numbered), next(iter(self.id_columns), None), categories, tokens
        )
        return [column.name for column in self.columns], training_info

    def open_table(self, source: Source, options: FileOptions | None = None) -> Table:
        """Read new rows from `source` with the training table's encoding and header settings."""
        return self._apply_training_names(read_table(source, options, *self._get_read_arguments()))

    def iter_chunks(self, source: Source, options: FileOptions) -> Iterator[Table]:
        """Yield the rows that `open_table` returns, in chunks if `source` is a large file."""
        if not isinstance(source, str | PathLike):
            yield self.open_table(source, options)
            return
        path, decimal_mark = Path(source).expanduser(), None
        for table in read_chunks(path, create_read_request(path, options, *self._get_read_arguments())):
            table.decimal_mark = decimal_mark = decimal_mark or detect_table_decimal_mark(table)
            yield self._apply_training_names(table)

    def _apply_training_names(self, table: Table) -> Table:
        if self.numbered and (table.headerless or list(table.columns) == list(map(str, range(len(table.columns))))):
            self._assign_positional_names(table)
        return table

    def _assign_positional_names(self, table: Table) -> None:
        """Name the columns of `table` by position as in the training file, with or without the target."""
        names = self.numbered
        if len(table.columns) != len(names):
            names = [name for name in names if name != self.target.name]
        if len(table.columns) != len(names):
            raise UserError(
                f"{table.source} has {len(table.columns)} columns and no header. It needs the training file's "
                f"{len(self.numbered)} columns in their order, with or without the target."
            )
        table.columns = dict(zip(names, table.columns.values(), strict=True))
        table.notes = [note for note in table.notes if "no header row" not in note]

    def parse_table(self, table: Table) -> ColumnValues:
        """Parse the columns of new rows. Unparsable cells become missing values, and are reported in `table.notes`."""
        missing = [column.name for column in self.columns if table.find_column(column.name) is None]
        if missing:
            raise UserError(
                f"These columns of the training table are missing from {table.source}: "
                f"{format_names(missing)}.{table.error_hint}"
            )
        # A file with another separator comes from another program or country, and may have another decimal mark.
        has_same_separator = table.separator in (None, self.separator)
        decimal_mark = (
            table.decimal_mark
            or detect_table_decimal_mark(table)
            or (self.decimal if has_same_separator or self.separator is None else None)
        )

        def parse_column(column: Column) -> tuple[ColumnValues, pa.Array]:
            cells = table.columns[table.require_column(column.name)]
            if column.strict:
                _check_unique(table, column.name)
                _check_not_temporal(table, column, cells)
            enforce_format = has_same_separator and column.mark is not None
            return column.parse_cells(
                cells, column.mark if enforce_format else decimal_mark, enforce_format, lenient=True
            )

        values: ColumnValues = {}
        parsed = map_columns(parse_column, self.columns, table.row_count)
        for column, (column_values, unparsable) in zip(self.columns, parsed, strict=True):
            values |= column_values
            if len(unparsable):
                _report_unparsable(table, column, column_values, unparsable)
        return values

    def read_ids(self, table: Table) -> pa.Table | None:
        """Return the `id_columns` that `table` has, as unparsed text, or None if it has none."""
        ids = {
            name: convert_to_text(table.columns[actual])
            for name in self.id_columns
            if (actual := table.find_column(name))
        }
        return pa.table(ids) if ids else None


def _report_unparsable(table: Table, column: Column, values: ColumnValues, unparsable: pa.Array) -> None:
    """Add a note to `table`, or raise an error if the whole column has another type or unit."""
    expected = f"{column.kind}s" + (f" in {column.unit!r}" if column.unit else "")
    examples = format_names(unparsable.unique()[:3].to_pylist())
    numbers = cast(Numbers, next(iter(values.values())))
    if len(unparsable) >= max(_MIN_WRONG_TYPE_CELLS, table.row_count / 2) and np.isnan(numbers).all():
        raise UserError(
            f"Column {column.name!r} holds {expected} in the training table, but none in {table.source}, which has "
            f"{examples}. Convert the column or leave it empty."
        )
    note = (
        f"In column {column.name!r} of {table.source}, {len(unparsable):,} of {table.row_count:,} cells cannot be "
        f"parsed as {expected} and count as missing, such as {examples}."
    )
    if note not in table.notes:
        table.notes.append(note)


def _check_unique(table: Table, name: str) -> None:
    """Raise a `UserError` if `name` is a duplicate column name. The reader renames a second `x` to `x.1`."""
    if table.duplicate_names and (
        duplicates := table.duplicate_names & {table.find_column(name), name.rpartition(".")[0]}
    ):
        raise UserError(
            f"{table.source} has different columns that are all called {format_names(duplicates)}, and only their "
            "order distinguishes them. Give each a unique name."
        )


def _check_not_temporal(table: Table, column: Column, cells: pa.Array) -> None:
    if column.kind == "number" and is_temporal(cells.type) and cells.null_count < len(cells):
        raise UserError(
            f"Column {column.name!r} held plain numbers in training, but {table.source} has "
            f"{'durations' if pa.types.is_duration(cells.type) else 'dates'} in it. "
            "Convert them to numbers in the training table's unit."
        )
