"""Detection of drift between new rows and the training rows."""

import math
import re
import warnings
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa

from tune_titanic.exceptions import DataWarning, format_names
from tune_titanic.io.table import Table
from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.preprocessing.features import LookupFeature, OrdinalFeature
from tune_titanic.preprocessing.fitting import MAX_KEYS
from tune_titanic.schema.categories import MISSING, Categories
from tune_titanic.schema.column_statistics import TAIL_FRACTION, Magnitudes
from tune_titanic.schema.numbers import Numbers
from tune_titanic.schema.schema import Column, ColumnValues
from tune_titanic.schema.single_row import ROW_SOURCE, read_row
from tune_titanic.utils.arrays import Floats

_MIN_EXCESS = 0.05
"""The minimum difference between an observed fraction and the expected one for a warning."""
_MAX_P_VALUE = 1e-4
"""The maximum probability of the observed count, without drift, for a warning."""
_MIN_EXPECTED_FRACTION = 0.005
_MAX_CLOSED_FRACTION = 0.01
"""If a smaller fraction of new rows is expected to have an unseen category, one in a few rows is reported."""
_MAX_COMPARED_CATEGORIES, _MAX_UNSEEN_COMPARED, _MIN_SIMILARITY = 500, 20, 0.85
_EXTREME_FACTOR, _MEDIAN_FACTOR = 10, 20
_SAMPLE_SIZE = 5000
_VARIABLE_TEXT = re.compile(r"(?<=[ (])[\d,]+(?=[ )])|(such as|: ').*")
_PUNCTUATION = re.compile(r"[\s_.,'/-]+")


def read_new_rows(encoder: Encoder, table: Table, issued_warnings: set[str] | None = None) -> ColumnValues:
    """Parse `table`, and warn about skipped rows, unparsable cells and drift.

    The parts of a file share `issued_warnings`, so that each kind of warning is issued once.
    """
    values, previously_issued = encoder.read_values(table), set(issued_warnings or ())
    for message in (*table.notes, *detect_drift(encoder, table, values)):
        if (kind := _VARIABLE_TEXT.sub("", message)) not in previously_issued:
            warnings.warn(message, DataWarning, stacklevel=4)
        if issued_warnings is not None:
            issued_warnings.add(kind)
    return values


def read_new_row(encoder: Encoder, row: Mapping[str, Any]) -> ColumnValues:
    """Parse a single row that is given as a dict, and warn about unparsable cells and drift."""
    values = encoder.recipe.derive_columns(read_row(encoder.table_schema, row))
    for message in _describe_drift(encoder, values, ROW_SOURCE, ()):
        warnings.warn(message, DataWarning, stacklevel=4)
    return values


def encode_new_rows(encoder: Encoder, table: Table) -> Floats:
    return encoder.encode_values(read_new_rows(encoder, table), table.row_count)


def detect_drift(encoder: Encoder, table: Table, values: ColumnValues) -> list[str]:
    """Return a message for each column with unexpected categories, missing values, types or magnitudes.

    `values` are `encoder.read_values(table)`.
    """
    names = (column.name for column in encoder.table_schema.columns)
    booleans = {name for name in names if pa.types.is_boolean(table.columns[table.require_column(name)].type)}
    return _describe_drift(encoder, values, table.source, booleans) if table.row_count else []


def _describe_drift(encoder: Encoder, values: ColumnValues, source: str, boolean_columns: Collection[str]) -> list[str]:
    keyed_features: dict[str, list[OrdinalFeature | LookupFeature]] = {}
    for feature in encoder.features:
        if feature.kind == "coded" or feature.kind == "lookup":
            keyed_features.setdefault(feature.column, []).append(feature)
    messages = []
    for column in encoder.table_schema.columns:
        cells = values.get(f"{column.name}:days" if column.kind == "date" else column.name)
        if cells is None:
            continue
        if isinstance(cells, Categories):
            findings = _check_categories(column, cells, keyed_features.get(column.name, []))
        elif len(cells) == 1:
            findings = _check_single_number(column, cells.item())
        else:
            findings = _check_numbers(column, cells, column.name in boolean_columns)
        if findings:
            messages.append(f"In column {column.name!r} of {source}, {' and '.join(findings)}.")
    return messages


def _check_categories(column: Column, cells: Categories, features: list[OrdinalFeature | LookupFeature]) -> list[str]:
    row_count, findings = len(cells.codes), []
    if row_count > 1:
        findings = _check_missing(column, int(cells.count_rows()[cells.get_missing_mask()].sum()), row_count)
    if not any(feature.kind == "coded" for feature in features):  # no feature lists the training categories
        return findings
    largest = max(features, key=lambda feature: len(feature.keys))
    indices = largest.find_key_indices(Categories(cells.categories, np.arange(len(cells.categories), dtype=np.int32)))
    if len(largest.keys) >= MAX_KEYS or len(largest.keys) not in indices.tolist():
        return findings
    counts = cells.count_rows() * ((indices == len(largest.keys)) & ~cells.get_missing_mask())
    order = np.argsort(-counts, kind="stable")[:_MAX_UNSEEN_COMPARED]
    if not (unseen := [cells.categories[index] for index in order if counts[index]]):
        return findings
    statistics = column.statistics
    expected = statistics.max_unseen_fraction if statistics.unseen_estimate is None else statistics.unseen_estimate
    is_closed = expected < _MAX_CLOSED_FRACTION
    misspelling = _find_misspelling(unseen, largest.keys, allow_edits=is_closed)
    is_unexpected = is_closed and counts.sum() >= _MIN_EXCESS * row_count
    if misspelling or is_unexpected or _is_excessive(counts.sum(), row_count, statistics.max_unseen_fraction):
        examples = (
            f"{format_names(misspelling[:1])} (training has {format_names(misspelling[1:])})"
            if misspelling
            else format_names(unseen[:3])
        )
        findings.append(
            f"{counts.sum():,} of {row_count:,} cells are categories unseen in training, such as {examples}"
        )
    return findings


