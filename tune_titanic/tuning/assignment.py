"""The messages between the driver and a worker."""

from dataclasses import dataclass
from typing import Any

from tune_titanic.learners.base import Device, TrialSpec
from tune_titanic.storage.records import TrialRecord
from tune_titanic.utils.arrays import Floats
from tune_titanic.utils.files import Tensors


def build_trial_spec(record: TrialRecord, curve_points: int) -> TrialSpec:
    return TrialSpec(
        record.learner, record.hyperparameters, record.seed, record.copies_per_split, record.checks, curve_points
    )


@dataclass(frozen=True, repr=False)
class WorkerInitRequest:
    """The first message to a worker, which responds once it is ready for trials."""

    device: Device
    validation_hyperparameters: list[dict[str, Any]]
    """Samples from the search space, on which a GPU is validated against the CPU."""
    is_adaptive: bool


@dataclass(frozen=True)
class WorkerInitResponse:
    name: str
    rejection_reason: str | None = None
    """Why the worker cannot run trials, or None."""
    timing: tuple[dict[str, Any], float, float] | None = None
    """A GPU's benchmark: the hyperparameters, the epochs trained and the seconds taken."""


@dataclass(frozen=True)
class Assignment:
    """The message that starts a trial on a worker."""

    number: int
    spec: TrialSpec
    device: Device
    milestones: list[int]
    deadline: float
    """A Unix timestamp. If the node's clock lags, the driver stops the trial instead."""
    is_protected: bool
    """Whether the trial is exempt from early stopping."""
    base_predictions: list[Floats]
    """The validation predictions of a stacked trial's base trials."""

    def __repr__(self) -> str:  # Tune puts this in the trial's tag
        return f"trial{self.number}"


@dataclass(frozen=True, repr=False)  # Tune formats every result for a debug log
class TrialReport:
    changes: dict[str, Any]
    """The changed fields of the `TrialRecord`."""
    seconds: float
    architecture: str = ""
    tensors: Tensors | None = None
    """The parameters and predictions of a completed trial."""
