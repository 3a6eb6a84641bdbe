"""Prediction intervals for a numeric target, by conformal prediction within bins of the predicted value.

A row's spread is a weighted sum of a constant, the models' expected error, and the members' disagreement. Its
bounds are the prediction plus the spread times two quantiles of the normalised residuals of the validation rows in
its bin.
"""

from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

Array = NDArray[np.floating]

_TAIL_QUANTILE_LEVELS = np.r_[np.geomspace(1e-6, 0.002, 14), 0.0035, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.0375]
_QUANTILE_LEVELS = np.r_[_TAIL_QUANTILE_LEVELS, np.linspace(0.05, 0.95, 37), 1 - _TAIL_QUANTILE_LEVELS[::-1]].round(9)
_MAX_FIT_ROWS = 5_000
_CONSTANT_WEIGHTS = (1.0, 0.5, 0.2, 0.05)
_DISAGREEMENT_WEIGHTS = (0.0, 0.25)
"""Small, because members disagree less on new rows, where each is a mean over its folds."""
_ROWS_PER_BIN, _MAX_BINS = 120, 10
_MAX_MISSED_TAIL = 0.75
_MIN_SEGMENT_ROWS, _MAX_SEGMENT_EDGES = 20, 5


class IntervalCalibration(BaseModel):
    """Quantiles of `residual / spread` for each bin of the predicted value. All values are in standard units."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    spread_weights: tuple[float, float, float]
    bin_edges: tuple[float, ...] = ()
    levels: tuple[float, ...] = Field(min_length=2)
    quantiles: tuple[tuple[float, ...], ...]
    """[bins, levels]"""
    bound_fractions: tuple[tuple[float, float], ...] = ((0.0, 0.0),)
    """For each bin, the fractions of labels that equal the target's lower and upper bound, such as claims of 0."""
    row_count: int | None = None
    """The number of validation rows. Format 2 did not store it."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        bin_count = len(self.bin_edges) + 1
        if np.shape(self.quantiles) != (bin_count, len(self.levels)) or len(self.bound_fractions) != bin_count:
            raise ValueError(f"the intervals' calibration does not have {bin_count} bins of {len(self.levels)} levels")
        return self

    def scale_width(self, factor: float) -> Self:
        return self.model_copy(update={"spread_weights": tuple(factor * weight for weight in self.spread_weights)})

    def predict_residual_quantiles(self, predictions: Array, levels: Array) -> NDArray[np.float64]:
        """Return [rows, levels]. `levels` may differ by bin, as [bins, levels]."""
        levels = np.broadcast_to(levels, (len(self.quantiles), levels.shape[-1]))
        by_bin = np.array(
            [np.interp(bin_levels, self.levels, row) for bin_levels, row in zip(levels, self.quantiles, strict=True)]
        )
        id_factors = predictions[:, 3:].prod(axis=1)  # Known ids add a fourth column.
        spreads = np.array(self.spread_weights) @ _compute_spread_terms(predictions) * id_factors
        return by_bin[self._find_bins(predictions)] * spreads[:, None]

    def compute_margins(self, predictions: Array, coverage: float) -> NDArray[np.float64]:
        """Return [rows, 2]: the offsets from each prediction to its bounds, which always lie on either side of it.

        Labels at one of the target's own bounds are all covered or all missed. If they fill most of a tail, the offset
        is infinite, which stands for that bound, and the other tail gets all the misses.
        """
        fractions, tail = np.array(self.bound_fractions), (1 - coverage) / 2
        is_larger = np.arange(2) == fractions.argmax(axis=1)[:, None]
        is_one_sided = fractions.max(axis=1, keepdims=True) > _MAX_MISSED_TAIL * tail
        tails = np.where(is_one_sided & ~is_larger, 2 * tail, tail)
        distances = np.abs(self.predict_residual_quantiles(predictions, np.abs([0, 1] - tails)))
        distances[(fractions > _MAX_MISSED_TAIL * tails)[self._find_bins(predictions)]] = np.inf
        return distances * [-1, 1]

    def _find_bins(self, predictions: Array) -> NDArray[np.intp]:
        return np.searchsorted(self.bin_edges, predictions[:, 0])


def fit_intervals(
    predictions: Array, residuals: Array, row_weights: Array, at_bounds: NDArray[np.bool_]
) -> IntervalCalibration:
    """Calibrate intervals on `residuals` (labels minus `predictions`).

    `at_bounds` [rows, 2] marks the labels that equal the target's lower and upper bound.
    """
    values, terms = predictions[:, 0].astype(float), _compute_spread_terms(predictions)
    edges = _choose_bin_edges(np.sort(values))
    bins = np.searchsorted(edges, values)
    rows_by_bin = [np.flatnonzero(bins == index) for index in range(len(edges) + 1)]
    samples = [rows[:: len(values) // _MAX_FIT_ROWS + 1] for rows in rows_by_bin]
    spread_weights = min(
        _list_spread_weights(terms, residuals),
        key=lambda weights: sum(
            len(rows) * _compute_log_interval_score(weights @ terms[:, rows], residuals[rows], row_weights[rows])
            for rows in samples
        ),
    )
    normalised = residuals / (spread_weights @ terms)
    return IntervalCalibration(
        spread_weights=tuple(spread_weights),
        bin_edges=tuple(edges),
        levels=tuple(_QUANTILE_LEVELS),
        quantiles=tuple(tuple(_fit_bin(normalised[rows], row_weights[rows])) for rows in rows_by_bin),
        bound_fractions=tuple(tuple(np.average(at_bounds[rows], 0, row_weights[rows])) for rows in rows_by_bin),
        row_count=len(values),
    )


def _fit_bin(residuals: Array, row_weights: Array) -> Array:
    """Return quantiles that hold with and without the bin's mean residual.

    Noise in one fold's model biases the outer bins, and the served mean over the folds has less of it.
    """
    quantiles = _estimate_quantiles(residuals, row_weights, _QUANTILE_LEVELS)
    bias = np.average(residuals, weights=row_weights)
    bias = np.sign(bias) * max(abs(bias) - residuals.std() / np.sqrt(len(residuals)), 0)
    return quantiles - np.where(np.sign(_QUANTILE_LEVELS - 0.5) * bias < 0, bias, 0)


def _compute_spread_terms(predictions: Array) -> NDArray[np.float64]:
    value, expected_error, square = predictions.T[:3].astype(float)
    return np.array([np.ones(len(value)), expected_error, np.sqrt((square - value**2).clip(0))])


def _list_spread_weights(terms: Array, residuals: Array) -> list[Array]:
    means = terms.mean(axis=1)
    inverse_means = np.divide(1, means, out=np.zeros(3), where=means > 1e-3 * np.median(np.abs(residuals)))
    inverse_means[0] = 1
    return [
        inverse_means * [constant, (1 - constant) * (1 - disagreement), (1 - constant) * disagreement]
        for constant, disagreement in product(_CONSTANT_WEIGHTS, _DISAGREEMENT_WEIGHTS)
    ]


def _choose_bin_edges(sorted_values: Array) -> Array:
    """Return edges between bins of equal size, and in the wide empty ranges that separate segments of rows."""
    row_count, size, steps = len(sorted_values), _MIN_SEGMENT_ROWS, np.diff(sorted_values)
    starts = np.arange(size, row_count - size + 1)
    spans = sorted_values[size - 1 :] - sorted_values[: max(row_count - size + 1, 0)]
    starts = starts[steps[starts - 1] > np.maximum(spans[starts - size], spans[starts])]
    segment_starts = starts[np.argsort(-steps[starts - 1])[:_MAX_SEGMENT_EDGES]]
    bin_count = int(np.clip(row_count // _ROWS_PER_BIN, 1, _MAX_BINS))
    even_starts = np.searchsorted(sorted_values, sorted_values[np.arange(1, bin_count) * row_count // bin_count])
    accepted = [0, row_count]
    for start in (*segment_starts, *even_starts):
        if np.abs(np.subtract(accepted, start)).min() >= size:
            accepted.append(start)
    starts = np.array(sorted(accepted[2:]), int)
    return (sorted_values[starts - 1] + sorted_values[starts]) / 2


def _compute_log_interval_score(spreads: Array, residuals: Array, row_weights: Array) -> float:
    """Return the log of the mean 90% interval score: the width plus 20 times the distance of a miss."""
    low, high = np.outer(_estimate_quantiles(residuals / spreads, row_weights, np.array([0.05, 0.95])), spreads)
    scores = high - low + 20 * np.abs(residuals - residuals.clip(low, high))
    return float(np.log(np.average(scores, weights=row_weights) + 1e-30))


def _estimate_quantiles(values: Array, row_weights: Array, levels: Array) -> Array:
    """Return weighted quantiles of `values` at `levels`.

    The k-th of n values has the level k / (n + 1). Beyond the extreme values, both tails are exponential.
    """
    order = np.argsort(values)
    values, weights, mean_weight = values[order], row_weights[order], row_weights.mean()
    observed = (weights.cumsum() - weights / 2 + mean_weight / 2) / (weights.sum() + mean_weight)
    tail_size = min(int(np.sqrt(len(values))) + 1, len(values) - 1)
    lower_scale = values[tail_size] - values[: max(tail_size, 1)].mean()
    upper_scale = values[-max(tail_size, 1) :].mean() - values[-tail_size - 1]
    below = lower_scale * np.log(observed[0] / levels).clip(0)
    above = upper_scale * np.log((1 - observed[-1]) / (1 - levels)).clip(0)
    return np.interp(levels, observed, values) - below + above
