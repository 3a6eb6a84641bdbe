"""Categorical inputs of the first dense layer.

At most one of a column's one-hot inputs is set, so its weight row is looked up instead of being multiplied.
"""

from tune_titanic.learners.mlp.kernel.layout import NO_EMBEDDING, Record, Records
from tune_titanic.learners.mlp.kernel.simd import (
    LANES,
    Pointer,
    get_first_lane,
    load_lanes,
    load_scalar,
    reduce_sum,
    splat,
    store_lanes,
    store_scalar,
)
from tune_titanic.utils.arrays import Floats, Rows
from tune_titanic.utils.jit import jit_helper, jit_inline


@jit_inline
def _get_input_scale(net: Record, parameters: Pointer, slot: int) -> float:
    return 1.0 if net.embedding == NO_EMBEDDING else load_scalar(parameters + (net.input_scale + slot))


@jit_helper
def add_category_weights(
    net: Record, layer: Record, categories: Records, x: Floats, rows: Rows, parameters: Pointer, workspace: Pointer
) -> None:
    """Add the weight row of each of the categories in `rows` to the outputs of `layer`."""
    weights, outputs, stride, padded_width = (
        parameters + layer.weight,
        workspace + layer.outputs,
        layer.stride,
        layer.padded,
    )
    for index in range(len(categories)):
        column, first_slot, category_count = (
            categories[index].column,
            categories[index].first,
            categories[index].category_count,
        )
        for i in range(len(rows)):
            code = x[rows[i], column]
            if 0 <= code < category_count:
                slot = first_slot + int(code)
                scale, source, target = (
                    splat(_get_input_scale(net, parameters, slot)),
                    weights + slot * stride,
                    outputs + i * stride,
                )
                for j in range(0, padded_width, LANES):
                    store_lanes(target + j, load_lanes(target + j) + scale * load_lanes(source + j))


@jit_helper
def compute_category_gradients(
    net: Record,
    layer: Record,
    categories: Records,
    x: Floats,
    rows: Rows,
    parameters: Pointer,
    gradients: Pointer,
    workspace: Pointer,
) -> None:
    """Sum the deltas of `layer` by category, and write the weight and input scale gradients to `gradients`."""
    sums, deltas, stride, padded_width = gradients + layer.weight, workspace + layer.deltas, layer.stride, layer.padded
    for index in range(len(categories)):
        column, first_slot, category_count = (
            categories[index].column,
            categories[index].first,
            categories[index].category_count,
        )
        for j in range(first_slot * stride, (first_slot + category_count) * stride, LANES):
            store_lanes(sums + j, splat(0.0))
        for i in range(len(rows)):
            code = x[rows[i], column]
            if 0 <= code < category_count:
                source, target = deltas + i * stride, sums + (first_slot + int(code)) * stride
                for j in range(0, padded_width, LANES):
                    store_lanes(target + j, load_lanes(target + j) + load_lanes(source + j))
        if net.embedding == NO_EMBEDDING:
            continue
        for slot in range(first_slot, first_slot + category_count):
            scale, scale_gradient = splat(_get_input_scale(net, parameters, slot)), splat(0.0)
            for j in range(slot * stride, slot * stride + padded_width, LANES):
                total = load_lanes(sums + j)
                scale_gradient += total * load_lanes(parameters + (layer.weight + j))
                store_lanes(sums + j, total * scale)
            store_scalar(gradients + (net.input_scale + slot), get_first_lane(reduce_sum(scale_gradient)))
