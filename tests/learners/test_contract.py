"""Both back ends take the same steps as the torch FCDNN under autograd and torch.optim."""

from dataclasses import replace
from typing import get_args
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tune_titanic.learners.mlp.backend import StepChunk, TrainingSetup, make_dropout_pool
from tune_titanic.learners.mlp.batches import BatchSampler
from tune_titanic.learners.mlp.cpu import CpuBackend, CpuPredictor
from tune_titanic.learners.mlp.fcdnn import FCDNN, compute_batch_loss
from tune_titanic.learners.mlp.gpu import TorchBackend
from tune_titanic.learners.mlp.spec import (
    Activation,
    Architecture,
    Embedding,
    Hyperparameters,
    Optimizer,
    build_parameter_groups,
    initialize_parameters,
)
from tune_titanic.tasks.links import NumericLink, SoftmaxLink

BACKENDS = pytest.mark.parametrize("backend", [CpuBackend, TorchBackend])
LOSS_CASES = [(False, "cross-entropy"), (False, "squared-error"), (True, "squared-error"), (True, "absolute-error")]
LOSSES = pytest.mark.parametrize(("numeric", "loss"), LOSS_CASES)
PAIRWISE_CASES = [
    (activation, optimizer, *LOSS_CASES[(activation_index + optimizer_index) % len(LOSS_CASES)])
    for activation_index, activation in enumerate(get_args(Activation))
    for optimizer_index, optimizer in enumerate(get_args(Optimizer))
]
"""Every pair of values of any two of the activation, the optimizer and the loss."""
NUMERIC_LINK = NumericLink(center=0, unit=1, low=-9, high=9, outlier=1.5)
ROW_COUNT = 60


