"""Loss derivatives with respect to the last layer's outputs. `fcdnn.compute_batch_loss` defines the losses."""

from typing import get_args

import numpy as np

from tune_titanic.learners.mlp.kernel.layout import Record
from tune_titanic.learners.mlp.kernel.simd import (
    LANES,
    Pointer,
    load_lanes,
    load_scalar,
    make_lane_indices,
    reduce_sum,
    select_if_equal,
    splat,
    store_lanes,
)
from tune_titanic.learners.mlp.spec import SMOOTH_L1_BETA, Loss
from tune_titanic.utils.arrays import Floats, Rows
from tune_titanic.utils.jit import jit_helper

CROSS_ENTROPY, SQUARED_ERROR, ABSOLUTE_ERROR = range(len(get_args(Loss)))


@jit_helper
def compute_classification_deltas(
    loss: int, layer: Record, targets: Floats, row_weights: Floats, rows: Rows, workspace: Pointer
) -> None:
    """Write the derivatives of `loss` with respect to the logits to the deltas of `layer`.

    Cross-entropy is averaged over `rows`, and squared error is summed.
    """
    padded_width, loss_scale = layer.padded, 1 / len(rows) if loss == CROSS_ENTROPY else 2 / layer.width
    for i in range(len(rows)):
        label, factor = splat(targets[rows[i], 0]), splat(loss_scale * row_weights[rows[i]])
        outputs, deltas = workspace + (layer.outputs + i * layer.stride), workspace + (layer.deltas + i * layer.stride)
        mean = splat(0.0)
        for j in range(0, padded_width, LANES):
            target = select_if_equal(make_lane_indices(j), label, 1.0, 0.0)
            if targets.shape[1] > 1:
                target = splat(0.0)
                for k in range(j, min(j + LANES, layer.width)):
                    target = select_if_equal(make_lane_indices(j), splat(k), splat(targets[rows[i], k]), target)
            delta = factor * (load_lanes(outputs + j) - target)
            store_lanes(deltas + j, delta)
            mean += delta * load_lanes(outputs + j)
        if loss == SQUARED_ERROR:
            mean = reduce_sum(mean)
            for j in range(0, padded_width, LANES):
                store_lanes(deltas + j, load_lanes(outputs + j) * (load_lanes(deltas + j) - mean))


@jit_helper
def compute_regression_deltas(
    loss: int, outlier: float, layer: Record, targets: Floats, row_weights: Floats, rows: Rows, workspace: Pointer
) -> None:
    lanes = make_lane_indices(0)
    for i in range(len(rows)):
        outputs = workspace + (layer.outputs + i * layer.stride)
        residual = np.float64(load_scalar(outputs) - targets[rows[i], 0])
        if loss == ABSOLUTE_ERROR:
            value_delta = residual / max(abs(residual), SMOOTH_L1_BETA)
        else:
            value_delta = residual if abs(residual) <= outlier else outlier * outlier / residual
        error_delta = load_scalar(outputs + 1) - min(
            targets[rows[i], 1] if targets.shape[1] > 1 else abs(residual), outlier
        )
        delta = select_if_equal(lanes, 0.0, value_delta, select_if_equal(lanes, 1.0, error_delta, 0.0))
        store_lanes(workspace + (layer.deltas + i * layer.stride), delta * (row_weights[rows[i]] / len(rows)))
