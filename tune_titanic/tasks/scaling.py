"""The scales on which a numeric target is learned."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from tune_titanic.tasks.links import NumericLink
from tune_titanic.utils.arrays import Doubles

_FIT_ROWS = 100_000
_OUTLIER_Z_SCORE = 6.0
"""Values this many robust deviations from the median, after compression, are outliers."""
_MIN_TAIL_ROWS = 3
_MAX_MEAN_SHIFT = 0.02
"""In robust standard deviations."""
_MIN_BOUND_FRACTION = 0.01
_ASINH_SCALE_COUNT = 12


class TargetStatistics(BaseModel):
    """The location and scale of the target `y`, and of its compressed form `asinh(y / asinh_scale)`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    center: float
    unit: float = Field(gt=0)
    compressed_center: float
    compressed_unit: float = Field(gt=0)
    outlier: float = Field(gt=0)
    compressed_outlier: float = Field(gt=0)
    """The error, in each form's own unit, beyond which the squared loss grows logarithmically."""


class TargetScaling(TargetStatistics):
    """The standard form of a value `y` is `(y - center) / unit`. The inherited statistics are robust to outliers."""

    asinh_scale: float = Field(gt=0)
    """The compressed form is nearly linear below this magnitude, and logarithmic above it."""
    low: float
    high: float
    """The bounds of a prediction."""
    with_tails: TargetStatistics | None = None
    """Statistics that include rare large values. None in formats 1 and 2."""

    @property
    def outlier_error_threshold(self) -> float:
        """The error, in standard units, that only an isolated extreme value can cause."""
        statistics = self.with_tails or self
        return statistics.outlier * statistics.unit / self.unit

    def to_standard(self, y: Doubles) -> Doubles:
        return (y - self.center) / self.unit

    def from_standard(self, standard: Any) -> Any:
        """Convert the float64 values `standard` to the target's units, in NumPy or torch."""
        return (self.center + self.unit * standard).clip(self.low, self.high)

    def create_link(self, *, compressed: bool, robust: bool) -> NumericLink:
        statistics = self if robust else self.with_tails or self
        low, high = self.to_standard(np.array([self.low, self.high])).clip(-1e15, 1e15)
        return NumericLink(
            center=self.center,
            unit=self.unit,
            low=low,
            high=high,
            outlier=statistics.compressed_outlier if compressed else statistics.outlier,
            rate=statistics.compressed_unit if compressed else None,
            shift=statistics.compressed_center if compressed else 0.0,
            output_scale=(self.asinh_scale if compressed else statistics.unit) / self.unit,
            offset=((0.0 if compressed else statistics.center) - self.center) / self.unit,
        )


def fit_scaling(y: Doubles, asinh_scale: float | None = None) -> TargetScaling:
    """Fit the scales of `y`, which must have at least two distinct values. `asinh_scale` is fitted if None."""
    distinct, counts = np.unique(y, return_counts=True)
    # Exclude a majority value, such as a claim of 0: it carries no information about the spread of the others.
    sample = y[y != distinct[counts.argmax()]] if counts.max() > len(y) / 2 else y
    sample = np.sort(sample)[:: len(sample) // _FIT_ROWS + 1]
    asinh_scale = asinh_scale or _fit_asinh_scale(sample)
    compressed = np.arcsinh(y / asinh_scale)
    lower_decile, median, upper_decile = np.arcsinh(np.quantile(sample, [0.1, 0.5, 0.9]) / asinh_scale)
    radius = max(_OUTLIER_Z_SCORE * (upper_decile - lower_decile) / 2.56, 2 * abs(median - np.median(compressed)))
    if not np.ptp(y[np.abs(compressed - median) <= radius]):
        radius = 2 * np.ptp(compressed)
    robust = _compute_statistics(y, asinh_scale, median, radius)

    # Include magnitudes that `_MIN_TAIL_ROWS` rows reach, and single rows that barely shift the mean.
    typical = asinh_scale * np.sinh(median)
    deviations = np.sort(np.abs(y - typical))
    max_deviation = max(
        3 * deviations[-_MIN_TAIL_ROWS:][0], robust.unit * max(_MAX_MEAN_SHIFT * len(y), robust.outlier)
    )
    tail_radius = np.abs(np.arcsinh((typical + np.array([-1, 1]) * max_deviation) / asinh_scale) - median).max()
    with_tails = _compute_statistics(y, asinh_scale, median, max(radius, tail_radius), max_deviation)
    low, high = _compute_clipping_bounds(distinct, counts)
    return TargetScaling(**dict(robust), asinh_scale=asinh_scale, low=low, high=high, with_tails=with_tails)


def _compute_statistics(
    y: Doubles, asinh_scale: float, median: float, radius: float, max_deviation: float | None = None
) -> TargetStatistics:
    """Describe the values within `max_deviation` of the median, or else within `radius` on the compressed scale."""
    compressed, typical = np.arcsinh(y / asinh_scale), asinh_scale * np.sinh(median)
    if max_deviation is None:
        included = np.abs(compressed - median) <= radius
        max_deviation = np.abs(
            asinh_scale * np.sinh(np.clip([median - radius, median + radius], -300, 300)) - typical
        ).max()
    else:
        included = np.abs(y - typical) <= max_deviation
    unit, compressed_unit = _compute_standard_deviation(y[included]), _compute_standard_deviation(compressed[included])
    return TargetStatistics(
        center=y[included].mean(),
        unit=unit,
        compressed_center=compressed[included].mean(),
        compressed_unit=compressed_unit,
        outlier=min(max_deviation / unit, 1e6),
        compressed_outlier=radius / compressed_unit,
    )


def _compute_standard_deviation(values: Doubles) -> float:
    """Return the standard deviation of `values`, normalising first so that squares cannot overflow or underflow."""
    return float((values / np.ptp(values)).std() * np.ptp(values))


def _fit_asinh_scale(sample: Doubles) -> float:
    """Return the asinh scale under which the central 90% of `sample` is closest to a normal distribution."""
    magnitudes = np.abs(sample[sample != 0]) if sample.any() else np.ones(1)
    scales = np.geomspace(4 * np.quantile(magnitudes, 0.9), np.quantile(magnitudes, 0.1) / 2, _ASINH_SCALE_COUNT)
    quantiles, normal = np.quantile(sample, [0.05, 0.25, 0.5, 0.75, 0.95]), np.array([-1.645, -0.674, 0, 0.674, 1.645])
    if not np.ptp(quantiles):
        return float(scales[0])
    correlations = np.array([np.corrcoef(np.arcsinh(quantiles / asinh_scale), normal)[0, 1] for asinh_scale in scales])
    return float(scales[np.argmax(correlations >= correlations.max() - 5e-4)])


def _compute_clipping_bounds(distinct: Doubles, counts: NDArray[np.integer]) -> tuple[float, float]:
    """Return the clipping bounds `(low, high)` of predictions.

    A bound is the observed extreme if over 1% of rows equal it, and otherwise one range of the data beyond it. If all
    values have the same sign, the bounds do not cross zero.
    """
    is_bound = counts[[0, -1]] > max(2, _MIN_BOUND_FRACTION * counts.sum())
    low, high = distinct[[0, -1]] + np.where(is_bound, 0, np.array([-1, 1]) * np.ptp(distinct))
    return max(low, 0.0) if distinct[0] >= 0 else low, min(high, 0.0) if distinct[-1] <= 0 else high
