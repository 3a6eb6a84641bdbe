"""The target column: task inference, and label extraction for classification and regression."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from tune_titanic.exceptions import UserError, format_names, make_unknown_name_error
from tune_titanic.io.limits import MAX_CLASSES, MIN_ROWS
from tune_titanic.io.normalization import MISSING_TOKENS
from tune_titanic.io.table import Table
from tune_titanic.metrics.user_metric import StoredMetric
from tune_titanic.schema.categories import (
    MISSING,
    Categories,
    CategoryIndex,
    convert_to_categories,
    encode_raw_categories,
    is_na_a_category,
    normalize_category,
)
from tune_titanic.schema.class_codes import measure_target_order
from tune_titanic.schema.column_names import CLASS_NAME, ID_NAME, QUANTITY_NAME, split_name
from tune_titanic.schema.numbers import DecimalMark, Numbers, parse_numbers
from tune_titanic.schema.options import ColumnOptions
from tune_titanic.schema.units import detect_unit
from tune_titanic.tasks.classification import Classification
from tune_titanic.tasks.regression import Regression
from tune_titanic.tasks.scaling import TargetScaling, fit_scaling
from tune_titanic.tasks.task import Task
from tune_titanic.utils.user_code import UserCode

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_POSITIVE_LABELS = ("1", "true", "yes", "y", "positive", "ja", "oui", "是")
_SAMPLE_SIZE, _UNIT_SAMPLE_SIZE = 100_000, 2000
_MISSING_PUNCTUATION = frozenset(token for token in MISSING_TOKENS if not any(map(str.isalnum, token)))
"""Markers such as `.` and `-`. They are missing values in a numeric target, but may be classes in a categorical one."""
_PADDED_CODE = re.compile(r"0\d+")
_MAX_FRACTIONAL_CLASSES = 20
_MAX_DEFAULT_CLASSES = 10
"""Up to this many distinct numbers, such as ratings or digits, are classes by default."""
_MIN_CLASSES_FOR_NOTE = 5


class ClassificationTarget(BaseModel):
    """A categorical target. `classes` are sorted, and spelled as in the training table."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["classes"] = "classes"
    name: str
    classes: list[str] = Field(min_length=2)
    python_type: Literal["str", "int", "float", "bool"]
    positive: int
    """The index of the positive class, for the threshold, AUC and F1 of a binary target."""

    @model_validator(mode="after")
    def _check_positive(self) -> Self:
        if self.positive not in range(len(self.classes)):
            raise ValueError(f"`positive` must be an index into {len(self.classes)} classes, got {self.positive}.")
        return self

    def create_task(self, metric: str | None = None, threshold: float | None = None) -> Classification:
        return Classification(class_count=len(self.classes), positive=self.positive, metric=metric, threshold=threshold)

    def describe_values(self) -> str:
        positive = f"; {self.classes[self.positive]!r} is the positive one" if len(self.classes) == 2 else ""
        return f"the classes {format_names(self.classes)}{positive}"

    def to_numpy(self, predictions: Any) -> NDArray[Any]:
        if self.python_type == "bool":
            return (np.array(self.classes) == "True")[predictions]
        dtype = {"str": object, "int": np.int64, "float": float}[self.python_type]
        return np.array(self.classes, object).astype(dtype)[predictions]

    def to_arrow(self, predictions: NDArray[Any]) -> pa.Array:
        return pa.array(self.classes).take(predictions)

    def extract_labels(self, table: Table, decimal_mark: DecimalMark | None) -> NDArray[np.int32]:
        """Return the class index of each row, and remove the unlabelled rows from `table`."""
        labels, y = self._encode_labels(table.columns[table.require_column(self.name)])
        labelled = ~labels.get_missing_mask()[labels.codes]
        if (unseen := labelled & (y == len(self.classes))).any():
            unseen_labels = format_names(labels[unseen].list_present_categories())
            raise UserError(f"{table.source} has labels that the training table lacks: {unseen_labels}.")
        table.filter_rows(labelled)
        return y[labelled]

    def copy_with_positive(self, label: str) -> "ClassificationTarget":
        if len(self.classes) > 2:
            raise UserError(f"`positive` needs two classes, and the target {self.name!r} has {len(self.classes)}.")
        (index,) = self._encode_labels(pa.array([label.strip()]))[1]
        if index == len(self.classes):
            raise make_unknown_name_error("class for `positive` called", label, self.classes)
        return self.model_copy(update={"positive": int(index)})

    def _encode_labels(self, cells: pa.Array) -> tuple[Categories, NDArray[np.int32]]:
        keep_na = "NA" in self.classes
        labels = convert_to_categories(cells, keep_na)
        return labels, CategoryIndex([normalize_category(label, keep_na) for label in self.classes])(labels)


