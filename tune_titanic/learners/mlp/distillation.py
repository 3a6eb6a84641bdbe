"""Training of a student net on another model's predictions."""

import numpy as np

from tune_titanic.learners.mlp.backend import TrainingSetup, make_dropout_pool
from tune_titanic.learners.mlp.batches import BatchSampler
from tune_titanic.learners.mlp.cpu import CpuBackend
from tune_titanic.learners.mlp.model import MlpModel
from tune_titanic.learners.mlp.spec import Architecture, Hyperparameters, initialize_parameters
from tune_titanic.utils.arrays import Doubles, Floats

_STEPS_PER_CALL = 500


def train_student(
    net: Architecture, hyperparameters: Hyperparameters, x: Floats, predictions: Doubles, row_weights: Doubles
) -> MlpModel:
    """Train one net with the architecture `net` to reproduce `predictions` on the encoded table `x`."""
    rng = np.random.default_rng(0)
    batches = BatchSampler(hyperparameters, [np.arange(len(x), dtype=np.int32)], rng)
    setup = TrainingSetup(
        net=net,
        hyperparameters=hyperparameters,
        parameters=initialize_parameters(net, hyperparameters, 1, rng),
        x=x[None],
        targets=np.ascontiguousarray(net.link.to_outputs(predictions)),
        row_weights=row_weights.astype(np.float32),
        views=[0],
        batch_size=batches.batch_size,
        dropout_pool=make_dropout_pool(net, 0, rng),
    )
    backend = CpuBackend(setup)
    while remaining_steps := batches.step_count - batches.completed_step_count:
        backend.train_steps(batches.sample_steps(min(remaining_steps, _STEPS_PER_CALL)))
    return MlpModel(net, backend.get_parameters())
