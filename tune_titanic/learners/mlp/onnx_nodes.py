"""ONNX export of a trial's nets."""

import numpy as np

from tune_titanic.learners.base import Parameters
from tune_titanic.learners.mlp.spec import Architecture
from tune_titanic.utils.onnx_graph import Graph, make_int64_array

_ONNX_ACTIVATION_OPS = {
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "ReLU": "Relu",
    "softplus": "Softplus",
    "LeakyReLU": "LeakyRelu",
    "softsign": "Softsign",
    "SELU": "Selu",
}


def add_net_nodes(graph: Graph, net: Architecture, parameters: Parameters, x: str) -> str:
    """Add nodes that run all nets on `x` as one batch, [nets, rows, units]. Return the output's name."""
    add_node = graph.add_node
    unit_parameters = {name: value[:, None] for name, value in parameters.items() if value.ndim == 2}

    def add_activation(z: str) -> str:
        if net.activation in _ONNX_ACTIVATION_OPS:
            return add_node(_ONNX_ACTIVATION_OPS[net.activation], z)
        if net.activation == "PReLU":
            return add_node("Where", add_node("Greater", z, 0), z, add_node("Mul", z, unit_parameters["slope"]))
        if net.activation == "logsigmoid":
            return add_node("Neg", add_node("Softplus", add_node("Neg", z)))
        return add_node("Clip", z, 0, 6) if net.activation == "ReLU6" else add_node("Mul", z, add_node("Sigmoid", z))

    x = graph.add_one_hot_inputs(x, net.source, net.category_codes)
    if net.plain_input_count < len(net.source):
        z = add_node("Add", add_node("Mul", x, unit_parameters["input_weight"]), unit_parameters["input_bias"])
        x = add_node(
            "Where",
            np.arange(len(net.source)) < net.plain_input_count,
            x,
            add_node("Clip", z, -1, 1) if net.embedding == "ramps" else add_node("Sin", z),
        )
    if net.embedding != "none":
        x = add_node("Mul", x, unit_parameters["input_scale"])
    for index in range(len(net.hidden) + 1):
        x = add_node(
            "Add",
            add_node("MatMul", x, parameters[f"layers.{index}.weight"].swapaxes(1, 2)),
            unit_parameters[f"layers.{index}.bias"],
        )
        if index < len(net.hidden) or net.output_activation:
            x = add_activation(x)
    total = add_node("ReduceSum", add_node("Softmax", x) if net.ends_in_softmax else x, make_int64_array(0), keepdims=0)
    return net.link.add_onnx_nodes(graph, add_node("Div", total, len(parameters["layers.0.bias"])))
