"""The torch back end: all of a trial's nets as one batched computation, with the step captured in a CUDA graph."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tune_titanic.learners.base import Parameters
from tune_titanic.learners.mlp.backend import StepChunk, TrainingSetup
from tune_titanic.learners.mlp.batched_fcdnn import BatchedFCDNN
from tune_titanic.learners.mlp.batched_optimizer import SCALAR_COUNT, BatchedOptimizer
from tune_titanic.learners.mlp.cuda_graphs import capture_graph
from tune_titanic.learners.mlp.fcdnn import compute_batch_loss
from tune_titanic.utils.arrays import Floats, Rows

_STAGED_STEP_COUNT = 256
"""The capacity, in steps, of the device buffers that a step reads its row indices and optimizer scalars from."""
_MAX_PREDICTION_ELEMENTS = 2**25
"""The limit on nets * rows * layer width in one prediction block."""
_resident_tables: dict[torch.device, tuple[Floats, Tensor]] = {}


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_device(device: torch.device) -> str:
    return f"gpu ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu (torch)"


def _get_resident_table(x: Floats, device: torch.device) -> Tensor:
    """Return the copy of `x` on `device`. The most recent table is cached across trials."""
    if device not in _resident_tables or _resident_tables[device][0] is not x:
        _resident_tables[device] = (x, torch.tensor(x, device=device))
    return _resident_tables[device][1]


class TorchBackend:
    """Stores all parameters in one tensor [nets, parameters], so that an update takes few kernel launches.

    A step reads its row indices and learning rate through a cursor on the device, so replaying its graph needs no data
    from the host.
    """

    def __init__(self, setup: TrainingSetup, device: torch.device | None = None) -> None:
        self._device = device = device or get_default_device()
        self._net, self._hyperparameters = setup.net, setup.hyperparameters
        self._x = _get_resident_table(setup.x, device)
        self._targets, self._row_weights = self._to_device(setup.targets), self._to_device(setup.row_weights)
        self._views = self._to_device(setup.views, torch.long)[:, None]
        self._dropout_masks = self._to_device(setup.dropout_pool).unfold(0, sum(setup.net.hidden), 1)

        net_count, parameter_count = len(setup.views), sum(map(math.prod, setup.net.get_parameter_shapes().values()))
        self._parameters = torch.zeros(net_count, parameter_count, device=device)
        self._gradient = torch.zeros_like(self._parameters)
        self._module = BatchedFCDNN(
            setup.net, self._split_by_name(self._parameters), self._split_by_name(self._gradient)
        )
        self._optimizer = BatchedOptimizer(setup, self._parameters)

        self._cursor = torch.zeros(1, dtype=torch.long, device=device)
        index_shape = (_STAGED_STEP_COUNT, 2 if setup.hyperparameters.dropout else 1, net_count, setup.batch_size)
        self._staged_indices = torch.zeros(index_shape, dtype=torch.long, device=device)
        """Row indices, then dropout offsets if the nets use dropout."""
        self._staged_scalars = torch.ones(_STAGED_STEP_COUNT, SCALAR_COUNT, device=device)
        self._graph = capture_graph(self._run_step) if device.type == "cuda" else None
        self._optimizer.reset_moments()
        self.set_parameters(setup.parameters)

    def _to_device(self, values: NDArray[Any] | list[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)

    def _split_by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Return views [nets, *shape] of `flat`, [nets, parameters], by parameter name."""
        shapes = self._net.get_parameter_shapes()
        parts = flat.split([math.prod(shape) for shape in shapes.values()], dim=1)
        return {name: part.unflatten(1, shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    def _gather_inputs(self, rows: Tensor) -> Tensor:
        return self._module.expand_inputs(self._x[self._views, rows])

    def _run_step(self) -> None:
        rows, *dropout_offsets = self._staged_indices.index_select(0, self._cursor)[0]
        dropout_mask = self._dropout_masks[dropout_offsets[0]] if dropout_offsets else None
        targets, row_weights = self._targets[rows], self._row_weights[rows]
        logits = self._module(self._gather_inputs(rows), dropout_mask, logits=True)
        self._module.write_gradients(
            compute_batch_loss(self._net, self._hyperparameters.loss, logits, targets, row_weights)
        )
        self._optimizer.apply_gradient(self._gradient, self._staged_scalars.index_select(0, self._cursor)[0])
        self._cursor += 1

    def train_steps(self, steps: StepChunk) -> None:
        step_count = len(steps.learning_rates)
        scalars = self._to_device(self._optimizer.schedule_steps(steps.learning_rates))
        index_arrays = [
            self._to_device(indices, torch.int32).unflatten(1, (step_count, -1)).transpose(0, 1)
            for indices in (steps.rows, steps.dropout_offsets)[: self._staged_indices.shape[1]]
        ]
        run_step = self._graph.replay if self._graph else self._run_step
        for start in range(0, step_count, _STAGED_STEP_COUNT):
            chunk_size = min(_STAGED_STEP_COUNT, step_count - start)
            self._staged_scalars[:chunk_size] = scalars[start : start + chunk_size]
            for array_index, indices in enumerate(index_arrays):
                self._staged_indices[:chunk_size, array_index] = indices[start : start + chunk_size]
            self._cursor.zero_()
            for _ in range(chunk_size):
                run_step()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the caller times this method to size later trials

    @torch.no_grad()
    def predict(self, rows: list[Rows]) -> list[Floats]:
        padded_rows = np.zeros((len(rows), max(map(len, rows))), np.int32)
        for net_index, net_rows in enumerate(rows):
            padded_rows[net_index, : len(net_rows)] = net_rows
        block_size = max(1, _MAX_PREDICTION_ELEMENTS // (len(rows) * max(*self._net.sizes, self._x.shape[-1])))
        blocks = self._to_device(padded_rows, torch.int32).long().split(block_size, dim=1)
        outputs = torch.cat([self._module(self._gather_inputs(block)) for block in blocks], dim=1).cpu().numpy()
        return [net_outputs[: len(net_rows)] for net_outputs, net_rows in zip(outputs, rows, strict=True)]

    def get_parameters(self) -> Parameters:
        views = self._split_by_name(self._parameters)
        return {name: view.clone(memory_format=torch.contiguous_format).cpu().numpy() for name, view in views.items()}

    def set_parameters(self, parameters: Parameters) -> None:
        for name, view in self._split_by_name(self._parameters).items():
            view.copy_(self._to_device(parameters[name]))
