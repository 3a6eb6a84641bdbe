"""The common description of built-in metrics and a user's metric."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from tune_titanic.utils.arrays import Labels


@dataclass(frozen=True)
class MetricDefinition:
    label: str
    compute: Callable[[Any, NDArray[Any], Labels], float] | None
    """Called as `compute(task, predictions, labels)`. None for a user's metric whose code is not trusted."""
    higher_is_better: bool = False
    min_value: float = 0.0
    max_value: float = math.inf
    input_kind: Literal["answers", "probabilities"] = "answers"
    """Whether `compute` takes decoded predictions (class indices or values) or class probabilities."""

    @property
    def sign(self) -> int:
        """The factor that makes lower better."""
        return -1 if self.higher_is_better else 1
