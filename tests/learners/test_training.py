import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import make_customer_table, make_house_table, prepare_table
from tune_titanic.learners.base import DivergedError, TrialSpec
from tune_titanic.learners.mlp.batches import BatchSampler
from tune_titanic.learners.mlp.cpu import CpuBackend
from tune_titanic.learners.mlp.gpu import TorchBackend
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.learners.mlp.training import MlpTraining

DATASET = prepare_table(make_customer_table(400), target="plan").dataset
TUNED_PARAMS = {
    "init": "scaled",
    "learning_rate": 0.1,
    "epochs": 12,
    "dropout": 0.1,
    "embedding": "waves",
    "keep": "best",
    "calibrate": True,
}


def start_training(hyperparameters, backend=CpuBackend, dataset=DATASET, replicas_per_split=1):
    return MlpTraining(dataset, TrialSpec("nets", hyperparameters, 1, replicas_per_split), backend)


def make_batch_sampler(row_count, **hyperparameters):
    return BatchSampler(Hyperparameters(**hyperparameters), [np.arange(row_count)], np.random.default_rng(0))


@settings(max_examples=25)
@given(st.integers(5, 90), st.integers(1, 5), st.integers(1, 30))
def test_epochs_are_new_permutations_for_any_chunk_size(row_count, batch_size, first_chunk_size):
    single_chunk, two_chunks = (make_batch_sampler(row_count, batch_size=batch_size, dropout=0.1) for _ in range(2))
    rows = single_chunk.sample_steps(first_chunk_size + 3 * row_count).rows[0]
    np.testing.assert_array_equal(
        rows, np.concatenate([two_chunks.sample_steps(count).rows[0] for count in (first_chunk_size, 3 * row_count)])
    )
    epochs = rows[: 3 * row_count].reshape(3, row_count)
    assert (np.sort(epochs) == np.arange(row_count)).all()
    assert len(np.unique(epochs, axis=0)) > 1


def test_replacement_repeats_rows():
    assert 450 < len(set(make_batch_sampler(800, batch_size=50, replacement=True).sample_steps(16).rows[0])) < 560


def test_decayed_schedule_decays_per_epoch_until_min_learning_rate():
    sampler = make_batch_sampler(4, batch_size=2, schedule="decayed", learning_rate=0.5, decay=0.1, epochs=500)
    rates = np.concatenate(
        [sampler.sample_steps(3).learning_rates, sampler.sample_steps(sampler.step_count - 3).learning_rates]
    )
    np.testing.assert_allclose(rates, np.repeat(0.5 * 0.1 ** np.arange(6), 2))


@pytest.mark.parametrize("backend", [CpuBackend, TorchBackend])
@pytest.mark.parametrize("numeric", [False, True])
def test_stored_parameters_reproduce_out_of_fold_predictions(backend, numeric):
    dataset = prepare_table(make_house_table(400), target="price").dataset if numeric else DATASET
    training = start_training(TUNED_PARAMS, backend, dataset, replicas_per_split=2)
    training.train_until(1)
    result = training.finish_training()
    assert result.scores["error"] < (0.6 * dataset.labels.y.std() if numeric else 0.35)
    for fold, split in enumerate(dataset.plan.get_splits(1)):
        predicted = result.model.select_replicas([2 * fold, 2 * fold + 1]).predict(
            dataset.x[split.view, split.validation]
        )
        np.testing.assert_allclose(predicted, result.validation[split.validation], atol=1e-4, rtol=1e-4)


def test_overfitting_trial_stops_early_and_keeps_best_checkpoint():
    training = start_training(TUNED_PARAMS | {"epochs": 800, "dropout": 0, "schedule": "fixed", "learning_rate": 0.01})
    training.train_until(1)
    assert training.is_done
    assert training.progress < 0.6
    assert training.finish_training().loss <= min(point.loss for point in training.curve)


def test_divergence_is_reported():
    with pytest.raises(DivergedError):
        start_training({"optimizer": "SGD", "learning_rate": 1e30}).train_until(1)


def test_cpu_workers_never_import_torch():
    code = """
import sys, tune_titanic.execution.trainable, tune_titanic.learners.mlp.training
from tune_titanic.learners.mlp.learner import select_backend
select_backend("cpu")
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
