"""The time limit of a trial, and the measured throughput of the workers."""

import math

from tune_titanic.learners.base import Device

_MIN_TRIALS_PER_WORKER = 6
"""The time limit of a trial is the search's time budget divided by this."""
_UNTIMED_BUDGET_SECONDS = 900.0
_MIN_TRIAL_SECONDS = 0.3
_PRIOR_OPERATIONS_PER_SECOND = 4.5e10
"""Operations per second of one CPU worker, until trials have been timed. A GPU is timed before it gets any."""


class ThroughputEstimator:
    def __init__(self, seconds: float) -> None:
        self.is_timed = math.isfinite(seconds)
        self._max_trial_seconds = (seconds if self.is_timed else _UNTIMED_BUDGET_SECONDS) / _MIN_TRIALS_PER_WORKER
        self._measurements: dict[Device, tuple[float, float]] = {"cpu": (0, 0), "gpu": (0, 0)}

    def record_timing(self, device: Device, operations: float, seconds: float) -> None:
        """Update the moving average. An untimed search ignores CPU timings, so that it is reproducible."""
        if self.is_timed or device == "gpu":
            total_operations, total_seconds = self._measurements[device]
            self._measurements[device] = (0.8 * total_operations + operations, 0.8 * total_seconds + seconds)

    def estimate_throughput(self, device: Device) -> float:
        operations, total_seconds = self._measurements[device]
        return (
            operations / total_seconds
            if device == "gpu"
            else (operations + 0.1 * _PRIOR_OPERATIONS_PER_SECOND) / (total_seconds + 0.1)
        )

    def compute_trial_time_limit(self, remaining_seconds: float) -> float:
        return max(_MIN_TRIAL_SECONDS, min(self._max_trial_seconds, 0.85 * remaining_seconds))
