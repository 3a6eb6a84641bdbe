"""The Titanic recipe: its detection, its derived columns and its three feature sets."""

import re
import zlib
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from tune_titanic.io.table import Table
from tune_titanic.preprocessing.features import LookupFeature, MissingIndicator, ScaledFeature
from tune_titanic.preprocessing.fitting import FittedFeature, fit_column
from tune_titanic.preprocessing.recipe import Recipe
from tune_titanic.preprocessing.target_encoding import LabeledRows, TargetEncoder
from tune_titanic.schema.categories import MISSING, Categories
from tune_titanic.schema.inference import InferredColumn
from tune_titanic.schema.labels import ClassificationTarget, Target
from tune_titanic.schema.options import ColumnOptions
from tune_titanic.schema.schema import ColumnValues

FeatureSet = Literal["titanic", "fcdnn", "three-layer"]

TARGET_COLUMN = "Survived"

_SOURCE_COLUMNS = {"drawn_age": "Age", "role": "role (man, woman or boy)", "group": "travelling group"}
_SEX_BY_INITIAL = {"f": "female", "w": "female", "m": "male"}
_WOMAN_TITLE_PATTERN = re.compile(r"\b(Mrs|Miss|Ms|Mme|Mlle|Lady|Countess|Dona)\b\.?", re.IGNORECASE)
_BOY_TITLE_PATTERN = re.compile(r"\bMaster\b", re.IGNORECASE)
_CLASS_BY_INITIAL = {"f": "1", "s": "2", "t": "3"}
_AGE_EDGES = np.linspace(0, 80, 17)


class TitanicRecipe(Recipe):
    space = "titanic"
    cutoff = 0.2
    default_ensemble_method = "log-odds"
    feature_description = " with the Titanic features"
    may_be_ordered = False  # Published lists are sorted by class and name, not by time.
    categorical = ("Pclass", "Name", "Sex", "Ticket", "Embarked")
    numeric = ("Age", "SibSp", "Parch", "Fare")
    columns_by_importance = ("role", "group", "Pclass", "Age", "Fare", "Embarked", "SibSp", "Parch")

    features: FeatureSet
    age_histogram: tuple[int, ...] = ()

    @property
    def required_columns(self) -> list[str]:
        unused = () if self.features == "titanic" else ("Name", "Ticket")
        return [name for name in (*self.categorical, *self.numeric) if name not in unused]

    def get_exclusion_reason(self, inferred: InferredColumn) -> str | None:
        return (
            None
            if inferred.column.name in self.required_columns
            else inferred.exclusion_reason or "not among the Titanic features"
        )

    def fit_statistics(self, values: dict[str, Any]) -> Self:
        known_ages = values["Age"][~np.isnan(values["Age"])]
        return self.model_copy(
            update={"age_histogram": tuple(np.histogram(known_ages.clip(0, 80), _AGE_EDGES)[0].tolist())}
        )

    def derive_columns(self, values: dict[str, Any]) -> ColumnValues:
        derived = {
            "Pclass": values["Pclass"].rename_categories(
                lambda category: _CLASS_BY_INITIAL.get(category[:1].lower(), category[:1])
            ),
            "Sex": values["Sex"].rename_categories(
                lambda category: _SEX_BY_INITIAL.get(category[:1].lower(), category)
            ),
            "Embarked": values["Embarked"].rename_categories(lambda category: category[:1].upper()),
            **{name: values[name] for name in self.numeric},
        }
        if self.features == "three-layer":
            derived["drawn_age"] = _impute_ages(derived, self.age_histogram)
        if self.features == "titanic":
            derived["role"] = _derive_roles(values["Name"], derived["Sex"])
            derived["group"] = _derive_travel_groups(derived, values["Ticket"])
        return derived

    def fit_features(self, values: ColumnValues, labeled_rows: LabeledRows) -> list[FittedFeature]:
        return _fit_features(values, self.features, labeled_rows)

    def get_source_column(self, column: str) -> str | None:
        return _SOURCE_COLUMNS.get(column)


def detect_recipe(
    table: Table, target: Target, candidate_names: list[str], options: ColumnOptions, features: FeatureSet
) -> TitanicRecipe | None:
    """Return the Titanic recipe if `table` has all of Kaggle's columns and `target` has two classes.

    Return None if `candidate_names` lacks a required column, or if `options` overrides a column type.
    """
    recipe = TitanicRecipe(features=features)
    is_titanic = _has_kaggle_columns(table) and isinstance(target, ClassificationTarget) and len(target.classes) == 2
    has_default_columns = all(table.find_column(name) in candidate_names for name in recipe.required_columns) and not (
        options.categorical or options.numeric or options.text
    )
    return recipe if is_titanic and has_default_columns else None


def find_leaking_columns(table: Table, target: str) -> dict[str, str]:
    """Return the columns that leak the outcome in published versions of the table, each with its reason."""
    if target != table.find_column(TARGET_COLUMN) and not _has_kaggle_columns(table):
        return {}
    return {column: "recorded after the sinking" for name in ("boat", "body") if (column := table.find_column(name))}


