"""A permutation test of whether a target's integers are unordered class codes or a quantity."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_titanic.schema.categories import convert_to_text
from tune_titanic.schema.numbers import DecimalMark, Numbers, parse_numbers

_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS, _MAX_TOKENS = 4000, 1000, 500, 2000
_BIN_EDGES = (0.25, 0.5, 0.75)
_PERMUTATIONS = 20
_MIN_Z_SCORE = 5.0
_MIN_NEIGHBOR_DISTANCE = 0.55
"""Relative to the mean distance between any two target values. It is near 1 for codes, and near 0 for a quantity."""
_MAX_ORDER_CORRELATION = 0.5


def measure_target_order(
    y: Numbers, columns: Iterable[pa.Array], decimal_mark: DecimalMark
) -> Literal["ordered", "unordered"] | None:
    """Return whether rows with neighboring values of `y` have similar `columns`, or None without significant evidence.

    Each target value is represented by its rows' token frequencies. The tokens are quartiles of numbers, and words.
    """
    rng = np.random.default_rng(0)
    rows = np.sort(rng.permutation(np.flatnonzero(~np.isnan(y)))[:_MAX_ROWS])
    _, inverse, counts = np.unique(y[rows], return_inverse=True, return_counts=True)
    rows = rows[counts[inverse] > 1]
    distinct, labels = np.unique(y[rows], return_inverse=True)
    tokens = [
        _tokenize_cells(column.take(rows), decimal_mark)
        for _, column in zip(range(_MAX_COLUMNS), columns, strict=False)
    ]
    if len(distinct) < 3 or not tokens:
        return None
    from scipy.sparse import hstack

    matrix = hstack(tokens, format="csr")
    neighbors, overall, correlation = _compare_target_values(matrix, labels)
    null_statistics = np.array([_compare_target_values(matrix, rng.permutation(labels)) for _ in range(_PERMUTATIONS)])
    min_neighbors, min_overall, _ = _MIN_Z_SCORE * null_statistics.std(axis=0) + 1e-9
    if overall < min_overall:
        return None
    if neighbors < _MIN_NEIGHBOR_DISTANCE * overall or correlation > _MAX_ORDER_CORRELATION:
        return "ordered"
    return "unordered" if neighbors > min_neighbors else None


def _tokenize_cells(cells: pa.Array, decimal_mark: DecimalMark) -> Any:
    """Return a sparse indicator matrix of the tokens in `cells`, of shape [rows, tokens]."""
    from scipy.sparse import csr_array

    is_string = pa.types.is_string(cells.type)
    cells = pc.utf8_slice_codeunits(cells, 0, _MAX_CHARACTERS) if is_string else cells
    numbers = parse_numbers("", cells, decimal_mark)[0]
    rows = np.flatnonzero(~np.isnan(numbers))
    if 2 * len(rows) > len(cells) - cells.null_count:
        values = numbers[rows]
        if (np.diff(values) > 0).all():  # a row number, which correlates with the target if the table is sorted by it
            return csr_array((len(cells), 0))
        edges = np.quantile(values, _BIN_EDGES)
        codes = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
    else:
        words = pc.split_pattern_regex(convert_to_text(cells), r"\s+")
        rows, codes = pc.list_parent_indices(words).to_numpy(), words.flatten().dictionary_encode().indices.to_numpy()
    counts = np.bincount(codes, minlength=1)
    matrix = csr_array((np.ones(len(rows)), (rows, codes)), shape=(len(cells), len(counts))).sign()
    return matrix[:, np.argsort(-counts, kind="stable")[: min(_MAX_TOKENS, (counts > 1).sum())]]


def _compare_target_values(matrix: Any, labels: NDArray[np.intp]) -> tuple[float, float, float]:
    """Return three statistics of the token frequencies in `matrix`, grouped by `labels`.

    They are the mean squared distance between neighboring target values, the same between any two, and the correlation
    of their similarity with their closeness in rank. The distances are unbiased: their expectation is 0 without signal.
    """
    from scipy.sparse import csr_array

    counts = np.bincount(labels).astype(float)
    sums = csr_array((np.ones(len(labels)), (labels, np.arange(len(labels))))) @ matrix
    products = (sums @ sums.T).toarray() - np.diag(sums.sum(axis=1))
    similarity = products / (np.outer(counts, counts) - np.diag(counts))
    distance = np.add.outer(similarity.diagonal(), similarity.diagonal()) - 2 * similarity
    weights = np.minimum.outer(counts, counts) * (1 - np.eye(len(counts)))
    row_means = np.average(similarity, axis=1, weights=weights)
    centered = similarity - np.add.outer(row_means, row_means)
    ranks = np.arange(len(counts))
    closeness = -np.abs(np.subtract.outer(ranks, ranks))
    covariance = np.cov(centered.ravel(), closeness.ravel(), aweights=weights.ravel())
    return (
        float(np.average(distance.diagonal(1), weights=weights.diagonal(1))),
        float(np.average(distance, weights=weights)),
        float(covariance[0, 1] / (np.sqrt(covariance.diagonal().prod()) + 1e-12)),
    )
