"""GPU validation, tested with back ends that have injected faults."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import make_customer_table, prepare_table
from tune_titanic.learners.mlp import gpu, gpu_validation
from tune_titanic.learners.mlp.cpu import CpuBackend

SAMPLES = [
    {"hidden": [width], "init": "scaled", "embedding": "ramps", "dropout": 0.1, "epochs": 900} for width in (8, 32, 64)
]


@pytest.fixture(scope="module")
def dataset():
    return prepare_table(make_customer_table(600), target="plan").dataset


class FastBackend(CpuBackend):
    """Runs the compared steps correctly and skips the timed ones."""

    def train_steps(self, steps):
        if len(steps.learning_rates) == gpu_validation._COMPARISON_STEP_COUNT:
            super().train_steps(steps)


class SlowBackend(CpuBackend):
    def train_steps(self, steps):
        for _ in range(1 if len(steps.learning_rates) == gpu_validation._COMPARISON_STEP_COUNT else 5):
            super().train_steps(steps)


def test_valid_backend_is_timed_on_median_cost_sample(dataset):
    timing = gpu_validation.measure_backend(FastBackend, dataset, SAMPLES, adapts=False)
    assert timing.hyperparameters["hidden"] == (32,)
    assert min(timing.epochs, timing.seconds) > 0


def test_slow_backend_is_rejected(dataset):
    with pytest.raises(gpu_validation.GpuValidationError, match="s on one core"):
        gpu_validation.measure_backend(SlowBackend, dataset, SAMPLES, adapts=True)


@pytest.mark.parametrize("factor", [0, 0.8, float("nan")])
def test_incorrect_backend_is_rejected(dataset, factor):
    class IncorrectBackend(FastBackend):
        def train_steps(self, steps):
            super().train_steps(replace(steps, learning_rates=factor * steps.learning_rates))

    with pytest.raises(gpu_validation.GpuValidationError, match="results differ"):
        gpu_validation.measure_backend(IncorrectBackend, dataset, SAMPLES, adapts=False)


def test_gpu_that_raises_cuda_error_is_rejected(dataset, monkeypatch):
    def raise_cuda_error(setup):
        raise torch.AcceleratorError("CUDA error: no kernel image is available\nSearch for it in the documentation")

    monkeypatch.setattr(gpu, "get_default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(gpu, "TorchBackend", raise_cuda_error)
    with pytest.raises(
        gpu_validation.GpuValidationError, match=r"^AcceleratorError: CUDA error: no kernel image is available$"
    ):
        gpu_validation.validate_gpu(dataset, SAMPLES, adapts=True)


def test_gpu_is_rejected_when_cuda_is_unavailable(dataset, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(gpu_validation.GpuValidationError, match="cannot use it through CUDA"):
        gpu_validation.validate_gpu(dataset, SAMPLES, adapts=True)