def _has_kaggle_columns(table: Table) -> bool:
    return all(table.find_column(name) for name in (*TitanicRecipe.numeric, *TitanicRecipe.categorical, "Cabin"))


def _derive_roles(names: Categories, sexes: Categories) -> Categories:
    roles = ["man", "woman", "boy"]
    title_roles = np.array(
        [
            2 if _BOY_TITLE_PATTERN.search(name) else 1 if _WOMAN_TITLE_PATTERN.search(name) else 0
            for name in names.categories
        ],
        np.int32,
    )
    is_female = np.array([category == "female" for category in sexes.categories], bool)[sexes.codes]
    return Categories(roles, np.where(is_female, np.int32(1), title_roles[names.codes]))


def _derive_travel_groups(derived: dict[str, Any], tickets: Categories) -> Categories:
    """Group women and boys by class, fare, port, and ticket without its last character."""
    rows = np.flatnonzero(derived["role"].codes)
    parts = (derived["Pclass"].to_array(), derived["Fare"], derived["Embarked"].to_array(), tickets.to_array())
    index = {MISSING: 0}
    codes = np.zeros(len(tickets.codes), np.int32)
    codes[rows] = [
        index.setdefault(f"{pclass}|{fare:.2f}|{port}|{ticket[:-1]}" if ticket else MISSING, len(index))
        for pclass, fare, port, ticket in zip(*(part[rows] for part in parts), strict=True)
    ]
    return Categories(list(index), codes)


def _impute_ages(derived: dict[str, Any], histogram: tuple[int, ...]) -> NDArray[np.float64]:
    """Impute missing ages by sampling from `histogram`. The sample is a hash of the row, hence deterministic."""
    ages = derived["Age"].copy()
    rows = np.flatnonzero(np.isnan(ages))
    parts = [column.to_array() if isinstance(column, Categories) else column.round(2) for column in derived.values()]
    quantiles = [
        zlib.crc32("|".join(map(str, row)).encode()) / 2**32
        for row in zip(*(part[rows] for part in parts), strict=True)
    ]
    ages[rows] = np.interp(quantiles, np.cumsum([0, *histogram]) / max(sum(histogram), 1), _AGE_EDGES)
    return ages


def _fit_features(values: dict[str, Any], features: FeatureSet, labeled_rows: LabeledRows) -> list[FittedFeature]:
    if features == "fcdnn":
        return [
            _fit_max_scaler("Age", values, fill=0),
            MissingIndicator(column="Age"),
            _fit_max_scaler("Fare", values, fill=14.4),
            _create_one_hot_lookup("Pclass", ["1", "2", "3"]),
            _create_one_hot_lookup("Sex", ["male", "female"]),
            _create_one_hot_lookup("SibSp", [0.0, 1, 2, 3, 4, 5, 8]),
            _create_one_hot_lookup("Parch", [0.0, 1, 2, 3, 4, 5, 6, 9]),
            _create_one_hot_lookup("Embarked", ["C", "Q", "S"], default_index=0),
        ]
    if features == "three-layer":
        return [
            LookupFeature(column="Pclass", keys=["1", "2", "3"], table=[[1], [2], [3], [3]]),
            LookupFeature(column="Sex", keys=["female"], table=[[1], [0]]),
            *(ScaledFeature(column=name, fill=0) for name in ("drawn_age", "SibSp", "Parch")),
            ScaledFeature(column="Fare", fill=8.0),
            LookupFeature(column="Embarked", keys=["Q", "C"], table=[[0], [2], [1]]),
        ]
    standard_columns = ("role", "Pclass", "Embarked", "Age", "Fare", "SibSp", "Parch")
    groups = sorted(set(values["group"].to_array()) - {MISSING})
    flags = TargetEncoder(
        LookupFeature(column="group", keys=groups, table=[[0, 0]] * (len(groups) + 1)),
        _encode_group_outcome,
        leave_one_out=True,
    )
    return [*(feature for name in standard_columns for feature in fit_column(name, values[name], labeled_rows)), flags]


def _encode_group_outcome(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return two indicators per group: whether its labelled members all died, and whether they all survived."""
    return ((counts > 0) & (counts[:, ::-1] == 0)).astype(float)


def _fit_max_scaler(name: str, values: dict[str, Any], fill: float) -> ScaledFeature:
    return ScaledFeature(column=name, fill=fill, scale=np.nan_to_num(values[name], nan=fill).max() or 1.0)


def _create_one_hot_lookup(name: str, keys: list[str] | list[float], default_index: int | None = None) -> LookupFeature:
    rows = np.eye(len(keys)).tolist()
    return LookupFeature(
        column=name, keys=keys, table=[*rows, [0.0] * len(keys) if default_index is None else rows[default_index]]
    )
