"""Detection of target leakage."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_titanic.exceptions import DataWarning, format_names
from tune_titanic.schema.categories import MISSING, Categories
from tune_titanic.schema.numbers import Numbers

TARGET_COPY_REASON = "a copy of the target"
_SAMPLE_SIZE = 2000
_MAX_CLASS_MISMATCH, _MAX_SQUARED_MISMATCH = 0.04, 0.001
"""Label mismatch between adjacent rows, relative to that between random pairs of rows."""
_MIN_ROWS = 50


def is_copy_of_target(values: Numbers | Categories, y: NDArray[Any]) -> bool:
    """Return whether the non-missing `values` equal a numeric `y`, or map one-to-one to its classes."""
    if isinstance(values, Categories):
        missing_code = values.categories.index(MISSING) if MISSING in values.categories else -1
        values = np.where(values.codes == missing_code, np.nan, values.codes)
    if y.dtype.kind == "f":
        return bool(np.mean(values == y) > 0.5 and np.all((values == y) | np.isnan(values)))
    for rows in (slice(_SAMPLE_SIZE), slice(None)):
        non_missing = ~np.isnan(values[rows])
        distinct, codes = np.unique(values[rows][non_missing], return_inverse=True)
        labels = y[rows][non_missing]
        if not len(distinct) == len(np.unique(labels)) == len(np.unique(labels * len(distinct) + codes)):
            return False
    return bool(len(distinct) == y.max() + 1 and non_missing.mean() > 0.5)


def warn_of_leaks(columns: dict[str, Numbers | Categories], y: NDArray[Any]) -> list[str]:
    """Warn of the `columns` that alone determine `y`, and return the warning's text. They remain inputs."""
    rows = np.random.default_rng(0).permutation(len(y))[: 10 * _SAMPLE_SIZE]
    names = [
        name for name, values in columns.items() if len(rows) >= _MIN_ROWS and _can_determine_labels(values, y, rows)
    ]
    if not names:
        return []
    message = (
        f"The target follows almost exactly from {format_names(names)} alone. If that is recorded after the "
        "outcome, it leaks the target and the scores are invalid: exclude it with `drop`."
    )
    warnings.warn(message, DataWarning, stacklevel=2)
    return [message]


def _can_determine_labels(values: Numbers | Categories, y: NDArray[Any], shuffled_rows: NDArray[np.intp]) -> bool:
    """Return whether rows that are neighbours in the order of `values` nearly always have the same label."""
    keys = values.codes if isinstance(values, Categories) else values
    shuffled = y[shuffled_rows]
    ordered = shuffled[np.argsort(keys[shuffled_rows], kind="stable")]
    if y.dtype.kind == "f":
        actual, baseline = (np.square(np.diff(labels / np.ptp(y))).sum() for labels in (ordered, shuffled))
        return bool(actual < _MAX_SQUARED_MISMATCH * baseline)
    actual, baseline = (np.count_nonzero(np.diff(labels)) for labels in (ordered, shuffled))
    return bool(baseline >= 20 and actual - y.max() <= _MAX_CLASS_MISMATCH * baseline)
