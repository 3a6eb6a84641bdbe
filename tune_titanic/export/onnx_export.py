"""The ensemble as one ONNX file."""

import json
from functools import partial, reduce
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from tune_titanic.ensemble.model import Ensemble
from tune_titanic.ensemble.stacking import LOG_PROBABILITY_SCALE, PROBABILITY_EPSILON
from tune_titanic.export.onnx_encoding import add_encoder_nodes, get_input_types
from tune_titanic.schema.labels import ClassificationTarget, RegressionTarget
from tune_titanic.tasks.task import Calibration
from tune_titanic.utils.files import write_bytes
from tune_titanic.utils.onnx_graph import Graph, make_int64_array

Outputs = dict[str, tuple[str, int, list[str | int]]]
"""The node, element type and shape of each graph output, by name."""


def write_onnx(ensemble: Ensemble, path: Path) -> None:
    graph, inputs, target = Graph(), get_input_types(ensemble.encoder), ensemble.target
    x = add_encoder_nodes(graph, ensemble.encoder)
    predictions, weighted_predictions = dict[int, str](), []
    for member in ensemble.members:
        logs = (
            graph.add_node("Log", graph.add_node("Add", predictions[base], PROBABILITY_EPSILON))
            for base in member.bases
        )
        bases = [graph.add_node("Mul", graph.add_node("Add", log, 1), LOG_PROBABILITY_SCALE) for log in logs]
        predictions[member.trial] = member.model.add_onnx_nodes(
            graph, graph.add_node("Concat", x, *bases, axis=1) if bases else x
        )
        weighted_predictions.append(graph.add_node("Mul", predictions[member.trial], float(member.weight)))
    mean = reduce(partial(graph.add_node, "Add"), weighted_predictions)
    inputs |= {column.name: TensorProto.STRING for column in ensemble.id_effect_columns}
    id_offsets = _add_id_effect_nodes(graph, ensemble)
    if isinstance(target, ClassificationTarget):
        outputs, properties = _add_classification_outputs(graph, mean, id_offsets, target, ensemble.calibration)
    else:
        outputs, properties = (
            _add_regression_output(
                graph, reduce(partial(graph.add_node, "Add"), id_offsets, mean), target, ensemble.calibration
            ),
            {},
        )

    output_infos = []
    for name, (node, element_type, shape) in outputs.items():
        unique_name = name + "_" * sum(other.startswith(name) for other in inputs) if name in inputs else name
        output_infos.append(
            helper.make_tensor_value_info(graph.add_node("Identity", node, output=unique_name), element_type, shape)
        )
    input_infos = [helper.make_tensor_value_info(name, element_type, ["rows"]) for name, element_type in inputs.items()]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "ensemble", input_infos, output_infos, graph.constants),
        opset_imports=graph.list_opsets(),
        ir_version=8,
        producer_name="tune-titanic",
    )
    helper.set_model_props(model, properties)
    write_bytes(path, model.SerializeToString())


def _add_id_effect_nodes(graph: Graph, ensemble: Ensemble) -> list[str]:
    """Return the offsets [rows, width] of each id column."""
    offsets = []
    for table in ensemble.id_effects.tables if ensemble.id_effects else []:
        column, (hashes, effects) = ensemble.encoder.repeating_ids[table.column], table.arrays
        indices = graph.find_hashes(column.name, column.salt, hashes.tolist(), list(range(len(hashes))), len(hashes))
        offsets.append(graph.add_node("Gather", effects, indices))
    return offsets


def _add_classification_outputs(
    graph: Graph, mean: str, id_offsets: list[str], target: ClassificationTarget, calibration: Calibration
) -> tuple[Outputs, dict[str, str]]:
    add_node, classes, decision_weights = graph.add_node, target.classes, calibration.decision_weights
    unnormalized = add_node("Pow", mean, calibration.inverse_temperature)
    for offsets in id_offsets:
        unnormalized = add_node("Mul", unnormalized, add_node("Exp", offsets))
    probabilities = add_node("Div", unnormalized, add_node("ReduceSum", unnormalized, make_int64_array(1)))
    class_indices = add_node("ArgMax", add_node("Mul", probabilities, decision_weights), axis=1, keepdims=0)
    outputs: Outputs = {
        "probabilities": (probabilities, TensorProto.FLOAT, ["rows", len(classes)]),
        "label": (add_node("Gather", np.array(classes, object), class_indices), TensorProto.STRING, ["rows"]),
    }
    properties = {"classes": json.dumps(classes)}
    if len(classes) == 2:
        threshold = 1 - decision_weights[target.positive] / sum(decision_weights)
        properties |= {"positive": classes[target.positive], "threshold": f"{threshold:.12g}"}
    return outputs, properties


def _add_regression_output(graph: Graph, mean: str, target: RegressionTarget, calibration: Calibration) -> Outputs:
    add_node, scaling, double = graph.add_node, target.scaling, np.float64
    standardized = graph.add_cast(add_node("Squeeze", mean, make_int64_array(1)), double)
    value = add_node("Add", add_node("Mul", standardized, double(scaling.unit)), double(scaling.center))
    value = add_node("Clip", value, double(scaling.low), double(scaling.high))
    value = add_node("Add", add_node("Mul", value, double(calibration.output_scale)), double(calibration.output_shift))
    return {"value": (add_node("Clip", value, double(scaling.low), double(scaling.high)), TensorProto.DOUBLE, ["rows"])}
