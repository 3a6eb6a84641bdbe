"""The internal interfaces of a learner: planning, training, loading, prediction and export."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.tasks.links import Link
from tune_titanic.tasks.task import Task
from tune_titanic.utils.arrays import Floats

if TYPE_CHECKING:
    from torch import nn

    from tune_titanic.utils.onnx_graph import Graph

Device = Literal["cpu", "gpu"]
Parameters = dict[str, NDArray[Any]]
"""Arrays by name, each with shape [replicas, ...]."""
BUILT_IN_LEARNERS = {
    "nets": "learners.mlp.learner:MlpPlanner",
    "boosting": "learners.trees.learner:BoostingPlanner",
    "forest": "learners.trees.learner:ForestPlanner",
}


class Model(ABC):
    """The replicas of one trained model, one or more per split. Its prediction is their mean."""

    learner: str
    architecture: BaseModel
    """All that prediction needs besides the parameters."""
    parameters: Parameters

    @property
    def replica_count(self) -> int:
        return len(next(iter(self.parameters.values())))

    @property
    @abstractmethod
    def cost(self) -> float:
        """The number of operations for one replica and one row."""

    @abstractmethod
    def select_replicas(self, replicas: NDArray[np.integer]) -> Self: ...

    @abstractmethod
    def predict(self, x: Floats) -> Floats:
        """Return the task's predictions for the encoded table `x`. This is thread-safe."""

    @abstractmethod
    def estimate_column_usage(self, column_count: int) -> NDArray[np.floating]:
        """Return an approximate importance for each encoded column."""

    @abstractmethod
    def add_onnx_nodes(self, graph: "Graph", x: str) -> str:
        """Add nodes equivalent to `predict` to `graph`, and return the output name."""

    @abstractmethod
    def to_torch_module(self) -> "nn.Module":
        """Return a module equivalent to `predict`, whose state keys are `REPLICA.NAME`."""


class CurvePoint(NamedTuple):
    epoch: float
    train_loss: float
    train_error: float
    loss: float
    error: float


class LibraryError(ImportError):
    """A library that a learner needs is missing or broken on this worker."""


class DivergedError(ArithmeticError):
    """A trial's predictions are not finite."""


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    """Its replicas are ordered by the plan's splits."""
    validation: Floats
    """Out-of-fold predictions for the validation rows, in ascending row order."""
    temporal_check_predictions: Floats | None
    """Predictions for the plan's temporal check, if the trial ran it."""
    loss: float
    scores: dict[str, float]


@dataclass(frozen=True)
class TrialSpec:
    """The inputs that determine a trial's result."""

    learner: str
    hyperparameters: dict[str, Any]
    seed: int
    replicas_per_split: int = 1
    runs_temporal_check: bool = False
    """Whether the trial also trains on the split of the plan's temporal check."""
    curve_points: int = 16


class Training(Protocol):
    """The resumable training of one trial on all its splits."""

    scorer: Any
    """Its `TrialScorer`."""
    curve: list[CurvePoint]
    scores: dict[str, float]
    """The scores at the last point of `curve`."""
    train_seconds: float
    is_done: bool
    best_loss: float
    """The calibrated loss of the checkpoint that the trial would keep if it ended now. ASHA compares this."""

    @property
    def epochs(self) -> float:
        """The epochs trained so far, summed over the replicas."""

    def train_until(self, progress: float, interrupted: Callable[[], bool] = ...) -> bool:
        """Train up to the fraction `progress` of the plan. Return False if `interrupted` stops it first."""

    def finish_training(self) -> TrainingResult: ...


class TrialPlanner(ABC):
    """Sizes a learner's trials for one dataset and search, from the throughput of finished trials."""

    hyperparameter_type: ClassVar[type[BaseModel]]
    trial_weight: ClassVar[float] = 1.0
    """The sampling weight, relative to other learners with the same ensemble weight."""
    can_scale_up: ClassVar[bool] = True

    def __init__(self, dataset: Dataset, seconds: float) -> None:
        self.dataset, self.budget_seconds = dataset, seconds

    @classmethod
    def get_searchable_params(cls) -> dict[str, bool]:
        """Map each parameter name that a space may use to whether it is an integer."""
        return {name: field.annotation is int for name, field in cls.hyperparameter_type.model_fields.items()}

    @classmethod
    def resolve_space_params(cls, sampled: dict[str, Any]) -> dict[str, Any]:
        """Return all hyperparameters, given the `sampled` values. Raise `ValueError` for an invalid one."""
        return cls.hyperparameter_type(**sampled).model_dump()

    @classmethod
    def scale_up_params(cls, hyperparameters: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Return the hyperparameters of a similar trial that takes two or three times as long, if `can_scale_up`."""
        return hyperparameters

    @abstractmethod
    def adapt_params_to_data(self, sampled: dict[str, Any]) -> dict[str, Any]:
        """Return `sampled`, adjusted to the dataset and the task."""

    @abstractmethod
    def fit_params_to_budget(
        self, hyperparameters: dict[str, Any], device: Device, remaining_seconds: float, worker_count: int
    ) -> tuple[dict[str, Any], int]:
        """Return the hyperparameters scaled to the time budget, and the number of replicas per split."""

    @abstractmethod
    def record_timing(self, device: Device, hyperparameters: dict[str, Any], epochs: float, seconds: float) -> None:
        """Update the throughput estimate of `device` with a finished trial."""

    @abstractmethod
    def describe_model(self, hyperparameters: dict[str, Any]) -> str: ...

    @classmethod
    @abstractmethod
    def start_training(cls, dataset: Dataset, spec: TrialSpec, device: Device) -> tuple[Training, str]:
        """Return the training, and the name of the device that it actually uses."""

    @staticmethod
    @abstractmethod
    def load_model(architecture: Any, parameters: Parameters, column_count: int, task: Task) -> Model:
        """Build a model from stored data. Raise `ValueError` if that is inconsistent with the columns or `task`."""

    @staticmethod
    def check_model_compatibility(
        last_column: int, output_count: int, link: Link, column_count: int, task: Task
    ) -> None:
        if last_column >= column_count:
            raise ValueError(f"a model reads column {last_column} of {column_count}")
        if (output_count, link.kind) != (task.output_count, task.create_link("plain").kind):
            raise ValueError("a model's outputs do not fit the target")


def get_planner_class(name: str) -> type[TrialPlanner]:
    """Return the planner of a built-in learner, or `UserPlanner` for any other `name`."""
    module, attribute = BUILT_IN_LEARNERS.get(name, "learners.cross_validation:UserPlanner").split(":")
    return getattr(import_module(f"tune_titanic.{module}"), attribute)
