"""The forward and backward passes over the dense layers of one batch."""

from tune_titanic.learners.mlp.kernel.categories import add_category_weights
from tune_titanic.learners.mlp.kernel.functions import (
    LEAKY_SLOPE,
    PRELU,
    RELU,
    SELU,
    SILU,
    apply_activation,
    compute_exp_parts,
)
from tune_titanic.learners.mlp.kernel.layout import NO_EMBEDDING, Record, Records
from tune_titanic.learners.mlp.kernel.matmul import multiply_matrices, transpose_matrix
from tune_titanic.learners.mlp.kernel.simd import (
    LANES,
    Pointer,
    Vector,
    get_first_lane,
    load_lanes,
    load_scalar,
    make_lane_indices,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    select_if_less,
    splat,
    store_lanes,
    store_scalar,
)
from tune_titanic.utils.arrays import Floats, Rows
from tune_titanic.utils.jit import jit_helper, jit_inline


@jit_inline
def _activate_rows(
    activation: int,
    slope: Vector,
    layer: Record,
    row_count: int,
    workspace: Pointer,
    dropout_pool: Pointer,
    dropout_offsets: Rows,
) -> None:
    """Apply `activation` in place and store its derivatives. Apply dropout unless `dropout_offsets` is empty."""
    outputs, derivatives, negatives = (
        workspace + layer.outputs,
        workspace + layer.derivatives,
        workspace + layer.negatives,
    )
    stride, vector_count, uses_dropout = layer.stride, layer.padded // LANES, len(dropout_offsets) > 0
    for i in range(row_count):
        mask = dropout_pool + (layer.mask + dropout_offsets[i] if uses_dropout else 0)
        for vector in range(vector_count):
            j = vector * LANES
            offset = i * stride + j
            z, dropout_factor = load_lanes(outputs + offset), load_lanes(mask + j) if uses_dropout else splat(1.0)
            value, derivative = apply_activation(activation, z, slope)
            store_lanes(outputs + offset, value * dropout_factor)
            store_lanes(derivatives + offset, derivative * dropout_factor)
            if activation == PRELU:
                store_lanes(negatives + offset, minimum(z, 0.0) * dropout_factor)


@jit_helper
def _activate_layer(
    activation: int,
    slope: Vector,
    layer: Record,
    row_count: int,
    workspace: Pointer,
    dropout_pool: Pointer,
    dropout_offsets: Rows,
) -> None:
    """Call `_activate_rows`, with a constant `activation` for those of the default space to eliminate branches."""
    if activation == RELU:
        _activate_rows(RELU, slope, layer, row_count, workspace, dropout_pool, dropout_offsets)
    elif activation == SILU:
        _activate_rows(SILU, slope, layer, row_count, workspace, dropout_pool, dropout_offsets)
    elif activation == SELU:
        _activate_rows(SELU, slope, layer, row_count, workspace, dropout_pool, dropout_offsets)
    else:
        _activate_rows(activation, slope, layer, row_count, workspace, dropout_pool, dropout_offsets)


@jit_helper
def _apply_softmax(layer: Record, row_count: int, workspace: Pointer) -> None:
    width, padded_width = layer.width, layer.padded
    for i in range(row_count):
        row = workspace + (layer.outputs + i * layer.stride)
        row_max = splat(-3e38)
        for j in range(0, padded_width, LANES):
            row_max = maximum(row_max, select_if_less(make_lane_indices(j), width, load_lanes(row + j), row_max))
        row_max, total = reduce_max(row_max), splat(0.0)
        for j in range(0, padded_width, LANES):
            power_of_two, remainder = compute_exp_parts(load_lanes(row + j) - row_max)
            value = select_if_less(make_lane_indices(j), width, power_of_two + power_of_two * remainder, 0.0)
            store_lanes(row + j, value)
            total += value
        inverse = 1.0 / reduce_sum(total)
        for j in range(0, padded_width, LANES):
            store_lanes(row + j, load_lanes(row + j) * inverse)


