"""Sizing of a sampled configuration for the table, the time budget and the number of workers."""

import math

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.learners.base import Device
from tune_titanic.learners.mlp.input_mapping import build_architecture
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.learners.throughput import ThroughputEstimator
from tune_titanic.utils.formatting import round_significant

_MIN_EPOCHS = 6
"""A net is made smaller if its time limit allows fewer epochs than this."""
_MIN_WIDTH = 16
_STEPS_PER_EPOCH_RANGE = (4, 1000)
_MAX_BATCH_SIZE = 512
_DRIVER_SECONDS = 0.1
"""A trial's minimum training time per worker. With shorter trials, the workers would queue for the driver."""
_MIN_TRAINING_SECONDS = 0.2
"""Shorter trials get more replicas per split, so that Tune's overhead per trial does not dominate."""
_MAX_REPLICAS_PER_SPLIT = 16
_MIN_GPU_REPLICAS = 16
"""The minimum number of nets in a GPU trial. They share each kernel launch."""
_GPU_STEP_OVERHEAD_OPERATIONS = 1e8
"""The fixed cost of one step, in operations per net. An estimate: `scripts/benchmarks/gpu.py` measures it."""


class TrialSizer:
    def __init__(self, dataset: Dataset, seconds: float) -> None:
        self._dataset = dataset
        self._training_row_counts = [len(split.training) for split in dataset.plan.get_splits(0)]
        self._throughput = ThroughputEstimator(seconds)
        self.gpu_replicas_per_split = math.ceil(_MIN_GPU_REPLICAS / len(self._training_row_counts))
        self._min_training_seconds = min(_MIN_TRAINING_SECONDS, seconds / 60) if self._throughput.is_timed else 0

    def record_timing(
        self, device: Device, hyperparameters: Hyperparameters, net_epochs: float, seconds: float
    ) -> None:
        self._throughput.record_timing(device, net_epochs * self.estimate_epoch_cost(hyperparameters, device), seconds)

    def fit_params_to_budget(
        self, hyperparameters: Hyperparameters, device: Device, remaining_seconds: float, worker_count: int
    ) -> tuple[Hyperparameters, int]:
        """Return `hyperparameters` adjusted to the trial's time limit, and the number of replicas per split."""
        row_count = max(self._training_row_counts)
        batch_size = max(hyperparameters.batch_size, min(row_count // _STEPS_PER_EPOCH_RANGE[1], _MAX_BATCH_SIZE))
        hyperparameters = hyperparameters.model_copy(
            update={"batch_size": max(1, min(batch_size, row_count // _STEPS_PER_EPOCH_RANGE[0]))}
        )
        throughput = self._throughput.estimate_throughput(device)
        time_limit = self._throughput.compute_trial_time_limit(remaining_seconds)

        fold_count = len(self._training_row_counts)
        min_replicas = self.gpu_replicas_per_split if device == "gpu" else 1

        def estimate_max_epochs() -> float:
            return (
                time_limit
                * throughput
                / (fold_count * min_replicas * self.estimate_epoch_cost(hyperparameters, device))
            )

        while estimate_max_epochs() < min(hyperparameters.epochs, _MIN_EPOCHS) and (
            smaller := self._reduce_model_size(hyperparameters)
        ):
            hyperparameters = smaller
        budget_ratio = estimate_max_epochs() / hyperparameters.epochs
        if budget_ratio < 1:
            return hyperparameters.model_copy(
                update={"epochs": round_significant(estimate_max_epochs(), 2)}
            ), min_replicas
        if device == "gpu":
            return hyperparameters, min_replicas
        target_replicas = round(
            max(self._min_training_seconds, _DRIVER_SECONDS * (worker_count - 2)) / (time_limit / budget_ratio)
        )
        return hyperparameters, max(1, min(target_replicas, int(budget_ratio), _MAX_REPLICAS_PER_SPLIT))

    def _reduce_model_size(self, hyperparameters: Hyperparameters) -> Hyperparameters | None:
        """Halve the embedding or the hidden layers, whichever is larger. Return None at the minimum size."""
        net = build_architecture(self._dataset, hyperparameters)
        if (
            len(net.source) - net.plain_input_count > 3 * max(hyperparameters.hidden)
            and hyperparameters.embedding_size >= 4
        ):
            return hyperparameters.model_copy(update={"embedding_size": hyperparameters.embedding_size // 2})
        if max(hyperparameters.hidden) < 2 * _MIN_WIDTH:
            return None
        return hyperparameters.model_copy(
            update={"hidden": tuple(max(width // 2, _MIN_WIDTH) for width in hyperparameters.hidden)}
        )

    def estimate_epoch_cost(self, hyperparameters: Hyperparameters, device: Device) -> float:
        """Return the cost of one net's epoch (products, activations and updates) in FLOP equivalents."""
        launch_cost = _GPU_STEP_OVERHEAD_OPERATIONS / hyperparameters.batch_size if device == "gpu" else 0
        return max(self._training_row_counts) * (self.count_row_operations(hyperparameters, device) + launch_cost)

    def count_row_operations(self, hyperparameters: Hyperparameters, device: Device) -> float:
        """Return one net's training cost per row, without launch overhead.

        The CPU kernel looks categories up, whereas a GPU multiplies their dense one-hot encoding.
        """
        net = build_architecture(self._dataset, hyperparameters)
        if device == "gpu":
            product_count, input_count = net.weight_count, len(net.source)
        else:
            product_count, input_count = net.multiplication_count, sum(code < 1 for code in net.category_codes)
        unit_count = input_count + sum(net.sizes[1:])
        return 6 * product_count + 30 * net.weight_count / hyperparameters.batch_size + 100 * unit_count + 2000
