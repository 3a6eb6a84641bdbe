"""Synthetic rows, interpolated between training rows and their neighbours."""

import numpy as np

from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.utils.arrays import Floats, Rows

_NEIGHBOR_POOL_SIZE, _NEIGHBOR_COUNT = 4000, 16
_BLOCK_ROWS = 4096
_SWAP_PROBABILITY, _RANDOM_PARTNER_PROBABILITY = 0.1, 0.1
"""The probabilities that a column is copied from the partner row, and that a partner is random, not a neighbour."""


def generate_synthetic_rows(encoder: Encoder, x: Floats, count: int, rng: np.random.Generator) -> tuple[Floats, Rows]:
    """Return `count` encoded synthetic rows, and for each the index of its source row in `x`.

    A source row is interpolated towards a partner row, usually a near neighbour, and some of its columns are copied
    from the partner. Encoded columns of the same source column change together.
    """
    is_categorical = np.array([column.category_count > 0 for column in encoder.describe_columns()])
    columns_by_source = encoder.group_by_source_column()
    source_indices = np.zeros(x.shape[1], int)
    for source_index, columns in enumerate(columns_by_source.values()):
        source_indices[columns] = source_index
    source_rows = np.resize(rng.permutation(len(x)), count).astype(np.int32)
    partners = _find_nearest_neighbors(x, is_categorical, source_rows[: len(x)], rng)[
        np.arange(count) % len(x), rng.integers(_NEIGHBOR_COUNT, size=count)
    ]
    partners = np.where(rng.random(count) < _RANDOM_PARTNER_PROBABILITY, rng.integers(len(x), size=count), partners)
    rows = x[source_rows]
    for start in range(0, count, _BLOCK_ROWS):
        block, partner_block = rows[start : start + _BLOCK_ROWS], x[partners[start : start + _BLOCK_ROWS]]
        step, draws = (
            rng.random((len(block), 1), np.float32) / 2,
            rng.random((len(block), len(columns_by_source)), np.float32),
        )
        swapped = (draws < _SWAP_PROBABILITY)[:, source_indices]
        block += np.where(swapped, np.float32(1), step * ~is_categorical) * (partner_block - block)
    return rows, source_rows


def _find_nearest_neighbors(x: Floats, is_categorical: np.ndarray, rows: Rows, rng: np.random.Generator) -> Rows:
    """Return neighbour indices [rows, `_NEIGHBOR_COUNT`] for `rows`, searched in a sample of `x`."""
    pool = rng.choice(
        len(x), max(min(len(x), _NEIGHBOR_POOL_SIZE), _NEIGHBOR_COUNT + 1), replace=len(x) <= _NEIGHBOR_COUNT
    )
    codes = x[:, is_categorical]
    points = np.hstack([x[:, ~is_categorical], np.sin(2.4 * codes), np.cos(2.4 * codes)])
    pool_points, neighbors = points[pool], []
    for start in range(0, len(rows), _BLOCK_ROWS):
        distances = (pool_points**2).sum(axis=1) / 2 - points[rows[start : start + _BLOCK_ROWS]] @ pool_points.T
        neighbors.append(pool[np.argpartition(distances, _NEIGHBOR_COUNT, axis=1)[:, :_NEIGHBOR_COUNT]])
    return np.concatenate(neighbors)
