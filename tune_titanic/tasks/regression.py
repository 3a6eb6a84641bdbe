"""The regression task. A prediction is the three columns of `NumericLink.to_predictions`, in standard units."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tune_titanic.metrics.definition import MetricDefinition
from tune_titanic.tasks import intervals
from tune_titanic.tasks.decision_search import fit_output_adjustment
from tune_titanic.tasks.links import Link, NumericLink, OutputCorrection, TargetScale
from tune_titanic.tasks.scaling import TargetScaling
from tune_titanic.tasks.task import Calibration, GainEstimator, Task
from tune_titanic.utils.arrays import Doubles, Floats, Labels

_MAX_NEWTON_STEPS = 8


def _compute_rmse(task: "Regression", values: Doubles, labels: Labels) -> float:
    unit = task.scaling.unit
    return unit * math.sqrt(labels.compute_weighted_mean(((values - labels.y) / unit) ** 2))


def _compute_mae(task: "Regression", values: Doubles, labels: Labels) -> float:
    return labels.compute_weighted_mean(np.abs(values - labels.y))


def _compute_rmsle(task: "Regression", values: Doubles, labels: Labels) -> float:
    return math.sqrt(labels.compute_weighted_mean((np.log1p(values) - np.log1p(labels.y)) ** 2))


def _compute_r2(task: "Regression", values: Doubles, labels: Labels) -> float:
    baseline_rmse = _compute_rmse(task, np.array(labels.compute_weighted_mean(labels.y)), labels)
    return 1 - (_compute_rmse(task, values, labels) / baseline_rmse) ** 2 if baseline_rmse else 0.0


@dataclass(frozen=True, kw_only=True)
class Regression(Task):
    name = "regression"
    metrics: ClassVar = {
        "rmse": MetricDefinition("RMSE", _compute_rmse),
        "mae": MetricDefinition("MAE", _compute_mae),
        "rmsle": MetricDefinition("RMSLE", _compute_rmsle),
        "r2": MetricDefinition("R²", _compute_r2, higher_is_better=True, min_value=-math.inf, max_value=1.0),
    }
    default_score_names = ("rmse", "mae", "r2")
    trial_score_names = ("error", "rmse")
    rules = ("greedy",)
    baseline_name = "Always the mean"
    output_count = 2
    width = 3

    scaling: TargetScaling

    @property
    def _loss_metric(self) -> str:
        """The metric that is minimised. R² is highest where RMSE is lowest."""
        return self.metric if self.metric in ("mae", "rmsle") else "rmse"

    @property
    def losses(self) -> tuple[str, ...]:
        return (
            ("absolute-error", "squared-error") if self._loss_metric == "mae" else ("squared-error", "absolute-error")
        )

    @property
    def loss_label(self) -> str:
        return self.metrics[self._loss_metric].label

    @property
    def error_label(self) -> str:
        return "1 - R²" if self.metric == "r2" else self.loss_label

    def create_link(self, scale: TargetScale) -> Link:
        compressed = scale != "plain" or self._loss_metric == "rmsle"
        return self.scaling.create_link(compressed=compressed, robust=scale == "robust" or self._loss_metric != "rmse")

    def are_labels_valid(self, y: NDArray[Any]) -> bool:
        return bool(y.dtype.kind == "f" and np.isfinite(y).all() and (self._loss_metric != "rmsle" or y.min() >= 0))

    def compute_strata(self, y: NDArray[Any], bin_count: int) -> NDArray[np.integer]:
        edges = np.quantile(y, np.arange(1, bin_count) / bin_count)
        return np.unique(np.searchsorted(edges, y), return_inverse=True)[1]

    def sum_targets_by_category(self, keys: NDArray[np.integer], key_count: int, labels: Labels) -> Doubles:
        """Split each row between a high and a low pseudo-class, so that the former's rate encodes the mean target."""
        high = (0.5 + self.create_link("compressed").encode_targets(labels.y) / 5).clip(0, 1)
        return np.array(
            [np.bincount(keys, labels.row_weights * fraction, key_count) for fraction in (high, 1 - high)], float
        ).T

    def compute_loss(self, predictions: Floats, labels: Labels) -> float:
        """Return the loss metric. For RMSE, errors beyond `outlier_error_threshold` count logarithmically."""
        if self._loss_metric != "rmse":
            return self.compute_score(self._loss_metric, predictions, labels, Calibration())
        squares, max_square = (
            (predictions[:, 0] - self.scaling.to_standard(labels.y)) ** 2,
            self.scaling.outlier_error_threshold**2,
        )
        if (is_outlier := squares > max_square).any():
            squares[is_outlier] = max_square * (1 + np.log(squares[is_outlier] / max_square))
        return self.scaling.unit * math.sqrt(labels.compute_weighted_mean(squares))

    def compute_trial_scores(self, predictions: Floats, labels: Labels) -> dict[str, float]:
        metric_value = self.compute_score(self.metric or "rmse", predictions, labels, Calibration())
        rmse = self.compute_score("rmse", predictions, labels, Calibration())
        return {"error": 1 - metric_value if self.metric == "r2" else metric_value, "rmse": rmse}

    def fit_correction(self, outputs: Floats, link: Link, labels: Labels) -> OutputCorrection:
        """For RMSE, find the shift of `outputs` at which the predictions sum to the labels' total."""
        assert isinstance(link, NumericLink)
        z, shift = outputs[:, 0].astype(float), 0.0
        for _ in range(_MAX_NEWTON_STEPS if self._loss_metric == "rmse" else 0):
            values = link.to_standard_units(z + shift)
            slope = labels.compute_weighted_mean(link.to_standard_units(z + shift + 0.01) - values) / 0.01
            step = float(
                np.clip(labels.compute_weighted_mean(self._compute_residuals(values, labels)) / max(slope, 1e-9), -1, 1)
            )
            shift -= step
            if abs(step) < 0.003:
                break
        return OutputCorrection(1.0, np.array([shift, 0], np.float32))

    def _compute_residuals(self, values: NDArray[np.floating], labels: Labels) -> Doubles:
        """Return `values` minus the labels, in standard units and clipped to `outlier_error_threshold`."""
        limit = self.scaling.outlier_error_threshold
        return (values - self.scaling.to_standard(labels.y)).clip(-limit, limit)

    def create_gain_estimator(self, candidates: Floats, labels: Labels) -> GainEstimator:
        """Return an estimator that uses the blend's squared error with each candidate added, on the loss metric's
        scale.
        """
        if self._loss_metric == "rmsle":
            residuals = np.log1p(self._to_target_units(candidates[..., 0])) - np.log1p(labels.y)
        else:
            residuals = self._compute_residuals(candidates[..., 0], labels)
        row_weights = labels.row_weights
        if self._loss_metric == "mae":
            row_weights = row_weights / (np.abs(residuals).mean(axis=0) + 1e-6)
        residuals *= np.sqrt(row_weights)
        products = (residuals @ residuals.T).astype(float)
        return lambda counts, *_: -2 * products @ counts - products.diagonal()

    def find_complete_candidates(self, candidates: Floats) -> NDArray[np.bool_]:
        """Return the mask of `candidates` that estimate each row's error, which intervals need and trees do not."""
        return np.count_nonzero(candidates[..., 1], axis=1) > 0

    def fit_calibration(self, predictions: Floats, labels: Labels, inverse_temperature: float) -> Calibration:
        residuals = self.scaling.to_standard(labels.y) - predictions[:, 0]
        at_bounds = labels.y[:, None] == [self.scaling.low, self.scaling.high]
        fitted = intervals.fit_intervals(predictions, residuals, labels.row_weights, at_bounds)
        return self.fit_decision_rule(predictions, labels).model_copy(update={"intervals": fitted})

    def fit_decision_rule(self, predictions: Floats, labels: Labels) -> Calibration:
        if not self.follows_user_metric:
            return Calibration()
        objective = partial(self.compute_objective, predictions, labels)
        return fit_output_adjustment(objective, self._to_target_units(predictions[:, 0]), labels.y)

    def check_calibration(self, calibration: Calibration) -> None:
        if calibration.intervals is None:
            raise ValueError("the intervals' calibration is incomplete")

    def _to_target_units(self, standard: NDArray[np.floating]) -> Doubles:
        return self.scaling.from_standard(standard.astype(float))

    def decode_predictions(self, predictions: NDArray[np.floating], calibration: Calibration) -> NDArray[Any]:
        return self.adjust_values(self._to_target_units(predictions[:, 0]), calibration)

    def adjust_values(self, values: Any, calibration: Calibration) -> Any:
        """Apply the output scale and shift, in NumPy or torch."""
        return (values * calibration.output_scale + calibration.output_shift).clip(self.scaling.low, self.scaling.high)

    def compute_interval_bounds(
        self, predictions: NDArray[np.floating], calibration: Calibration, coverage: float
    ) -> Doubles:
        """Return bounds [rows, 2] that contain the fraction `coverage` of the true values."""
        assert calibration.intervals
        low, high = self._to_target_units(
            predictions[:, :1] + calibration.intervals.compute_margins(predictions, coverage)
        ).T
        point_predictions = self.decode_predictions(predictions, calibration)
        return np.column_stack([np.minimum(low, point_predictions), np.maximum(high, point_predictions)])

    def compute_expected_labels(
        self, predictions: Floats, calibration: Calibration
    ) -> tuple[NDArray[np.integer], Labels]:
        """Return evenly spaced quantiles of each row's label, centred on the prediction."""
        assert calibration.intervals
        margins = calibration.intervals.predict_residual_quantiles(predictions, np.arange(0.01, 1, 0.02))
        y = self._to_target_units(predictions[:, :1] + margins - margins.mean(axis=1, keepdims=True))
        return np.arange(len(y)).repeat(y.shape[1]), Labels.create_unweighted(y.ravel())

    def compute_row_losses(self, predictions: NDArray[np.floating], y: NDArray[Any]) -> Doubles:
        return self.compute_residual_terms(predictions, y)[:, 0] ** 2

    def compute_residual_terms(self, predictions: NDArray[np.floating], y: NDArray[Any]) -> Doubles:
        """Return the residual, and a count of 1."""
        return np.column_stack(
            [-self._compute_residuals(predictions[:, 0], Labels.create_unweighted(y)), np.ones(len(y))]
        )

    def estimate_offsets(self, totals: Doubles, prior_weight: float) -> Doubles:
        return totals[:, :1] / (totals[:, 1:] + prior_weight)

    def add_offsets(self, predictions: NDArray[np.floating], offsets: Any) -> Any:
        value, expected_error, square = np.hsplit(predictions, 3)
        shifted = value + offsets
        return np.hstack([shifted, expected_error, square - value**2 + shifted**2])

    def predict_baseline(self, labels: Labels) -> Floats:
        mean = labels.compute_weighted_mean(self.scaling.to_standard(labels.y))
        return np.tile(np.array([mean, 0, mean**2], np.float32), (len(labels), 1))
