"""Statistics of a training column, with which prediction detects drift in new rows."""

import math
from collections.abc import Callable

import numpy as np
from pydantic import BaseModel, ConfigDict

from tune_titanic.schema.categories import Categories
from tune_titanic.schema.numbers import Numbers

TAIL_FRACTION = 0.01
_MAX_RARE_ROWS = 3
"""A category is learned from three rows. If it has no more, each of its rows is unseen given the other rows."""
_SAMPLE_SIZE = 20_000
_MAX_BLOCKS, _MIN_BLOCK_SIZE = 10, 10


class Magnitudes(BaseModel):
    """Ranges `(low, high)` of a column's non-zero absolute values, rounded outwards so that they hold no raw cell."""

    model_config = ConfigDict(extra="forbid")

    extremes: tuple[float, float]
    central: tuple[float, float]
    """The range without `TAIL_FRACTION` of the values at each end."""
    medians: tuple[float, float]
    """The range of the medians of consecutive blocks of rows. A trend widens it."""


class ColumnStatistics(BaseModel):
    """Reference statistics of a training column. With the defaults, no drift is detected."""

    model_config = ConfigDict(extra="forbid")

    max_missing_fraction: float = 1.0
    """An upper confidence bound on the fraction of missing values."""
    max_unseen_fraction: float = 1.0
    """An upper confidence bound on the fraction of new rows with an unseen category."""
    unseen_estimate: float | None = None
    """A point estimate of that fraction."""
    zeros_and_ones: bool | None = None
    """Whether the column's numbers were all 0 or 1, as booleans are."""
    magnitudes: Magnitudes | None = None


def compute_statistics(values: Numbers | Categories) -> ColumnStatistics:
    if not isinstance(values, Categories):
        is_missing = np.isnan(values)
        return ColumnStatistics(
            max_missing_fraction=_compute_upper_bound(int(is_missing.sum()), len(values)),
            zeros_and_ones=bool((is_missing | (values == 0) | (values == 1)).all()),
            magnitudes=compute_magnitudes(values),
        )
    counts, is_missing, row_count = values.count_rows(), values.get_missing_mask(), len(values.codes)
    rare_count = int(counts[(counts <= _MAX_RARE_ROWS) & ~is_missing].sum())
    return ColumnStatistics(
        max_missing_fraction=_compute_upper_bound(int(counts[is_missing].sum()), row_count),
        max_unseen_fraction=_compute_upper_bound(rare_count, row_count),
        unseen_estimate=round((rare_count + 0.5) / (row_count + 1), 6),
    )


def compute_magnitudes(values: Numbers) -> Magnitudes | None:
    magnitudes = np.abs(values)
    magnitudes = magnitudes[magnitudes > 0]
    if not len(magnitudes):
        return None
    sample = magnitudes[:: len(magnitudes) // _SAMPLE_SIZE + 1].clip(1e-300, 1e300)
    blocks = np.array_split(sample, min(len(sample) // _MIN_BLOCK_SIZE, _MAX_BLOCKS) or 1)
    medians = [np.partition(block, len(block) // 2)[len(block) // 2] for block in blocks]
    return Magnitudes(
        extremes=_round_outwards(magnitudes.min(), magnitudes.max()),
        central=_round_outwards(*np.quantile(sample, [TAIL_FRACTION, 1 - TAIL_FRACTION])),
        medians=_round_outwards(min(medians), max(medians)),
    )


def _round_outwards(low: float, high: float) -> tuple[float, float]:
    """Round `low` down and `high` up to powers of the square root of 2."""

    def round_magnitude(value: float, direction: Callable[[float], int]) -> float:
        return float(f"{2 ** (direction(2 * math.log2(min(max(value, 1e-300), 1e300))) / 2):.3g}")

    return round_magnitude(low, math.floor), round_magnitude(high, math.ceil)


def _compute_upper_bound(count: int, row_count: int) -> float:
    """Return the smoothed fraction `count / row_count` plus three standard errors."""
    fraction = (count + 1) / (row_count + 2)
    return min(round(fraction + 3 * (fraction * (1 - fraction) / max(row_count, 1)) ** 0.5, 4), 1.0)
