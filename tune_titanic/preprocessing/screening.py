"""Ranking of a wide table's columns, so that a trial can keep only the best."""

import numpy as np

from tune_titanic.preprocessing.encoded_columns import EncodedColumn, list_inputs
from tune_titanic.preprocessing.target_encoding import Keys, LabeledRows
from tune_titanic.utils.arrays import Floats, Rows

_WIDE_COLUMN_COUNT_RANGE = (20, 100)
_ROWS_PER_COLUMN = 5
_MAX_CELLS = 4_000_000
_STEP_COUNT, _STEP_SIZE = 40, 0.4


def is_wide(row_count: int, column_count: int) -> bool:
    return bool(column_count > np.clip(row_count / _ROWS_PER_COLUMN, *_WIDE_COLUMN_COUNT_RANGE))


def rank_columns(
    x: Floats, rows: Rows, columns: list[EncodedColumn], source_indices: Keys, labeled_rows: LabeledRows
) -> Rows:
    """Return, for each encoded column, the rank of its source column, which `source_indices` identifies.

    Columns are ranked by their order of entry into a forward stagewise regression on `rows`, which approximates the
    lasso path. The others follow by their correlation with the labels.
    """
    column_indices, category_codes = np.array(list_inputs(columns, ("plain", "scaled"))).T
    rows = rows[:: len(rows) * len(column_indices) // _MAX_CELLS + 1]
    codes = x[rows].take(column_indices, axis=1)
    inputs: Floats = np.where(category_codes < 0, codes, codes == category_codes)
    inputs -= inputs.mean(axis=0)
    inputs /= np.linalg.norm(inputs, axis=0) + 1e-9
    products = inputs.T @ labeled_rows[rows].compute_centered_targets().astype(np.float32)
    scores = np.linalg.norm(products, axis=1)
    max_correlation = scores.max()
    for step in range(_STEP_COUNT):
        best = np.argmax((products**2).sum(axis=1))
        scores[best] = max(scores[best], max_correlation + _STEP_COUNT - step)
        products -= _STEP_SIZE * np.outer(inputs[:, best] @ inputs, products[best])
    source_scores = np.zeros(source_indices.max() + 1)
    np.maximum.at(source_scores, source_indices[column_indices], scores)
    return np.argsort(np.argsort(-source_scores, kind="stable")).astype(np.int32)[source_indices]
