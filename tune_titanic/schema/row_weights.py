"""Parsing and validation of the `row_weights` column."""

import numpy as np

from tune_titanic.exceptions import UserError
from tune_titanic.io.table import Table
from tune_titanic.schema.labels import Target, parse_numbers_strictly
from tune_titanic.schema.numbers import DecimalMark, Numbers
from tune_titanic.utils.arrays import Labels

_ROLE = "`row_weights` column"


def drop_zero_weight_rows(table: Table, name: str, decimal_mark: DecimalMark | None) -> int:
    """Remove the rows of weight 0 from `table`, so that they affect no fitted statistic, and return their count."""
    is_zero = parse_numbers_strictly(table, name, decimal_mark, _ROLE) == 0
    if is_zero.all():
        raise UserError(f"Every weight in the {_ROLE} {name!r} is zero.")
    table.filter_rows(~is_zero)
    return int(is_zero.sum())


def extract_weighted_labels(
    table: Table, target: Target, weights: str | None, decimal_mark: DecimalMark | None
) -> Labels:
    """Return the labels, with the column `weights` scaled to a mean of 1. Remove unlabelled rows from `table`."""
    y = target.extract_labels(table, decimal_mark)
    if not len(y):
        raise UserError(f"{table.source} has no labelled rows.")
    return Labels.create_unweighted(y) if weights is None else Labels(y, _read_weights(table, weights, decimal_mark))


def _read_weights(table: Table, name: str, decimal_mark: DecimalMark | None) -> Numbers:
    weights = parse_numbers_strictly(table, name, decimal_mark, _ROLE)
    if missing_count := np.isnan(weights).sum():
        raise UserError(f"The {_ROLE} {name!r} has {missing_count:,} missing values. Give every labelled row a weight.")
    if weights.min() < 0:
        raise UserError(f"The {_ROLE} {name!r} has a negative weight, {weights.min():g}. Weights must be >= 0.")
    weights = weights / weights.max()
    return weights / weights.mean()
