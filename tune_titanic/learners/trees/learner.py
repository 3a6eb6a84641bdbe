"""The trial planners for gradient boosting and forests."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.learners.base import Device, Model, Parameters, Training, TrialPlanner, TrialSpec
from tune_titanic.learners.throughput import ThroughputEstimator
from tune_titanic.learners.trees.model import TreeModel
from tune_titanic.learners.trees.spec import MAX_ROUNDS, Architecture, Boosting, TreeHyperparameters
from tune_titanic.tasks.task import Task
from tune_titanic.utils.formatting import round_significant

_INPUT_ROLES = ("plain", "scaled", "value_rate")
_CATEGORY_RELATIVE_COST = 0.2
"""The cost of a one-hot input as a fraction of the cost of a numeric input."""
_MIN_TOTAL_STEP_SIZE = 20.0
"""Boosting's learning rate is raised until `learning_rate * rounds` reaches this value."""
_MAX_LEARNING_RATE, _MIN_SCALED_UP_LEARNING_RATE = 0.5, 0.005
_MAX_FOREST_BYTES = 12e6
_MIN_TREE_COUNT = 8


class _TreePlanner(TrialPlanner):
    name: ClassVar[Literal["boosting", "forest"]]
    hyperparameter_type: ClassVar[type[TreeHyperparameters]]

    def __init__(self, dataset: Dataset, seconds: float) -> None:
        super().__init__(dataset, seconds)
        self._throughput, splits = ThroughputEstimator(seconds), dataset.plan.get_splits(0)
        self._split_count, self._row_count = len(splits), max(len(split.training) for split in splits)

    def _count_effective_inputs(self, hyperparameters: dict[str, Any]) -> float:
        """Return the number of inputs that a tree considers, weighted by their cost relative to a numeric input."""
        params = self.hyperparameter_type(**hyperparameters)
        source, category_codes = np.array(self.dataset.select_inputs(_INPUT_ROLES, params)).T
        is_readable = params.get_readable_mask(self.dataset.plan.get_splits(0)[0], source)
        return 1 + params.column_share * np.where(category_codes < 0, 1, _CATEGORY_RELATIVE_COST)[is_readable].sum()

    @abstractmethod
    def _estimate_round_cost(self, hyperparameters: dict[str, Any]) -> float:
        """Return the cost of one round on one split, as the operations that an MLP performs in the same time."""

    def _estimate_max_rounds(self, hyperparameters: dict[str, Any], remaining_seconds: float) -> float:
        operations = self._throughput.compute_trial_time_limit(
            remaining_seconds
        ) * self._throughput.estimate_throughput("cpu")
        return operations / (self._split_count * self._estimate_round_cost(hyperparameters))

    def record_timing(self, device: Device, hyperparameters: dict[str, Any], epochs: float, seconds: float) -> None:
        self._throughput.record_timing("cpu", epochs * self._estimate_round_cost(hyperparameters), seconds)

    @classmethod
    def start_training(cls, dataset: Dataset, spec: TrialSpec, device: Device) -> tuple[Training, str]:
        from tune_titanic.learners.trees.training import TreeTraining  # deferred: it imports Numba

        params, task = cls.hyperparameter_type(**spec.hyperparameters), dataset.task
        source, category_codes = zip(*dataset.select_inputs(_INPUT_ROLES, params), strict=True)
        link, offsets = task.create_link(params.target_scale), (0.0,) * task.output_count
        architecture = Architecture(
            learner=cls.name, source=source, category_codes=category_codes, link=link, offsets=offsets
        )
        return TreeTraining(dataset, spec, architecture, params), "cpu"

    @staticmethod
    def load_model(architecture: Any, parameters: Parameters, column_count: int, task: Task) -> Model:
        model = TreeModel(Architecture.model_validate(architecture), parameters)
        model_architecture = model.architecture
        TrialPlanner.check_model_compatibility(
            max(model_architecture.source), model_architecture.output_count, model_architecture.link, column_count, task
        )
        for replica in model.replicas:
            replica.validate_structure(len(model_architecture.source), model_architecture.output_count)
        return model


