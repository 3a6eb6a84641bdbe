"""The kernel's entry points. They check no bounds: `mlp.cpu` and `mlp.batches` build their arguments."""

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from tune_titanic.learners.mlp.backend import DROPOUT_OFFSET_COUNT
from tune_titanic.learners.mlp.kernel.categories import compute_category_gradients
from tune_titanic.learners.mlp.kernel.inputs import compute_input_gradients, read_batch
from tune_titanic.learners.mlp.kernel.layout import CATEGORY, LAYER, NET, NO_EMBEDDING, Records
from tune_titanic.learners.mlp.kernel.losses import compute_classification_deltas, compute_regression_deltas
from tune_titanic.learners.mlp.kernel.optimizers import GROUP, OPTIMIZER, update_parameters
from tune_titanic.learners.mlp.kernel.passes import run_backward_pass, run_forward_pass
from tune_titanic.learners.mlp.kernel.simd import flush_denormals, get_address, load_scalar, restore_float_mode
from tune_titanic.utils.arrays import Floats, Rows
from tune_titanic.utils.jit import define_entry_point, jit_inline

_FLOATS, _MATRIX = types.float32[::1], types.float32[:, ::1]
_ROWS = types.Array(types.int32, 1, "C", readonly=True)
_COLUMN = types.Array(types.float32, 1, "C", readonly=True)
_TABLE = types.Array(types.float32, 2, "C", readonly=True)
_LAYOUT = (numba.from_dtype(NET)[::1], numba.from_dtype(LAYER)[::1], _ROWS, _FLOATS, numba.from_dtype(CATEGORY)[::1])
_OPTIMIZER = (numba.from_dtype(OPTIMIZER)[::1], numba.from_dtype(GROUP)[::1])


@define_entry_point(
    *_LAYOUT, *_OPTIMIZER, _MATRIX, _FLOATS, _TABLE, _TABLE, _COLUMN, _ROWS, types.float64[::1], _FLOATS, _ROWS
)
def train_net(
    nets: Records,
    layers: Records,
    source: Rows,
    category_codes: Floats,
    categories: Records,
    optimizers: Records,
    groups: Records,
    state: Floats,
    workspace: Floats,
    x: Floats,
    targets: Floats,
    row_weights: Floats,
    rows: Rows,
    learning_rates: NDArray[np.float64],
    dropout_pool: Floats,
    dropout_offsets: Rows,
) -> None:
    """Train one net for one step per entry of `learning_rates`.

    `state` holds the parameters, the gradients, and the optimizer's first and second moments.
    """
    float_mode = flush_denormals()
    net, optimizer, batch_size, parameter_count = (
        nets[0],
        optimizers[0],
        len(rows) // len(learning_rates),
        state.shape[1],
    )
    parameters, workspace_pointer, pool = get_address(state), get_address(workspace), get_address(dropout_pool)
    gradients, first_moments, second_moments = (
        parameters + parameter_count,
        parameters + 2 * parameter_count,
        parameters + 3 * parameter_count,
    )
    output_layer = layers[len(layers) - 1]
    for step in range(len(learning_rates)):
        start, stop = step * batch_size, (step + 1) * batch_size
        batch_rows = rows[start:stop]
        read_batch(net, layers[0], source, category_codes, x, batch_rows, parameters, workspace_pointer)
        run_forward_pass(
            net, layers, categories, x, batch_rows, parameters, workspace_pointer, pool, dropout_offsets[start:stop]
        )
        if net.softmax:
            compute_classification_deltas(
                optimizer.loss, output_layer, targets, row_weights, batch_rows, workspace_pointer
            )
        else:
            compute_regression_deltas(
                optimizer.loss, optimizer.outlier, output_layer, targets, row_weights, batch_rows, workspace_pointer
            )
        run_backward_pass(net, layers, batch_size, parameters, gradients, workspace_pointer)
        compute_category_gradients(net, layers[1], categories, x, batch_rows, parameters, gradients, workspace_pointer)
        if net.embedding != NO_EMBEDDING:
            compute_input_gradients(net, layers[0], batch_size, parameters, gradients, workspace_pointer)
        update_parameters(optimizer, groups, learning_rates[step], parameters, gradients, first_moments, second_moments)
    restore_float_mode(float_mode)


@define_entry_point(*_LAYOUT, _MATRIX, _FLOATS, types.int64, _TABLE, _ROWS, _MATRIX)
def predict_outputs(
    nets: Records,
    layers: Records,
    source: Rows,
    category_codes: Floats,
    categories: Records,
    parameters: Floats,
    workspace: Floats,
    capacity: int,
    x: Floats,
    rows: Rows,
    outputs: Floats,
) -> None:
    """Add the outputs of each net in `parameters` for `rows` to `outputs`."""
    float_mode = flush_denormals()
    net, output_layer, workspace_pointer = nets[0], layers[len(layers) - 1], get_address(workspace)
    for index in range(len(parameters)):
        weights = get_address(parameters) + index * parameters.shape[1]
        for start in range(0, len(rows), capacity):
            block = rows[start : start + capacity]
            read_batch(net, layers[0], source, category_codes, x, block, weights, workspace_pointer)
            run_forward_pass(net, layers, categories, x, block, weights, workspace_pointer, workspace_pointer, rows[:0])
            for i in range(len(block)):
                for j in range(output_layer.width):
                    outputs[start + i, j] += load_scalar(
                        workspace_pointer + (output_layer.outputs + i * output_layer.stride + j)
                    )
    restore_float_mode(float_mode)


@jit_inline
def _draw_random_index(state: np.uint64, bound: int) -> tuple[np.uint64, np.uint64]:
    """Advance a 64-bit linear congruential generator. Return its state and an index < `bound` from its high bits."""
    state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return state, ((state >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32)


@define_entry_point(types.int32[::1], types.int64, types.boolean, types.uint64[::1], types.int32[::1], types.int32[::1])
def draw_batch_indices(
    row_indices: Rows,
    drawn_row_count: int,
    replacement: bool,
    seed: NDArray[np.uint64],
    batch_indices: Rows,
    dropout_offsets: Rows,
) -> None:
    """Fill `batch_indices` from `row_indices` with an incremental Fisher-Yates shuffle.

    Without `replacement`, each pass through `row_indices` is a new permutation. Also fill `dropout_offsets`, and
    advance `seed` in place.
    """
    state, position = seed[0], 0 if replacement else drawn_row_count % len(row_indices)
    for i in range(len(batch_indices)):
        state, random_offset = _draw_random_index(state, len(row_indices) - position)
        swap_index = position + np.int64(random_offset)
        batch_indices[i] = row_indices[swap_index]
        if not replacement:
            row_indices[swap_index], row_indices[position] = row_indices[position], row_indices[swap_index]
            position = position + 1 if position + 1 < len(row_indices) else 0
        if len(dropout_offsets):
            state, dropout_offsets[i] = _draw_random_index(state, DROPOUT_OFFSET_COUNT)
    seed[0] = state
