"""The trial planner for fully connected nets."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.learners.base import Device, Model, Parameters, Training, TrialPlanner, TrialSpec
from tune_titanic.learners.mlp.input_mapping import adapt_params_to_data, build_architecture
from tune_titanic.learners.mlp.model import MlpModel
from tune_titanic.learners.mlp.sizing import TrialSizer
from tune_titanic.learners.mlp.spec import MAX_LAYERS, Architecture, Hyperparameters
from tune_titanic.tasks.task import Task

if TYPE_CHECKING:
    from tune_titanic.learners.mlp.backend import Backend, TrainingSetup

_MAX_SCALED_UP_WIDTH = 768


class MlpPlanner(TrialPlanner):
    hyperparameter_type = Hyperparameters

    def __init__(self, dataset: Dataset, seconds: float) -> None:
        super().__init__(dataset, seconds)
        self._sizer = TrialSizer(dataset, seconds)

    @classmethod
    def get_searchable_params(cls) -> dict[str, bool]:
        return {"layers": True, "width": True} | {
            name: is_integer for name, is_integer in super().get_searchable_params().items() if name != "hidden"
        }

    @classmethod
    def resolve_space_params(cls, sampled: dict[str, Any]) -> dict[str, Any]:
        other_params = dict(sampled)
        layers, width = other_params.pop("layers", 1), other_params.pop("width", Hyperparameters().hidden[0])
        if layers not in range(1, MAX_LAYERS + 1):
            raise ValueError(f"It should be an integer from 1 to {MAX_LAYERS}")
        if isinstance(width, str):
            width = width.split("-")
        return super().resolve_space_params(
            other_params | {"hidden": width if isinstance(width, list) else [width] * int(layers)}
        )

    @classmethod
    def scale_up_params(cls, hyperparameters: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Return `hyperparameters` with either more epochs or wider hidden layers, chosen with `rng`."""
        hidden = hyperparameters["hidden"]
        if rng.random() < 0.6 or 1.5 * max(hidden) > _MAX_SCALED_UP_WIDTH:
            return hyperparameters | {"epochs": 2.5 * hyperparameters["epochs"]}
        return hyperparameters | {"hidden": [16 * round(1.6 * width / 16 + 0.4) for width in hidden]}

    def adapt_params_to_data(self, sampled: dict[str, Any]) -> dict[str, Any]:
        return adapt_params_to_data(self.dataset, Hyperparameters(**sampled)).model_dump()

    def fit_params_to_budget(
        self, hyperparameters: dict[str, Any], device: Device, remaining_seconds: float, worker_count: int
    ) -> tuple[dict[str, Any], int]:
        fitted_params, replicas_per_split = self._sizer.fit_params_to_budget(
            Hyperparameters(**hyperparameters), device, remaining_seconds, worker_count
        )
        return fitted_params.model_dump(), replicas_per_split

    def record_timing(self, device: Device, hyperparameters: dict[str, Any], epochs: float, seconds: float) -> None:
        self._sizer.record_timing(device, Hyperparameters(**hyperparameters), epochs, seconds)

    def describe_model(self, hyperparameters: dict[str, Any]) -> str:
        return str(build_architecture(self.dataset, Hyperparameters(**hyperparameters)))

    @classmethod
    def start_training(cls, dataset: Dataset, spec: TrialSpec, device: Device) -> tuple[Training, str]:
        from tune_titanic.learners.mlp.training import MlpTraining  # deferred: it imports Numba

        backend, device_name = select_backend(device)
        return MlpTraining(dataset, spec, backend), device_name

    @staticmethod
    def load_model(architecture: Any, parameters: Parameters, column_count: int, task: Task) -> Model:
        net = Architecture.model_validate(architecture)
        TrialPlanner.check_model_compatibility(max(net.source), net.output_count, net.link, column_count, task)
        return MlpModel(net, parameters)


def select_backend(device: Device) -> tuple[Callable[["TrainingSetup"], "Backend"], str]:
    """Return the back end for `device` and the name of the actual device. Only GPU workers import torch."""
    if device == "cpu":
        from tune_titanic.learners.mlp.cpu import CpuBackend

        return CpuBackend, "cpu"
    from tune_titanic.learners.mlp import gpu

    return gpu.TorchBackend, gpu.describe_device(gpu.get_default_device())