@jit_inline
def run_forward_pass(
    net: Record,
    layers: Records,
    categories: Records,
    x: Floats,
    rows: Rows,
    parameters: Pointer,
    workspace: Pointer,
    dropout_pool: Pointer,
    dropout_offsets: Rows,
) -> None:
    """Compute the last layer's outputs from the input layer's outputs and the categories of `rows`."""
    slope = splat(load_scalar(parameters + net.slope) if net.activation == PRELU else LEAKY_SLOPE)
    last_index, row_count = len(layers) - 1, len(rows)
    for index in range(1, last_index + 1):
        previous_layer, layer = layers[index - 1], layers[index]
        multiply_matrices(
            (row_count, layer.padded, previous_layer.width),
            (workspace + previous_layer.outputs, previous_layer.stride, 1),
            (parameters + layer.weight, layer.stride),
            (parameters + layer.bias, 1),
            (workspace + layer.outputs, layer.stride),
        )
        if index == 1:
            add_category_weights(net, layer, categories, x, rows, parameters, workspace)
        layer_dropout_offsets = dropout_offsets[: 0 if index == last_index else len(dropout_offsets)]
        if index < last_index or net.output_activation:
            _activate_layer(net.activation, slope, layer, row_count, workspace, dropout_pool, layer_dropout_offsets)
    if net.softmax:
        _apply_softmax(layers[last_index], row_count, workspace)


@jit_helper
def _apply_activation_gradient(
    has_activation: bool, is_prelu: bool, layer: Record, row_count: int, bias_gradient: Pointer, workspace: Pointer
) -> Vector:
    """Backpropagate the deltas of `layer` through its activation, and write their sum to `bias_gradient`.

    Return the layer's contribution to the gradient of the PReLU slope.
    """
    deltas, derivatives, negatives, stride = (
        workspace + layer.deltas,
        workspace + layer.derivatives,
        workspace + layer.negatives,
        layer.stride,
    )
    slope_gradient = splat(0.0)
    for j in range(0, layer.padded, LANES):
        total = splat(0.0)
        for i in range(row_count):
            offset = i * stride + j
            delta = load_lanes(deltas + offset)
            if has_activation:
                if is_prelu:
                    slope_gradient += delta * load_lanes(negatives + offset)
                delta *= load_lanes(derivatives + offset)
                store_lanes(deltas + offset, delta)
            total += delta
        store_lanes(bias_gradient + j, total)
    return slope_gradient


@jit_inline
def run_backward_pass(
    net: Record, layers: Records, row_count: int, parameters: Pointer, gradients: Pointer, workspace: Pointer
) -> None:
    """Compute the dense layers' `gradients` from the last layer's deltas.

    If the input layer has parameters, also compute its deltas.
    """
    zeros, transposed = (workspace + net.zeros, 0), workspace + net.transposed
    is_prelu, slope_gradient = net.activation == PRELU, splat(0.0)
    for index in range(len(layers) - 1, 0, -1):
        previous_layer, layer = layers[index - 1], layers[index]
        has_activation = index < len(layers) - 1 or net.output_activation != 0
        slope_gradient += _apply_activation_gradient(
            has_activation, is_prelu, layer, row_count, gradients + layer.bias, workspace
        )
        multiply_matrices(
            (previous_layer.width, layer.padded, row_count),
            (workspace + previous_layer.outputs, 1, previous_layer.stride),
            (workspace + layer.deltas, layer.stride),
            zeros,
            (gradients + layer.weight, layer.stride),
        )
        if index > 1 or net.embedding != NO_EMBEDDING:
            transpose_matrix(
                previous_layer.padded,
                layer.padded,
                parameters + layer.weight,
                layer.stride,
                transposed,
                previous_layer.stride,
            )
            multiply_matrices(
                (row_count, previous_layer.padded, layer.width),
                (workspace + layer.deltas, layer.stride, 1),
                (transposed, previous_layer.stride),
                zeros,
                (workspace + previous_layer.deltas, previous_layer.stride),
            )
    if is_prelu:
        store_scalar(gradients + net.slope, get_first_lane(reduce_sum(slope_gradient)))
