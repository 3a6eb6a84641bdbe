"""Derivative-free fitting of a decision rule (class weights, or an output shift or scale) to a metric."""

from collections.abc import Callable

import numpy as np

from tune_titanic.tasks.task import Calibration
from tune_titanic.utils.arrays import Doubles

Objective = Callable[[Calibration], float]
"""Lower is better."""

_LOG_WEIGHTS = (0.0, -0.7, 0.7, -1.6, 1.6, -3.0, 3.0)
_MAX_SEARCHED_CLASSES = 10
_QUANTILE_LEVELS = (0.002, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 0.998)
_REFINEMENT_ROUNDS = 3


def _minimize_on_grid(function: Callable[[float], float], grid: Doubles) -> tuple[float, float]:
    """Return the best argument and its value, after bisecting around the best of `grid`. Ties go towards 0."""
    values = {point: function(point) for point in {0.0, *grid.tolist()}}
    for round_index in range(_REFINEMENT_ROUNDS + 1):
        points = sorted(values)
        best = min(points, key=lambda point: (values[point], abs(point)))
        if round_index < _REFINEMENT_ROUNDS:
            index = points.index(best)
            midpoints = {(best + point) / 2 for point in points[max(index - 1, 0) : index + 2]} - {best}
            values |= {point: function(point) for point in midpoints}
    return best, values[best]


def fit_output_adjustment(objective: Objective, values: Doubles, y: Doubles) -> Calibration:
    """Return the better of a shift of `values` and, where they are mostly positive, a factor on them."""
    shift, loss = _minimize_on_grid(
        lambda shift: objective(Calibration(output_shift=shift)), np.quantile(y - values, _QUANTILE_LEVELS)
    )
    if (is_positive := (values > 0) & (y > 0)).mean() > 0.5:
        grid = np.quantile(np.log(y[is_positive] / values[is_positive]), _QUANTILE_LEVELS)
        log_scale, scaled_loss = _minimize_on_grid(lambda log: objective(Calibration(output_scale=np.exp(log))), grid)
        if scaled_loss < loss:
            return Calibration(output_scale=np.exp(log_scale))
    return Calibration(output_shift=shift)


def fit_decision_weights(objective: Objective, class_fractions: Doubles) -> Doubles:
    """Return a factor for each class's probability. For two classes, that is a threshold."""

    def evaluate_weights(weights: Doubles) -> float:
        return objective(Calibration(decision_weights=tuple(weights)))

    if len(class_fractions) == 2:
        log_odds, _ = _minimize_on_grid(lambda log: evaluate_weights(np.exp([0, log])), np.linspace(-6, 6, 13))
        return np.exp([0, log_odds])
    weights = min((class_fractions**-exponent for exponent in (0, 0.5, 1)), key=evaluate_weights)
    for is_class in np.eye(len(weights)) if len(weights) <= _MAX_SEARCHED_CLASSES else ():
        weights = min([weights * np.exp(log * is_class) for log in _LOG_WEIGHTS], key=evaluate_weights)
    return weights
