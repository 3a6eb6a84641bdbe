"""Training and inference on the compiled kernel."""

from typing import get_args

import numpy as np

from tune_titanic.learners.base import Parameters
from tune_titanic.learners.mlp.backend import StepChunk, TrainingSetup
from tune_titanic.learners.mlp.kernel import entry
from tune_titanic.learners.mlp.kernel.layout import Layout, allocate_aligned_zeros
from tune_titanic.learners.mlp.kernel.optimizers import GROUP, OPTIMIZER
from tune_titanic.learners.mlp.kernel.simd import LANES
from tune_titanic.learners.mlp.spec import Architecture, Loss, Optimizer, build_parameter_groups
from tune_titanic.utils.arrays import Floats, Rows

_PREDICTION_BLOCK_SIZE = 96


class CpuPredictor:
    """Predicts with nets of one architecture. It is thread-safe."""

    def __init__(self, net: Architecture, parameters: Parameters) -> None:
        self._layout = Layout(net, _PREDICTION_BLOCK_SIZE)
        self._parameters, self._column_count = self._layout.pack_parameters(parameters), max(net.source) + 1

    def predict(self, x: Floats) -> Floats:
        """Return the mean of the nets' outputs for the encoded table `x`, [rows, columns]."""
        if x.shape[1] < self._column_count:
            raise ValueError(f"`x` must have at least {self._column_count} columns, got {x.shape[1]}.")
        workspace, x = allocate_aligned_zeros(self._layout.workspace_size), np.ascontiguousarray(x, np.float32)
        return _predict_rows(self._layout, self._parameters, workspace, x, np.arange(len(x), dtype=np.int32))


def _predict_rows(layout: Layout, parameters: Floats, workspace: Floats, x: Floats, rows: Rows) -> Floats:
    outputs = np.zeros((len(rows), layout.layers["width"][-1]), np.float32)
    entry.predict_outputs(*layout.tables, parameters, workspace, layout.capacity, x, rows, outputs)
    outputs /= len(parameters)
    return outputs


class CpuBackend:
    """Trains a trial's nets sequentially on one core."""

    def __init__(self, setup: TrainingSetup) -> None:
        hyperparameters, net_count = setup.hyperparameters, len(setup.views)
        self._setup = setup
        self._layout = layout = Layout(setup.net, setup.batch_size)
        self._prediction_layout = Layout(setup.net, _PREDICTION_BLOCK_SIZE)
        self._workspace = allocate_aligned_zeros(layout.workspace_size)
        self._prediction_workspace = allocate_aligned_zeros(self._prediction_layout.workspace_size)
        self._state = allocate_aligned_zeros(net_count, 4, layout.parameter_count)
        self._dropout_pool = np.pad(setup.dropout_pool, (0, LANES))
        optimizer_index = get_args(Optimizer).index(hyperparameters.optimizer)
        loss_index = get_args(Loss).index(hyperparameters.loss)
        outlier = getattr(setup.net.link, "outlier", 0)
        optimizer = (optimizer_index, loss_index, outlier, hyperparameters.momentum, hyperparameters.beta2, 1, 1)
        self._optimizers = np.array([[optimizer]] * net_count, OPTIMIZER)
        groups = [
            (layout.spans[name].start, layout.get_end_offset(name), group.learning_rate_factor, group.weight_decay)
            for name, group in build_parameter_groups(setup.net, hyperparameters).items()
        ]
        self._groups = np.array(groups, GROUP)
        self.set_parameters(setup.parameters)

    def train_steps(self, steps: StepChunk) -> None:
        setup = self._setup
        for index, view in enumerate(setup.views):
            entry.train_net(
                *self._layout.tables,
                self._optimizers[index],
                self._groups,
                self._state[index],
                self._workspace,
                setup.x[view],
                setup.targets.reshape(len(setup.targets), -1),
                setup.row_weights,
                steps.rows[index],
                steps.learning_rates,
                self._dropout_pool,
                steps.dropout_offsets[index],
            )

    def predict(self, rows: list[Rows]) -> list[Floats]:
        return [
            _predict_rows(self._prediction_layout, state[:1], self._prediction_workspace, self._setup.x[view], net_rows)
            for state, view, net_rows in zip(self._state, self._setup.views, rows, strict=True)
        ]

    def get_parameters(self) -> Parameters:
        return self._layout.unpack_parameters(self._state[:, 0])

    def set_parameters(self, parameters: Parameters) -> None:
        self._state[:, 0] = self._layout.pack_parameters(parameters)
