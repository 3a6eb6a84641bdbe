"""Numeric columns that are computed from other columns, and that features read like source columns."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from tune_titanic.preprocessing.features import LookupFeature, OrdinalFeature
from tune_titanic.schema.numbers import Numbers

Operation = Literal["Add", "Sub", "Mul", "Div", "Pair"]
PAIR_CODE_BASE = 4096
"""A pair of codes is `left * PAIR_CODE_BASE + right`, which float32 represents exactly."""
_OPERATIONS: dict[Operation, Any] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pair": lambda left, right: left * PAIR_CODE_BASE + right,
}


class MappedColumn(BaseModel):
    """The codes of a categorical column, or a number looked up for each code."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["mapped"] = "mapped"
    feature: Annotated[OrdinalFeature | LookupFeature, Field(discriminator="kind")]

    @property
    def operands(self) -> tuple[str, ...]:
        return (self.feature.column,)

    def compute_values(self, column: Any) -> Numbers:
        return self.feature.encode(column).ravel().astype(float)


class CombinedColumn(BaseModel):
    """A binary operation on two columns. The result is missing if an operand is missing or it is not finite."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["combined"] = "combined"
    operation: Operation
    operands: tuple[str, str]

    def compute_values(self, left: Any, right: Any) -> Numbers:
        with np.errstate(all="ignore"):
            result = _OPERATIONS[self.operation](left, right)
        result[np.isinf(result)] = np.nan
        return result


DerivedColumns = dict[str, Annotated[MappedColumn | CombinedColumn, Field(discriminator="kind")]]
"""Derived columns by name, in dependency order. The names start with a space, unlike those of source columns."""


def add_derived_columns(values: dict[str, Any], derived: DerivedColumns) -> dict[str, Any]:
    values = dict(values)
    for name, column in derived.items():
        values[name] = column.compute_values(*(values[operand] for operand in column.operands))
    return values
