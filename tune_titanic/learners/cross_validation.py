"""Training a user's learner on all the splits of a trial."""

import math
import time
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tune_titanic.datasets.dataset import Dataset, InputOptions
from tune_titanic.learners.base import (
    CurvePoint,
    Device,
    Model,
    Parameters,
    Training,
    TrainingResult,
    TrialPlanner,
    TrialSpec,
)
from tune_titanic.learners.interface import Learner, TrainingData, resolve_params
from tune_titanic.learners.scoring import Outputs, TrialScorer
from tune_titanic.learners.user_model import UserArchitecture, UserModel, pack_models
from tune_titanic.model_selection.splits import Split
from tune_titanic.tasks.task import Task
from tune_titanic.utils.arrays import Floats

_INPUT_ROLES = ("plain", "scaled", "value_rate")
_MAX_CHECKPOINTS = 6


class _UserTraining:
    def __init__(self, dataset: Dataset, spec: TrialSpec, device: Device) -> None:
        code = dataset.user_learners[spec.learner]
        self._dataset, self._spec, self._uses_gpu = dataset, spec, device == "gpu"
        self._learner: Learner = code.value
        self._params = resolve_params(self._learner, spec.hyperparameters)
        source, categories = zip(*dataset.select_inputs(_INPUT_ROLES, InputOptions()), strict=True)
        self._architecture = UserArchitecture(
            learner=spec.learner,
            code=b64encode(code.data).decode(),
            source=source,
            categories=categories,
            link=dataset.task.create_link("plain"),
            offsets=(0.0,) * dataset.task.output_count,
        )
        self.scorer = self._full_scorer = TrialScorer(dataset, spec)
        self.curve: list[CurvePoint] = []
        self.scores: dict[str, float] = {}
        self.train_seconds, self.is_done, self.best_loss, self.epochs = 0.0, False, math.inf, 0.0
        self._best_checkpoint: tuple[list[bytes], Outputs, float] | None = None

    def _get_training_data(self, index: int, split: Split) -> TrainingData:
        dataset, labels = self._dataset, self._dataset.labels[split.training]
        return TrainingData(
            x=self._architecture.select_inputs(dataset.x[split.view, split.training]),
            y=labels.y,
            sample_weight=labels.row_weights if np.ptp(dataset.labels.row_weights) else None,
            class_count=dataset.task.output_count if dataset.task.name == "classification" else None,
            seed=int(np.random.default_rng([self._spec.seed, index]).integers(2**31)),
            device="cuda" if self._uses_gpu else "cpu",
        )

    def _predict_scored_rows(self, index: int, model: Any) -> Floats:
        split, rows = self._full_scorer.splits[index], self._full_scorer.rows[index]
        x = self._architecture.select_inputs(self._dataset.x[split.view, rows])
        return self._architecture.convert_predictions(self._learner.predict(model, x), len(rows))

    def _score_outputs(self, by_split: list[Floats], epoch: float) -> tuple[Outputs, float]:
        """Add a point to the curve. Returns the uncalibrated outputs, and their loss after calibration."""
        outputs, link = self.scorer.gather_outputs(by_split), self._architecture.link
        floored = outputs.apply_link(self._architecture.calibrate_outputs)
        point, self.scores = self.scorer.score_predictions(epoch, floored.apply_link(link.to_predictions))
        self.curve.append(point)
        return outputs, self.scorer.compute_corrected_loss(floored, link)

    def finish_training(self) -> TrainingResult:
        assert self._best_checkpoint
        (saved, outputs, epoch), link = self._best_checkpoint, self._architecture.link
        factor, offsets = self.scorer.fit_correction(outputs.apply_link(self._architecture.calibrate_outputs), link)
        architecture = self._architecture.model_copy(update={"factor": factor, "offsets": tuple(offsets.tolist())})
        predictions = outputs.apply_link(lambda values: link.to_predictions(architecture.calibrate_outputs(values)))
        return self.scorer.build_result(UserModel(architecture, pack_models(saved)), predictions, epoch)


