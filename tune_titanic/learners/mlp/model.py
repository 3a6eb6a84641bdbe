"""The trained nets of a trial."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tune_titanic.learners.base import Model, Parameters
from tune_titanic.learners.mlp.spec import Architecture
from tune_titanic.utils.arrays import Floats

if TYPE_CHECKING:
    from torch import nn

    from tune_titanic.learners.mlp.cpu import CpuPredictor
    from tune_titanic.utils.onnx_graph import Graph


class MlpModel(Model):
    """Averages the nets' outputs, then applies the link. Parameters are named as in the torch `FCDNN`."""

    learner = "nets"
    architecture: Architecture

    def __init__(self, architecture: Architecture, parameters: Parameters) -> None:
        self.architecture, self.parameters = architecture, parameters
        replica_count = max(1, len(parameters.get("layers.0.bias", ())))
        expected_shapes = {name: (replica_count, *shape) for name, shape in architecture.get_parameter_shapes().items()}
        if {name: value.shape for name, value in parameters.items()} != expected_shapes:
            raise ValueError(f"the stored parameters do not have the shapes of {architecture}")

    def __reduce__(self) -> tuple[Any, ...]:
        """Exclude the kernel's packed parameters from pickles, because their layout depends on the processor."""
        return MlpModel, (self.architecture, self.parameters)

    @cached_property
    def _predictor(self) -> "CpuPredictor":
        # Deferred: importing Numba takes longer than loading a bundle.
        from tune_titanic.learners.mlp.cpu import CpuPredictor

        return CpuPredictor(self.architecture, self.parameters)

    @property
    def cost(self) -> float:
        return 2 * self.architecture.multiplication_count

    def select_replicas(self, replicas: NDArray[np.integer]) -> "MlpModel":
        return MlpModel(self.architecture, {name: value[replicas] for name, value in self.parameters.items()})

    def predict(self, x: Floats) -> Floats:
        return self.architecture.link.to_predictions(self._predictor.predict(x))

    def estimate_column_usage(self, column_count: int) -> NDArray[np.floating]:
        first_layer = self.parameters["layers.0.weight"][0] * self.parameters.get("input_scale", np.ones(1))[0]
        return np.bincount(self.architecture.source, (first_layer**2).sum(axis=0), column_count).astype(float)

    def add_onnx_nodes(self, graph: "Graph", x: str) -> str:
        from tune_titanic.learners.mlp.onnx_nodes import add_net_nodes

        return add_net_nodes(graph, self.architecture, self.parameters, x)

    def to_torch_module(self) -> "nn.Module":
        from tune_titanic.learners.mlp.fcdnn import FCDNN, MeanOfNets

        return MeanOfNets(
            FCDNN.from_parameters(self.architecture, self.parameters, index) for index in range(self.replica_count)
        )