class BoostingPlanner(_TreePlanner):
    name = "boosting"
    hyperparameter_type = Boosting
    trial_weight = 0.6

    @classmethod
    def scale_up_params(cls, hyperparameters: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Return `hyperparameters` with twice the rounds and half the learning rate."""
        rounds, learning_rate = min(2 * hyperparameters["rounds"], MAX_ROUNDS), hyperparameters["learning_rate"] / 2
        return hyperparameters | {"rounds": rounds, "learning_rate": max(learning_rate, _MIN_SCALED_UP_LEARNING_RATE)}

    def adapt_params_to_data(self, sampled: dict[str, Any]) -> dict[str, Any]:
        """Limit `leaf_rows` in `sampled`, so that trees on a small table still have several leaves."""
        return sampled | {"leaf_rows": max(1, min(sampled["leaf_rows"], self._row_count // 8))}

    def fit_params_to_budget(
        self, hyperparameters: dict[str, Any], device: Device, remaining_seconds: float, worker_count: int
    ) -> tuple[dict[str, Any], int]:
        rounds = int(
            np.clip(self._estimate_max_rounds(hyperparameters, remaining_seconds), 1, hyperparameters["rounds"])
        )
        learning_rate = max(hyperparameters["learning_rate"], min(_MIN_TOTAL_STEP_SIZE / rounds, _MAX_LEARNING_RATE))
        return hyperparameters | {"rounds": rounds, "learning_rate": round(learning_rate, 4)}, 1

    def _estimate_round_cost(self, hyperparameters: dict[str, Any]) -> float:
        """Return the cost of filling histograms and partitioning rows per depth, plus the split search per leaf."""
        leaves = max(2, min(hyperparameters["leaves"], self._row_count / (1.5 * hyperparameters["leaf_rows"])))
        input_count, output_count = self._count_effective_inputs(hyperparameters), self.dataset.task.output_count
        row_cost = 1500 + math.log2(leaves) * (60 + 10 * input_count)
        leaf_cost = 1e5 + (100 if hyperparameters["random_splits"] else 300) * input_count * min(
            self._row_count / 10, 100
        )
        return (output_count if output_count > 2 else 1) * (self._row_count * row_cost + leaves * leaf_cost)

    def describe_model(self, hyperparameters: dict[str, Any]) -> str:
        return f"Boosting({hyperparameters['leaves']} leaves{',random' * hyperparameters['random_splits']})"


class ForestPlanner(_TreePlanner):
    name = "forest"
    hyperparameter_type = TreeHyperparameters
    trial_weight = 0.1
    can_scale_up = False  # `_MAX_FOREST_BYTES` limits its size

    def adapt_params_to_data(self, sampled: dict[str, Any]) -> dict[str, Any]:
        return sampled

    def fit_params_to_budget(
        self, hyperparameters: dict[str, Any], device: Device, remaining_seconds: float, worker_count: int
    ) -> tuple[dict[str, Any], int]:
        """Reduce `rounds`, then `row_share`, to fit the time limit. Raise `leaf_rows` to fit `_MAX_FOREST_BYTES`."""
        max_rounds = self._estimate_max_rounds(hyperparameters, remaining_seconds)
        rounds = min(hyperparameters["rounds"], max(_MIN_TREE_COUNT, int(max_rounds)))
        row_fraction = round_significant(hyperparameters["row_share"] * min(max_rounds / rounds, 1), 2)
        max_leaves = _MAX_FOREST_BYTES / ((32 + 4 * self.dataset.task.output_count) * rounds * self._split_count)
        leaf_rows = max(hyperparameters["leaf_rows"], round(0.5 * row_fraction * self._row_count / max_leaves))
        return hyperparameters | {"rounds": rounds, "row_share": row_fraction, "leaf_rows": leaf_rows}, 1

    def _estimate_round_cost(self, hyperparameters: dict[str, Any]) -> float:
        row_count = self._row_count * hyperparameters["row_share"]
        depth = math.log2(2 + row_count / hyperparameters["leaf_rows"])
        return 3e7 + row_count * depth * 300 * self._count_effective_inputs(hyperparameters)

    def describe_model(self, hyperparameters: dict[str, Any]) -> str:
        return f"Forest({hyperparameters['rounds']} trees)"
