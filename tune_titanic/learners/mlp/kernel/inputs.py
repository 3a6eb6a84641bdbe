"""The input layer: row gathering, one-hot encoding, and the learned scales and embeddings."""

from tune_titanic.learners.mlp.kernel.functions import compute_sin_cos
from tune_titanic.learners.mlp.kernel.layout import NO_EMBEDDING, RAMPS, Record
from tune_titanic.learners.mlp.kernel.simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    gather_lanes,
    get_address,
    load_lane_offsets,
    load_lanes,
    make_lane_indices,
    maximum,
    minimum,
    select_if_equal,
    select_if_less,
    splat,
    store_lanes,
)
from tune_titanic.utils.arrays import Floats, Rows
from tune_titanic.utils.jit import jit_helper, jit_inline


@jit_inline
def _load_input_parameters(net: Record, layer: Record, parameters: Pointer, j: int) -> tuple[Vector, Vector, Vector]:
    """Load the scale, weight and bias vectors of the inputs from index `j` on."""
    if net.embedding == NO_EMBEDDING:
        return splat(1.0), splat(1.0), splat(0.0)
    return (
        load_lanes(parameters + (net.input_scale + j)),
        load_lanes(parameters + (layer.weight + j)),
        load_lanes(parameters + (layer.bias + j)),
    )


@jit_inline
def _embed_inputs(embedding: int, plain_lanes: int, x: Vector, weight: Vector, bias: Vector) -> tuple[Vector, Vector]:
    """Return the embedded, unscaled inputs and their derivative with respect to `bias`.

    The first `plain_lanes` lanes of `x` are not embedded.
    """
    if plain_lanes >= LANES:
        return x, splat(0.0)
    z = x * weight + bias
    if embedding == RAMPS:
        value, derivative = minimum(maximum(z, -1.0), 1.0), select_if_less(absolute(z), 1.0, 1.0, 0.0)
    else:
        value, derivative = compute_sin_cos(z)
    if plain_lanes <= 0:
        return value, derivative
    return select_if_less(make_lane_indices(0), plain_lanes, x, value), select_if_less(
        make_lane_indices(0), plain_lanes, 0.0, derivative
    )


@jit_helper
def read_batch(
    net: Record,
    layer: Record,
    source: Rows,
    category_codes: Floats,
    x: Floats,
    rows: Rows,
    parameters: Pointer,
    workspace: Pointer,
) -> None:
    raw_inputs, outputs, stride = workspace + layer.derivatives, workspace + layer.outputs, layer.stride
    table, column_count, embedding, plain_input_count = get_address(x), x.shape[1], net.embedding, net.plain_input_count
    for j in range(0, layer.padded, LANES):
        columns, code = load_lane_offsets(source, j), load_lanes(get_address(category_codes) + j)
        scale, weight, bias = _load_input_parameters(net, layer, parameters, j)
        for i in range(len(rows)):
            value, offset = gather_lanes(table + rows[i] * column_count, columns), i * stride + j
            value = select_if_less(code, 0.0, value, select_if_equal(value, code, 1.0, 0.0))
            if embedding != NO_EMBEDDING:
                store_lanes(raw_inputs + offset, value)
                value = scale * _embed_inputs(embedding, plain_input_count - j, value, weight, bias)[0]
            store_lanes(outputs + offset, value)


@jit_helper
def compute_input_gradients(
    net: Record, layer: Record, row_count: int, parameters: Pointer, gradients: Pointer, workspace: Pointer
) -> None:
    raw_inputs, deltas, stride = workspace + layer.derivatives, workspace + layer.deltas, layer.stride
    embedding, plain_input_count = net.embedding, net.plain_input_count
    for j in range(0, layer.padded, LANES):
        scale_gradient = weight_gradient = bias_gradient = splat(0.0)
        scale, weight, bias = _load_input_parameters(net, layer, parameters, j)
        for i in range(row_count):
            x, delta = load_lanes(raw_inputs + (i * stride + j)), load_lanes(deltas + (i * stride + j))
            value, derivative = _embed_inputs(embedding, plain_input_count - j, x, weight, bias)
            scale_gradient += delta * value
            bias_gradient += delta * derivative
            weight_gradient += delta * derivative * x
        store_lanes(gradients + (net.input_scale + j), scale_gradient)
        store_lanes(gradients + (layer.weight + j), weight_gradient * scale)
        store_lanes(gradients + (layer.bias + j), bias_gradient * scale)