def _find_misspelling(unseen: list[str], keys: list[str] | list[float], allow_edits: bool) -> tuple[str, str] | None:
    """Return an unseen category and a known one that differs only in punctuation, or by a typo if `allow_edits`.

    Categories with digits are not compared, since similar codes are usually different.
    """
    words = [category for category in unseen if not re.search(r"\d", category)]
    if not words:
        return None
    known = {_PUNCTUATION.sub("", str(key)).casefold(): str(key) for key in keys[:_MAX_COMPARED_CATEGORIES]}
    known.pop(MISSING, None)
    for category in words:
        normalized = _PUNCTUATION.sub("", category).casefold()
        if normalized in known:
            return category, known[normalized]
        if allow_edits and (matches := get_close_matches(normalized, known, 1, _MIN_SIMILARITY)):
            return category, known[matches[0]]
    return None


def _check_single_number(column: Column, number: float) -> list[str]:
    magnitudes = column.statistics.magnitudes
    if column.kind != "number" or magnitudes is None or not abs(number) > 0:
        return []
    low, high = _get_magnitude_limits(magnitudes, row_count=1, are_integers=number % 1 == 0)
    return [] if low <= abs(number) <= high else [_describe_scale(abs(number), magnitudes)]


def _check_numbers(column: Column, numbers: Numbers, is_boolean: bool) -> list[str]:
    is_missing = np.isnan(numbers)
    findings = _check_missing(column, int(is_missing.sum()), len(numbers))
    if column.statistics.zeros_and_ones:
        other_count = int((~is_missing & (numbers != 0) & (numbers != 1)).sum())
        if _is_excessive(other_count, len(numbers), 0):
            findings.append(f"{other_count:,} of {len(numbers):,} cells are other numbers than training's 0 and 1")
    elif column.statistics.zeros_and_ones is False and is_boolean and not is_missing.all():
        findings.append("the cells are booleans, where training had other numbers")
    elif column.kind == "number" and column.statistics.magnitudes and not findings:
        findings += _check_scale(numbers, column.statistics.magnitudes)
    return findings


def _check_scale(numbers: Numbers, magnitudes: Magnitudes) -> list[str]:
    absolute_values = np.abs(numbers[:: len(numbers) // _SAMPLE_SIZE + 1])
    if not len(absolute_values := absolute_values[absolute_values > 0]):
        return []
    median, are_integers = float(np.median(absolute_values)), not (absolute_values % 1).any()
    low, high = _get_magnitude_limits(magnitudes, len(absolute_values), are_integers)
    if median > _MEDIAN_FACTOR * magnitudes.medians[1]:
        tail_count = (absolute_values > magnitudes.central[1]).sum()
    elif median < magnitudes.medians[0] / _MEDIAN_FACTOR and not (are_integers and magnitudes.extremes[0] <= 1):
        tail_count = (absolute_values < magnitudes.central[0]).sum()
    else:
        tail_count = 0
    is_scaled = not low <= median <= high or _is_excessive(int(tail_count), len(absolute_values), 2 * TAIL_FRACTION)
    return [_describe_scale(median, magnitudes)] if is_scaled else []


def _get_magnitude_limits(magnitudes: Magnitudes, row_count: int, are_integers: bool) -> tuple[float, float]:
    """Return limits that the median magnitude of `row_count` ordinary rows stays within. Long tails widen them."""
    (low, high), (low_median, high_median) = magnitudes.extremes, magnitudes.medians
    # A column that comes close to zero may come arbitrarily close in one row, and a counter may restart.
    has_lower_limit = low > low_median / _EXTREME_FACTOR or (row_count > 2 and not are_integers)
    return (
        low / _EXTREME_FACTOR if has_lower_limit else 0.0,
        high * max(_EXTREME_FACTOR, math.sqrt(high / high_median)),
    )


def _describe_scale(median: float, magnitudes: Magnitudes) -> str:
    typical = math.sqrt(magnitudes.medians[0]) * math.sqrt(magnitudes.medians[1])
    return (
        f"the numbers are far {'larger' if median > typical else 'smaller'} than in training, as with another unit, "
        f"such as {median:.3g} where about {typical:.2g} was typical"
    )


def _check_missing(column: Column, missing_count: int, row_count: int) -> list[str]:
    is_excessive = _is_excessive(missing_count, row_count, column.statistics.max_missing_fraction)
    return [f"{missing_count:,} of {row_count:,} cells are missing, far more than in training"] if is_excessive else []


def _is_excessive(count: int, row_count: int, expected_fraction: float) -> bool:
    """Return whether `count` of `row_count` exceeds `expected_fraction` both materially and significantly."""
    fraction, expected_fraction = count / row_count, max(expected_fraction, _MIN_EXPECTED_FRACTION)
    if fraction < expected_fraction + _MIN_EXCESS:
        return False
    # Chernoff's bound on the binomial tail.
    pairs = ((fraction, expected_fraction), (1 - fraction, 1 - expected_fraction))
    divergence = sum(actual * math.log(actual / expected) for actual, expected in pairs if actual)
    return row_count * divergence > -math.log(_MAX_P_VALUE)
