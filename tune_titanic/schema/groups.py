"""Groups of rows that must stay on one side of every split."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from tune_titanic.schema.categories import convert_to_categories
from tune_titanic.utils.arrays import Rows


def factorize_keys(keys: NDArray[Any]) -> Rows:
    """Number the distinct `keys` by first appearance."""
    return pd.factorize(keys, use_na_sentinel=False)[0].astype(np.int32)


def intersect_groups(first: Rows, second: Rows) -> Rows:
    """Group the rows that share both a group of `first` and a group of `second`."""
    return factorize_keys(first.astype(np.int64) * (int(second.max()) + 1) + second)


def restrict_groups(groups: Rows, mask: NDArray[np.bool_]) -> Rows:
    """Make each row outside `mask` a group of its own."""
    return factorize_keys(np.where(mask, groups, -1 - np.arange(len(groups))))


def group_by_value(cells: pa.Array) -> Rows:
    """Group rows with equal `cells`. A row with a missing value is a group of its own."""
    column = convert_to_categories(cells, keep_na=True)
    return restrict_groups(column.codes, ~column.get_missing_mask()[column.codes])


def merge_groups(first: Rows, second: Rows) -> Rows:
    """Return the connected components of rows that share a group of `first` or of `second`."""
    row_count = len(first)
    if row_count in (first.max() + 1, second.max() + 1):
        return first if first.max() < second.max() else second
    from scipy.sparse import coo_array, csgraph

    adjacency = coo_array((np.ones(row_count, bool), (first, row_count + second)), shape=(2 * row_count, 2 * row_count))
    return factorize_keys(csgraph.connected_components(adjacency, directed=False)[1][first])


def measure_agreement(groups: Rows, values: NDArray[np.integer]) -> float:
    """Return Cohen's kappa of `values` over pairs of rows within `groups`: 1 if all agree, and 0 at chance."""

    def count_pairs(keys: NDArray[np.integer]) -> float:
        sizes = np.bincount(keys).astype(float)
        return float(sizes @ (sizes - 1))

    pair_count, chance = count_pairs(groups), count_pairs(values) / max(len(values) * (len(values) - 1), 1)
    if not pair_count or chance == 1:
        return 0.0
    return (count_pairs(intersect_groups(groups, values.astype(np.int32))) / pair_count - chance) / (1 - chance)