class RegressionTarget(BaseModel):
    """A numeric target."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["quantity"] = "quantity"
    name: str
    scaling: TargetScaling
    unit: str | None = None
    """The unit or currency of the training labels. Labels in other tables have this one or none."""

    def create_task(self, metric: str | None = None, threshold: float | None = None) -> Regression:
        return Regression(scaling=self.scaling, metric=metric)

    def describe_values(self) -> str:
        return f"numbers{f' in {self.unit!r}' if self.unit else ''} to predict (a regression)"

    def to_numpy(self, predictions: Any) -> NDArray[Any]:
        return predictions

    def to_arrow(self, predictions: NDArray[Any]) -> pa.Array:
        return pa.array(predictions)

    def extract_labels(self, table: Table, decimal_mark: DecimalMark | None) -> Numbers:
        """Return the target value of each row, and remove the unlabelled rows from `table`."""
        y = parse_numbers_strictly(table, self.name, decimal_mark, "numeric target", self.unit)
        table.filter_rows(~np.isnan(y))
        return y[~np.isnan(y)]


Target = Annotated[ClassificationTarget | RegressionTarget, Field(discriminator="kind")]


def attach_user_metric(task: Task, target: Target, metric: StoredMetric | None, code: UserCode | None) -> Task:
    """Return `task` with a user's metric, whose function gets the target's own labels."""
    classes = target.to_numpy(slice(None)) if isinstance(target, ClassificationTarget) else None
    return replace(task, user_metric=metric.create_definition(code, classes)) if metric else task


def parse_numbers_strictly(
    table: Table, name: str, decimal_mark: DecimalMark | None, role: str, unit: str | None = None
) -> Numbers:
    """Parse the column `name` of `table`, with NaN for missing values. Cells may have `unit`.

    Words and infinities, which count as missing in an input column, raise a `UserError` that calls the column `role`.
    """
    cells = table.columns[table.require_column(name)]
    numbers = parse_numbers(name, cells, decimal_mark, unit=unit)[0]
    non_numbers = convert_to_categories(cells.filter(np.isnan(numbers))).categories
    if words := [word for word in non_numbers if word != MISSING and word not in _MISSING_PUNCTUATION]:
        expected = f"numbers in {unit!r}" if unit else "numbers"
        raise UserError(
            f"The {role} {name!r} has cells in {table.source} that are not {expected}: {format_names(words)}. "
            "Correct them or leave them empty."
        )
    return numbers


def infer_target(
    table: Table, name: str, options: ColumnOptions, decimal_mark: DecimalMark | None
) -> tuple[Target, list[str]]:
    """Return the target for the column `name` of `table`, and notes for the user about the inferred task."""
    if name in table.duplicate_names:
        raise UserError(
            f"{table.source} has different columns that are all called {name!r}. Rename all but the target."
        )
    column = table.columns[name]
    raw_labels = encode_raw_categories(column[:_SAMPLE_SIZE])
    if len(column) > _SAMPLE_SIZE and len(raw_labels.categories) <= 2 * MAX_CLASSES:
        raw_labels = encode_raw_categories(column)
    counts = _count_rows_by_class(raw_labels)
    value_counts = {label: count for label, count in counts.items() if label not in _MISSING_PUNCTUATION}
    unit = _detect_target_unit(column, decimal_mark)
    numbers = parse_numbers(name, pa.array(list(value_counts), pa.string()), decimal_mark or ".", unit=unit)[0]
    # A few words among many numbers do not make them classes.
    numbers = numbers[~np.isnan(numbers)] if np.isnan(numbers).sum() <= 0.2 * len(numbers) else numbers[:0]
    is_continuous = len(numbers) > (_MAX_FRACTIONAL_CLASSES if (numbers % 1).any() else MAX_CLASSES)
    task, notes = options.task, []
    if task is None:
        is_regression = is_continuous or _is_regression_target(
            table, name, value_counts, numbers, options, decimal_mark or ".", unit
        )
        task = "regression" if is_regression else "classification"
        if is_regression and not is_continuous:
            notes.append(
                f"The target's {len(numbers)} numbers are treated as a quantity. "
                "If they are class codes, pass `task='classification'`."
            )
        elif not is_regression and len(numbers) == len(counts) >= _MIN_CLASSES_FOR_NOTE:
            notes.append(
                f"The target's {len(counts)} numbers are treated as unordered classes. "
                "With `task='regression'`, the search would predict a number and minimise its RMSE."
            )
    if task == "regression":
        if options.positive is not None:
            raise UserError(f"`positive` is for two classes, and the target {name!r} is a number to predict.")
        return _build_regression_target(table, name, options.metric, decimal_mark, unit), notes
    if is_continuous:
        raise UserError(
            f"The target {name!r} looks continuous: it has {len(counts):,} distinct values (the limit for classes is "
            f"{MAX_CLASSES}). Omit `task='classification'`, or bin these values into classes."
        )
    target = _build_classification_target(name, counts, keep_strings=table.is_typed and column.type == "string")
    return target if options.positive is None else target.copy_with_positive(options.positive), notes


def _detect_target_unit(column: pa.Array, decimal_mark: DecimalMark | None) -> str | None:
    if not pa.types.is_string(column.type):
        return None
    cells = column.drop_null()
    return detect_unit(cells[:: len(cells) // _UNIT_SAMPLE_SIZE + 1], decimal_mark or ".")


def _is_regression_target(
    table: Table,
    name: str,
    counts: dict[str, int],
    numbers: Numbers,
    options: ColumnOptions,
    decimal_mark: DecimalMark,
    unit: str | None,
) -> bool:
    """Return whether a target whose distinct `numbers` could be classes is a quantity by default."""
    if len(numbers) > max(sum(counts.values()) / 3, 5):
        return True
    if len(numbers) <= _MAX_DEFAULT_CLASSES or name in table.categorical or any(map(_PADDED_CODE.fullmatch, counts)):
        return False
    if options.metric is not None:
        return options.metric not in Classification.metrics
    if (numbers % 1).any() or numbers.min() < -1 or QUANTITY_NAME.search(split_name(name)):
        return True
    excluded = {name, *(table.find_column(other) for other in (*options.drop, *options.id, options.group) if other)}
    inputs = (cells for other, cells in table.columns.items() if other not in excluded and not ID_NAME.search(other))
    order = measure_target_order(
        parse_numbers(name, table.columns[name], decimal_mark, unit=unit)[0], inputs, decimal_mark
    )
    return order == "ordered" if order else not CLASS_NAME.search(split_name(name))


def _build_regression_target(
    table: Table, name: str, metric: str | None, decimal_mark: DecimalMark | None, unit: str | None
) -> RegressionTarget:
    y = parse_numbers_strictly(table, name, decimal_mark, "numeric target", unit)
    y = y[~np.isnan(y)]
    _check_row_count(name, len(y))
    if y.min() == y.max():
        raise UserError(f"The target {name!r} is constant: it is {y[0]:g} in every row.")
    if metric == "rmsle" and y.min() < 0:
        raise UserError(f"`metric='rmsle'` needs a target >= 0, but the minimum of {name!r} is {y.min():g}.")
    return RegressionTarget(
        name=name, scaling=fit_scaling(y, asinh_scale=1.0 if metric == "rmsle" else None), unit=unit
    )


def _build_classification_target(name: str, counts: dict[str, int], keep_strings: bool) -> ClassificationTarget:
    row_count, class_count = sum(counts.values()), len(counts)
    if class_count == 1:
        raise UserError(f"The target {name!r} is constant: it has a single class, {format_names(counts)}.")
    _check_row_count(name, row_count)
    if class_count > MAX_CLASSES:
        raise UserError(f"The target {name!r} has {class_count:,} classes; the limit is {MAX_CLASSES}.")
    if class_count == row_count:
        raise UserError(f"Every row has a distinct value of the target {name!r}. Choose a column of classes.")

    classes = _sort_labels(counts)
    python_type = "str" if keep_strings else _infer_python_type(classes)
    return ClassificationTarget(
        name=name, classes=classes, python_type=python_type, positive=classes.index(choose_default_positive(counts))
    )


def _sort_labels(labels: Collection[str]) -> list[str]:
    numeric = all(map(_NUMBER.fullmatch, labels))
    return sorted(labels, key=lambda label: (float(label.replace(",", ".")) if numeric else 0, label))


def choose_default_positive(counts: dict[str, int]) -> str:
    """Return the label in `counts` that is the larger number, an affirmative such as `yes`, or else the rarer."""
    classes = _sort_labels(counts)
    if all(map(_NUMBER.fullmatch, classes)):
        return classes[-1]
    affirmative_labels = (label for label in classes if normalize_category(label, False).casefold() in _POSITIVE_LABELS)
    return next(affirmative_labels, None) or min(reversed(classes), key=lambda label: counts[label])


def _check_row_count(name: str, row_count: int) -> None:
    if row_count < MIN_ROWS:
        raise UserError(f"The target {name!r} has {row_count} labelled rows. A search needs at least {MIN_ROWS}.")


def _count_rows_by_class(raw_labels: Categories) -> dict[str, int]:
    """Return the row count of each class in `raw_labels`, keyed by its first spelling."""
    keep_na = is_na_a_category(raw_labels.categories, check_other_markers=False)
    first_spellings = {normalize_category(category, keep_na): category for category in reversed(raw_labels.categories)}
    merged = raw_labels.rename_categories(lambda category: normalize_category(category, keep_na))
    return {
        first_spellings[category]: int(count)
        for category, count in zip(merged.categories, merged.count_rows(), strict=True)
        if category != MISSING
    }


def _infer_python_type(classes: list[str]) -> Literal["str", "int", "float", "bool"]:
    """Return the Python type that represents `classes` without changing the spelling of any."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", label, re.ASCII) for label in classes):
        return "int"
    if all(re.fullmatch(r"-?\d+\.\d+", label) and repr(float(label)) == label for label in classes):
        return "float"
    return "bool" if classes == ["False", "True"] else "str"
