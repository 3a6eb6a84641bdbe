"""The `Task` interface, and the calibration that a task fits for an ensemble."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from tune_titanic.metrics.definition import MetricDefinition
from tune_titanic.tasks.intervals import IntervalCalibration
from tune_titanic.tasks.links import Link, OutputCorrection, TargetScale
from tune_titanic.utils.arrays import Doubles, Floats, Labels

TaskName = Literal["classification", "regression"]
GainEstimator = Callable[[Doubles, Floats, Floats], NDArray[np.floating]]
"""Maps the candidates' counts in a blend, its mean and its temperature-scaled mean to each candidate's gain."""


class Calibration(BaseModel):
    """The parameters, fitted on validation rows, that convert the members' mean into labels, values and intervals."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    inverse_temperature: float = 1.0
    """The exponent on class probabilities, before they are normalised again."""
    decision_weights: tuple[float, ...] = ()
    """The predicted class is the one with the largest product of probability and weight."""
    output_scale: float = 1.0
    output_shift: float = 0.0
    """For a user's metric, the point prediction is `value * output_scale + output_shift`."""
    intervals: IntervalCalibration | None = None
    """Only for a numeric target."""


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """Classification or regression.

    Predictions are [rows, width] arrays that can be averaged. Decoding gives one class index or number per row.
    """

    name: ClassVar[TaskName]
    metrics: ClassVar[dict[str, MetricDefinition]]
    default_score_names: ClassVar[tuple[str, ...]]
    """The metrics that are reported in addition to the chosen one."""
    trial_score_names: ClassVar[tuple[str, ...]]
    """The keys of `compute_trial_scores`."""
    rules: ClassVar[tuple[str, ...]]
    """The ensemble methods that the task supports."""
    baseline_name: ClassVar[str]
    max_error: ClassVar[float] = math.inf

    metric: str | None = None
    """The name of the built-in metric that the user chose, if any."""
    user_metric: MetricDefinition | None = None

    @property
    def metric_name(self) -> str | None:
        """The name of the chosen metric, built-in or the user's."""
        return self.user_metric.label if self.user_metric else self.metric

    @property
    def follows_user_metric(self) -> bool:
        return self.user_metric is not None and self.user_metric.compute is not None

    @property
    def objective_label(self) -> str:
        """The display name of the objective that ranks trials."""
        return (
            f"{'-' * self.user_metric.higher_is_better}{self.user_metric.label}"
            if self.user_metric
            else self.loss_label
        )

    def get_metric(self, name: str) -> MetricDefinition:
        return self.user_metric if self.user_metric and name == self.user_metric.label else self.metrics[name]

    def compute_objective(self, predictions: Floats, labels: Labels, calibration: Calibration) -> float:
        """Return the user's metric, with the sign that makes lower better."""
        assert self.user_metric
        return self.user_metric.sign * self.compute_score(self.user_metric.label, predictions, labels, calibration)

    def score_objective(self, predictions: Floats, labels: Labels) -> dict[str, float]:
        """Return a trial's chosen metric under its name. A user's metric is also the `objective` that ranks trials."""
        if (name := self.metric_name) is None or (self.user_metric and not self.follows_user_metric):
            return {}
        value = self.compute_score(name, predictions, labels, self.fit_decision_rule(predictions, labels))
        return {name: value} | ({"objective": self.user_metric.sign * value} if self.user_metric else {})

    @property
    @abstractmethod
    def output_count(self) -> int:
        """The number of outputs of a model."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of columns of a prediction."""

    @property
    @abstractmethod
    def losses(self) -> tuple[str, ...]:
        """The names of the training losses that an MLP supports, with the default first."""

    @property
    @abstractmethod
    def loss_label(self) -> str:
        """The display name of the value of `compute_loss`."""

    @property
    @abstractmethod
    def error_label(self) -> str:
        """The display name of the trial score `error`."""

    @property
    def supports_threshold(self) -> bool:
        return False

    @property
    def trial_labels(self) -> dict[str, str]:
        """Column headings for the scores of `compute_trial_scores`, without duplicates."""
        labels = {name: self.metrics[name].label for name in self.trial_score_names if name != "error"}
        labels = labels if self.error_label in labels.values() else {"error": self.error_label} | labels
        return labels | ({self.user_metric.label: self.user_metric.label} if self.user_metric else {})

    @abstractmethod
    def create_link(self, scale: TargetScale) -> Link: ...

    @abstractmethod
    def are_labels_valid(self, y: NDArray[Any]) -> bool:
        """Return whether `y` has the dtype and the range of this task's labels."""

    @abstractmethod
    def compute_strata(self, y: NDArray[Any], bin_count: int) -> NDArray[np.integer]:
        """Return a stratum for each label: its class, or one of `bin_count` quantile bins."""

    @abstractmethod
    def sum_targets_by_category(self, keys: NDArray[np.integer], key_count: int, labels: Labels) -> Doubles:
        """Return [keys, classes]: the total row weight of each class for each category in `keys`."""

    @abstractmethod
    def compute_loss(self, predictions: Floats, labels: Labels) -> float:
        """Return the smooth loss by which checkpoints, trials and blends are compared."""

    @abstractmethod
    def compute_trial_scores(self, predictions: Floats, labels: Labels) -> dict[str, float]:
        """Return the scores of the trial table. The cutoff applies to `error`."""

    @abstractmethod
    def fit_correction(self, outputs: Floats, link: Link, labels: Labels) -> OutputCorrection:
        """Return the correction of a trial's `outputs` that calibrates them on `labels`."""

    @abstractmethod
    def create_gain_estimator(self, candidates: Floats, labels: Labels) -> GainEstimator:
        """Return the gain estimator for greedy selection among `candidates` [trials, rows, width]."""

    def find_complete_candidates(self, candidates: Floats) -> NDArray[np.bool_]:
        """Return the mask of `candidates` that predict every column of the task. An ensemble should include one."""
        return np.ones(len(candidates), bool)

    def fit_inverse_temperature(self, mean: Floats, labels: Labels) -> float:
        return 1.0

    def apply_temperature_scaling(self, mean: Any, inverse_temperature: float) -> Any:
        """Return the members' `mean` scaled by `inverse_temperature`, in NumPy or torch."""
        return mean

    def fit_decision_rule(self, predictions: Floats, labels: Labels) -> Calibration:
        """Fit the part of the calibration that `decode_predictions` needs."""
        return Calibration()

    @abstractmethod
    def fit_calibration(self, predictions: Floats, labels: Labels, inverse_temperature: float) -> Calibration:
        """Fit the calibration of `predictions`, to which `inverse_temperature` has already been applied."""

    @abstractmethod
    def check_calibration(self, calibration: Calibration) -> None:
        """Raise `ValueError` if the stored `calibration` does not match this task."""

    @abstractmethod
    def decode_predictions(self, predictions: NDArray[np.floating], calibration: Calibration) -> NDArray[Any]: ...

    @abstractmethod
    def predict_baseline(self, labels: Labels) -> Floats:
        """Return the predictions of a constant model that is fitted to `labels`."""

    @abstractmethod
    def compute_expected_labels(
        self, predictions: Floats, calibration: Calibration
    ) -> tuple[NDArray[np.integer], Labels]:
        """Return repeated row indices, and labels that follow each row's predicted distribution."""

    @abstractmethod
    def compute_row_losses(self, predictions: NDArray[np.floating], y: NDArray[Any]) -> Doubles: ...

    @abstractmethod
    def compute_residual_terms(self, predictions: NDArray[np.floating], y: NDArray[Any]) -> Doubles:
        """Return each row's terms whose sums over a set of rows `estimate_offsets` needs."""

    @abstractmethod
    def estimate_offsets(self, totals: Doubles, prior_weight: float) -> Doubles:
        """Return the offset for each set of rows, shrunken as if it had `prior_weight` more rows without a residual."""

    @abstractmethod
    def add_offsets(self, predictions: NDArray[np.floating], offsets: Any) -> Any:
        """Shift `predictions` on the link's scale. `offsets` is an array, or 0."""

    def list_plausible_errors(self, predictions: Floats, labels: Labels) -> NDArray[Any]:
        """Return for each row a label that would make its prediction an error, if the task has such errors."""
        return labels.y

    def select_best_blend(self, predictions: list[Floats], labels: Labels) -> int:
        """Return the index of the best of the blends `predictions`."""
        return int(np.argmin([self.compute_loss(blend, labels) for blend in predictions]))

    def compute_score(self, name: str, predictions: Floats, labels: Labels, calibration: Calibration) -> float:
        metric = self.get_metric(name)
        assert metric.compute
        metric_input = (
            self.decode_predictions(predictions, calibration) if metric.input_kind == "answers" else predictions
        )
        return metric.compute(self, metric_input, labels)

    def compute_scores(self, predictions: Floats, labels: Labels, calibration: Calibration) -> dict[str, float]:
        names = dict.fromkeys((*self.default_score_names, *filter(None, [self.metric_name])))
        names = {name: None for name in names if self.get_metric(name).compute}
        return {name: self.compute_score(name, predictions, labels, calibration) for name in names}
