"""A user's own metric."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from tune_titanic.exceptions import UserError
from tune_titanic.metrics.definition import MetricDefinition
from tune_titanic.utils.arrays import Labels
from tune_titanic.utils.user_code import UserCode

_RESERVED_NAMES = ("error", "loss", "objective", "trial", "state", "weight", "learner", "seed", "seconds", "epochs")


@dataclass(frozen=True)
class Metric:
    """A function that scores predictions, for `search(metric=...)`.

    ```python
    def compute_cost(y_true, y_pred):
        return np.mean(np.where(y_pred < y_true, 9, 1) * np.abs(y_true - y_pred))

    tune_titanic.search("demand.csv", "units", metric=tune_titanic.Metric(compute_cost))
    ```

    Args:
        function: Is called as `function(y_true, y_pred)`, with `sample_weight` if the search has row weights. Labels
            are the table's own.
        greater_is_better: Whether to maximise the function.
        response_method: `predict` passes labels or numbers. `predict_proba` passes probabilities as scikit-learn
            does: [rows, classes] in sorted order, or for two classes those of the second.
    """

    function: Callable[..., float]
    greater_is_better: bool = False
    response_method: Literal["predict", "predict_proba"] = "predict"

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UserError(f"A metric's `function` must be callable, got {self.function!r}.")
        if self.response_method not in ("predict", "predict_proba"):
            raise UserError(f"`response_method` must be 'predict' or 'predict_proba', got {self.response_method!r}.")

    @property
    def name(self) -> str:
        """The function's name, under which its scores are reported."""
        function = self.function.func if isinstance(self.function, partial) else self.function
        name = getattr(function, "__name__", type(function).__name__)
        return "metric" if not name.isidentifier() else f"user_{name}" if name in _RESERVED_NAMES else name


def convert_scorer(scorer: Any) -> Metric:
    """Return `scorer` if it is a `Metric`, or else convert it from a scikit-learn scorer."""
    if isinstance(scorer, Metric):
        return scorer
    if not hasattr(scorer, "_score_func"):  # scikit-learn has no public way to read a scorer.
        raise UserError(
            f"`metric` must be a metric's name, a tune_titanic.Metric or a scikit-learn scorer, got {scorer!r}. "
            "Wrap a function as Metric(function, greater_is_better=...)."
        )
    methods = scorer._response_method
    reads_labels = (methods if isinstance(methods, str) else methods[0]) == "predict"
    function = partial(scorer._score_func, **scorer._kwargs)
    return Metric(function, scorer._sign > 0, "predict" if reads_labels else "predict_proba")


class StoredMetric(BaseModel):
    """The description of a user's metric in a run or bundle, which is readable without running its code."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    greater_is_better: bool
    response_method: Literal["predict", "predict_proba"]
    has_row_weights: bool

    def create_definition(self, code: UserCode | None, classes: NDArray[Any] | None) -> MetricDefinition:
        """Return the metric's definition. Without `code`, it has a name and a direction but cannot be computed."""
        return MetricDefinition(
            self.name,
            None if code is None else partial(_compute_user_metric, self, code, classes),
            higher_is_better=self.greater_is_better,
            min_value=-math.inf,
            input_kind="answers" if self.response_method == "predict" else "probabilities",
        )


def _compute_user_metric(
    stored: StoredMetric, code: UserCode, classes: NDArray[Any] | None, task: Any, y_pred: NDArray[Any], labels: Labels
) -> float:
    function, y_true, weights = code.value, labels.y, labels.row_weights
    if not stored.has_row_weights and np.ptp(weights):  # A resample's weights become repeated rows.
        counts = np.diff(np.floor(np.r_[0, weights.cumsum()] * max(1, len(weights) / weights.sum()) + 0.5)).astype(int)
        counts = weights.astype(int) if not (weights % 1).any() else counts
        y_true, y_pred = y_true.repeat(counts), y_pred.repeat(counts, axis=0)
    if classes is not None:
        y_true = classes[y_true]
        if y_pred.ndim == 1:
            y_pred = classes[y_pred]
        else:
            y_pred = y_pred / y_pred.sum(axis=1, keepdims=True, dtype=float)
            positive = getattr(function, "keywords", {}).get("pos_label", classes[-1])
            y_pred = y_pred[:, int(positive != classes[0])] if len(classes) == 2 else y_pred
    value = float(function(y_true.copy(), y_pred, **({"sample_weight": weights} if stored.has_row_weights else {})))
    if not math.isfinite(value):
        raise UserError(f"The metric {stored.name} returned {value}; it must return a finite number.")
    return value
