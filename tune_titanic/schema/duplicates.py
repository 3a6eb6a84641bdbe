"""Detection of duplicate rows, which result from joins or oversampling."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_titanic.schema.categories import Categories, Texts
from tune_titanic.schema.groups import (
    factorize_keys,
    intersect_groups,
    measure_agreement,
    merge_groups,
    restrict_groups,
)
from tune_titanic.schema.numbers import Numbers
from tune_titanic.utils.arrays import Rows

_MAX_MIXED_FRACTION = 0.25
_MIN_REPEATED_ROWS = 100
_SAMPLE_ROWS, _MAX_KEY_CANDIDATES, _MIN_KEY_VALUES = 20_000, 6, 30
_MIN_AGREEMENT = 0.9


def group_duplicate_rows(columns: Sequence[Numbers | Categories], y: NDArray[Any]) -> Rows:
    """Group the rows that are identical in `columns` and `y`.

    Rows that are equal only because the columns have few values are not duplicates: new rows will repeat them too,
    and validation must see that. They are as frequent as chance predicts, or their labels differ.
    """
    row_count = len(y)
    input_groups, log_probability = np.zeros(row_count, np.int32), np.zeros(row_count)
    for column in columns:
        codes = column.codes if isinstance(column, Categories) else factorize_keys(column)
        input_groups = intersect_groups(input_groups, codes)
        if input_groups.max() + 1 == row_count:
            return input_groups
        log_probability += np.log(np.bincount(codes)[codes] / row_count)
        if isinstance(column, Texts):  # Free text does not repeat by chance.
            log_probability[~column.get_missing_mask()[codes]] = -np.inf
    duplicate_groups = intersect_groups(input_groups, factorize_keys(y))
    input_group_sizes, sizes = np.bincount(input_groups)[input_groups], np.bincount(duplicate_groups)
    repeat_groups = np.arange(row_count, dtype=np.int32)
    if len(sizes) >= _MIN_REPEATED_ROWS and (factor := np.gcd.reduce(sizes)) > 1:  # Every row is repeated.
        repeat_groups = factorize_keys(np.argsort(np.argsort(duplicate_groups, kind="stable")) // factor)
    mixed_fraction = np.sum(input_group_sizes > sizes[duplicate_groups]) / np.sum(input_group_sizes > 1)
    if mixed_fraction > _MAX_MIXED_FRACTION or input_groups.max() < min(2 * np.sqrt(row_count), _MIN_REPEATED_ROWS):
        return repeat_groups
    return merge_groups(repeat_groups, restrict_groups(duplicate_groups, log_probability + np.log(row_count) < 0))


def find_join_key(columns: dict[str, Numbers], y: NDArray[Any]) -> tuple[list[str], Rows] | None:
    """Find numeric columns that repeat together with the label, while other columns vary.

    A one-to-many join leaves them, such as a customer's attributes and label on each order. Returns their names and
    the groups of rows that they identify.
    """
    sample = np.random.default_rng(0).permutation(len(y))[:_SAMPLE_ROWS]
    labels, codes = factorize_keys(y[sample]), {name: factorize_keys(columns[name][sample]) for name in sorted(columns)}
    candidates = [name for name in codes if _MIN_KEY_VALUES <= codes[name].max() < 0.98 * len(sample)]
    candidates = sorted(candidates, key=lambda name: -measure_agreement(codes[name], labels))[:_MAX_KEY_CANDIDATES]
    for first, second in combinations(candidates, 2):
        key = intersect_groups(codes[first], codes[second])
        if key.max() >= 0.98 * len(sample) or measure_agreement(key, labels) < _MIN_AGREEMENT:
            continue
        names = [name for name in codes if codes[name].max() and measure_agreement(key, codes[name]) > _MIN_AGREEMENT]
        if sum(codes[name].max() >= _MIN_KEY_VALUES for name in names) > 2:  # A third column rules out chance.
            groups = factorize_keys(y)
            for name in names:
                groups = intersect_groups(groups, factorize_keys(columns[name]))
            return names, restrict_groups(groups, ~np.isnan(columns[first]) & ~np.isnan(columns[second]))
    return None