@st.composite
def generate_setup(draw, numeric=None, **overrides):
    """Draw a setup of two nets, each with its own view of a random table, and its batch sampler."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    category_counts = draw(st.lists(st.sampled_from([1, 3, 4, 5, 21]), max_size=3))
    class_count = draw(st.sampled_from([2, 3, 19]))
    numeric_count = draw(st.integers(0 if category_counts else 1, 20))
    numeric = draw(st.booleans()) if numeric is None else numeric
    drawn_params = {
        "loss": "squared-error" if numeric else "cross-entropy",
        "hidden": draw(st.lists(st.sampled_from([1, 2, 7, 8, 17, 40, 64, 128]), min_size=1, max_size=3)),
        "output_activation": draw(st.booleans()),
        "init": draw(st.sampled_from(["linear", "scaled"])),
        "dropout": draw(st.sampled_from([0, 0.3])),
        "embedding": draw(st.sampled_from(get_args(Embedding))),
        "embedding_size": 3,
        "frequency": 3,
        "momentum": draw(st.sampled_from([0, 0.8])),
        "beta2": draw(st.sampled_from([0.95, 0.999])),
        "weight_decay": draw(st.sampled_from([0, 0.05])),
        "input_decay": 2,
        "schedule": draw(st.sampled_from(["fixed", "decayed", "cosine"])),
        "decay": 0.5,
        "learning_rate": 0.002,
        "batch_size": draw(st.sampled_from([1, 2, 5, 13, 32])),
    }
    hyperparameters = Hyperparameters(**drawn_params | overrides)
    embedded = np.arange(numeric_count).repeat(3).tolist() if hyperparameters.embedding in ("ramps", "waves") else []
    columns = [[(column, -1)] for column in range(numeric_count)]
    columns += [
        [(column, code) for code in range(count)] for column, count in enumerate(category_counts, numeric_count)
    ]
    plain = [model_input for column in rng.permutation(len(columns)) for model_input in columns[column]]
    net = Architecture(
        source=[*(column for column, _ in plain), *embedded],
        category_codes=[*(code for _, code in plain), *[-1] * len(embedded)],
        plain_input_count=len(plain),
        output_count=2 if numeric else class_count,
        link=NUMERIC_LINK if numeric else SoftmaxLink(),
        **hyperparameters.model_dump(include={"hidden", "activation", "output_activation", "embedding"}),
    )
    x = rng.normal(0, 2, (2, ROW_COUNT, len(columns))).astype(np.float32)
    x[..., numeric_count:] = rng.integers(np.array(category_counts, int) + 1, size=(2, ROW_COUNT, len(category_counts)))
    targets = (rng.normal(0, 1.5, ROW_COUNT) if numeric else rng.integers(class_count, size=ROW_COUNT)).astype(
        np.float32
    )
    if draw(st.booleans()):  # soft targets
        outputs = (
            np.c_[targets, rng.uniform(0, 2, ROW_COUNT)] if numeric else rng.dirichlet(np.ones(class_count), ROW_COUNT)
        )
        targets = outputs.astype(np.float32)
    row_weights = rng.uniform(0.2, 2, ROW_COUNT).astype(np.float32)
    batches = BatchSampler(hyperparameters, [np.arange(40), np.arange(21, ROW_COUNT)], rng)
    parameters = initialize_parameters(net, hyperparameters, 2, rng)
    pool = make_dropout_pool(net, hyperparameters.dropout, rng)
    return TrainingSetup(
        net, hyperparameters, parameters, x, targets, row_weights, [0, 1], batches.batch_size, pool
    ), batches


def create_torch_optimizer(module, setup):
    hyperparameters, parameter_groups = setup.hyperparameters, build_parameter_groups(setup.net, setup.hyperparameters)
    groups = [
        {
            "params": [value],
            "rate": parameter_groups[name].learning_rate_factor,
            "weight_decay": parameter_groups[name].weight_decay,
        }
        for name, value in module.named_parameters()
    ]
    if hyperparameters.optimizer == "Adam":
        return torch.optim.AdamW(groups, betas=(0.9, hyperparameters.beta2))
    if hyperparameters.optimizer == "Adagrad":
        return torch.optim.Adagrad(groups)
    return getattr(torch.optim, hyperparameters.optimizer)(groups, momentum=hyperparameters.momentum)


def compute_torch_logits(module, setup, steps, index):
    dtype, rows, mask = module.layers[0].weight.dtype, steps.rows[index], None
    if setup.hyperparameters.dropout:
        window = steps.dropout_offsets[index][:, None] + np.arange(sum(setup.net.hidden))
        mask = torch.tensor(setup.dropout_pool[window], dtype=dtype)
    return module(torch.tensor(setup.x[index, rows], dtype=dtype), mask, logits=True)


def compute_torch_loss(logits, setup, rows):
    targets, row_weights = (
        torch.tensor(array[rows], dtype=logits.dtype) for array in (setup.targets, setup.row_weights)
    )
    return compute_batch_loss(setup.net, setup.hyperparameters.loss, logits, targets, row_weights)


@BACKENDS
@pytest.mark.parametrize(("activation", "optimizer", "numeric", "loss"), PAIRWISE_CASES)
@settings(max_examples=3)
@given(data=st.data())
def test_steps_match_torch(backend, activation, optimizer, numeric, loss, data):
    setup, batches = data.draw(generate_setup(numeric, activation=activation, optimizer=optimizer, loss=loss))
    trainer, groups = backend(setup), build_parameter_groups(setup.net, setup.hyperparameters)
    modules = [FCDNN.from_parameters(setup.net, setup.parameters, index) for index in range(2)]
    optimizers = [create_torch_optimizer(module, setup) for module in modules]
    was_ill_conditioned = {}
    for _ in range(5):
        before, steps = trainer.get_parameters(), batches.sample_steps(1)
        trainer.train_steps(steps)
        after = trainer.get_parameters()
        for index, (module, reference) in enumerate(zip(modules, optimizers, strict=True)):
            module.load_state_dict({name: torch.tensor(value[index]) for name, value in before.items()})
            for group in reference.param_groups:
                group["lr"] = steps.learning_rates[0] * group["rate"]
            reference.zero_grad()
            compute_torch_loss(compute_torch_logits(module, setup, steps, index), setup, steps.rows[index]).backward()
            reference.step()
            for name, value in module.named_parameters():
                # An adaptive optimizer normalizes each gradient, which magnifies the rounding error of a tiny one.
                # Momentum carries that into the later steps.
                decay = 0 if optimizer == "Adam" else groups[name].weight_decay
                magnitude = np.abs(value.grad.numpy() + decay * before[name][index])
                is_tiny = (magnitude <= 1e-5) & (optimizer != "SGD")
                was_ill_conditioned[index, name] = was_ill_conditioned.get((index, name), False) | (
                    is_tiny & (magnitude > 0)
                )
                is_comparable = ~(is_tiny | was_ill_conditioned[index, name])
                expected, start = value.detach().numpy()[is_comparable], before[name][index][is_comparable]
                np.testing.assert_allclose(
                    after[name][index][is_comparable] - start, expected - start, rtol=0.01, atol=1e-6, err_msg=name
                )


@BACKENDS
@LOSSES
@pytest.mark.parametrize("activation", get_args(Activation))
@settings(max_examples=3)
@given(data=st.data())
def test_gradients_match_finite_differences(backend, activation, numeric, loss, data):
    sgd_params = {"optimizer": "SGD", "learning_rate": 1, "schedule": "fixed", "weight_decay": 0, "init": "linear"}
    setup, batches = data.draw(generate_setup(numeric, activation=activation, loss=loss, **sgd_params))
    trainer, steps = backend(setup), batches.sample_steps(1)
    trainer.train_steps(steps)
    module, rng = FCDNN.from_parameters(setup.net, setup.parameters, 1).double(), np.random.default_rng(0)
    start = compute_torch_logits(module, setup, steps, 1).detach()

    def compute_current_loss():
        """Return the loss with the stop-gradient between a regression net's two outputs made explicit."""
        logits = compute_torch_logits(module, setup, steps, 1)
        if not numeric or setup.targets.ndim == 2:
            return compute_torch_loss(logits, setup, steps.rows[1]).item()
        errors = (logits[:, 0] - torch.tensor(setup.targets[steps.rows[1]])).abs().clamp(max=NUMERIC_LINK.outlier)
        parts = torch.stack([logits[:, 0], errors], dim=1), torch.stack([start[:, 0], logits[:, 1]], dim=1)
        return sum(compute_torch_loss(part, setup, steps.rows[1]).item() for part in parts)

    for name, value in module.named_parameters():
        gradient = (setup.parameters[name] - trainer.get_parameters()[name])[1]
        direction, losses = rng.normal(size=value.shape) / np.sqrt(value.numel()), []
        with torch.no_grad():
            for shift in (1e-7, -2e-7, 1e-7):
                value += torch.tensor(shift * direction)
                losses.append(compute_current_loss())
        assert (gradient * direction).sum() == pytest.approx((losses[0] - losses[1]) / 2e-7, rel=1e-3, abs=1e-5), name


