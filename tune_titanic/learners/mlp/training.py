"""Incremental training of one trial's nets. This module does not depend on Ray."""

import math
import time
from collections.abc import Callable

import numpy as np

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.learners.base import CurvePoint, DivergedError, Parameters, TrainingResult, TrialSpec
from tune_titanic.learners.mlp.backend import Backend, TrainingSetup, make_dropout_pool
from tune_titanic.learners.mlp.batches import BatchSampler
from tune_titanic.learners.mlp.input_mapping import adapt_params_to_data, build_architecture, mask_unused_inputs
from tune_titanic.learners.mlp.model import MlpModel
from tune_titanic.learners.mlp.spec import Hyperparameters, initialize_parameters
from tune_titanic.learners.scoring import Outputs, TrialScorer

_MAX_ROWS_PER_CALL = 400_000
_SECONDS_PER_CALL = 0.1
"""The target duration of a call to the back end. A trial can be interrupted only between calls."""
_EARLY_STOPPING_CHECKPOINTS = 4


class MlpTraining:
    """Trains the nets of all splits in lockstep."""

    def __init__(self, dataset: Dataset, spec: TrialSpec, backend: Callable[[TrainingSetup], Backend]) -> None:
        self._hyperparameters = hyperparameters = adapt_params_to_data(dataset, Hyperparameters(**spec.hyperparameters))
        rng = np.random.default_rng([spec.seed, 1])
        self.scorer, self._is_time_ordered = TrialScorer(dataset, spec), dataset.plan.is_time_ordered
        splits = self.scorer.splits
        self.net = net = build_architecture(dataset, hyperparameters)
        self.batches = batches = BatchSampler(hyperparameters, [split.training for split in splits], rng)
        self.curve: list[CurvePoint] = []
        self.scores: dict[str, float] = {}
        self.train_seconds, self.is_done, self.best_loss = 0.0, False, math.inf
        # Calibration is folded into the last linear layer, which an output activation makes impossible.
        self._should_calibrate = hyperparameters.calibrate and not net.output_activation

        setup = TrainingSetup(
            net=net,
            hyperparameters=hyperparameters,
            parameters=initialize_parameters(net, hyperparameters, len(splits), rng),
            x=dataset.x,
            targets=net.link.encode_targets(dataset.labels.y),
            row_weights=dataset.labels.row_weights.astype(np.float32),
            views=[split.view for split in splits],
            batch_size=batches.batch_size,
            dropout_pool=make_dropout_pool(net, hyperparameters.dropout, rng),
        )
        mask_unused_inputs(setup.parameters, net, hyperparameters, splits)
        self.backend = backend(setup)
        epochs, steps_per_epoch = batches.step_count / batches.steps_per_epoch, batches.steps_per_epoch
        self._checkpoint_interval = (
            steps_per_epoch * math.ceil(epochs / spec.curve_points) if epochs > 3 else math.ceil(batches.step_count / 4)
        )
        self._steps_per_call = 1 + 2**22 // (net.weight_count * batches.batch_size)
        self._best_checkpoint: tuple[int, Parameters] | None = None

    @property
    def epochs(self) -> float:
        return len(self.scorer.splits) * self.batches.completed_step_count / self.batches.steps_per_epoch

    @property
    def progress(self) -> float:
        return self.batches.completed_step_count / self.batches.step_count

    def train_until(self, progress: float, interrupted: Callable[[], bool] = lambda: False) -> bool:
        batches = self.batches
        target_step = max(1, round(progress * batches.step_count))
        while batches.completed_step_count < target_step and not self.is_done:
            checkpoint_step = min(
                target_step, (batches.completed_step_count // self._checkpoint_interval + 1) * self._checkpoint_interval
            )
            while batches.completed_step_count < checkpoint_step:
                if interrupted():
                    return False
                self.run_steps(min(checkpoint_step - batches.completed_step_count, self._steps_per_call))
            self._record_checkpoint()
        return True

    def run_steps(self, step_count: int) -> None:
        steps = self.batches.sample_steps(step_count)
        start = time.perf_counter()
        self.backend.train_steps(steps)
        seconds = time.perf_counter() - start
        self.train_seconds += seconds
        self._steps_per_call = 1 + int(
            min(step_count * _SECONDS_PER_CALL / seconds, _MAX_ROWS_PER_CALL / self.batches.batch_size)
        )

    def _predict_outputs(self) -> Outputs:
        return self.scorer.gather_outputs(self.backend.predict(self.scorer.rows))

    def _record_checkpoint(self) -> None:
        outputs = self._predict_outputs()
        epoch = self.batches.completed_step_count / self.batches.steps_per_epoch
        point, self.scores = self.scorer.score_predictions(epoch, outputs.apply_link(self.net.link.to_predictions))
        self.curve.append(point)
        self.is_done = self.progress == 1
        loss = self.scorer.compute_corrected_loss(outputs, self.net.link) if self._should_calibrate else point.loss
        # Time-ordered validation windows do not show how many steps the final nets need for the latest rows, so
        # a checkpoint is kept only after half of the steps.
        if self._hyperparameters.keep == "last" or (self._is_time_ordered and self.progress < 0.5):
            self.best_loss = loss
        elif self._best_checkpoint is None or loss < self.best_loss:
            self.best_loss, self._best_checkpoint = loss, (len(self.curve), self.backend.get_parameters())
        elif len(self.curve) - self._best_checkpoint[0] >= _EARLY_STOPPING_CHECKPOINTS and loss > 1.01 * self.best_loss:
            self.is_done = True

    def finish_training(self) -> TrainingResult:
        parameters = self._best_checkpoint[1] if self._best_checkpoint else self.backend.get_parameters()
        self.backend.set_parameters(parameters)
        outputs = self._predict_outputs()
        if self._should_calibrate:
            factor, offsets = self.scorer.fit_correction(outputs, self.net.link)
            weight, bias = (parameters[f"layers.{len(self.net.hidden)}.{part}"] for part in ("weight", "bias"))
            weight *= factor
            bias[...] = bias * factor + offsets
            self.backend.set_parameters(parameters)
            outputs = self._predict_outputs()
        if not all(np.isfinite(value).all() for value in parameters.values()):
            raise DivergedError
        epoch = self.curve[self._best_checkpoint[0] - 1 if self._best_checkpoint else -1].epoch
        return self.scorer.build_result(
            MlpModel(self.net, parameters), outputs.apply_link(self.net.link.to_predictions), epoch
        )
