"""The fitted transformation from a user's table to the float32 columns that learners read."""

from collections.abc import Collection
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from tune_titanic.io.table import Table
from tune_titanic.preprocessing.derived import DerivedColumns, MappedColumn, add_derived_columns
from tune_titanic.preprocessing.encoded_columns import EncodedColumn
from tune_titanic.preprocessing.features import Feature, OrdinalFeature
from tune_titanic.preprocessing.ids import IdColumn
from tune_titanic.preprocessing.recipe import Recipe
from tune_titanic.preprocessing.titanic import TitanicRecipe
from tune_titanic.schema.schema import ColumnValues, Schema
from tune_titanic.utils.parallel import map_columns

_BLOCK_ROWS = 16_384


class Encoder(BaseModel):
    model_config = ConfigDict(extra="forbid")

    table_schema: Schema
    recipe: Recipe | TitanicRecipe
    features: list[Feature] = Field(min_length=1)
    derived: DerivedColumns = {}
    repeating_ids: list[IdColumn] = []

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        names = {column.name for column in self.table_schema.columns}
        dependencies = [(name, column.operands) for name, column in self.derived.items()]
        for name, input_names in (*dependencies, ("", [feature.column for feature in self.features])):
            for column in input_names:
                if not self.recipe.get_source_column(column) and not {column, column.rpartition(":")[0]} & names:
                    raise ValueError(f"a feature reads {column!r}, which is not a column")
            names.add(name)
        return self

    @property
    def source_features(self) -> list[Feature]:
        """The features that read `values` directly, those inside derived columns included."""
        mapped_features = (column.feature for column in self.derived.values() if isinstance(column, MappedColumn))
        return [feature for feature in (*self.features, *mapped_features) if feature.column not in self.derived]

    def read_values(self, table: Table) -> ColumnValues:
        """Return the columns that the features read: those of `table`, and those derived from its text and dates."""
        return self.recipe.derive_columns(self.table_schema.parse_table(table))

    def get_feature_slices(self) -> list[slice]:
        """Return each feature's slice of the encoded columns."""
        stops = accumulate(feature.width for feature in self.features)
        return [slice(stop - feature.width, stop) for feature, stop in zip(self.features, stops, strict=True)]

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    def describe_columns(self) -> list[EncodedColumn]:
        parts = {name for column in self.table_schema.columns for name in column.part_names}
        return [
            EncodedColumn(
                feature.role, len(feature.keys) if isinstance(feature, OrdinalFeature) else 0, feature.column in parts
            )
            for feature in self.features
            for _ in range(feature.width)
        ]

    @cached_property
    def _column_names(self) -> set[str]:
        return {column.name for column in self.table_schema.columns}

    def get_source_columns(self, column: str) -> list[str]:
        """Return the user-facing names of the source columns that `column` is computed from."""
        if column in self.derived:
            return list(
                dict.fromkeys(
                    name for operand in self.derived[column].operands for name in self.get_source_columns(operand)
                )
            )
        return [
            self.recipe.get_source_column(column)
            or (column if column in self._column_names else column.rpartition(":")[0])
        ]

    def group_by_source_column(self) -> dict[str, list[int]]:
        """Return the indices of the encoded columns that depend on each source column."""
        encoded: dict[str, list[int]] = {}
        for feature, span in zip(self.features, self.get_feature_slices(), strict=True):
            for name in self.get_source_columns(feature.column):
                encoded.setdefault(name, []).extend(range(span.start, span.stop))
        return encoded

    def encode(self, table: Table) -> NDArray[np.float32]:
        return self.encode_values(self.read_values(table), table.row_count)

    def encode_values(self, values: ColumnValues, row_count: int) -> NDArray[np.float32]:
        x = np.empty((row_count, self.width), np.float32)

        def encode_block(start: int) -> None:
            x[start : start + _BLOCK_ROWS] = self.encode_rows(values, start, min(start + _BLOCK_ROWS, row_count))

        map_columns(encode_block, range(0, row_count, _BLOCK_ROWS), row_count)
        return x

    def encode_rows(self, values: ColumnValues, start: int, stop: int) -> NDArray[np.float32]:
        input_names = {feature.column for feature in self.features}.union(
            *(column.operands for column in self.derived.values())
        )
        return self.encode_all({name: values[name][start:stop] for name in input_names - set(self.derived)})

    def encode_all(self, values: ColumnValues) -> NDArray[np.float32]:
        columns = add_derived_columns(values, self.derived)
        by_feature = [np.atleast_2d(feature.encode(columns[feature.column]).T) for feature in self.features]
        return np.ascontiguousarray(np.concatenate(by_feature, dtype=np.float32).T)

    def select_columns(self, columns: Collection[int]) -> tuple["Encoder", list[int]]:
        """Return an encoder with only the features that produce `columns`, and its columns' indices in this one."""
        kept = [
            (feature, range(span.start, span.stop))
            for feature, span in zip(self.features, self.get_feature_slices(), strict=True)
        ]
        kept = [(feature, indices) for feature, indices in kept if any(index in columns for index in indices)]
        input_names = {feature.column for feature, _ in kept}
        for name, column in reversed(self.derived.items()):
            input_names.update(column.operands if name in input_names else ())
        derived = {name: column for name, column in self.derived.items() if name in input_names}
        encoder = self.model_copy(update={"features": [feature for feature, _ in kept], "derived": derived})
        return encoder, [index for _, indices in kept for index in indices]