@BACKENDS
@pytest.mark.parametrize("activation", get_args(Activation))
@settings(max_examples=5)
@given(data=st.data())
def test_predictions_match_torch(backend, activation, data):
    setup, _ = data.draw(generate_setup(activation=activation))
    rows = [np.arange(ROW_COUNT, dtype=np.int32), np.array([7, 3], np.int32)]
    modules = [FCDNN.from_parameters(setup.net, setup.parameters, index).requires_grad_(False) for index in range(2)]
    for index, predicted in enumerate(backend(setup).predict(rows)):
        np.testing.assert_allclose(
            predicted, modules[index](torch.tensor(setup.x[index, rows[index]])), rtol=1e-5, atol=4e-6
        )
    mean = sum(module(torch.tensor(setup.x[0])) for module in modules) / 2
    np.testing.assert_allclose(
        CpuPredictor(setup.net, setup.parameters).predict(setup.x[0]), mean, rtol=1e-5, atol=4e-6
    )


@BACKENDS
@settings(max_examples=5)
@given(generate_setup(schedule="cosine", epochs=300))
def test_parameters_do_not_depend_on_chunk_sizes(backend, setup_and_sampler):
    setup, batches = setup_and_sampler
    steps, size = batches.sample_steps(300), setup.batch_size
    single_chunk, two_chunks = backend(setup), backend(setup)
    single_chunk.train_steps(steps)
    for start, stop in ((0, 7), (7, 300)):
        part = np.s_[:, start * size : stop * size]
        two_chunks.train_steps(
            StepChunk(steps.rows[part], steps.dropout_offsets[part], steps.learning_rates[start:stop])
        )
    for name, value in single_chunk.get_parameters().items():
        np.testing.assert_array_equal(value, two_chunks.get_parameters()[name])


@pytest.mark.filterwarnings("error")
@settings(max_examples=5)
@given(generate_setup())
def test_torch_backend_predicts_a_read_only_table_in_blocks(setup_and_sampler):
    setup, _ = setup_and_sampler
    setup.x.flags.writeable = False  # as in Ray's object store
    rows = [np.arange(ROW_COUNT, dtype=np.int32), np.array([7, 3], np.int32)]
    with patch("tune_titanic.learners.mlp.gpu._MAX_PREDICTION_ELEMENTS", 1000):
        actual = TorchBackend(setup).predict(rows)
    expected = CpuBackend(setup).predict(rows)
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), rtol=1e-5, atol=8e-6)


@BACKENDS
@pytest.mark.parametrize("activation", get_args(Activation))
@settings(max_examples=6)
@given(data=st.data())
def test_nan_parameter_propagates_to_its_net_only(backend, activation, data):
    setup, _ = data.draw(generate_setup(activation=activation))
    setup.parameters["layers.0.bias"][0, 0] = np.nan
    nan_outputs, finite_outputs = backend(setup).predict([np.arange(3, dtype=np.int32)] * 2)
    assert np.isnan(nan_outputs).all()
    assert np.isfinite(finite_outputs).all()


@BACKENDS
@LOSSES
@settings(max_examples=4)
@given(data=st.data())
def test_integer_row_weights_equal_repeated_rows(backend, numeric, loss, data):
    sgd_params = {"optimizer": "SGD", "learning_rate": 0.1, "schedule": "fixed", "weight_decay": 0, "dropout": 0}
    setup, _ = data.draw(generate_setup(numeric, loss=loss, **sgd_params))
    repeat_counts = np.random.default_rng(0).integers(1, 4, ROW_COUNT)

    def compute_step_updates(rows, row_weights):
        trainer = backend(replace(setup, row_weights=row_weights.astype(np.float32), batch_size=len(rows)))
        trainer.train_steps(StepChunk(np.array([rows, rows], np.int32), np.zeros((2, 0), np.int32), np.array([0.1])))
        divisor = len(rows) if (numeric, loss) == (False, "squared-error") else 1
        return {name: (value - setup.parameters[name]) / divisor for name, value in trainer.get_parameters().items()}

    weighted = compute_step_updates(np.arange(ROW_COUNT), repeat_counts / repeat_counts.mean())
    repeated = compute_step_updates(np.arange(ROW_COUNT).repeat(repeat_counts), np.ones(ROW_COUNT))
    assert any(change.any() for change in weighted.values())
    for name, change in weighted.items():
        np.testing.assert_allclose(change, repeated[name], rtol=1e-3, atol=1e-6, err_msg=name)
