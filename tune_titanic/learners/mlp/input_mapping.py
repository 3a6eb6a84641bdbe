"""The mapping from the encoded table's columns to a net's inputs."""

from typing import Any

import numpy as np

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.learners.base import Parameters
from tune_titanic.learners.mlp.spec import Architecture, Hyperparameters
from tune_titanic.model_selection.splits import Split

_MAX_EMBEDDED_INPUTS = 1024
"""On a wide table, `embedding_size` is reduced to keep the number of embedded inputs within this limit."""


def adapt_params_to_data(dataset: Dataset, hyperparameters: Hyperparameters) -> Hyperparameters:
    """Return `hyperparameters` with the task's loss as the default, and an embedding sized for `dataset`."""
    updates: dict[str, Any] = {"loss": hyperparameters.loss or dataset.task.losses[0]}
    numeric_count = len(_list_numeric_columns(dataset, hyperparameters))
    if hyperparameters.embedding == "none" and any(split.ranks is not None for split in dataset.plan.fixed):
        inputs_vary_by_split = (
            hyperparameters.columns or hyperparameters.pairs or hyperparameters.group_by or hyperparameters.arithmetic
        )
        updates |= {"embedding": "scale"} if inputs_vary_by_split else {}  # `mask_unused_inputs` needs `input_scale`
    embedding_size = min(hyperparameters.embedding_size, _MAX_EMBEDDED_INPUTS // max(numeric_count, 1))
    if hyperparameters.embedding in ("ramps", "waves") and not (
        numeric_count and embedding_size == hyperparameters.embedding_size
    ):
        updates |= (
            {"embedding_size": embedding_size} if numeric_count and embedding_size > 1 else {"embedding": "scale"}
        )
    return hyperparameters.model_copy(update=updates)


def _list_numeric_columns(dataset: Dataset, hyperparameters: Hyperparameters) -> list[int]:
    is_readable = dataset.get_readable_mask(hyperparameters)
    return [index for index, column in enumerate(dataset.columns) if column.role == "ranked" and is_readable[index]]


def mask_unused_inputs(
    parameters: Parameters, net: Architecture, hyperparameters: Hyperparameters, splits: list[Split]
) -> None:
    """Zero, in `parameters`, each net's scales and weights of the inputs that only other `splits` selected.

    If an input's scale and weights are all zero, so are their gradients. The input therefore stays masked in training
    and in prediction.
    """
    for index, split in enumerate(splits):
        if not (is_readable := hyperparameters.get_readable_mask(split, np.array(net.source))).all():
            parameters["input_scale"][index, ~is_readable] = parameters["layers.0.weight"][index, :, ~is_readable] = 0


def build_architecture(dataset: Dataset, hyperparameters: Hyperparameters) -> Architecture:
    roles = {"plain", *(("scaled", "ranked") if hyperparameters.numbers == "both" else (hyperparameters.numbers,))}
    roles |= {"value_rate"} if hyperparameters.value_rates else set()
    roles |= {"many_levels"} if hyperparameters.many_levels else set()
    plain = dataset.select_inputs(roles, hyperparameters)
    inputs_per_column = hyperparameters.embedding_size if hyperparameters.embedding in ("ramps", "waves") else 0
    embedded = [
        (index, -1) for index in _list_numeric_columns(dataset, hyperparameters) for _ in range(inputs_per_column)
    ]
    source, category_codes = zip(*plain, *embedded, strict=True)
    return Architecture(
        source=source,
        category_codes=category_codes,
        plain_input_count=len(plain),
        hidden=hyperparameters.hidden,
        output_count=dataset.task.output_count,
        link=dataset.task.create_link(hyperparameters.target_scale),
        activation=hyperparameters.activation,
        output_activation=hyperparameters.output_activation,
        embedding=hyperparameters.embedding,
    )