class SplitwiseTraining(_UserTraining):
    """Fits one split after another. At a rung, trials are compared on the splits that they have fitted so far."""

    def __init__(self, dataset: Dataset, spec: TrialSpec, device: Device) -> None:
        super().__init__(dataset, spec, device)
        self._saved: list[bytes] = []
        self._outputs: list[Floats] = []

    def train_until(self, progress: float, interrupted: Callable[[], bool] = lambda: False) -> bool:
        splits, planned = self._full_scorer.splits, self._dataset.plan.get_splits(self._spec.seed)
        split_count = math.ceil(progress * len(planned))
        split_count = len(splits) if split_count >= len(planned) else split_count
        if split_count <= len(self._saved):
            return True
        for index in range(len(self._saved), split_count):
            if interrupted():
                return False
            data, start = self._get_training_data(index, splits[index]), time.perf_counter()
            model = self._learner.fit(data, dict(self._params))
            self.train_seconds += time.perf_counter() - start
            self._outputs.append(self._predict_scored_rows(index, model))
            self._saved.append(self._learner.save(model))
            self.epochs += 1
        self.is_done = split_count == len(splits)
        self.scorer = self._full_scorer if self.is_done else self._full_scorer.restrict_splits(split_count)
        outputs, self.best_loss = self._score_outputs(self._outputs, split_count / len(splits))
        self._best_checkpoint = self._saved, outputs, 1
        return True


class IncrementalTraining(_UserTraining):
    """All splits take their epochs together. The trial keeps its best checkpoint, also when its time runs out."""

    def __init__(self, dataset: Dataset, spec: TrialSpec, device: Device) -> None:
        super().__init__(dataset, spec, device)
        splits = [self._get_training_data(index, split) for index, split in enumerate(self.scorer.splits)]
        self._epoch, self._epoch_count = 0, self._learner.count_epochs(self._params)
        self._models_by_epoch: Iterator[Sequence[Any]] = iter(self._learner.fit_splits(splits, dict(self._params)))
        self._models: Sequence[Any] = ()

    def train_until(self, progress: float, interrupted: Callable[[], bool] = lambda: False) -> bool:
        last_epoch, interval = max(1, round(progress * self._epoch_count)), self._epoch_count / _MAX_CHECKPOINTS
        while self._epoch < last_epoch and not self.is_done:
            start, models = time.perf_counter(), next(self._models_by_epoch, None)
            self.train_seconds += time.perf_counter() - start
            if models is not None:
                self._models, self._epoch = models, self._epoch + 1
            elif not self._models:
                raise ValueError(f"`fit_incrementally` of {self._spec.learner!r} yielded no model.")
            self.epochs = self._epoch * len(self._models)
            self.is_done = models is None or self._epoch == self._epoch_count or interrupted()
            is_due = self._epoch >= (self.curve[-1].epoch if self.curve else 0) + interval
            if self.is_done or is_due or self._epoch == last_epoch:
                self._add_checkpoint()
        return True

    def _add_checkpoint(self) -> None:
        by_split = [self._predict_scored_rows(index, model) for index, model in enumerate(self._models)]
        outputs, loss = self._score_outputs(by_split, self._epoch)
        if loss < self.best_loss:
            self.best_loss, self._best_checkpoint = (
                loss,
                ([*map(self._learner.save, self._models)], outputs, self._epoch),
            )


class UserPlanner(TrialPlanner):
    """Trains the sampled parameters as they are, with one model for each split."""

    can_scale_up = False

    @classmethod
    def resolve_space_params(cls, sampled: dict[str, Any]) -> dict[str, Any]:
        return sampled

    def adapt_params_to_data(self, sampled: dict[str, Any]) -> dict[str, Any]:
        return sampled

    def fit_params_to_budget(
        self, hyperparameters: dict[str, Any], device: Device, remaining_seconds: float, worker_count: int
    ) -> tuple[dict[str, Any], int]:
        return hyperparameters, 1

    def record_timing(self, device: Device, hyperparameters: dict[str, Any], epochs: float, seconds: float) -> None:
        """There is no cost model to update."""

    def describe_model(self, hyperparameters: dict[str, Any]) -> str:
        values = (
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in hyperparameters.items()
        )
        return f"({','.join(values)[:60]})"

    @classmethod
    def start_training(cls, dataset: Dataset, spec: TrialSpec, device: Device) -> tuple[Training, str]:
        learner: Learner = dataset.user_learners[spec.learner].value
        device = device if learner.supports_gpu else "cpu"
        training_class = IncrementalTraining if learner.is_incremental else SplitwiseTraining
        return training_class(dataset, replace(spec, replicas_per_split=1), device), device

    @staticmethod
    def load_model(architecture: Any, parameters: Parameters, column_count: int, task: Task) -> Model:
        checked = UserArchitecture.model_validate(architecture)
        TrialPlanner.check_model_compatibility(
            max(checked.source), len(checked.offsets), checked.link, column_count, task
        )
        return UserModel(checked, parameters)
