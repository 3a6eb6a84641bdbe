"""Recipes: the columns to read from a table, the features to fit on them, and the search's defaults."""

from typing import ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict

from tune_titanic.preprocessing.fitting import FittedFeature, fit_column
from tune_titanic.preprocessing.target_encoding import LabeledRows
from tune_titanic.schema.inference import InferredColumn
from tune_titanic.schema.schema import ColumnValues
from tune_titanic.utils.parallel import map_columns


class Recipe(BaseModel):
    """The default recipe. `titanic.TitanicRecipe` is the only subclass."""

    model_config = ConfigDict(extra="forbid")

    space: ClassVar[str] = "tabular"
    cutoff: ClassVar[float | None] = None
    default_ensemble_method: ClassVar[Literal["greedy", "log-odds"]] = "greedy"
    feature_description: ClassVar[str] = ""
    may_be_ordered: ClassVar[bool] = True
    categorical: ClassVar[tuple[str, ...]] = ()
    numeric: ClassVar[tuple[str, ...]] = ()
    """`categorical` and `numeric` list columns of known type, under the names that replace the table's spelling."""
    columns_by_importance: ClassVar[tuple[str, ...]] = ()
    """The features' columns in descending importance, if known. A trial may keep only a prefix."""

    hashed_columns: list[str] = []
    """Categorical id columns, whose values are all stored as salted hashes."""

    def get_exclusion_reason(self, inferred: InferredColumn) -> str | None:
        return inferred.exclusion_reason

    def fit_statistics(self, values: ColumnValues) -> Self:
        """Return a recipe with the statistics of the training `values` that `derive_columns` needs."""
        return self

    def derive_columns(self, values: ColumnValues) -> ColumnValues:
        """Return the columns that the features read. Each row depends only on the same row of `values`."""
        return values

    def fit_features(self, values: ColumnValues, labeled_rows: LabeledRows) -> list[FittedFeature]:
        """Fit the features of each column of `values`, sorted by name so that the file's column order has no effect."""
        by_column = map_columns(
            lambda name: fit_column(name, values[name], labeled_rows, name in self.hashed_columns),
            sorted(values),
            len(labeled_rows.labels),
        )
        return [feature for features in by_column for feature in features]

    def get_source_column(self, column: str) -> str | None:
        """Return the user-facing name of a derived `column`, or None if the recipe does not derive it."""
        return None
